//! What scripts rely on: commands, flags, exit statuses and the report.

use dago_tests::Lab;
use serde_json::Value;

use crate::{New, Old, assert_keeps};

/// Compares the two helps of a command, and of those below it. Returns how many flags they have.
fn compare_help(lab: &Lab, program: &str, command: &[&str]) -> usize {
    let words = [command, &["--help"]].concat();
    let [old, new] = [Old, New].map(|programs| programs.run(lab, program, &words).ok().stdout);
    let flags = |help: &str| -> Vec<String> {
        let is_flag = |word: &&str| word.starts_with('-');
        let words = help.lines().flat_map(|line| line.split_whitespace().take_while(is_flag));
        words.map(|word| word.trim_end_matches([',', '.']).to_owned()).collect()
    };
    let (had, has) = (flags(&old), flags(&new));
    for flag in &had {
        assert!(has.contains(flag), "{program} {command:?} has lost {flag}");
    }
    let listed = old.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let below = names.filter(|name| *name != "help").map(|name| [command, &[name]].concat());
    had.len() + below.map(|command| compare_help(lab, program, &command)).sum::<usize>()
}

#[test]
fn every_command_and_flag_is_still_there() {
    let lab = Lab::new();
    assert!(compare_help(&lab, "dago", &[]) > 300);
    assert!(compare_help(&lab, "dago-run", &[]) > 25);
}

#[test]
fn a_local_run_ends_with_the_same_status_and_report() {
    let lab = Lab::new();
    for (words, status, reason) in [
        (&["--", "sh", "-c", "exit 3"][..], 3, "exit"),
        (&["--", "sh", "-c", "kill -TERM $$"], 143, "signal"),
        (&["--wall-time", "100ms", "--", "sleep", "60"], 124, "wall_time"),
        (&["--max-output", "1K", "--", "yes"], 137, "output"),
        (&["--memory", "1K", "--", "true"], 125, "refused"),
    ] {
        let [mut old, new] = [Old, New].map(|programs| {
            programs.run(&lab, "dago-run", &[&["--report", "end"], words].concat()).exits(status);
            lab.read_json("end")
        });
        assert_eq!(new["reason"], reason);
        for key in ["cpu_seconds", "wall_seconds", "peak_memory_bytes", "id", "uid", "message"] {
            let kind = |report: &Value| std::mem::discriminant(&report[key]);
            assert_eq!(kind(&old), kind(&new), "{key} in {new}");
            old[key] = new[key].clone();
        }
        assert_keeps(&old, &new, "the report");
    }
}

#[test]
fn the_agent_that_the_release_wrote_for_a_beginner_runs() {
    let lab = Lab::new();
    Old.dago(&lab, &["new", "hello"]).ok();
    New.run(&lab, "dago-run", &["hello"]).ok().says("hello from");
}

#[test]
fn a_host_of_the_release_is_too_old_for_sandboxes_and_says_so() {
    let lab = Lab::new();
    let _host = Old.host(&lab, "a", "", "");
    lab.dago(&["sandbox", "create", "--host", "a"]).exits(125).says("DAGO on a is too old");
}
