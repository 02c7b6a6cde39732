//! `--in`, `--out`, `--mirror` and `--save`, by each way that files come back.

use dago_tests::{Host, Lab, Ran, Run};

/// Each is a shell function `run OPTIONS -- COMMAND`. `$OUT` has the options for the results.
const LOCAL: &str = r#"dago-run $OUT "$@""#;
const SEND: &str = r#"dago send a $OUT "$@""#;
const WAIT: &str = r#"dago wait $(dago send --detach a "$@") $OUT"#;
const FETCH: &str = r#"id=$(dago send --detach a "$@"); dago wait $id; dago fetch $id $OUT"#;
const BOOTSTRAP: &str = r#"dago send --bootstrap login $OUT "$@""#;

/// A lab in which scripts have `run`, by one way.
pub struct Way<'a>(pub &'a Lab, &'static str);

impl Way<'_> {
    #[track_caller]
    pub fn bash(&self, out: &str, script: &str) -> Ran {
        self.0.bash(&format!("set -e; OUT='{out}'; run() {{ {}; }}; {script}", self.1))
    }
}

fn host_for<'a>(lab: &'a Lab, way: &str) -> Option<Host<'a>> {
    let login = format!("ForceCommand none\nSetEnv HOME={}", lab.folder("account").display());
    match way {
        LOCAL => None,
        BOOTSTRAP => Some(lab.build_host("login").sshd(&login).start()),
        _ => Some(lab.host("a", "")),
    }
}

pub fn by_every_way(test: impl Fn(Way)) {
    for way in [LOCAL, SEND, WAIT, FETCH, BOOTSTRAP] {
        let lab = Lab::new();
        let _host = host_for(&lab, way);
        test(Way(&lab, way));
    }
}

/// Types, modes, times and targets.
fn listing(folder: &str) -> String {
    format!("(cd {folder}; find . -mindepth 1 -printf '%p %y %m %T@ %l\\n' | sort)")
}

#[test]
fn make_sees_each_of_five_quick_edits() {
    by_every_way(|way| {
        way.0.write("m/Makefile", "out: in\n\tcp in out\n");
        let rounds = "for i in 1 2 3 4 5; do
            echo $i >m/in; run --in m/. -- make -s; cat m/out; done; make -qC m -s";
        way.bash("--out m", rounds).ok().prints("1\n2\n3\n4\n5\n");
    });
}

#[test]
fn times_go_in_and_come_out_to_the_nanosecond() {
    by_every_way(|way| {
        let script = "mkdir -p w/d; touch -d @-1.25 w/d/old; touch -d @5000000000.000000001 w/d/far w/touched
            touch -d @7.123456789 w/d
            run --in w/. -- sh -c 'stat -c %.9Y d/* d; mkdir e; touch -d @8.000000008 e/new e touched'
            stat -c %.9Y w/e/new w/e w/touched";
        let times = "5000000000.000000001\n-1.250000000\n7.123456789\n";
        way.bash("--out w", script).ok().prints(&(times.to_owned() + &"8.000000008\n".repeat(3)));
    });
}

const CHANGES: &str =
    "mkdir -p w/d/deep w/same; echo 1 | tee w/gone w/d/deep/f w/file w/same/f w/edited >/dev/null
    ln -s gone w/link
    run --in w/. -- sh -c 'rm -r gone d file; mkdir file empty; echo 2 >file/f; echo 2 >>edited
        ln -sf edited link; chmod 700 same; mkfifo fifo";

#[test]
fn out_names_what_it_leaves_out_and_a_file_may_become_a_folder() {
    by_every_way(|way| {
        let ran = way.bash("--out w", &format!("{CHANGES}'; cat w/file/f w/edited w/gone"));
        let ran = ran.ok().prints("2\n1\n2\n1\n").says("5 deletions (d, d/deep, d/deep/f, …)");
        ran.says("1 link (link), 1 empty folder (empty); --mirror").says("special file (fifo)");
    });
}

#[test]
fn a_mirror_is_the_tree_that_the_run_left() {
    by_every_way(|way| {
        let inside = listing(".").replace('\'', "\"");
        let script = format!("{CHANGES}; rm fifo; echo 3 >d; {inside}' >inside; {}", listing("w"));
        let outside = way.bash("--out w --mirror", &script).ok().never_says("left out").stdout;
        assert_eq!(outside, way.0.read("inside"));
        assert!(outside.contains("./empty d") && !outside.contains("./gone"), "{outside}");

        let copy = format!("run --in w/. -- true; {}", listing("copy"));
        way.bash("--out copy --mirror", &copy).ok().prints(&outside);
    });
}

