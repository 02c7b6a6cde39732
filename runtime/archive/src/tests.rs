//! The scanner, the writer and the reader of stored archives, on tars that are made by hand.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use dago_common::confined::Job;
use dago_common::disk::in_memory;
use dago_common::units::Size;
use dago_wire::archive::{Note, Timestamp};
use fastrand::Rng;
use tar::EntryType::{self, Block, Char, Directory, Fifo, Link, Regular, Symlink};

use crate::returned::{Returned, Run};
use crate::scanner::Scanner;
use crate::{Entry, Writer, out, stored};

/// A kind, a path, and a file's content or a link's target.
type Item<'a> = (EntryType, &'a str, &'a str);

const CODE: Item = (Regular, "agent.code", "echo ran");

/// The names go in unchecked.
fn tar(items: &[Item]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, path, text) in items {
        let (body, target) = if kind == Regular { (text, "") } else { ("", text) };
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o6755);
        header.set_mtime(1);
        header.set_size(body.len() as u64);
        header.set_cksum();
        builder.append(&header, body.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn scan_with(storage: Size, mut input: &[u8]) -> Result<Vec<u8>> {
    let mut output = Vec::new();
    Scanner { storage, as_agent: true, inside: None }.read(&mut input, &mut output)?;
    Ok(output)
}

fn scan(input: &[u8]) -> Result<Vec<u8>> {
    scan_with(Size::mebibytes(1), input)
}

fn file(bytes: &[u8]) -> File {
    let mut file = in_memory().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn paths(archive: &[u8]) -> Vec<PathBuf> {
    let mut archive = tar::Archive::new(archive);
    archive.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().into()).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

#[track_caller]
fn refused<T>(outcome: Result<T>, words: &str) {
    let Err(error) = outcome else { panic!("it was not refused with {words:?}") };
    assert!(format!("{error:#}").contains(words), "{words:?} is not in: {error:#}");
}

#[test]
fn names_and_kinds_that_could_lead_out_are_refused() {
    for (items, words) in [
        (&[(Regular, "../out", "")][..], "has a .. in it"),
        (&[(Regular, "d/../../out", "")], "has a .. in it"),
        (&[(Regular, "/out", "")], "is absolute"),
        (&[(Regular, ".", "")], "has no name"),
        (&[(Symlink, "here", "."), (Regular, "here/file", "")], "not a folder"),
        (&[(Link, "hard", "/etc/passwd")], "points out"),
        (&[(Link, "hard", "later"), (Regular, "later", "")], "an earlier file"),
        (&[(Symlink, "d/soft", "../x"), (Link, "hard", "d/soft")], "an earlier file"),
        (&[(Char, "null", "")], "device file"),
        (&[(Block, "disk", "")], "device file"),
        (&[(Fifo, "fifo", "")], "FIFO"),
        (&[CODE, (Regular, "./agent.code", "echo other")], "stands twice"),
        (&[(Regular, "d/file", ""), (Symlink, "d", ".")], "stands twice"),
    ] {
        refused(scan(&tar(items)), words);
    }
}

#[test]
fn whatever_passes_has_each_name_once_after_its_folder_and_passes_again_unchanged() {
    let mut passed = 0;
    for mut rng in (0..2000).map(Rng::with_seed) {
        let path = |rng: &mut Rng| {
            let count = rng.usize(1..4);
            let parts = ["a", "b", "c", "a", "b", "c", "d", "e", ".", "..", ""];
            (0..count).map(|_| rng.choice(parts).unwrap()).collect::<Vec<_>>().join("/")
        };
        let kinds = [Regular, Regular, Directory, Directory, Symlink, Link];
        let made = [(); 3].map(|()| (rng.choice(kinds).unwrap(), path(&mut rng), path(&mut rng)));
        let items = made.each_ref().map(|(kind, path, text)| (*kind, &**path, &**text));
        let Ok(checked) = scan(&tar(&items)) else { continue };
        let (mut names, mut folders) = (BTreeSet::new(), BTreeSet::from([PathBuf::new()]));
        for entry in tar::Archive::new(&checked[..]).entries().unwrap() {
            let entry = entry.unwrap();
            let (path, header) = (entry.path().unwrap().into_owned(), entry.header());
            let is_safe = path.components().all(|part| matches!(part, Component::Normal(_)))
                && folders.contains(path.parent().unwrap())
                && header.mode().unwrap() <= 0o777;
            assert!(is_safe && names.insert(path.clone()), "{path:?} of {items:?}");
            folders.extend(header.entry_type().is_dir().then_some(path));
        }
        assert!(scan(&checked).unwrap() == checked, "{items:?}");
        passed += 1;
    }
    assert!((100..1900).contains(&passed), "{passed}");
}

#[test]
fn an_archive_that_is_cut_anywhere_before_its_end_marker_is_refused() {
    let whole = tar(&[CODE, (Regular, "file", "text")]);
    // The first of the marker's two blocks is enough.
    for length in 512..whole.len() - 512 {
        refused(scan(&whole[..length]), "cut short");
    }
    for packed in [gzip(&whole), zstd(&whole)] {
        assert!(scan(&packed).unwrap() == scan(&whole).unwrap());
        for length in 0..packed.len() {
            assert!(scan(&packed[..length]).is_err(), "{length} of {}", packed.len());
        }
    }
}

#[test]
fn nothing_may_follow_the_end_but_padding() {
    let whole = tar(&[CODE]);
    scan(&[&whole[..], &[0; 10_240]].concat()).unwrap();
    refused(scan(&whole.repeat(2)), "send one tar");
    refused(scan(&gzip(&gzip(&whole))), "compressed twice");
}

#[test]
fn storage_is_counted_in_pages_however_the_archive_is_compressed() {
    let text = "x".repeat(4097);
    let whole = tar(&[(Regular, "implied/file", &text), (Symlink, "link", "implied")]);
    for input in [gzip(&whole), zstd(&whole), whole] {
        scan_with(Size(4 * 4096), &input).unwrap();
        refused(scan_with(Size(4 * 4096 - 1), &input), "raise `storage`");
    }
}

#[test]
fn a_size_is_refused_from_its_header_before_its_bytes_come() {
    let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(1 << 40);
    builder.append_data(&mut header, "huge", io::empty()).unwrap();
    refused(scan(&builder.into_inner().unwrap()), "huge: with this the files take more");
}

#[test]
fn the_headers_of_one_entry_are_bounded() {
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_data(&mut tar::Header::new_gnu(), "n".repeat(2 << 20), io::empty()).unwrap();
    refused(scan(&builder.into_inner().unwrap()), "over 1MiB of headers");
}

#[test]
fn an_agent_loses_the_extra_files_of_macos() {
    let extras = ["._agent.code", "d/.DS_Store", "__MACOSX/x"].map(|path| (Regular, path, ""));
    let checked = scan(&tar(&[&extras[..], &[CODE]].concat())).unwrap();
    assert_eq!(paths(&checked), [Path::new("agent.code")]);
}

#[test]
fn only_a_folder_that_holds_everything_is_a_wrapper() {
    let wrapper = |names: &[&str]| {
        let mut writer = Writer::to_stream(io::sink(), Size::ANY);
        names.iter().for_each(|name| writer.add(&Entry::file(name, 0), io::empty()).unwrap());
        writer.finish().unwrap().wrapper
    };
    assert_eq!(wrapper(&["a/b/agent.code", "a/b/c/agent.code"]), Some(b"a/b".into()));
    assert_eq!(wrapper(&["a/agent.code", "beside"]), None);
    assert_eq!(wrapper(&["agent.code", "a/agent.code"]), None);
}

#[test]
fn the_writer_refuses_just_past_each_of_its_bounds() {
    let add = |path: &str, size| {
        Writer::to_stream(io::sink(), Size::ANY).add(&Entry::file(path, size), &b"x"[..])
    };
    let (deep, name) = ("d/".repeat(63), "n".repeat(255));
    let long = format!("{name}/{name}/{name}/{}/n", &name[1..]);
    for (fits, fails, words) in [
        (format!("{deep}n"), format!("{deep}d/n"), "over 64 levels"),
        (name.clone(), format!("{name}n"), "over 255 bytes"),
        (long.clone(), format!("{long}n"), "over 1024 bytes"),
    ] {
        add(&fits, 1).unwrap();
        refused(add(&fails, 1), words);
    }
    refused(add("short", 2), "cut short");

    let mut writer = Writer::to_stream(io::sink(), Size::ANY);
    let mut add = |number: u32| writer.add(&Entry::file(&number.to_string(), 0), io::empty());
    (0..250_000).try_for_each(&mut add).unwrap();
    refused(add(250_000), "over 250000 entries");
}

#[test]
fn what_a_subverted_reader_might_store_is_refused_again() {
    for (item, words) in [
        ((Regular, "../out", "x"), "has a .. in it"),
        ((Regular, "/out", "x"), "is absolute"),
        ((Fifo, "fifo", ""), "not as DAGO writes them"),
    ] {
        let archive = file(&tar(&[CODE, item]));
        refused(stored::Index::of(&archive), words);
        refused(stored::entries(&archive, |_, _| Ok(())), words);
    }
}

#[test]
fn a_link_in_a_stored_archive_steers_no_file_out_of_the_folder() {
    let scratch = tempfile::tempdir().unwrap();
    let (inside, outside) = (scratch.path().join("inside"), scratch.path().join("outside"));
    fs::create_dir(&outside).unwrap();
    let items = [(Symlink, "door", "../outside"), (Regular, "door/file", "x")];
    let archive = file(&tar(&items));
    let run = Run { returned: &archive, original: None, is_command: true, has_moved: false };
    for mirror in [false, true] {
        let options = out::Options { mirror, keep_caches: false, allow_hooks: true };
        let _ = out::write(&Returned::of(run).unwrap(), &inside, options, &mut Vec::new());
    }
    assert!(inside.exists() && fs::read_dir(outside).unwrap().next().is_none());
}

#[test]
fn notes_pass_the_scanner_unless_their_path_leads_out() {
    let through = |note: &Note| -> Result<Vec<Note>> {
        let (mut builder, mut output) = (tar::Builder::new(Vec::new()), Vec::new());
        note.write(&mut builder)?;
        let written = builder.into_inner()?;
        let scanner = Scanner { storage: Size::mebibytes(1), as_agent: false, inside: None };
        let scanned = scanner.read(&mut &written[..], &mut output);
        assert_eq!(scanned.is_ok(), stored::Index::of(&file(&written)).is_ok());
        scanned.and_then(|_| Ok(stored::Index::of(&file(&output))?.notes))
    };
    for length in 1..=1024 {
        let path = PathBuf::from("n\n=".repeat(length.min(85)));
        let note = Note::Link(path, Timestamp::new(-1, 5), "t".repeat(length).into());
        assert_eq!(through(&note).unwrap(), [note]);
    }
    for (path, words) in [("../out", "has a .."), ("/out", "is absolute"), ("", "not plain")] {
        refused(through(&Note::Gone(path.into(), Timestamp::default())), words);
    }
}

#[test]
fn a_jails_clock_that_is_ahead_makes_no_file_newer_than_the_next_edit() {
    let (scratch, archive) = (tempfile::tempdir().unwrap(), in_memory().unwrap());
    let [made, packed, chosen] = [0, 1, 2].map(|later| Timestamp::new(4_000_000_000 + later, 0));
    let mut writer = Writer::new(&archive, Size::ANY).unwrap();
    writer.note(&Note::Packed(packed)).unwrap();
    for (name, mtime) in [("made", made), ("chosen", chosen)] {
        writer.add(&Entry { mtime, ..Entry::file(name, 0) }, io::empty()).unwrap();
    }
    writer.finish().unwrap();
    let run = Run { returned: &archive, original: None, is_command: true, has_moved: false };
    let home = Returned::of(run).unwrap();
    out::write(&home, scratch.path(), out::Options::default(), &mut Vec::new()).unwrap();
    fs::write(scratch.path().join("edit"), "").unwrap();
    let time = |name| Timestamp::of(&fs::metadata(scratch.path().join(name)).unwrap());
    assert!(time("made") < time("edit") && time("chosen") == chosen);
}

#[test]
fn an_agents_own_file_must_be_small_and_regular() {
    let archive = file(&scan(&tar(&[CODE, (Symlink, "agent.toml", "agent.code")])).unwrap());
    let index = stored::Index::of(&archive).unwrap();
    assert_eq!(index.small_file("agent.code", Size(8)).unwrap(), b"echo ran");
    assert_eq!(index.small_file("absent", Size(8)).unwrap(), b"");
    refused(index.small_file("agent.code", Size(7)), "is over");
    refused(index.small_file("agent.toml", Size(8)), "must be a regular file");
}
