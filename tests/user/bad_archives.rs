//! Archives that must never run, locally or over SSH.

use dago_tests::{Lab, Run};
use tar::{Builder, EntryType, Header};

type Entry<'a> = (&'a str, EntryType, &'a str);

/// A working agent with `entries` after its code. The names go in unchecked.
fn agent_with<'a>(entries: impl IntoIterator<Item = Entry<'a>>) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for (name, kind, text) in
        [("agent.code", EntryType::Regular, "echo ran")].into_iter().chain(entries)
    {
        let (mut header, is_file) = (Header::new_gnu(), kind == EntryType::Regular);
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o644);
        let (body, target) = if is_file { (text, "") } else { ("", text) };
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_size(body.len() as u64);
        header.set_cksum();
        builder.append(&header, body.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn names_and_links_that_lead_out_are_refused() {
    use EntryType::{Link, Regular, Symlink};
    let lab = Lab::new();
    let host = lab.host("penne", "");
    let outside = lab.at("escaped");
    let good = agent_with([
        ("d/file", Regular, "x"),
        ("d/link", Symlink, "../agent.code"),
        ("hard", Link, "d/file"),
    ]);
    host.feed("run", good).ok().prints("ran\n");
    for (entries, why) in [
        (vec![("../escaped", Regular, "x")], "has a .. in it"),
        (vec![(&*outside, Regular, "x")], "is absolute"),
        (vec![("link", Symlink, &*outside)], "may point out"),
        (vec![("d/link", Symlink, "../..")], "may point out"),
        (vec![("here", Symlink, "."), ("link", Symlink, "here/..")], "may point out"),
        (vec![("hard", Link, "/etc/passwd")], "points out"),
    ] {
        let archive = agent_with(entries);
        lab.command("dago-run").arg("-").feed(&archive).refuses(why).prints("");
        host.feed("run", &archive).refuses(why).prints("");
    }
    assert!(!lab.path("escaped").exists() && host.spool("incoming").is_empty());
}

#[test]
fn compression_hides_no_size() {
    let lab = Lab::new();
    lab.agent("a", "echo ran");
    lab.bash(
        "truncate -s 20M a/zeros; tar -czf a.tgz a; tar --zstd -cf a.tzst a; tar -cSf sparse.tar a",
    )
    .ok();
    for archive in ["a.tgz", "a.tzst", "sparse.tar"] {
        lab.dago_run(&[archive, "--storage", "30M"]).ok();
        lab.dago_run(&[archive, "--storage", "10M"]).refuses("storage limit of 10MiB");
    }
}

#[test]
fn a_cut_archive_never_runs() {
    let lab = Lab::new();
    let host = lab.host("penne", "");
    let whole = agent_with([("file", EntryType::Regular, "text")]);
    // In a file, and just before the end marker.
    for length in [1538, 2048] {
        host.feed("run", &whole[..length]).refuses("cut short").prints("");
    }
    let zipped = lab.command("gzip").feed(&whole).ok().bytes;
    host.feed("run", &zipped[..zipped.len() - 4]).exits(125).prints("");
    host.feed("run", zipped).ok().prints("ran\n");
}

#[test]
fn an_agent_can_not_send_on_what_it_could_not_have_brought() {
    let lab = Lab::new();
    let (a, _b) = (lab.host("a", ""), lab.host("b", ""));
    let links = "[ $DAGO_HOP = 0 ] && { ln -s /etc/passwd out; ln -s agent.code in; go b; }; ls";
    a.feed("run", lab.agent("links", links))
        .ok()
        .prints("agent.code\nin\n")
        .says("left behind out");
    let sparse = "truncate -s 1T sparse; go b; rm sparse; echo stayed on $DAGO_HOST";
    a.feed("run", lab.agent("sparse", sparse)).ok().prints("stayed on a\n").says("can't travel");
}
