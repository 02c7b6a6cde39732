//! What a writable root, a disk and a snapshot cost.

use dago_tests::{Lab, project};

use crate::measure::{command, in_turns, line, table, time};

pub fn main(lab: &Lab) {
    lab.dago(&["image", "import", project("debian.tar").to_str().unwrap()]).ok();
    let start = |options: &str| line(lab, &format!("dago-run -q {options} -- true"));
    let size =
        lab.dago(&["image", "list", "--json"]).json()[1]["size_bytes"].as_f64().unwrap() / 1e6;
    let first = time(&mut start("--image debian --root"));
    println!("\nThe first start with --root on a Debian image of {size:.0} MB: {first:.0} ms");

    let mut starts =
        ["--image debian --root", "--image debian --root --disk 1G", "--image debian"].map(start);
    let [in_memory, on_disk, read_only] = in_turns((10, 300), |turn| time(&mut starts[turn]));
    table(
        "Later starts, in ms",
        &[("--root", &in_memory), ("--root --disk", &on_disk), ("read-only", &read_only)],
    );

    let w = lab.sandbox("--image debian --root --disk 1G");
    w.exec(
        "",
        "set -e; for at in /usr/share .; do head -c 25000000 /dev/urandom | split -a 3 -b 25000 - $at/; done",
    )
    .ok();
    let took = time(&mut line(lab, &format!("dago sandbox snapshot {} changed", w.name)));
    w.remove().ok();
    let first = time(&mut start("--image changed --root"));
    println!(
        "\nA snapshot of 50 MB in 2,000 files: {took:.0} ms; the first start from it: {first:.0} ms"
    );
    let mut starts = ["--image changed --root", "--image debian --root"].map(start);
    let [snapshot, base] = in_turns((10, 300), |turn| time(&mut starts[turn]));
    table("Later starts, in ms", &[("from the snapshot", &snapshot), ("from its base", &base)]);

    let sandboxes: Vec<_> =
        (0..20).map(|_| lab.sandbox("--image changed --root --disk 1G")).collect();
    let used = std::process::Command::new("du")
        .args(["-sm", &lab.at("sender/scratch")])
        .output()
        .unwrap()
        .stdout;
    println!(
        "\n20 sandboxes from the snapshot at once: {} MiB of disk",
        String::from_utf8_lossy(&used).split('\t').next().unwrap()
    );
    sandboxes.iter().for_each(|w| drop(w.remove().ok()));
    compile(lab);
}

fn compile(lab: &Lab) {
    for file in 0..100 {
        let function = |number| {
            format!(
                "int f{file}_{number}(char *s) {{ return printf(\"%s\", s) * {number} + strlen(s); }}\n"
            )
        };
        let text = String::from_iter((0..30).map(function));
        lab.write(
            &format!("project/{file}.c"),
            format!("#include <stdio.h>\n#include <string.h>\n{text}"),
        );
    }
    lab.write(
        "project/Makefile",
        "CFLAGS = -O2\nall.a: $(patsubst %.c,%.o,$(wildcard *.c))\n\tar rc $@ $^\n",
    );
    lab.bash("tar -czf project.tgz project; rm -r project").ok();
    let work = "tar -xzf project.tgz && make -s -j2 -C project && rm -r project";
    let inside = [
        "dago-run",
        "-q",
        "--disk",
        "1G",
        "--cpu",
        "2",
        "--in",
        "project.tgz",
        "--",
        "sh",
        "-c",
        work,
    ];
    let mut contenders = [command(lab, inside), command(lab, ["sh", "-c", work])];
    let [jailed, outside] = in_turns((1, 9), |turn| time(&mut contenders[turn]));
    table(
        "Unpacking and compiling 100 C files, in ms",
        &[("--disk", &jailed), ("outside", &outside)],
    );
}
