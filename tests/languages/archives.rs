//! Archives from the real tools.

use dago_tests::{Lab, Run};

use crate::sh;

/// Makes the folder `agent`, whose code lists all that it finds.
const TREE: &str = r#"mkdir agent; cd agent
long=$(printf 'long-%.0s' {1..24})
mkdir -p empty "données/$long/$long/$long"
echo deep >"données/$long/$long/$long/日本語 $long.txt"
echo newline >$'é\nb'
echo shared >one; ln one two
ln -s one near; ln -s "données/$long/$long" far; ln -s ../one données/up
printf '#!/bin/sh\n' >tool; chmod 755 tool
truncate -s 1M holes; echo middle >>holes; truncate -s 2M holes
echo n=7 >agent.data
cat >agent.code <<'END'
echo "n=$n"
find . -mindepth 1 ! -name agent.code -printf '%p %y %m %n %l\n' | sort
find . -type f -printf '%p %Ts\n' -exec cksum {} \; | sort
END
find . -exec touch -h -d @1000000000.25 {} +"#;

/// The lab, and what the agent prints when the folder itself is its home.
fn lab_with_tree() -> (Lab, String) {
    let lab = Lab::new();
    sh(&lab, &format!("umask 022; {TREE}"));
    let wanted = sh(&lab, "cd agent; n=7 bash agent.code").stdout;
    (lab, wanted)
}

/// Folders' link counts differ among file systems.
fn comparable(listing: &str) -> Vec<&str> {
    listing.lines().map(|line| line.split_once(" d 755").map_or(line, |(name, _)| name)).collect()
}

#[track_caller]
fn all_give_the_tree(recipes: &[&str]) {
    let (lab, wanted) = lab_with_tree();
    for recipe in recipes {
        sh(&lab, &format!("rm -f out; {recipe}"));
        let ran = lab.dago_run(&["out"]);
        assert_eq!(comparable(&ran.stdout), comparable(&wanted), "{recipe}: {}", ran.stderr);
    }
}

#[test]
fn gnu_tar_in_its_formats() {
    all_give_the_tree(&[
        "tar -cf out -C agent .",
        "cd agent; tar -cf ../out *",
        "tar -cf out --format=oldgnu -C agent .",
        "tar -cf out --format=pax -C agent .",
        "tar -Scf out -C agent .",
        "tar -Scf out --format=pax -C agent .",
        "tar -V label -czf out -C agent .",
        "tar -g snapshot -cf out -C agent .",
        "tar -b 2048 -cf out -C agent .",
        "cd agent; find . -depth -print0 | tar --null --no-recursion -T - -cf ../out",
    ]);
}

#[test]
fn bsdtar_in_its_formats() {
    all_give_the_tree(&[
        "bsdtar -cf out -C agent .",
        "bsdtar -cf out --format=pax agent",
        "bsdtar -cf out --format=gnutar -C agent .",
        "bsdtar -czf - -C agent . >out",
        "bsdtar -cf - --zstd -C agent . >out",
        "LC_ALL=C bsdtar -cf out -C agent .",
    ]);
}

#[test]
fn pythons_tarfile_in_its_formats() {
    all_give_the_tree(&[
        r#"python3 -c 'import tarfile
with tarfile.open("out", "w") as tar: tar.add("agent", "")'"#,
        r#"python3 -c 'import tarfile
with tarfile.open("out", "w:gz", format=tarfile.GNU_FORMAT) as tar: tar.add("agent")'"#,
        r#"python3 -c 'import shutil; shutil.move(shutil.make_archive("x", "gztar", "agent"), "out")'"#,
    ]);
}

