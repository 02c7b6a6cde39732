//! Generated trees and states, through the real jail. DAGO_SEED picks other cases.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use dago_tests::Lab;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::{PERL, PYTHON, SHELL, TCL, sh};

fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let seed = std::env::var("DAGO_SEED").ok().filter(|seed| !seed.is_empty());
    let rng_seed = RngSeed::Fixed(seed.map_or(1, |seed| seed.parse().unwrap()));
    let config = ProptestConfig {
        cases,
        rng_seed,
        max_shrink_iters: 100,
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let passes = |value| {
        test(value);
        Ok(())
    };
    TestRunner::new(config).run(&strategy, passes).unwrap();
}

/// Any bytes but NUL, with many that mean something to a shell, Tcl or a tar.
fn text(most_pieces: usize) -> impl Strategy<Value = Vec<u8>> {
    let marks =
        &["'", "\"", "\\", "$", "`", "\r\n", "\n", " ", "{", ")", "#", "-", "é", "🍝", "\u{feff}"];
    let piece = prop_oneof![select(marks).prop_map(Vec::from), vec(1..=255u8, 1)];
    vec(piece, 0..most_pieces).prop_map(|pieces| pieces.concat())
}

#[derive(Debug, Clone)]
enum Node {
    File { bytes: Vec<u8>, mode: u32, mtime: u32 },
    Link(Vec<u8>),
    Folder(BTreeMap<Vec<u8>, Node>),
}

fn name() -> impl Strategy<Value = Vec<u8>> {
    let name = prop_oneof![text(6), text(60)];
    name.prop_map(|name| b"n".iter().chain(&name).copied().filter(|&byte| byte != b'/').collect())
}

fn tree() -> impl Strategy<Value = BTreeMap<Vec<u8>, Node>> {
    let size = prop_oneof![0..3usize, 511..514usize, 0..9000usize];
    let file =
        (size, any::<u8>(), 0..0o1000u32, 0..1u32 << 31).prop_map(|(size, first, mode, mtime)| {
            let bytes = (0..size).map(|at| first.wrapping_add(at as u8)).collect();
            Node::File { bytes, mode: mode | 0o400, mtime }
        });
    let leaf = prop_oneof![3 => file, 1 => name().prop_map(Node::Link)];
    let node =
        leaf.prop_recursive(3, 24, 4, |node| btree_map(name(), node, 0..4).prop_map(Node::Folder));
    btree_map(name(), node, 0..6)
}

fn plant(folder: &Path, nodes: &BTreeMap<Vec<u8>, Node>) {
    for (name, node) in nodes {
        let path = folder.join(OsStr::from_bytes(name));
        match node {
            Node::File { bytes, mode, mtime } => {
                fs::write(&path, bytes).unwrap();
                let file = File::open(&path).unwrap();
                file.set_modified(UNIX_EPOCH + Duration::from_secs((*mtime).into())).unwrap();
                file.set_permissions(Permissions::from_mode(*mode)).unwrap();
            }
            Node::Link(target) => symlink(OsStr::from_bytes(target), path).unwrap(),
            Node::Folder(nodes) => {
                fs::create_dir(&path).unwrap();
                plant(&path, nodes);
            }
        }
    }
}

/// Each entry's mode, a file's time, and its bytes or its target.
fn survey(top: &Path) -> BTreeMap<PathBuf, (u32, i64, Vec<u8>)> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(top).unwrap().map(Result::unwrap) {
        let (path, name, about) =
            (entry.path(), PathBuf::from(entry.file_name()), entry.metadata().unwrap());
        let (mtime, bytes) = if about.is_file() {
            (about.mtime(), fs::read(path).unwrap())
        } else if about.is_symlink() {
            (0, fs::read_link(path).unwrap().as_os_str().as_bytes().to_vec())
        } else {
            found.extend(survey(&path).into_iter().map(|(inner, it)| (name.join(inner), it)));
            (0, Vec::new())
        };
        found.insert(name, (about.mode(), mtime, bytes));
    }
    found
}

#[test]
fn a_tree_comes_out_of_the_jail_as_it_went_in() {
    let packers = &[
        "dago pack in -o in.tar",
        "tar -cf in.tar in",
        "tar -czf in.tar --format=pax -C in .",
        "python3 -m tarfile -c in.tar in",
    ];
    check(64, (tree(), select(packers)), |(tree, packer)| {
        let lab = Lab::new();
        lab.write("in/agent.code", ":");
        plant(&lab.path("in"), &tree);
        sh(
            &lab,
            &format!(
                "{packer}; dago-run --save out.tar in.tar; mkdir out; tar -xpf out.tar -C out"
            ),
        );
        assert_eq!(survey(&lab.path("out")), survey(&lab.path("in")));
    });
}

#[test]
fn getdata_gives_what_setdata_took_in_any_two_languages() {
    // The file `values` and the output hold the text and then the items, each with a NUL after it.
    let writers = [
        (
            SHELL,
            r#"mapfile -d '' all <values; setdata t "${all[0]}"; setdata --array a "${all[@]:1}""#,
        ),
        (
            PYTHON,
            r#"t, *a, _ = open("values", "rb").read().split(b"\0"); dago.setdata("t", t); dago.setdata("a", a)"#,
        ),
        (PERL, r#"my ($t, @a) = `cat values` =~ /(.*?)\0/gs; setdata t => $t; setdata a => \@a;"#),
        (
            TCL,
            r"set a [lassign [lrange [split [read [open values rb]] \0] 0 end-1] t]; setdata -binary t $t; setdata -array -binary a $a",
        ),
    ];
    let readers = [
        (SHELL, r#"printf '%s\0' "$t" "${a[@]}""#),
        (SHELL, r#"getdata t | head -c -1; printf '%s\0' '' "${a[@]}""#),
        (
            PYTHON,
            r#"import os; os.write(1, os.fsencode("\0".join([dago.getdata("t"), *dago.getdata("a"), ""])))"#,
        ),
        (PERL, r#"print "$_\0" for getdata('t'), @{getdata 'a'};"#),
        (
            TCL,
            r"fconfigure stdout -translation binary; puts -nonewline [join [list [getdata -binary t] {*}[getdata -binary a] {}] \0]",
        ),
    ];
    let lab = Lab::new();
    check(64, (vec(text(20), 1..6), 0..writers.len(), 0..readers.len()), |(values, from, to)| {
        let values = [values.join(&0), vec![0]].concat();
        let ((writer, writes), (reader, reads)) = (writers[from], readers[to]);
        lab.write("values", &values);
        writer.run(&lab, &["--in", "values", "--out", "state"], writes).ok();
        assert_eq!(reader.run(&lab, &["--in", "state/agent.data"], reads).ok().bytes, values);
    });
}
