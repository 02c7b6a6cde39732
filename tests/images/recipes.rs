//! `dago image build`.

use dago_tests::Lab;

use crate::fixtures::*;

#[test]
fn an_agent_runs_in_minimal_which_has_utilities_and_no_more() {
    let lab = Lab::new();
    lab.dago(&["image", "build", "minimal"]).ok();
    let code = "#!/bin/bash\nword=é; seq 3 | gzip | zcat | awk '{n += $1} END {print n}' | result
                result ${#word} $DAGO_IMAGE $(type -P perl python3 gcc curl)";
    lab.agent("agent", code);
    lab.dago_run(&["--image", "minimal", "agent.tar"]).ok().prints("6\n1 minimal\n");
    lab.dago_run(&["agent.tar"]).ok().says("/perl");
    // 126 and 127 are the statuses of a program that can't start.
    let each = "for p in /usr/bin/*; do $p --version </dev/null &>/dev/null; (($? < 126)) || echo $p; done";
    lab.jail(&["--image", "minimal"], each).prints("");
}

#[test]
fn the_python_image_has_the_standard_library() {
    let lab = Lab::new();
    lab.dago(&["image", "build", "python"]).ok();
    let program = "
import bz2, ctypes, datetime, decimal, lzma, multiprocessing, sqlite3, ssl, subprocess, zoneinfo
print(multiprocessing.Pool(2).map(abs, [-1]), sqlite3.connect('db').execute('select 2').fetchone())
print(datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo('Asia/Tokyo')).utcoffset())
print(len(ssl.create_default_context().get_ca_certs()) > 0, subprocess.getoutput('echo a | tr a b'))";
    lab.python(&["--image", "python"], program).ok().prints("[1] (2,)\n9:00:00\nTrue b\n");
    inside(&lab, "python", "cat /etc/os-release").prints(&lab.bash("cat /etc/os-release").stdout);
    lab.python(&["--image", "python"], "import numpy").fails();
}

#[test]
fn a_recipe_of_ones_own_brings_libraries_interpreters_files_and_variables() {
    let lab = Lab::new();
    lab.write(
        "tool/ask",
        "#!/usr/bin/env bash\nsqlite3 :memory: \"select $N\"; cd ${0%/*}; echo *",
    );
    sh(&lab, "chmod +x tool/ask; touch tool/{kept,private}; chmod 600 tool/private");
    let (tool, ask) = (lab.at("tool"), "/opt/ask");
    let recipe = format!("programs = ['sqlite3', '{tool}/ask']\nfiles = ['{tool}', '{ask}?']\n");
    lab.write("db.toml", &recipe);
    lab.dago(&["image", "build", "db.toml"]).refuses("not every user may read");
    lab.write("db.toml", recipe + "exclude = ['*/private']\nenv = { N = '6 * 7' }");
    lab.dago(&["image", "build", "db.toml"]).ok();
    // The jail's own /tmp hides the image's, where the lab's folder is.
    sh(&lab, &format!("cd {}; mv .{tool} tool", files_of(&lab, "db")));
    lab.dago_run(&["--image", "db", "--", "/tool/ask"]).ok().prints("42\nask kept\n");
}

#[test]
fn a_mistake_in_a_recipe_is_named() {
    let lab = Lab::new();
    sh(
        &lab,
        "echo 'int f() {}' | gcc -shared -xc - -o libgone.so
         echo 'int f(); int main() { f(); }' | gcc -xc - -o orphan -L. -lgone",
    );
    for (recipe, words) in [
        ("programms = []", "unknown field `programms`"),
        ("programs = ['no-such-tool']", "no program no-such-tool"),
        ("files = ['/no/such/*']", "nothing matches /no/such/*"),
        ("extends = 'bad.toml'", "takes a shipped recipe"),
        (&format!("programs = ['{}']", lab.at("orphan")), "orphan needs libgone.so"),
    ] {
        lab.write("bad.toml", recipe);
        lab.dago(&["image", "build", "bad.toml"]).refuses(words);
    }
    lab.dago(&["image", "build", "maximal"]).refuses("neither a shipped recipe");
    assert_eq!(stored(&lab), "");
}

#[test]
fn a_file_behind_a_closed_folder_is_not_copied() {
    let lab = Lab::new();
    sh(
        &lab,
        "umask 022; mkdir -p closed/inner open; echo secret >closed/inner/key; ln -s ../closed/inner/key open; chmod 700 closed",
    );
    for path in ["open", "closed/inner/key"] {
        lab.write("own.toml", format!("files = ['{}']", lab.at(path)));
        lab.dago(&["image", "build", "own.toml"])
            .refuses(&format!("not every user may enter {},", lab.at("closed")));
    }
    sh(&lab, "chmod 711 closed");
    lab.dago(&["image", "build", "own.toml"]).ok();
}
