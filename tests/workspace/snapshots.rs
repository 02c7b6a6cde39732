//! `dago sandbox snapshot`.

use dago_tests::{Lab, Ran, Run, Sandbox, until};

use crate::{busybox, run, sh};

#[track_caller]
fn inside(w: &Sandbox, script: &str) -> Ran {
    w.command("").args(["sh", "-ec", script]).run().ok()
}

#[track_caller]
fn snapshot(w: &Sandbox, image: &str) -> Ran {
    w.lab.dago(&["sandbox", "snapshot", &w.name, image])
}

const LOOK: &str = "find /etc/file /etc/gone /etc/dir /opt . 2>/dev/null | sort | xargs stat -c '%a %F %n'; cat /etc/file note";

#[test]
fn it_has_the_files_and_the_home_as_they_were_and_can_be_built_upon() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    let mut image = "busybox".to_owned();
    for (step, (disk, change)) in [
        ("", "echo 1 >/etc/file; rm -r /etc/gone /etc/dir; mkdir /etc/dir; touch /etc/dir/new; mkdir -p d/e; echo 1 >note; chmod 600 note; ln note twin"),
        ("--disk 50M", "mkdir -m 1777 /opt; ln -s nowhere /opt/link; echo 2 >>note; rm -r d twin; mkdir d; touch /tmp/temporary"),
        ("", "rm -r /etc/dir; touch /etc/dir; mkdir /etc/gone; mv d shut; chmod 0 shut"),
    ]
    .into_iter()
    .enumerate()
    {
        let w = lab.sandbox(&format!("--image {image} --root {disk}"));
        inside(&w, &format!("{change}; sleep 900 &"));
        let (was, times) = (inside(&w, LOOK).stdout, inside(&w, "stat -c %y note /etc/file").stdout);
        image = format!("step{step}");
        snapshot(&w, &image).ok();
        inside(&w, "pidof sleep; echo later >note");
        run(&lab, &format!("--image {image} --root"), &format!("{LOOK}; ls /tmp")).ok().prints(&was);
        run(&lab, &format!("--image {image}"), "stat -c %y note /etc/file").ok().prints(&times);
        w.remove().ok();
    }
    lab.dago(&["image", "rm", "busybox", "step0", "step1"]).ok();
    run(&lab, "--image step2", "echo 3 >>note; cat note").ok().prints("1\n2\n3\n");
}

#[test]
fn many_start_from_one_and_it_costs_only_what_has_changed() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    let room = || sh(&lab, "du -sk sender/images | cut -f1").parse::<u32>().unwrap();
    let (w, before) = (lab.sandbox("--image busybox"), room());
    inside(&w, "mkdir project; echo old | tee project/kept project/replaced");
    snapshot(&w, "home").ok();
    assert!(room() < before + 100, "{before} KiB became {}", room());
    let many = Vec::from_iter((0..3).map(|_| lab.sandbox("--image home")));
    many.iter().for_each(|one| {
        drop(inside(one, "echo $$ >>project/kept; wc -l <project/kept").prints("2\n"))
    });
    snapshot(&w, "home").exits(125).says("is in use; try again");
    snapshot(&many[0], "home").exits(125).says("give the snapshot another name");

    // `--in` goes on top, and `--out` has nothing of the image's.
    lab.write("project/replaced", "new\n");
    run(&lab, "--image home --in project --out out", "cat project/* >made").ok();
    assert_eq!(sh(&lab, "cd out; find . -type f; cat made"), "./made\nold\nnew");
}

#[test]
fn its_home_comes_back_from_an_export_also_through_another_tool() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    let first = lab.sandbox("--image busybox");
    inside(&first, "mkdir d; echo 1 | tee d/note gone; chmod 600 d/note; ln -s d/note link");
    snapshot(&first, "first").ok();
    let second = lab.sandbox("--image first");
    inside(&second, "echo 2 >>d/note; rm gone");
    snapshot(&second, "second").ok();
    sh(&lab, "dago image export second layout; skopeo copy -q oci:layout docker-archive:saved.tar");
    for source in ["layout", "saved.tar"] {
        lab.dago(&["image", "import", source, "--name", "back"]).ok().says("in their home");
        let look = "echo 3 >>link; ls; stat -c %a d/note; cat d/note";
        run(&lab, "--image back", look).ok().prints("d\nlink\n600\n1\n2\n3\n");
    }
    lab.dago(&["image", "export", "second", "second.tar"]).refuses("writes a folder");
}

