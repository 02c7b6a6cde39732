//! No address or host that parses can be an option, a second word or a second header.
#![no_main]

use dago_agent::Address;
use dago_common::grants::{Port, Share};
use dago_fuzz::survives_showing;
use dago_transport::Destination;

libfuzzer_sys::fuzz_target!(|text: &str| {
    survives_showing::<Share>(text);
    let shown = [
        survives_showing::<Address>(text),
        survives_showing::<Destination>(text),
        survives_showing::<Port>(text),
    ];
    for word in shown.into_iter().flatten() {
        assert!(!word.starts_with('-') && !word.contains([',', '/']));
        // Only an IPv6 address may name its interface.
        assert!(word.split(['[', ']']).step_by(2).all(|outside| !outside.contains('%')));
        assert!(word.bytes().all(|byte| byte.is_ascii_graphic()));
    }
});
