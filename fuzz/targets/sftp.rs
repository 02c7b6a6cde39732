//! Whatever a client sends, the answers are whole packets and an upload's name has no folder.
#![no_main]

use dago_transport::sftp;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut output = Vec::new();
    let _ = sftp::serve(input, &mut output, &mut |name, body| {
        assert!(!name.contains('/'));
        anyhow::ensure!(!name.starts_with('x'), "refused unread");
        assert!(body.read_to_end(&mut Vec::new())? < input.len());
        Ok(())
    });
    let mut rest = &output[..];
    while let Some((length, after)) = rest.split_first_chunk() {
        rest = &after[u32::from_be_bytes(*length) as usize..];
    }
    assert!(rest.is_empty());
});
