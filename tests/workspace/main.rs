//! `--disk`, `--root`, snapshots, layers, and what an image's configuration says.

mod configuration;
mod disk;
mod files;
mod layers;
mod root;
mod snapshots;

use dago_tests::{Lab, Ran, project};

/// Runs a script that must succeed.
#[track_caller]
fn sh(lab: &Lab, script: &str) -> String {
    lab.bash(&format!("set -eo pipefail; {script}")).line()
}

/// Writes `root/` and `busybox.tar`, and stores the image `busybox` in the DAGO home `home`.
fn busybox(lab: &Lab, home: &str) {
    let make = "mkdir -p root/{bin,etc/dir/sub}; cp /bin/busybox root/bin; echo base | tee root/etc/{file,gone,dir/sub/old}
                for name in $(busybox --list | grep -vx busybox); do ln -s busybox root/bin/$name; done
                chmod 444 root/etc/file; tar -C root --owner=0 --group=0 -cf busybox.tar .";
    sh(
        lab,
        &format!(
            "[ -e busybox.tar ] || {{ {make}; }}; dago --home {home} image import busybox.tar"
        ),
    );
}

/// Stores the image `debian`, which `tests/debian-tar` has made.
fn debian(lab: &Lab, home: &str) {
    lab.dago(&["--home", home, "image", "import", project("debian.tar").to_str().unwrap()]).ok();
}

/// `dago-run OPTIONS -- sh -c SCRIPT`, with the options parted by spaces.
#[track_caller]
fn run(lab: &Lab, options: &str, script: &str) -> Ran {
    lab.dago_run(&Vec::from_iter(options.split_whitespace().chain(["--", "sh", "-c", script])))
}

/// The kinds of folder in the sender's scratch folder, such as `jail` and `copy`.
fn scratch(lab: &Lab) -> String {
    sh(lab, "ls -A sender/scratch | cut -d. -f1 | xargs")
}
