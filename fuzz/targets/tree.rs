//! Whatever stream comes out of a sandbox, nothing but its destination is written.
#![no_main]

use std::fs;

use dago_archive::out::staged::{Options, Staged};
use dago_wire::tree::{Entry, Kind, Place, Record};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let scratch = tempfile::tempdir().unwrap();
    let (outside, folder) = (scratch.path().join("o"), scratch.path().join("to"));
    [&outside, &folder].into_iter().for_each(|one| fs::create_dir(one).unwrap());
    let place = Place { folder: folder.clone(), name: Some("copy".into()) };
    let (mut staged, mut rest) = (Staged::new(place).unwrap(), input);
    while let Ok(Record::Entry(entry)) = Record::read(&mut rest) {
        // Should the guard fail, such a link still leads nowhere but into the scratch folder.
        let kind = match entry.kind {
            Kind::Link(target)
                if target.starts_with("/") || target.iter().any(|one| one == "..") =>
            {
                Kind::Link(outside.clone())
            }
            kind => kind,
        };
        if staged.add(&Entry { kind, mode: entry.mode | 0o700, ..entry }, &mut rest).is_err() {
            break;
        }
    }
    let _ = staged.move_in(Options::default(), &mut Vec::new());
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    assert!(fs::read_dir(&folder).unwrap().all(|entry| entry.unwrap().file_name() == "copy"));
});
