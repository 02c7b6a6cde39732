//! "After it has read the patient records, nothing leaves."

use std::io::Read;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use dago_tests::{Gate, Lab, Process, until};

use crate::{SECRET, configure, listed, records, run};

const SEALED: (&str, &str) = ("sealed", "on = 'out'; after = 'attach:records'; do = 'return'");
const CUT: (&str, &str) = ("cut-off", "on = 'attach:records'; do = 'invoke cut'");
/// A command that can be had once.
const ONCE: &str = "services = ['once']\nmechanisms = ['once']\n[service.once]\ncommand = ['/bin/true']\n\
                    [[mechanism]]\nname = 'once'\nexpect = 'once'\notherwise = 'return'";
const TRY: &str = "once && result allowed || result denied";

#[test]
fn no_way_out_is_left_after_the_read() {
    for is_sealed in [false, true] {
        let (lab, gate) = (Lab::new(), Gate::new());
        gate.open();
        let sendmail = lab.write("sendmail", format!("#!/bin/sh\ncat >> {}\n", lab.at("mailbox")));
        std::fs::set_permissions(&sendmail, PermissionsExt::from_mode(0o755)).unwrap();
        lab.write("mailbox", "");
        let settings = format!("sendmail = {sendmail:?}\nvariable.board.access = 'writable'");
        let rules = if is_sealed { listed(&[SEALED, CUT]) } else { String::new() };
        let tier = format!("{}\n{}\nmail = ['*']\n{rules}", records(&lab), gate.tier());
        let (host, next) = (
            lab.build_host("clinic").settings(&settings).tier(&tier).start(),
            lab.host("next", ""),
        );
        let send = |code: &str| {
            lab.write(
                "agent/agent.code",
                format!("echo before; attach records >/dev/null; s=$(cat /records/all)\n{code}"),
            );
            lab.write("agent/agent.contact", "ada@example.org");
            lab.bash(
                "rm -rf out; dago send clinic agent --out out --report report; cat out/* report",
            )
            .says("before")
        };
        let check =
            |way: &str, got: &str| assert_eq!(got.contains(SECRET), !is_sealed, "{way}: {got}");

        let code = format!(
            "echo stdout $s; echo stderr $s >&2; result result $s; echo file $s > file; var set board $s
             echo 'echo hi' > child.sh; agent_send next child.sh
             DAGO_ID=$s; {}; : </dev/tcp/host/7; exit 77",
            gate.wait()
        );
        let ran = send(&code);
        let all = ran.stdout + &ran.stderr;
        for way in ["stdout", "stderr", "result", "file"] {
            assert_eq!(all.contains(&format!("{way} {SECRET}")), !is_sealed, "{way}: {all}");
        }
        check("anything", &all);
        assert_eq!(lab.read_json("report")["exit_status"] == 77, !is_sealed, "{all}");
        assert_eq!(all.contains("connection to 7"), !is_sealed, "{all}");
        assert_eq!(all.contains("the mechanism sealed denied"), is_sealed, "{all}");
        check("a connection", &gate.heard().concat());
        check("a variable", &host.dago(&["var", "get", "board"]).stdout);
        until("the host was idle", || host.spool("tickets").is_empty());
        assert_eq!(next.spool("journeys").len(), usize::from(!is_sealed), "a child");
        assert_eq!(lab.read("mailbox").is_empty(), is_sealed, "the mail about a failure");

        lab.write("mailbox", "");
        send("result $s; mail_result");
        until("the host was idle", || host.spool("tickets").is_empty());
        assert_eq!(lab.read("mailbox").is_empty(), is_sealed, "mail");
        lab.write(
            "agent/agent.code",
            "[ $DAGO_HOP = 1 ] && exit; attach records; result < /records/all; go next",
        );
        check("a hop", &lab.dago(&["send", "clinic", "agent"]).stdout);
    }
}

#[test]
fn a_connection_from_before_the_read_is_cut() {
    for rules in [&[SEALED][..], &[SEALED, CUT]] {
        let (lab, listener) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        let port = listener.local_addr().unwrap().port();
        let heard = std::thread::spawn(move || {
            let (mut stream, mut heard) = (listener.accept().unwrap().0, Vec::new());
            std::io::Write::write_all(&mut stream, b"hello\n").unwrap();
            let _ = stream.read_to_end(&mut heard);
            String::from_utf8(heard).unwrap()
        });
        configure(&lab, "", &format!("{}\nports = [{port}]\n{}", records(&lab), listed(rules)));
        run(
            &lab,
            &format!(
                "exec 9<>/dev/tcp/host/{port}; head -1 <&9; attach records; cat /records/all >&9"
            ),
        )
        .says("hello");
        assert_eq!(heard.join().unwrap(), if rules.len() == 1 { SECRET } else { "" });
    }
}

