use dago_tests::Lab;

use crate::{Language, PERL, PYTHON, SHELL, TCL, sh};

#[test]
fn every_language_reads_the_state_that_any_other_left() {
    let writers = [
        (
            SHELL,
            r#"setdata text $'it\'s "é" 🍝\r\n$x\n'
            setdata raw "$(for n in {1..255}; do printf "\\$(printf %o $n)"; done)"
            setdata --array list 'a b' '' $'{\n'; setdata --array none; setdata empty ''"#,
        ),
        (
            PYTHON,
            r#"dago.setdata("text", 'it\'s "é" 🍝\r\n$x\n'); dago.setdata("raw", bytes(range(1, 256)))
dago.setdata("list", ("a b", "", "{\n")); dago.setdata("none", []); dago.setdata("empty", "")"#,
        ),
        (
            PERL,
            r#"use utf8; setdata text => qq(it's "é" 🍝\r\n\$x\n); setdata raw => pack 'C*', 1 .. 255;
            setdata list => ['a b', '', "{\n"]; setdata none => []; setdata empty => '';"#,
        ),
        (
            TCL,
            r#"setdata text "it's \"é\" 🍝\r\n\$x\n"
            for {set n 1} {$n < 256} {incr n} {lappend all $n}
            setdata -binary raw [binary format c* $all]
            setdata -array list [list {a b} {} "\{\n"]; setdata -array none {}; setdata empty {}"#,
        ),
    ];
    // Each prints every item with a NUL after it.
    let readers = [
        (SHELL, r#"printf '%s\0' "$text" "$raw" "${list[@]}" "${none[@]}" "$empty""#),
        (
            PYTHON,
            r#"import os; get = dago.getdata
for item in get("text"), get("raw"), *get("list"), *get("none"), get("empty"):
    os.write(1, os.fsencode(item) + b"\0")"#,
        ),
        (
            PERL,
            r#"print "$_\0" for getdata('text'), getdata('raw'), @{getdata 'list'}, @{getdata 'none'}, getdata('empty');"#,
        ),
        (
            TCL,
            r#"puts -nonewline [getdata text]\0; fconfigure stdout -translation binary
            foreach item [list [getdata -binary raw] {*}[getdata list] {*}[getdata none] [getdata empty]] {
                puts -nonewline $item\0
            }"#,
        ),
    ];
    let raw: Vec<u8> = (1..=255).collect();
    let wanted = ["it's \"é\" 🍝\r\n$x\n\0".as_bytes(), &raw, b"\0a b\0\0{\n\0\0"].concat();
    let lab = Lab::new();
    for (writer, writes) in writers {
        writer.run(&lab, &["--out", "state"], writes).ok();
        for (reader, reads) in readers {
            let read = reader.run(&lab, &["--in", "state/agent.data"], reads).ok().bytes;
            let (from, to) = (writer.0, reader.0);
            assert_eq!(
                read.escape_ascii().to_string(),
                wanted.escape_ascii().to_string(),
                "{from} to {to}"
            );
        }
    }
}

#[test]
fn a_default_stands_for_an_unset_name_and_picks_the_shape() {
    let lab = Lab::new();
    lab.write("agent.data", "one=a two=(b c)");
    let run = |language: Language, body| language.run(&lab, &["--in", "agent.data"], body).ok();
    run(
        PYTHON,
        "get = dago.getdata; print([get('no'), get('no', 'x'), get('one', []), get('two', '')])",
    )
    .prints("[None, 'x', ['a'], 'b\\nc']\n");
    run(PERL, "print join ',', getdata('no') // 'undef', getdata('no', 'x'), @{getdata 'one', []}, getdata('two', '');")
        .prints("undef,x,a,b\nc");
    run(TCL, "catch {getdata no} why; puts $why,[getdata no -x],[getdata -array one]")
        .prints("getdata: no is not set,-x,a\n");
}

#[test]
fn a_refusal_is_the_languages_own_kind_of_error() {
    let lab = Lab::new();
    for (language, body) in [
        (
            PYTHON,
            r#"for call in "setdata('PATH', 1)", "setdata('a', ['x\\0y'])", "go('b')", "go('b', wait='soon')", "mail_result('a@b.org')":
    try: eval("dago." + call)
    except dago.Error as why: print(why)"#,
        ),
        (
            PERL,
            r#"eval or print $@ for 'setdata PATH => 1', 'setdata a => ["x\0y"]', 'go "b"', 'go "b", wait => "soon"', q(mail_result 'a@b.org');"#,
        ),
        (
            TCL,
            r#"foreach call {{setdata PATH 1} {setdata -array a [list x\0y]} {go b} {go -wait soon b} {mail_result a@b.org}} {
                try $call trap DAGO why {puts $why}
            }"#,
        ),
    ] {
        let ran = language.run(&lab, &[], body).ok().says("setdata: PATH steers the shell");
        let ran = ran.says("holds a NUL byte").says("does not allow going to b");
        let ran = ran.says("does not allow mail to a@b.org");
        assert_eq!(ran.stdout.lines().count(), 5, "{}", ran.stdout);
    }
}