#[test]
fn a_name_finds_its_image_with_and_without_latest() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    let w = lab.sandbox("--image busybox:latest");
    inside(&w, "echo tagged >note");
    snapshot(&w, "mine:latest").ok();
    run(&lab, "--image mine", "cat note").ok().prints("tagged\n");
    // Where both are stored, each keeps its own.
    inside(&w, "echo bare >note");
    snapshot(&w, "mine").ok();
    run(&lab, "--image mine", "cat note").ok().prints("bare\n");
    run(&lab, "--image mine:latest", "cat note").ok().prints("tagged\n");
    lab.dago(&["image", "rm", "mine:latest"]).ok();
    lab.dago(&["image", "rm", "mine:latest"]).refuses("no image");

    let host = lab.host("a", "images = ['*:latest']");
    busybox(&lab, "a");
    let send = || lab.dago(&["send", "-n", "a", "--image", "busybox:latest", "--", "true"]);
    send().refuses("not granted");
    host.configure("", "images = ['busybox*']");
    send().ok();
    run(&lab, "--image lab.test/team/mine", "true").refuses("what follows the last /");
}

#[test]
fn one_on_the_hosts_own_programs_keeps_the_home() {
    let lab = Lab::new();
    let w = lab.sandbox("");
    w.exec("", "echo kept >note").ok();
    snapshot(&w, "mine").ok();
    run(&lab, "--image mine", "perl -pe '' note").ok().prints("kept\n");
    lab.dago(&["image", "export", "mine", "layout"]).refuses("own /usr");
    snapshot(&w, "host").exits(125).says("can't be removed or replaced");
    w.exec("", "truncate -s 1T sparse").ok();
    snapshot(&w, "sparse").exits(125).says("sparse files");
}

#[test]
fn on_a_host_it_is_its_keys_and_counts_against_that_ones_room() {
    let lab = Lab::new();
    let (settings, tier) =
        ("spool.max_size_per_sender = '30M'", "sandboxes = 2\nimages = ['busybox']");
    let host = lab.build_host("a").settings(settings).tier(tier).start();
    busybox(&lab, "a");
    lab.person("eve", "");
    let w = lab.sandbox("--host a --image busybox");
    inside(&w, "head -c 20000000 /dev/zero >big");
    snapshot(&w, "busybox").ok();
    let count = |who| {
        lab.dago(&[
            "--home",
            who,
            "send",
            "a",
            "--image",
            "busybox",
            "--",
            "sh",
            "-c",
            "ls | wc -l",
        ])
    };
    count("sender").ok().prints("1\n");
    count("eve").ok().prints("0\n");
    let listed = |who| {
        sh(&lab, &format!("dago --home {who} image ls --host a | tail -n +2 | cut -d' ' -f1"))
    };
    assert_eq!([listed("sender"), listed("eve")], ["busybox", ""]);
    lab.dago(&["--home", "eve", "image", "rm", "--host", "a", "busybox"])
        .refuses("has no snapshot");

    snapshot(&w, "second").exits(125).says("max_size_per_sender = 30MiB");
    sh(&lab, "rm a/spool/usage.json; head -c 15M /dev/zero >input");
    lab.dago(&["send", "a", "--in", "input", "--", "true"]).refuses("max_size_per_sender");
    lab.dago(&["image", "rm", "--host", "a", "busybox"]).ok();
    snapshot(&w, "second").ok();
    sh(&lab, "dago --home a image rm $(dago --home a image ls | grep -o '^[^ ]*/second')");
    assert_eq!(listed("sender"), "");
    snapshot(&w, "second").ok();
    host.configure(settings, "sandboxes = 2");
    lab.dago(&["send", "a", "--image", "second", "--", "true"])
        .refuses("\"busybox\", which is not granted");
}

#[test]
fn a_kill_halfway_leaves_no_image_and_the_old_one_whole() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    let w = lab.sandbox("--image busybox --disk 1G");
    inside(&w, "echo old >note");
    snapshot(&w, "s").ok();
    inside(&w, "echo new >note; seq 30000 | xargs touch");
    let making = lab.command("dago").args(["sandbox", "snapshot", &w.name, "s"]).start();
    let supervisor = lab.sandbox_supervisors().remove(0);
    until("it had begun", || lab.bash("ls sender/images/.work-*/tree/1").status == 0);
    supervisor.kill();
    making.wait().exits(125);
    run(&lab, "--image s", "cat *").ok().prints("old\n");
    lab.dago(&["image", "prune"]).ok();
    assert_eq!(
        sh(&lab, "ls -A sender/images | xargs; ls sender/images/.layers | wc -l"),
        ".layers busybox s\n2"
    );
}