#[test]
fn a_commands_saved_archive_is_its_whole_home() {
    by_every_way(|way| {
        let script =
            format!("{CHANGES}; ln -s /etc/passwd out'; tar -tf end.tar; tar -xOf end.tar same/f");
        let ran = way.bash("--save end.tar", &script).ok().says("out of the home (out)");
        ran.prints("edited\nempty\nfile\nfile/f\nlink\nsame\nsame/f\n1\n").never_says("tar:");
    });
}

#[test]
fn each_host_and_plain_ssh_get_the_whole_home_too() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    lab.write("hosts.txt", "a\n");
    lab.write("w/same", "");
    let send = "dago send --each hosts.txt --in w --out out";
    lab.bash(&format!("{send} -- ln -s same w/link")).ok().says("out/a: --out left out 1 link");
    let id =
        lab.bash(&format!("{send} --mirror --json -- ln -s same w/link")).json()[0]["id"].clone();
    lab.bash("cd out/a/files; find * -printf '%p %y\\n' | sort")
        .prints("w d\nw/link l\nw/same f\n");
    let archive = host.ssh(&format!("fetch {}", id.as_str().unwrap())).ok().bytes;
    lab.command("tar").arg("-t").feed(archive).prints("w\nw/link\nw/same\n");
}

#[test]
fn an_agents_deletions_and_hard_links_are_mirrored_also_after_a_hop() {
    let lab = Lab::new();
    let _hosts = (lab.host("a", ""), lab.host("b", ""));
    lab.write("tour/agent.toml", "state = ['w']");
    lab.agent(
        "tour",
        "[ $DAGO_HOP = 1 ] || { rm w/f; echo x >w/g; ln w/g w/h; [ -z $to ] || go b; }",
    );
    for (way, option) in [(LOCAL, ""), (WAIT, ""), (SEND, "--set to=b")] {
        let script =
            format!("rm -rf w; mkdir w; echo >w/f; run --in w {option} tour; stat -c '%n %h' w/*");
        Way(&lab, way)
            .bash("--out . --mirror", &script)
            .ok()
            .says("w/g 2\nw/h 2\n")
            .never_says("w/f");
    }
    let moved =
        Way(&lab, WAIT).bash("--out . --mirror", "rm w/*; echo >w/f; run --in w --set to=b tour");
    moved.refuses("let `dago send` itself wait");
    lab.bash("ls w").prints("f\ng\nh\n");
}

