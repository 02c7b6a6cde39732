//! What parses as `agent.data` reads the same after it has been written again.
#![no_main]

use dago_wire::data::Data;

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    if let Ok(data) = Data::parse(text) {
        assert_eq!(Data::parse(data.render().unwrap().as_bytes()).unwrap(), data);
    }
});
