use dago_tests::{Lab, Run, project};

use crate::sh;

fn example(path: &str) -> String {
    project("examples").join(path).to_str().unwrap().to_owned()
}

#[test]
fn the_tour_is_the_same_in_every_language() {
    let lab = Lab::new();
    let _hosts = ["penne", "fusilli", "orzo"].map(|name| lab.host(name, ""));
    let _down = lab.build_host("down").down();
    sh(&lab, &format!("cc -Wall -Wextra -Werror -static -o tour {}", example("tour/tour.c")));
    let scripts = ["sh", "py", "tcl", "pl"].map(|kind| example(&format!("tour/tour.{kind}")));
    for tour in scripts.iter().chain([&lab.at("tour")]) {
        let ran = lab.dago(&["send", "penne", tour, "--set", "route=fusilli down orzo"]);
        ran.ok().prints(
            "penne | hello from penne\nfusilli | hello from fusilli\norzo | hello from orzo\n\
             skipped down\nvisited penne fusilli orzo\n",
        );
        let alone = lab.dago_run(&["--quiet", tour]).ok();
        assert!(alone.stderr.is_empty() && alone.stdout.contains("\nvisited "), "{tour}");
    }
}

#[test]
fn the_grader_gives_each_case_its_verdict() {
    let lab = Lab::new();
    sh(&lab, "jq --version");
    let grade = |solution: &str, cases: &str| {
        lab.command(example("grader/grade")).args([solution, cases]).run()
    };
    let ran = grade(&example("grader/sum.py"), &example("grader/cases"));
    ran.ok().prints("negative: accepted\nsmall: accepted\n");

    lab.write("obey.py", "import sys, time; exec(sys.stdin.read())");
    let cases = [
        ("print(1)", "accepted"),
        ("print(2)", "wrong answer"),
        ("print(1); sys.exit(124)", "runtime error"),
        ("while time.process_time() < 30: pass", "time limit"),
        ("held = b'x' * (200 << 20); time.sleep(10)", "memory limit"),
        ("print('x' * (2 << 20))", "output limit"),
    ];
    let mut verdicts = String::new();
    for (number, (code, verdict)) in cases.iter().enumerate() {
        lab.write(&format!("cases/{number}.in"), code);
        lab.write(&format!("cases/{number}.out"), "1\n");
        verdicts += &format!("{number}: {verdict}\n");
    }
    grade("obey.py", "cases").exits(1).prints(&verdicts);
    grade("absent.py", "cases").exits(2).prints("").says("absent.py");
}
