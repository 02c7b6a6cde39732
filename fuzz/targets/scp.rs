//! An upload by scp is bytes that were sent, and within the limit.
#![no_main]

use dago_transport::scp;

const MOST: usize = 100;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = scp::is_upload(&String::from_utf8_lossy(input));
    let _ = scp::serve(input, Vec::new(), MOST as u64, &mut |name, body| {
        anyhow::ensure!(!name.starts_with('x'), "refused unread");
        let mut bytes = Vec::new();
        body.read_to_end(&mut bytes)?;
        bytes.push(0);
        assert!(bytes.len() <= MOST + 1 && input.windows(bytes.len()).any(|sent| sent == bytes));
        Ok(())
    });
});
