//! What `--in` and `--out` leave out, and how much `--in` takes.

use dago_tests::Lab;

use crate::{run, sh};

#[test]
fn what_git_ignores_or_a_pattern_names_stays_behind() {
    let lab = Lab::new();
    let make = "git init -q p; cd p; mkdir -p build src/build docs; printf '/build/\n*.o\n' >.gitignore
                touch build/x src/{a.c,a.o,kept.o,build/y} docs/z notes.txt; git add -f src/kept.o; mkfifo build/fifo
                git init -q vendor; echo '*' >vendor/.gitignore; touch vendor/a.so";
    sh(&lab, make);
    let (options, look) = (
        "--in p --gitignore --exclude .git --exclude docs/ --exclude /*.txt",
        "find p -type f | sort",
    );
    let wanted = "p/.gitignore\np/src/a.c\np/src/build/y\np/src/kept.o\n";
    run(&lab, options, look).ok().prints(wanted);
    let w = lab.sandbox(options);
    w.exec("", look).ok().prints(wanted);
    w.cp("--gitignore p/src :").ok();
    w.exec("", "ls src").ok().prints("a.c\nbuild\nkept.o\n");
    run(&lab, &format!("{options} --out . --mirror"), "rm -r p/src").ok();
    assert_eq!(sh(&lab, "ls p/src p/docs | xargs"), "p/docs: z p/src: a.o");
    let named = "--in p/notes.txt --in p/docs --exclude p/notes.txt --exclude p/docs/z";
    run(&lab, named, "find . -mindepth 1").ok().prints("./docs\n").says("left out p/notes.txt");
    lab.sandbox(named).exec("", "find . -mindepth 1").ok().prints("./docs\n");
    lab.write("plain/file", "");
    run(&lab, "--in plain --gitignore", "true").refuses("needs a git repository");
}

#[test]
fn out_leaves_caches_out_unless_they_went_in_or_are_asked_for() {
    let lab = Lab::new();
    let work = "mkdir -p .cache/pip .npm p/__pycache__; touch .cache/pip/a .npm/b p/__pycache__/c.pyc p/result";
    let files = |folder| sh(&lab, &format!("cd {folder}; find . -type f | sort | xargs"));
    run(&lab, "--out a", work).ok().says("left out 3 caches (.cache, .npm, p/__pycache__)");
    assert_eq!(files("a"), "./p/result");
    run(&lab, "--out b --keep-caches", work).ok();
    run(&lab, "--in b/.npm --out c", work).ok();
    assert_eq!([files("b").split(' ').count(), files("c").split(' ').count()], [4, 2]);
    run(&lab, "--out d", "touch .cache").ok();
    assert_eq!(files("d"), "./.cache");
}

#[test]
fn a_repository_of_a_gigabyte_and_100_000_files_goes_in_under_disk() {
    let lab = Lab::new();
    sh(
        &lab,
        "mkdir repository; cd repository; for i in {1..100}; do mkdir $i; head -c 10000000 /dev/zero | split -a 3 -b 10000 - $i/; done",
    );
    let count = "find repository -type f | wc -l; echo changed >repository/7/aaa";
    run(&lab, "--in repository", count).refuses("storage");
    run(&lab, "--in repository --disk 2G --memory 128M --out out", count).ok().prints("100000\n");
    assert_eq!(sh(&lab, "find out -type f"), "out/repository/7/aaa");
}
