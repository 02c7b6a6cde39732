//! The readers of frames agree on a stream, and none makes up bytes.
#![no_main]

use std::io::{Read, Write};

use dago_common::disk::in_memory;
use dago_wire::frames::{Frame, Log, write_frame};
use dago_wire::stream::IncomingFile;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut file = in_memory().unwrap();
    file.write_all(input).unwrap();
    let mut log = Log::from(file.try_clone().unwrap(), 0).unwrap();
    let (mut rest, mut written) = (input, Vec::new());
    while let Ok(frame) = Frame::read(&mut rest)
        && frame.kind.is_output()
    {
        assert_eq!(log.next_frame().unwrap().bytes, frame.bytes);
        write_frame(&mut written, frame.kind, &frame.bytes).unwrap();
    }
    assert!(input.starts_with(&written) && log.next_frame().is_none());
    assert_eq!(Log::for_appending(file, 0).unwrap().position(), written.len() as u64);

    let mut incoming = IncomingFile::new(input);
    assert_eq!(incoming.read_to_end(&mut Vec::new()).is_err(), incoming.was_cut);
});
