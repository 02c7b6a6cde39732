//! Text with CRLF line ends or a byte-order mark.

use dago_tests::Lab;

use crate::{Language, PERL, PYTHON, SHELL, TCL, sh};

fn crlf(text: &str) -> String {
    text.replace('\n', "\r\n")
}

fn forms(text: &str) -> [String; 3] {
    [crlf(text), format!("\u{feff}{text}"), format!("\u{feff}{}", crlf(text))]
}

#[test]
fn a_script_runs_beside_its_neighbours_and_travels_as_it_came() {
    let shell = ". \"$(dirname \"$0\")/near.sh\"\nresult \"$word\n$n\"";
    let near_shell = ("near.sh", "word=near\n");
    for (language, body, (neighbour, its_text)) in [
        (SHELL, shell, near_shell),
        (Language("sh", ""), shell, near_shell),
        (SHELL, "result \"$(./near)\n$n\"", ("near", "#!/bin/sh\necho near\n")),
        (
            PYTHON,
            "import near\ndago.result(near.word + '''\n''' + dago.getdata('n'))",
            ("near.py", "word = 'near'\n"),
        ),
        (
            PERL,
            "use FindBin;\nmy $word = do \"$FindBin::Bin/near.pl\";\nresult $word . <DATA> . getdata 'n';\n__DATA__\n",
            ("near.pl", "'near';\n"),
        ),
        (
            TCL,
            "source [file dirname [info script]]/near.tcl\nresult \\\n\"$word\n[getdata n]\"",
            ("near.tcl", "set word near\n"),
        ),
    ] {
        let lab = Lab::new();
        for (form, code) in forms(&language.code(body)).iter().enumerate() {
            lab.write("a/agent.code", code);
            lab.write(&format!("a/{neighbour}"), &forms(its_text)[form]);
            lab.write("a/agent.data", &forms("# state\nn=7\n")[form]);
            lab.dago_run(&["--save", "saved.tar", "a"]).ok().prints("near\n7\n");
            sh(
                &lab,
                &format!("tar -df saved.tar -C a agent.code agent.data {neighbour} >diff || :"),
            );
            let differences = lab.read("diff");
            assert!(differences.lines().all(|line| line.contains("id differs")), "{differences}");
            assert_eq!(&sh(&lab, "tar -xOf saved.tar agent.code").stdout, code);
        }
    }
}

#[test]
fn each_script_is_judged_by_itself() {
    let lab = Lab::new();
    let helper = crlf("word=near\n");
    lab.write("a/helper.sh", &helper);
    lab.write("a/tool", "#!/bin/sh\n\necho tool\r\n");
    let body = ". ./helper.sh\necho $word $(./tool)\n";
    for body in [body.into(), crlf(body)] {
        lab.write("a/agent.code", format!("#!/bin/bash\n{body}"));
        lab.dago_run(&["--save", "saved.tar", "a"]).ok().prints("near tool\n");
        sh(&lab, "tar -xOf saved.tar helper.sh").prints(&helper);
    }
}

#[test]
fn a_single_script_is_mended_too() {
    let lab = Lab::new();
    for code in forms("import dago\ndago.result('ran')\n") {
        lab.write("a.py", code);
        lab.dago_run(&["a.py"]).ok().prints("ran\n");
    }
}

#[test]
fn code_that_the_agent_changes_travels_changed() {
    let lab = Lab::new();
    lab.write("a.sh", crlf("echo '# more' >>agent.code\n"));
    lab.dago_run(&["--out", "out", "a.sh"]).ok();
    assert_eq!(lab.read("out/agent.code"), "echo '# more' >>agent.code\n# more\n");
}

#[test]
fn other_files_keep_their_bytes() {
    let lab = Lab::new();
    lab.write("table.csv", crlf("a\n"));
    lab.write("windows.sh", crlf("cat table.csv\n"));
    lab.write("unix.sh", "#!/bin/sh\ncat table.csv; tail -n 1 $0; exit\npayload\r\n");
    lab.dago_run(&["--in", "table.csv", "windows.sh"]).ok().prints("a\r\n");
    lab.dago_run(&["--in", "table.csv", "unix.sh"]).ok().prints("a\r\npayload\r\n");
}

#[test]
fn a_commands_script_is_not_mended_but_explained() {
    let lab = Lab::new();
    lab.write("a.sh", crlf("#!/bin/sh\n"));
    sh(&lab, "chmod +x a.sh");
    lab.dago_run(&["--in", "a.sh", "--", "./a.sh"]).exits(127).says("ends in CRLF");
}

#[test]
fn settings_state_and_contact_read_the_same() {
    let lab = Lab::new();
    lab.write("a/agent.code", "echo $DAGO_HOST $A $B ${list[1]} \"$two\"");
    for form in 0..3 {
        let write = |name, text| lab.write(name, &forms(text)[form]);
        write(
            "sender/host.toml",
            "name = 'penne'\nwaive = ['cgroup']\n[tier.default]\nenv.A = 1\n",
        );
        write("a/agent.toml", "name = 'audit'\nenv.B = '''\nb'''\n");
        write("a/agent.data", "list=(\n  x\n  y\n)\ntwo='1\n2'\n");
        write("a/agent.contact", "Ada <ada@example.org>\n");
        lab.dago_run(&["a"]).ok().prints("penne 1 b y 1\n2\n");
        let papers = lab.dago(&["inspect", "--json", "a"]).ok().json();
        assert_eq!([&papers["name"], &papers["contact"]], ["audit", "ada@example.org"]);
    }
}

#[test]
fn utf16_is_refused_by_the_files_name() {
    let lab = Lab::new();
    for name in ["agent.code", "agent.data", "agent.toml", "agent.contact"] {
        sh(
            &lab,
            &format!(
                "rm -rf a; mkdir a; echo : >a/agent.code; echo a=1 | iconv -t utf-16 >a/{name}"
            ),
        );
        lab.dago_run(&["a"]).refuses(name).says("UTF-8");
    }
}

#[test]
fn lines_that_end_in_cr_alone_are_refused_and_not_taken_for_one_comment() {
    let lab = Lab::new();
    for (code, data) in [(":", "# state\ra=1\r"), (":", "a=1\rb=2\r"), ("# code\recho ran\r", "")] {
        lab.write("a/agent.code", code);
        lab.write("a/agent.data", data);
        lab.dago_run(&["a"]).refuses("in CR alone");
    }
}