#[test]
fn a_crash_sheds_no_state() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.host("clinic", &format!("{}\n{ONCE}", gate.tier()));
    let id = host.submit(&format!("{TRY}; {}", gate.wait()));
    gate.await_callers(1);
    host.processes().iter().for_each(Process::kill);
    until("the worker ended", || host.processes().is_empty());
    gate.open();
    host.ssh(&format!("wait {id}")).ok().prints("denied\n").says("attempt 2");
    host.ssh(&format!("wait {}", host.submit(TRY))).ok().prints("allowed\n");
}

#[test]
fn leaving_and_coming_back_sheds_no_state() {
    let lab = Lab::new();
    let (host, _away) = (lab.host("clinic", ONCE), lab.host("away", ""));
    let code = format!("[ $DAGO_HOP = 1 ] && go clinic; {TRY}; [ $DAGO_HOP = 2 ] || go away");
    host.ssh(&format!("wait {}", host.submit(&code))).ok().prints("allowed\ndenied\n");
}

#[test]
fn a_child_sheds_no_state() {
    let lab = Lab::new();
    let host = lab.host("clinic", ONCE);
    for (first, outcome) in [(":", "allowed\n"), ("once", "denied\n")] {
        let id =
            host.submit(&format!("{first}; echo '{TRY}' > child.sh; agent_send clinic child.sh"));
        let child = host.ssh(&format!("wait {id}")).line();
        host.ssh(&format!("wait {child}")).ok().prints(outcome);
    }
}

#[test]
fn a_journey_is_refused_if_its_mechanism_has_changed_meanwhile() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let (host, _away) = (lab.host("clinic", ONCE), lab.host("away", &gate.tier()));
    let id =
        host.submit(&format!("[ $DAGO_HOP = 0 ] && once && go away; {}; go clinic", gate.wait()));
    gate.await_callers(1);
    host.configure("", &ONCE.replace("expect = 'once'", "expect = 'once once'"));
    gate.open();
    host.ssh(&format!("wait {id}")).refuses("has been changed since");
}

#[test]
fn a_hop_that_fails_outside_the_jail_is_no_way_out() {
    for is_sealed in [false, true] {
        let lab = Lab::new();
        let sendmail = lab.write("sendmail", format!("#!/bin/sh\ncat >> {}\n", lab.at("mailbox")));
        std::fs::set_permissions(&sendmail, PermissionsExt::from_mode(0o755)).unwrap();
        lab.write("mailbox", "");
        let rule = ("sealed", "on = 'files | mail'; after = 'attach'; do = 'return'");
        let rules = if is_sealed { listed(&[rule]) } else { String::new() };
        let tier = format!("{}\ngo = ['vault']\nmail = ['*']\n{rules}", records(&lab));
        let host =
            lab.build_host("clinic").settings(&format!("sendmail = {sendmail:?}")).tier(&tier);
        let (host, _vault) = (host.start(), lab.build_host("vault").down());

        lab.write("agent/agent.code", "attach records; result < /records/all; go --wait 1h vault");
        lab.write("agent/agent.contact", "ada@example.org");
        let id = lab.dago(&["send", "clinic", "agent", "--detach"]).line();
        host.await_state(&id, "parked");
        host.ssh(&format!("kill {id}"));
        let ran = lab.dago(&["wait", &id]).exits(137);
        assert_eq!(ran.stdout.contains(SECRET), !is_sealed);
        assert_eq!(ran.stderr.contains("a mechanism withholds its files"), is_sealed);
        until("the host was idle", || host.spool("tickets").is_empty());
        assert_eq!(lab.read("mailbox").is_empty(), is_sealed);

        lab.write("c.sh", "attach records >&2; cp /records/all c.sh; agent_send vault c.sh");
        let sent = lab.dago(&["send", "clinic", "c.sh"]).stdout;
        let child = sent.split_whitespace().last().unwrap();
        host.ssh(&format!("kill {child}")).ok();
        assert_eq!(host.ssh(&format!("fetch {child}")).stdout.contains(SECRET), !is_sealed);
        lab.dago(&["wait", child, "--host", "clinic"]).exits(137);
    }
}
