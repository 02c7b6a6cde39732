use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::*;

fn records(source: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    send(source, (0, &|_, _| false), &mut bytes, |_| {}).unwrap();
    bytes
}

fn extract(mut bytes: &[u8], folder: &Path) -> Result<Vec<Problem>> {
    let mut extractor = Extractor::new(Place { folder: folder.into(), name: Some("copy".into()) })?;
    let mut problems = Vec::new();
    loop {
        match Record::read(&mut bytes)? {
            Record::Entry(entry) => problems.extend(extractor.add(&entry, &mut bytes)?),
            Record::Problem(problem) => problems.push(problem),
            Record::Total(_) => {}
            Record::End => return Ok([problems, extractor.finish()].concat()),
        }
    }
}

fn stream(entries: &[(&str, Kind)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (path, kind) in entries {
        let entry = Entry { path: path.into(), kind: kind.clone(), mode: 0o755, time: (1, 2) };
        Record::Entry(entry).write(&mut bytes).unwrap();
    }
    Record::End.write(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_copy_of_a_random_tree_reads_the_same_as_the_tree() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let scratch = tempfile::tempdir().unwrap();
        let mut folders = vec![scratch.path().join("source")];
        fs::create_dir(&folders[0]).unwrap();
        for number in 0..40 {
            let name = [b'a' + number, random.u8(b'0'..), b'\n'];
            let path = folders[random.usize(..folders.len())].join(OsStr::from_bytes(&name));
            match random.u8(..4) {
                0 => fs::create_dir(&path).map(|()| folders.push(path)).unwrap(),
                1 => symlink("../anywhere", path).unwrap(),
                kind => {
                    fs::write(&path, vec![number; random.usize(..600_000)]).unwrap();
                    let mode = fs::Permissions::from_mode(random.u32(..0o400) | 0o400);
                    fs::set_permissions(&path, mode).unwrap();
                    if kind == 2 {
                        fs::hard_link(&path, folders[0].join(number.to_string())).unwrap();
                    }
                }
            }
        }
        let sent = records(&folders[0]);
        assert_eq!(extract(&sent, scratch.path()).unwrap(), []);
        assert!(records(&scratch.path().join("copy")) == sent, "seed {seed}");
    }
}

#[test]
fn nothing_is_written_through_a_link_of_either_kind() {
    let scratch = tempfile::tempdir().unwrap();
    let outside = scratch.path().join("outside");
    fs::create_dir_all(scratch.path().join("copy")).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "kept").unwrap();
    fs::hard_link(outside.join("file"), scratch.path().join("copy/shared")).unwrap();
    let bytes = stream(&[
        ("", Kind::Folder),
        ("shared", Kind::File(0)),
        ("link", Kind::Link(outside.clone())),
        ("link/file", Kind::File(0)),
        ("second", Kind::HardLink("link/file".into())),
        ("third", Kind::HardLink("link".into())),
    ]);
    let failed: Vec<_> =
        extract(&bytes, scratch.path()).unwrap().into_iter().map(|one| one.path).collect();
    assert_eq!(failed, ["link/file", "second", "third"].map(PathBuf::from));
    assert_eq!(fs::read(outside.join("file")).unwrap(), b"kept");
    assert_eq!(fs::metadata(outside.join("file")).unwrap().nlink(), 1);
}

#[test]
fn a_path_that_is_not_plainly_below_the_top_is_refused() {
    for path in ["..", "/etc", "a/../b", "a//b", "./a", "a/", "a\0b"] {
        assert!(Record::read(&mut &stream(&[(path, Kind::Folder)])[..]).is_err(), "{path}");
        let link = stream(&[("a", Kind::HardLink(path.into()))]);
        assert!(Record::read(&mut &link[..]).is_err(), "{path}");
    }
}

#[test]
fn a_fifo_is_left_out_without_waiting_for_it() {
    let scratch = tempfile::tempdir().unwrap();
    let source = tempfile::tempdir().unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, source.path().join("fifo"), 0o600.into()).unwrap();
    let problems = extract(&records(source.path()), scratch.path()).unwrap();
    assert_eq!(problems, [Problem { path: "fifo".into(), error: None }]);
}

#[test]
fn a_stream_that_is_cut_short_is_an_error_and_leaves_no_half_file() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("file"), [1; 100]).unwrap();
    let bytes = records(&scratch.path().join("file"));
    assert!(extract(&bytes[..80], scratch.path()).is_err());
    assert!(!scratch.path().join("copy").exists());
    assert!(extract(&bytes[..bytes.len() - HEADER], scratch.path()).is_err());
}

#[test]
fn a_copy_goes_where_docker_would_put_it() {
    let scratch = tempfile::tempdir().unwrap();
    let top = scratch.path();
    fs::write(top.join("file"), "").unwrap();
    let place = |source: &str, is_folder, to: &str| {
        let place = Place::of(&top.join(to), name_of(Path::new(source)), is_folder)?;
        assert_eq!(place.folder, top);
        Ok(place.name.unwrap_or_default().into_string().unwrap())
    };
    assert_eq!(place("a/b", false, ""), Ok("b".into()));
    assert_eq!(place("a/b/", true, ""), Ok("b".into()));
    assert_eq!(place("a/b/.", true, ""), Ok(String::new()));
    assert_eq!(place("a/b", true, "new/"), Ok("new".into()));
    assert_eq!(place("a/b", false, "file"), Ok("file".into()));
    assert_eq!(place("a/b", false, "new/"), Err(Errno::NOENT));
    assert_eq!(place("a/b", true, "file"), Err(Errno::NOTDIR));
}
