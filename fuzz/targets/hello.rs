//! The first bytes of a TLS connection name no server that they do not spell, and more bytes never undo a verdict.
#![no_main]

use dago_tls::hello::read;
use dago_wire::tls::Hello;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (half, whole) = (read(&bytes[..bytes.len() / 2]), read(bytes));
    assert!(matches!(half, Hello::Incomplete) || !matches!(whole, Hello::Incomplete));
    if let Hello::Names(Some(name)) = whole {
        let mut rest = bytes.iter();
        assert!(name.bytes().all(|letter| rest.any(|byte| byte.eq_ignore_ascii_case(&letter))));
    }
});