#[test]
fn a_result_may_be_longer_than_a_request() {
    let lab = Lab::new();
    for (language, body) in [
        (PYTHON, r#"dago.result("é\0", 7, "x" * 17_000_000)"#),
        (PERL, r#"result "é\0", 7, 'x' x 17_000_000;"#),
        (TCL, r#"result é\0 7 [string repeat x 17000000]"#),
    ] {
        let result = language.run(&lab, &[], body).ok().stdout;
        assert!(result == format!("é\0 7 {}\n", "x".repeat(17_000_000)), "{}", language.0);
    }
}

#[test]
fn nothing_stays_in_a_buffer_at_go() {
    let lab = Lab::new();
    let _next = lab.host("next", "");
    for (language, body) in [
        (
            PYTHON,
            r#"import os
if os.environ["DAGO_HOP"] == "0":
    print("said", end=""); kept = open("file", "w"); kept.write(" kept"); dago.go("next", wait="1m")
print(open("file").read())"#,
        ),
        (
            PERL,
            r#"if (!$ENV{DAGO_HOP}) { print 'said'; open my $kept, '>', 'file'; print $kept ' kept'; go 'next', wait => '1m' }
            print `cat file`, "\n";"#,
        ),
        (
            TCL,
            r#"if {!$env(DAGO_HOP)} {puts -nonewline said; puts -nonewline [open file w] " kept"; go -wait 1m next}
            puts [read [open file]]"#,
        ),
    ] {
        language.run(&lab, &["--allow-go", "next"], body).ok().prints("said kept\n");
    }
}

#[test]
fn mail_result_sends_the_result_and_never_returns() {
    let lab = Lab::new();
    lab.write("sendmail", format!("#!/bin/sh\ncat >{}\n", lab.at("mail")));
    sh(&lab, "chmod +x sendmail");
    lab.write(
        "sender/host.toml",
        format!("waive = ['cgroup']\nsendmail = '{}'", lab.at("sendmail")),
    );
    lab.write("agent.contact", "\u{feff}ada@example.org\r\n");
    for (language, body) in [
        (PYTHON, "print('said'); dago.result('py'); dago.mail_result(); print('after')"),
        (PERL, "print qq(said\\n); result 'pl'; mail_result; print 'after';"),
        (TCL, "puts said; result tcl; mail_result; puts after"),
    ] {
        let options = ["--allow-mail", "*@example.org", "--in", "agent.contact"];
        language.run(&lab, &options, body).ok().says("said").never_says("after");
        let mail = lab.read("mail");
        assert!(mail.starts_with("To: ada@example.org\n"), "{mail}");
        assert!(mail.ends_with(&format!("\n\n{}\n", language.0)), "{mail}");
    }
}

#[test]
fn a_shell_agents_helpers_find_the_bindings_whatever_its_state_says() {
    let lab = Lab::new();
    lab.write("mine/own.py", "word = 'own'");
    let options = ["--set", "PERL5LIB=/tmp", "--env", "PYTHONPATH=mine", "--in", "mine"];
    let body = "python3 -c 'import dago, own; dago.result(own.word)'; perl -Mdago -e 'result 2'";
    SHELL.run(&lab, &options, body).ok().prints("own\n2\n");
}

#[test]
fn interpreters_that_ignore_the_environment_take_the_folder_by_name() {
    let lab = Lab::new();
    let body = r#"python3 -I -c 'import sys; sys.path.append("/run/dago/lib"); import dago; dago.result(1)'
        perl -T -I/run/dago/lib -Mdago -e 'eval { go "b" }; result $@'"#;
    SHELL.run(&lab, &[], body).ok().says("1\ngo: ").says("does not allow going to b");
}

#[test]
fn a_plain_command_gets_no_bindings() {
    Lab::new().jail(&[], "ls -A /run/dago; echo $PYTHONPATH$PERL5LIB$TCLLIBPATH").ok().prints("\n");
}

#[test]
fn a_script_without_a_first_line_is_known_by_its_extension() {
    let lab = Lab::new();
    for (name, code) in [
        ("a.py", "import dago; dago.result('ran')"),
        ("a.PL", "use dago; result 'ran'"),
        ("a.tcl", "package require dago; dago::result ran"),
        ("a.sh", "result ran"),
    ] {
        lab.write(name, code);
        lab.dago_run(&[name]).ok().prints("ran\n");
    }
}

#[test]
fn a_tcl_agent_needs_no_package_require() {
    let lab = Lab::new();
    lab.write("buy", "#!/bin/sh\necho set cost $#");
    let service = format!("[service.buy]\ncommand = ['/bin/sh', '{}']", lab.at("buy"));
    lab.write(
        "sender/host.toml",
        format!("waive = ['cgroup']\n{service}\n[tier.default]\nservices = ['buy']"),
    );
    // Any of the commands may be the first.
    for (code, output) in [
        ("puts [require { {cputime 50} {buy command} }]", "true\n"),
        ("puts [lindex [lsearch -inline -index 0 [query] location] 2]", "GR\n"),
        ("eval [buy -item penne]; result $cost", "2\n"),
        ("proc go {} {return mine}; setdata a [go]; puts [getdata a][go]", "minemine\n"),
    ] {
        lab.write("agent.tcl", code);
        lab.dago_run(&["agent.tcl"]).ok().prints(output);
    }
}
