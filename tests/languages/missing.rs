//! Programs that the image can't run.

use std::fs;

use dago_tests::Lab;

use crate::sh;

/// Runs the file `name` as an agent and as a command.
#[track_caller]
fn both_say(lab: &Lab, name: &str, status: i32, words: &str) {
    sh(lab, &format!("chmod +x {name}"));
    lab.dago_run(&[name]).exits(status).says(words).prints("");
    lab.dago_run(&["--in", name, "--", &format!("./{name}")]).exits(status).says(words).prints("");
}

#[test]
fn a_missing_interpreter_is_named_with_the_image() {
    let lab = Lab::new();
    for (line, name) in [
        ("/usr/bin/snobol", "/usr/bin/snobol"),
        ("/usr/bin/env snobol", "snobol"),
        ("/usr/bin/env -S snobol -x", "snobol"),
    ] {
        lab.write("script", format!("#!{line}\n"));
        both_say(&lab, "script", 127, &format!("the image \"host\" has no interpreter {name};"));
    }
    lab.write("script", "#!/opt/perl\n");
    both_say(&lab, "script", 127, "no interpreter /opt/perl; it has /usr/bin/perl");
}

#[test]
fn a_missing_command_is_named_with_the_image() {
    let ran = Lab::new().dago_run(&["--", "snobol"]);
    ran.exits(127).says("the image \"host\" has no program snobol");
}

#[test]
fn a_missing_library_is_named_with_the_image() {
    let lab = Lab::new();
    lab.write("sauce.c", "int sauce(void) { return 3; }");
    lab.write("main.c", "int sauce(void); int main(void) { return sauce(); }");
    sh(
        &lab,
        "gcc -shared -o libsauce.so sauce.c; gcc -o main main.c -L. -lsauce -Wl,-rpath,'$ORIGIN'",
    );
    both_say(&lab, "main", 127, "the image \"host\" has no library libsauce.so;");
    lab.dago_run(&["--in", "libsauce.so", "main"]).exits(3).never_says("can't run");
}

#[test]
fn a_library_that_is_too_old_is_named_with_the_version() {
    let lab = Lab::new();
    lab.write("sauce.c", "int sauce(void) { return 0; }");
    lab.write("main.c", "int sauce(void); int main(void) { return sauce(); }");
    sh(
        &lab,
        "build() { echo \"$1 { global: *; };\" >map; gcc -shared -o libsauce.so sauce.c -Wl,--version-script=map; }
        build NEW; gcc -o main main.c -L. -lsauce -Wl,-rpath,'$ORIGIN'; build OLD",
    );
    let ran = lab.dago_run(&["--in", "libsauce.so", "main"]);
    ran.exits(1).says("the image \"host\" has no library libsauce.so with NEW;");
}

#[test]
fn a_missing_loader_is_named_with_the_image() {
    let lab = Lab::new();
    sh(
        &lab,
        "echo 'int main(void) {}' | gcc -xc - -o main -Wl,--dynamic-linker=/lib/ld-other.so.1",
    );
    both_say(&lab, "main", 127, "the image \"host\" has no loader /lib/ld-other.so.1;");
}

#[test]
fn a_program_for_another_machine_is_named_with_the_image() {
    let lab = Lab::new();
    let mut program = fs::read("/usr/bin/true").unwrap();
    program[18..20].copy_from_slice(&243u16.to_le_bytes());
    lab.write("main", program);
    both_say(&lab, "main", 126, "built for riscv64, and the image \"host\" runs on");
    for (head, system) in
        [(&b"\xcf\xfa\xed\xfe\x0c\0\0\x01"[..], "macOS"), (b"MZ\x90\0", "Windows")]
    {
        lab.write("other/agent.code", head);
        lab.dago_run(&["other"]).exits(126).says(&format!("built for {system}, and the image"));
    }
}

#[test]
fn a_program_that_chooses_the_loaders_status_is_not_explained() {
    let lab = Lab::new();
    for status in [1, 127] {
        sh(&lab, &format!("echo 'int main(void) {{ return {status}; }}' | gcc -xc - -o main"));
        lab.write("script", format!("rm agent.code; exit {status}"));
        for agent in ["main", "script"] {
            assert_eq!(lab.dago_run(&["--quiet", agent]).exits(status).stderr, "");
        }
    }
}
