//! Nothing of a layer lands outside the image's tree, and the tree keeps within its limits.
#![no_main]

use std::fs;
use std::os::unix::fs::{MetadataExt, chroot};
use std::path::{Path, PathBuf};

use dago_common::units::Size;
use dago_fuzz::with_right_sums;
use dago_image::{Limits, Tree, layer};
use nix::sched::{CloneFlags, unshare};

const LIMITS: Limits = Limits { max_size: Size(256 << 10), max_entries: 50 };
const TREE: &str = "/tree";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let scratch = tempfile::tempdir().unwrap();
    // In a thread whose root is the scratch folder, a layer that does get out harms nothing.
    let confined = || {
        unshare(CloneFlags::CLONE_FS).unwrap();
        chroot(scratch.path()).and_then(|()| std::env::set_current_dir("/")).unwrap();
        check(&with_right_sums(input));
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap());
});

fn check(input: &[u8]) {
    fs::create_dir("/outside").and_then(|()| fs::write("/outside/victim", "kept")).unwrap();
    let mut tree = Tree::create(TREE.into(), LIMITS).unwrap();
    let outside = || {
        let others = walk("/".as_ref()).into_iter().filter(|(path, _)| !path.starts_with(TREE));
        let mut all: Vec<_> = others.map(|(path, it)| (path, stamp(&it))).collect();
        all.sort();
        all
    };
    let before = outside();
    // The second time, it meets its own links in a lower layer.
    let is_taken = (0..2).all(|_| layer::unpack(input, &mut tree).is_ok());
    assert_eq!(outside(), before);

    let inside = walk(TREE.as_ref());
    assert!(inside.len() as u64 <= LIMITS.max_entries);
    if is_taken {
        assert!(tree.size().unwrap() <= LIMITS.max_size.0);
        for (_, it) in inside.iter().filter(|(_, it)| !it.is_symlink()) {
            assert!((it.is_file() || it.is_dir()) && it.mode() & 0o7022 == 0);
        }
    }
}

fn stamp(it: &fs::Metadata) -> impl Ord + std::fmt::Debug + use<> {
    (it.ino(), it.mode(), it.nlink(), it.len(), it.ctime(), it.ctime_nsec())
}

fn walk(folder: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let mut all = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let found = entry.metadata().unwrap();
        all.extend(found.is_dir().then(|| walk(&entry.path())).into_iter().flatten());
        all.push((entry.path(), found));
    }
    all
}
