//! The agent's files and commands, on one host.

use dago_tests::{Lab, Run};

#[test]
fn an_archive_a_folder_and_a_script_all_run() {
    let lab = Lab::new();
    let tar = lab.agent("a", "echo out; result one two; echo three | result; exit 42");
    for agent in ["a.tar", "a", "a/agent.code"] {
        lab.dago_run(&[agent]).exits(42).prints("out\none two\nthree\n").reports("reason", "exit");
    }
    lab.command("dago-run").arg("-").feed(tar).exits(42);
}

#[test]
fn state_is_set_at_the_start_and_saved_at_the_end() {
    let lab = Lab::new();
    lab.write("a/agent.data", "count=3\nplace=\" \"\nlist=(one 'two words') # a comment\n");
    lab.agent("a", r#"echo "$count [$place] ${list[1]}"; setdata count $((count + 1)); getdata count; ! getdata unset"#);
    lab.dago_run(&["a", "--save", "next.tar"]).ok().prints("3 [ ] two words\n4\n");
    lab.dago_run(&["next.tar"]).ok().prints("4 [ ] two words\n5\n");
    lab.dago_run(&["next.tar", "--set", "count=9"]).ok().says("10\n");
}

#[test]
fn state_is_parsed_and_never_run() {
    let lab = Lab::new();
    lab.agent(
        "a",
        r#"if [ "$v" ]; then printf %s "$v"; else setdata v '$(echo ran) `echo ran` '\'; fi"#,
    );
    lab.dago_run(&["a", "--save", "next.tar"]).ok();
    lab.dago_run(&["next.tar"]).ok().prints("$(echo ran) `echo ran` '");
    for data in ["v=$(echo ran)", "echo ran", "PATH=/tmp", "BASH_ENV=x", "LD_PRELOAD=x", "IFS=x"] {
        lab.write("a/agent.data", format!("fine=1\n{data}\n"));
        lab.dago_run(&["a"]).refuses("agent.data, line 2").prints("");
    }
}

/// An agent in Python that has stored 2,000 names, and then runs `code`.
fn after_many_names(lab: &Lab, code: &str) -> dago_tests::Ran {
    let start = "#!/usr/bin/python3\nimport os\nfrom dago import *\nrewrites, kept = 0, None\n\
        for n in range(2000, 0, -1):\n  setdata(f'n{n}', 'old')\n  \
        if not kept or not os.fstat(kept.fileno()).st_nlink: rewrites, kept = rewrites + 1, open('agent.data')\n";
    lab.agent("a", &format!("{start}{code}"));
    lab.dago_run(&["a", "--save", "next.tar"])
}

#[test]
fn many_changes_seldom_write_the_whole_state_and_it_leaves_sorted() {
    let lab = Lab::new();
    let ran = after_many_names(&lab, "setdata('n7', 'new'); print(rewrites)");
    // Each of the first 342 does, while the file is small.
    assert!((342..350).contains(&ran.line().parse().unwrap()));
    let mut names = Vec::from_iter((1..=2000).map(|number| format!("n{number}")));
    names.sort();
    let line = |name: &String| format!("{name}='{}'\n", if name == "n7" { "new" } else { "old" });
    lab.bash("tar xOf next.tar agent.data").prints(&String::from_iter(names.iter().map(line)));
}

#[test]
fn what_an_agent_writes_to_its_state_itself_counts_at_once() {
    let code = "for n in range(100, 140):\n  setdata('own', 'abc')\n  \
        with open('agent.data', 'r+b') as file: file.seek(file.read().rindex(b'abc')); file.write(b'%d' % n)\n  \
        assert getdata('own') == str(n)\n\
        setdata('x', 1); os.link('agent.data', 'copy'); setdata('late', 1); print('late' in open('copy').read())\n\
        os.remove('agent.data'); print(getdata('n7'))";
    after_many_names(&Lab::new(), code).ok().prints("False\nNone\n");
}

#[test]
fn a_manifest_may_narrow_its_limits_and_not_widen_them() {
    let lab = Lab::new();
    lab.agent("a", "ulimit -n");
    lab.write("a/agent.toml", "open_files = 100");
    lab.dago_run(&["a"]).ok().prints("100\n");
    lab.dago_run(&["a", "--open-files", "50"])
        .refuses("asks for open_files = 100, and 50 is granted");
    lab.write("a/agent.toml", "shares = ['/etc/ssh']");
    lab.dago_run(&["a"]).refuses("not granted");
}

#[test]
fn host_toml_gives_the_default_tier_and_its_errors_name_the_line() {
    let lab = Lab::new();
    let config =
        "waive = ['cgroup', 'proc']\n[tier.default]\nopen_files = 99\nenv = {SITE = 'lab'}\n";
    lab.write("sender/host.toml", config);
    lab.jail(&[], "ulimit -n; echo $SITE").ok().prints("99\nlab\n");
    lab.jail(&["--open-files", "200"], "ulimit -n").ok().prints("200\n");
    lab.write("sender/host.toml", format!("{config}memroy = '1G'\n"));
    lab.jail(&[], "true").refuses("host.toml, line 5: unknown field `memroy`");
}

#[test]
fn new_writes_an_agent_that_packs_inspects_and_runs() {
    let lab = Lab::new();
    lab.dago(&["new", "hello"]).ok();
    lab.dago(&["new", "hello"]).refuses("there already");
    lab.dago(&["pack", "hello", "--set", "route=nowhere"]).ok();
    let seen = lab.dago(&["inspect", "hello.tar", "--json"]).ok().json();
    assert_eq!((&seen["name"], &seen["data"]["route"]), (&"hello".into(), &"nowhere".into()));
    lab.dago(&["inspect", "hello.tar"]).ok().says("agent.code");
    lab.dago_run(&["hello.tar"]).ok().says("hello from").says("nowhere was skipped");
}
