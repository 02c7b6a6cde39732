//! What the scanner lets through has only safe names, and passes it again unchanged.
#![no_main]

use std::collections::HashSet;
use std::path::Component;

use dago_archive::scanner::Scanner;
use dago_common::confined::Job;
use dago_common::units::Size;
use dago_fuzz::with_right_sums;

const STORAGE: Size = Size(256 << 10);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok((checked, storage)) = scan(&with_right_sums(input), true) else { return };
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
    assert!(scan(&checked, false).unwrap() == (checked, storage));
});

/// In this process, since the fuzzer can't see into a confined child.
fn scan(mut input: &[u8], as_agent: bool) -> anyhow::Result<(Vec<u8>, u64)> {
    let (scanner, mut checked) = (Scanner { storage: STORAGE, as_agent, inside: None }, Vec::new());
    let contents = scanner.read(&mut input, &mut checked)?;
    Ok((checked, contents.storage))
}
