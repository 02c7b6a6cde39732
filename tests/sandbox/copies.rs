//! `dago sandbox cp`.

use dago_tests::{Lab, Run};

use crate::Place;

every_way!(a_tree_goes_in_and_comes_out_as_it_was, each_error_names_its_cause, a_dash_is_a_tar);

const TREE: &str = r#"mkdir -p tree/{empty,shut,a/b}; cd tree
    head -c 5M /dev/urandom >a/b/large; : >nothing; ln a/b/large twin; ln -s a/b/large link; ln -s none dangling
    echo x >$'new\nline \xff\xfe'; echo x >-dash; echo x >shut/in; echo x >script
    chmod 751 script; chmod 400 nothing; chmod 500 shut; chmod 1777 empty
    touch -h -d '2001-02-03 04:05:06.123456789' link script empty a .; touch -d 1960-01-01 nothing"#;
const DESCRIBE: &str = r"find . -printf '%y %m %T@ %l %p\n' -type f -printf '%n %p\n' -exec cksum {} \; | LC_ALL=C sort | cat -v";

fn a_tree_goes_in_and_comes_out_as_it_was(place: &Place) {
    let (lab, w) = (place.lab, place.create(""));
    let original = lab.bash(&format!("{TREE}; {DESCRIBE}")).ok().stdout;
    w.cp("tree :").ok();
    w.exec("--cwd tree", DESCRIBE).ok().prints(&original);
    w.cp(":tree back").ok();
    lab.bash(&format!("cd back; {DESCRIBE}; chmod u+w shut ../tree/shut")).ok().prints(&original);
}

fn each_error_names_its_cause(place: &Place) {
    let (lab, w) = (place.lab, place.create("--name w"));
    let make = "mkdir -p folder/file part; touch file secret part/{open,shut}; chmod 0 secret part/shut; mkfifo fifo";
    lab.bash(make).ok();
    w.exec("", make).ok();
    for (words, cause) in [
        (":absent x", "w:absent is not there"),
        ("absent :x", "absent is not there"),
        (":file absent/x", "the folder for absent/x is not there"),
        ("file :absent/x", "the folder for w:absent/x is not there"),
        (":file folder", "folder/file is a folder"),
        ("file :folder", "w:folder/file is a folder"),
        (":folder file", "file is not a folder"),
        ("folder :file", "w:file is not a folder"),
        (":secret x", "w:secret is out of reach: no permission"),
        ("secret :x", "secret is out of reach: no permission"),
        ("file :/usr", "w:/usr/file is out of reach: no permission"),
        (":file /usr", "/usr is out of reach: no permission"),
        (":part x", "w:part/shut is out of reach"),
        (":fifo y", "w:fifo is a FIFO"),
        ("fifo :y", "fifo is a FIFO"),
        (":/dev/zero y", "or a device"),
        (":file fifo", "no permission"),
    ] {
        w.cp(words).exits(125).says(cause);
    }
    lab.bash("ls -A x; ls -d .dago* y; true").ok().prints("open\n");
}

fn a_dash_is_a_tar(place: &Place) {
    let (lab, w) = (place.lab, place.create("--name w"));
    let original = lab
        .bash(&format!("{TREE}; touch nothing; chmod 700 shut; chmod -t empty; {DESCRIBE}"))
        .ok()
        .stdout;
    lab.bash("tar -cz --format=pax tree | dago sandbox cp - w:/tmp").ok();
    w.exec("--cwd /tmp/tree", DESCRIBE).ok().prints(&original);
    let out = format!(
        "mkdir back; dago sandbox cp w:/tmp/tree - | tar -xpC back; cd back/tree; {DESCRIBE}"
    );
    lab.bash(&out).ok().prints(&original);
    lab.bash("echo no tar | dago sandbox cp - w:").exits(125);
    lab.bash("dago sandbox cp w:absent -").exits(125).says("is not there").prints("");
}

#[test]
fn a_copy_goes_where_docker_would_put_it() {
    let lab = Lab::new();
    let w = lab.sandbox("");
    let make = "mkdir -p from/in there; echo 1 >from/in/f; echo old >there/f; ln -s from alias";
    lab.bash(make).ok();
    w.exec("", make).ok();
    for (from, to) in [
        ("from", "new"),
        ("from/", "there"),
        ("from/in/.", "there"),
        ("from/in/f", "g"),
        ("alias", "followed"),
    ] {
        w.cp(&format!("{from} :{to}")).ok();
        w.cp(&format!(":{from} {to}")).ok();
    }
    let (look, found) = ("cat new/in/f there/from/in/f there/f g followed/in/f", "1\n".repeat(5));
    lab.bash(look).ok().prints(&found);
    w.exec("", look).ok().prints(&found);
    w.cp("g h").exits(125).says("NAME:PATH");
}