#[test]
fn a_tar_like_that_of_macos() {
    all_give_the_tree(&[r#"python3 -c 'import io, os, tarfile
with tarfile.open("out", "w:gz") as tar:
    def add(name, body):
        info = tarfile.TarInfo(name); info.size = len(body); tar.addfile(info, io.BytesIO(body))
    def as_on_macos(info):
        folder, name = os.path.split(info.name)
        add(os.path.join(folder, "._" + name), b"\0\5\26\7\0\2\0\0Mac OS X")
        info.pax_headers = {"LIBARCHIVE.xattr.com.apple.provenance": "AQIA", "SCHILY.fflags": "hidden",
            "SCHILY.xattr.com.apple.provenance": "\1\0\n\n\udcff\n12 path=bad\n"}
        return info
    tar.add("agent", filter=as_on_macos); add("agent/.DS_Store", b"Bud1")'"#]);
}

#[test]
fn folders_around_the_agent_fall_away() {
    all_give_the_tree(&[
        "tar -cf out agent",
        "tar -cf out ./agent/",
        "mkdir -p __MACOSX/agent; touch __MACOSX/agent/._one; tar -cf out __MACOSX agent",
        "tar -cf out \"$PWD/agent\"",
        "mkdir -p far/away; cp -a agent far/away; tar -cf out -C far .",
    ]);
}

#[test]
fn gzip_and_zstd_in_their_forms() {
    all_give_the_tree(&[
        "tar -czf out agent",
        "tar --zstd -cf out agent",
        "tar -c agent | zstd -19 >out",
        "tar -c agent | pzstd -q >out",
        "tar -c agent | split -b 1M --filter gzip >out",
        "tar -c agent | split -b 1M --filter zstd >out",
    ]);
}

#[test]
fn git_archive_gives_what_git_keeps() {
    let (lab, _) = lab_with_tree();
    sh(&lab, "cd agent; git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a");
    let archive = "git -C agent -c tar.umask=022 archive HEAD";
    let extract = format!("mkdir plain; {archive} | tar -xpC plain; cd plain; n=7 bash agent.code");
    let wanted = sh(&lab, &extract).stdout;
    assert!(wanted.contains("日本語"));
    for options in ["", "--prefix=audit-1.0/ --format=tar.gz"] {
        sh(&lab, &format!("{archive} {options} >out"));
        assert_eq!(comparable(&lab.dago_run(&["out"]).ok().stdout), comparable(&wanted));
    }
}

#[test]
fn old_formats_and_entries_made_by_hand_run() {
    let lab = Lab::new();
    lab.write("a/agent.code", "cat sub/file");
    lab.write("a/sub/file", "found");
    for recipe in [
        "tar -cf out --format=v7 a",
        "tar -cf out --format=ustar a/agent.code a/sub/file",
        r#"python3 -c 'import tarfile
with tarfile.open("out", "w") as tar:
    sub = tarfile.TarInfo("sub"); sub.type = tarfile.DIRTYPE; tar.addfile(sub)
    tar.add("a/sub/file", "sub/file"); tar.add("a/agent.code", "agent.code")'"#,
    ] {
        sh(&lab, recipe);
        lab.dago_run(&["out"]).ok().prints("found");
    }
}

#[test]
fn a_host_reads_them_over_stock_ssh_and_the_tree_survives_a_hop() {
    let (lab, wanted) = lab_with_tree();
    let (first, _next) = (lab.host("first", ""), lab.host("next", ""));
    let cksum = sh(&lab, "cd agent; cksum ./agent.code").line();
    sh(
        &lab,
        "cd agent; sed -i '1i ((DAGO_HOP)) || go next || exit' agent.code; touch -r one agent.code",
    );
    let wanted = wanted.replace(&cksum, &sh(&lab, "cd agent; cksum ./agent.code").line());
    let ran = first.feed("run", sh(&lab, "bsdtar -c --zstd agent").bytes).ok();
    let sorted = |listing| std::collections::BTreeSet::from_iter(comparable(listing));
    assert_eq!(sorted(&ran.stdout), sorted(&wanted));
}

#[test]
fn code_needs_no_run_bit_and_travels_without_it() {
    let lab = Lab::new();
    lab.write("script/agent.code", "#!/bin/sh\n[ \"$1\" ] && echo ran || ./agent.code again");
    sh(
        &lab,
        "mkdir binary; echo 'int main(void) { puts(\"ran\"); }' | gcc -include stdio.h -xc - -o binary/agent.code",
    );
    for agent in ["script", "binary"] {
        sh(&lab, &format!("chmod 444 {agent}/agent.code"));
        lab.dago_run(&["--save", "saved.tar", agent]).ok().prints("ran\n");
        sh(&lab, "tar -tvf saved.tar agent.code").says("-r--r--r--");
    }
}

#[test]
fn agent_code_may_be_a_link() {
    let lab = Lab::new();
    lab.write("a/main.sh", "echo ran\r\n");
    for link in ["ln -sf", "ln -f"] {
        sh(
            &lab,
            &format!(
                "cd a; rm -f agent.code; {link} main.sh agent.code; tar -cf ../out main.sh agent.code"
            ),
        );
        lab.dago_run(&["--save", "saved.tar", "out"]).ok().prints("ran\n");
        sh(&lab, "mkdir -p x; tar -xf saved.tar -C x; cat x/agent.code x/main.sh")
            .prints("echo ran\r\necho ran\r\n");
    }
}

#[test]
fn a_wrong_kind_of_file_is_told_what_it_is() {
    let lab = Lab::new();
    lab.agent("a", "echo ran");
    for (recipe, words) in [
        ("zip -qr - a", "this is a zip file"),
        ("bsdtar -c --format=7zip a", "this is a 7z file"),
        ("bsdtar -c --format=newc a", "this is a cpio archive"),
        ("xz <a.tar", "compressed with xz"),
        ("bzip2 -1 <a.tar", "compressed with bzip2"),
        ("bsdtar -c --lz4 a", "compressed with lz4"),
        ("bsdtar -c --lzip a", "compressed with lzip"),
        ("gzip <a.tar | gzip", "compressed twice"),
        ("gzip <a/agent.code", "this is text"),
        ("cat a.tar | zstd --long", "no --long"),
        ("head -c 1100 a.tar", "cut short"),
        ("gzip <a.tar | head -c -4", "end is broken"),
        ("gzip <a.tar; printf '\\0x'", "more follows"),
        ("zstd <a.tar | head -c -2", "broken"),
        ("cat a.tar a.tar", "send one tar"),
        ("tar -c a a.tar", "no agent.code"),
        ("tar -c a a", "stands twice"),
        ("truncate -s 1M s; tar -cS --format=pax --sparse-version=0.1 s", "--sparse-version"),
    ] {
        let file = sh(&lab, recipe).bytes;
        lab.write("wrong", &file);
        lab.dago_run(&["wrong"]).refuses(words);
        lab.command("dago-run").arg("-").feed(file).refuses(words);
    }
}

#[test]
fn the_holes_of_a_sparse_file_count_even_if_it_is_left_out() {
    let lab = Lab::new();
    lab.write("a/agent.code", ":");
    for (name, format) in [("big", "pax"), ("big", "gnu"), ("._big", "gnu")] {
        sh(
            &lab,
            &format!("truncate -s 1T a/{name}; tar -Scf out --format={format} a; rm a/{name}"),
        );
        lab.dago_run(&["out"]).refuses("storage limit");
    }
}
