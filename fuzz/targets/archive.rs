//! What the scanner lets through has only safe names, and passes it again unchanged.
#![no_main]

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::Component;

use dago::fuzzing::{Size, in_memory, scan, scan_agent};

const STORAGE: Size = Size(256 << 10);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (first, second) = (in_memory().unwrap(), in_memory().unwrap());
    let Ok(contents) = scan_agent(&with_right_sums(input)[..], &first, STORAGE) else { return };
    let _ = contents.papers();
    let checked = bytes(&first);
    let mut names = HashSet::new();
    for entry in tar::Archive::new(&checked[..]).entries().unwrap() {
        let entry = entry.unwrap();
        let path = entry.path().unwrap().into_owned();
        assert!(path.components().all(|part| matches!(part, Component::Normal(_))));
        if entry.header().entry_type().is_symlink() {
            assert!(dago_wire::link_stays_inside(&path, &entry.link_name().unwrap().unwrap()));
        }
        assert!(names.insert(path));
    }
    assert_eq!(scan(&checked[..], &second, STORAGE).unwrap().storage, contents.storage);
    assert!(bytes(&second) == checked);
});

/// Otherwise nearly every mutation of a header would stop at its checksum.
fn with_right_sums(input: &[u8]) -> Vec<u8> {
    let mut input = input.to_vec();
    for block in input.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    input
}

fn bytes(mut file: &File) -> Vec<u8> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    bytes
}
