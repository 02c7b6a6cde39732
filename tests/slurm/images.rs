//! A local image that is named with `--slurm` or `--bootstrap`.

use dago_tests::{Cluster, Lab};

fn import(lab: &Lab, version: &str) {
    let script = format!(
        "mkdir -p root/bin; cp /bin/busybox root/bin; ln -sf busybox root/bin/cat; echo {version} >root/version
         tar -C root -c . | dago image import - --name tiny"
    );
    lab.bash(&script).ok();
}

#[test]
fn an_image_is_copied_once_to_each_place_and_again_when_it_has_changed() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    let _login = lab.build_host("login").sshd(&cluster.login("there")).start();
    import(&lab, "1");
    let copies = |line: &str, version: &str| {
        let ran =
            cluster.bash(&format!("{line} --image tiny -- cat /version")).ok().prints(version);
        ran.stderr.matches("copying the image").count()
    };
    assert_eq!([(); 2].map(|()| copies("dago-run --slurm=second", "1\n")), [1, 0]);
    assert_eq!([(); 2].map(|()| copies("dago send --bootstrap login", "1\n")), [1, 0]);
    assert_eq!(copies("dago send login --slurm=second", "1\n"), 0);
    import(&lab, "2");
    assert_eq!(copies("dago send login --slurm=second --root --disk 50M", "2\n"), 2);
    import(&lab, "3");
    let create = "dago sandbox create --slurm --host login --name w --image tiny";
    cluster.bash(create).ok().says("to login").says("to n1");
    lab.bash("dago sandbox exec w -- cat /version; dago sandbox rm w").ok().prints("3\n");
}

#[test]
fn a_snapshot_keeps_its_home_and_what_it_has_removed() {
    let lab = Lab::new();
    let _login = lab
        .build_host("login")
        .sshd(&format!("ForceCommand none\nSetEnv HOME={}", lab.folder("there").display()))
        .start();
    import(&lab, "1");
    lab.bash(
        "set -e; dago sandbox create --name w --image tiny --root --disk 50M
         dago sandbox exec w -- busybox sh -c 'busybox rm /version; echo kept >~/note'; dago sandbox snapshot w later; dago sandbox rm w",
    )
    .ok();
    lab.bash("dago send -q --bootstrap login --image later -- cat /home/agent/note /version")
        .exits(1)
        .prints("kept\n");
}