#[test]
fn a_mirror_removes_only_what_went_in_and_undoes_no_edit() {
    let lab = Lab::new();
    lab.bash("mkdir -p w/d elsewhere; echo 1 | tee w/{d/f,other,same} elsewhere/f; mkdir w/e; echo 1 >w/e/f
              cp -r w out; echo mine | tee out/{d/mine,other,same}; rm -r out/e; ln -s ../elsewhere out/e").ok();
    let ran = lab.jail(&["--in", "w/.", "--out", "out", "--mirror"], "rm -r d e other");
    ran.ok().says("--mirror kept 2 paths (e, other)");
    lab.bash("find out elsewhere ! -type d | sort; cat out/same")
        .prints("elsewhere/f\nout/d/mine\nout/e\nout/other\nout/same\nmine\n");
}

#[test]
fn no_link_that_comes_back_leads_out_of_the_folder() {
    let lab = Lab::new();
    lab.write("precious/file", "mine");
    lab.bash("mkdir out; ln -s ../precious out/mine").ok();
    let script = format!(
        "ln -s {} absolute; ln -s ../precious up; ln -s . here; ln -s here/mine/file through
         ln -s /usr/bin folder; ln -s loop loop; ln -s here/new inside; ln -s /usr/bin/env program",
        lab.at("precious/file")
    );
    lab.jail(&["--out", "out", "--mirror"], &script).ok().says("5 links that would lead out");
    lab.bash("ls out").prints("here\ninside\nmine\nprogram\n");
    let later = "mkdir here mine; echo theirs | tee here/file mine/file inside other";
    lab.jail(&["--out", "out", "--mirror"], later).refuses("is not a folder; remove it");
    lab.bash("cat precious/* out/inside out/other; ls out")
        .prints("minetheirs\ntheirs\nhere\ninside\nmine\nother\nprogram\n");
}

#[test]
fn a_folder_in_the_way_of_a_file_costs_no_other_file() {
    let lab = Lab::new();
    lab.write("w/d/f", "");
    let ran = lab.jail(&["--in", "w/.", "--out", "w"], "rm -r d; touch a d z");
    ran.refuses("can't write w/d: a folder with files is there; remove it, or --mirror");
    lab.bash("ls -A w w/d").prints("w:\na\nd\nz\n\nw/d:\nf\n");
}

#[test]
fn a_path_beyond_the_bounds_is_left_out_alone() {
    by_every_way(|way| {
        let script = "echo >kept; run --in kept -- bash -c 'rm kept; echo 1 >b; echo 2 >z
            mkdir -p $(printf d/%.0s {1..70}) $(printf %0250d/ {1..5}); ln -s $(printf %02000d) link'";
        way.bash("--out .", script).ok().says("3 paths beyond an archive's bounds");
        way.0.bash("cat b z").prints("1\n2\n");
        way.bash("--out . --mirror", script).refuses("removed none");
        assert!(way.0.path("kept").exists());
    });
}

#[test]
fn an_agent_moves_on_without_a_path_that_is_too_deep() {
    let lab = Lab::new();
    let (a, _b) = (lab.host("a", ""), lab.host("b", ""));
    let code = "[ $DAGO_HOP = 1 ] || { mkdir -p $(printf d/%.0s {1..65}); echo hi >z; go b; }; echo $(<z) $DAGO_HOST";
    a.feed("run", lab.agent("deep", code)).ok().prints("hi b\n").says("1024 bytes and 64 levels");
}

#[test]
fn what_is_accepted_fits_in_the_jail() {
    let lab = Lab::new();
    lab.agent("full", "echo ran");
    lab.write("full/filler", vec![1; (1 << 20) - 4096]);
    lab.dago_run(&["--storage", "1M", "full"]).ok().prints("ran\n");
    lab.dago_run(&["--storage", "1020K", "full"]).refuses("raise `storage`");

    lab.agent("data", "echo ${#text}");
    lab.write("data/agent.data", format!("text={}\n", "x".repeat(700_000)));
    lab.dago_run(&["--storage", "1M", "data"]).refuses("agent.data counts twice");
    lab.dago_run(&["--storage", "1400K", "data"]).ok().prints("700000\n");

    lab.bash("truncate -s 20M large").ok();
    lab.jail(&["--in", "large", "--memory", "16M"], "true").refuses("raise `memory`");
}

#[test]
fn a_virtual_environment_works_inside_and_stays_as_it_was() {
    by_every_way(|way| {
        let script = r#"/usr/bin/python3 -m venv --without-pip venv
            echo 'import sys; print(sys.prefix)' >$(echo venv/lib/*/site-packages)/where.py
            printf '#!%s\nimport where\n' "$PWD/venv/bin/python3" >venv/bin/tool; chmod +x venv/bin/tool
            cp -a venv before
            run --in venv -- bash -c 'venv/bin/python -m where; venv/bin/tool; . venv/bin/activate; python -m where'
            diff -r --no-dereference -x __pycache__ before out/venv; out/venv/bin/python -c 'print(7)'"#;
        let prefixes = "/home/agent/venv\n".repeat(3);
        way.bash("--out out --mirror", script).ok().prints(&(prefixes + "7\n"));
    });
}

#[test]
fn a_link_that_was_brought_in_travels_with_its_agent() {
    let lab = Lab::new();
    let _hosts = (lab.host("a", ""), lab.host("b", ""));
    lab.agent("tour", "[ $DAGO_HOP = 1 ] || go b; tools/say $DAGO_HOST");
    lab.bash("mkdir tools; ln -s /usr/bin/echo tools/say; touch tools/.DS_Store").ok();
    lab.dago(&["send", "-q", "a", "tour", "--in", "tools"]).ok().prints("b\n");
    lab.bash("mv tools tour; dago pack tour").refuses("bring the link with --in");
}