#[test]
fn nothing_planted_makes_a_copy_write_elsewhere_or_wait() {
    let lab = Lab::new();
    let (w, outside) = (lab.sandbox(""), lab.at("outside"));
    lab.write("outside/file", "kept");
    let plant = format!(
        "mkdir out; cd out; ln -s {outside} door; ln -s ../outside/file up; mkfifo fifo; touch s; chmod 6755 s"
    );
    w.exec("", &plant).ok();
    w.cp(":out .").ok().says("left out 2 links").says("left out 1 special file (fifo)");
    lab.bash("cd out; stat -c '%a %n' *").ok().prints("755 s\n");

    // Once the links are there, a later copy does not follow them.
    w.cp("--allow-links :out .").ok();
    lab.bash("test -L out/door; ln outside/file out/twin").ok();
    w.exec("--cwd out", "rm door up; mkdir door; echo evil | tee door/file up twin").ok();
    w.cp(":out .").exits(125).says("out/door is not a folder");
    lab.bash("cat outside/* out/{up,twin}").ok().prints("keptevil\nevil\n");

    w.exec("", "truncate -s 1G sparse; chmod 777 out; rm -r out/*").ok();
    w.cp(":sparse .").exits(125).says("sparse and larger");
    lab.bash("chmod 700 out").ok();
    w.cp(":out .").ok();
    lab.bash("stat -c %a out; ls sparse").prints("700\n");
}

#[test]
fn a_repositorys_hooks_are_treated_as_by_out() {
    let lab = Lab::new();
    lab.bash(
        "git init -q project; cd project; git config core.hooksPath tools/hooks; echo 1 >file",
    )
    .ok();
    let w = lab.sandbox("--in project");
    w.cp(":project .").ok().never_says("--allow-hooks");
    let change = "echo 2 >file; git add file; git config core.fsmonitor evil
                  mkdir -p tools/hooks; echo evil | tee {.git,tools}/hooks/pre-commit";
    w.exec("--cwd project", change).ok();
    for words in [
        ":project .",
        ":project/. project",
        ":project/.git/hooks/pre-commit project/.git/hooks",
        ":project/tools project",
    ] {
        w.cp(words).ok().says("--allow-hooks");
        lab.bash("grep -rl evil project; true").ok().prints("");
    }
    lab.bash("cd project; git status --short").ok().prints("A  file\n");
    w.cp(":project fresh").ok().says("wrote a new repository");
    w.cp("--allow-hooks :project .").ok();
    assert_eq!(lab.read("project/tools/hooks/pre-commit"), "evil\n");
}

#[test]
fn commits_that_an_old_branch_file_hides_are_told_of() {
    let lab = Lab::new();
    let commit = "git -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m";
    lab.bash(&format!("git init -qb main p; cd p; {commit} one; git tag same")).ok();
    let w = lab.sandbox("--in p");
    w.exec("--cwd p", "git gc -q").ok();
    w.cp(":p .").ok().never_says("packed-refs");
    w.exec("--cwd p", &format!("{commit} two; git gc -q")).ok();
    w.cp(":p .").ok().says("other commits than 1 file (p/.git/refs/heads/main)");
    w.cp(":p new").ok();
    lab.bash("cd p; git pull -q ../new main; git log --format=%s").ok().prints("two\none\n");
}

#[test]
fn a_folder_in_the_way_of_one_file_keeps_no_other_from_going_in() {
    let lab = Lab::new();
    let w = lab.sandbox("");
    w.exec("", "mkdir -p p/5; echo old >p/9").ok();
    lab.bash("mkdir p; echo new | tee p/{1..9}").ok();
    w.cp("p :").exits(125).says("p/5 is a folder; remove what is in the way");
    w.exec("", "cat p/{1..4} p/{6..9}").ok().prints(&"new\n".repeat(8));
}

#[test]
fn a_virtual_environment_works_where_it_lands() {
    let lab = Lab::new();
    lab.bash("/usr/bin/python3 -m venv --without-pip venv").ok();
    let w = lab.sandbox("--in venv");
    w.cp("venv :/tmp/other").ok();
    let look = "for at in venv /tmp/other; do . $at/bin/activate; echo $VIRTUAL_ENV; done";
    w.exec("", look).ok().prints("/home/agent/venv\n/tmp/other\n");
}

#[test]
fn progress_shows_on_a_terminal_only() {
    let lab = Lab::new();
    let w = lab.sandbox("--name w");
    lab.write("large", vec![1; 40 << 20]);
    for words in ["large w:", "w:large back"] {
        let in_terminal = format!("import pty; pty.spawn('dago sandbox cp {words}'.split())");
        lab.command("/usr/bin/python3").args(["-c", &in_terminal]).run().ok().says("of 40.0MiB (");
    }
    assert_eq!(w.cp("large :").ok().stderr, "");
}

#[test]
fn a_copy_that_fails_leaves_the_file_that_was_there() {
    let lab = Lab::new();
    let w = lab.sandbox("--storage 4M");
    lab.bash("echo precious >keep; head -c 8M /dev/zero >large; mkdir shut; touch shut/in; chmod 555 shut").ok();
    // It says that it has 4096 bytes.
    w.cp(":/sys/devices/system/cpu/possible keep").exits(125).says("got shorter");
    w.cp("keep :").ok();
    w.cp("large :keep").exits(125).says("does not fit");
    w.exec("", "cat keep; ls -A").ok().prints("precious\nkeep\n");
    w.cp("shut :").ok();
    w.cp("shut :").ok();
    lab.bash("chmod 755 shut").ok();
}
