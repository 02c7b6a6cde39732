//! `dago image list` and `remove`, and what an interruption leaves.

use std::io::Write;
use std::process::Stdio;

use dago_tests::{Lab, Run, Running, until};
use rustix::process::Signal;

use crate::fixtures::*;

/// An import as `busybox` that has made the first file, and waits for the rest of its input.
fn half_an_import(lab: &Lab) -> Running {
    let arguments = ["image", "import", "-", "--name", "busybox"];
    let mut import = lab.command("dago").args(arguments).start_with(Stdio::piped());
    let tar = std::fs::read(lab.path("busybox.tar")).unwrap();
    import.child.stdin.as_ref().unwrap().write_all(&tar[..tar.len() / 2]).unwrap();
    until("a file was made", || {
        assert!(import.child.try_wait().unwrap().is_none(), "{}", import.output());
        lab.bash("ls sender/images/.work-*/tree/bin/busybox").status == 0
    });
    import
}

#[test]
fn the_listing_has_host_and_each_stored_image() {
    let lab = Lab::new();
    assert_eq!(lab.dago(&["image", "list", "--json"]).ok().json()[0]["name"], "host");
    busybox(&lab, "sender");
    lab.dago(&["image", "list"]).ok().says("\nhost ").says("\nbusybox ").says("busybox.tar\n");
    let image = &lab.dago(&["image", "list", "--json"]).ok().json()[1];
    assert_eq!((&image["name"], &image["format"]), (&"busybox".into(), &2.into()));
    assert_eq!(image["digest"], format!("sha256:{}", &sh(&lab, "sha256sum busybox.tar")[..64]));
    assert_eq!(image["size_bytes"].to_string(), sh(&lab, "stat -c %s root/bin/busybox"));
}

#[test]
fn an_image_in_use_can_be_neither_removed_nor_replaced() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    let waiting = ["--image", "busybox", "--", "sh", "-c", "echo up; cat; ls /bin/sh"];
    let mut agent = lab.command("dago-run").args(waiting).start_with(Stdio::piped()).hear("up\n");
    lab.dago(&["image", "remove", "busybox"]).refuses("is in use");
    lab.dago(&["image", "import", "busybox.tar"]).refuses("is in use");
    agent.child.stdin = None;
    agent.wait().ok().prints("up\n/bin/sh\n");

    lab.dago(&["image", "remove", "busybox"]).ok();
    assert_eq!(stored(&lab), "");
    inside(&lab, "busybox", ":").refuses("there is no image \"busybox\" here");
    lab.dago(&["image", "remove", "busybox"]).refuses("there is no image");
}

#[test]
fn an_import_replaces_the_image_of_its_name() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    sh(&lab, "mv root/bin/id root/bin/echo; tar -C root -c . | dago image import - --name busybox");
    inside(&lab, "busybox", "/bin/echo new; /bin/id").fails().prints("new\n");
    assert_eq!(stored(&lab), "busybox");
}

#[test]
fn ctrl_c_leaves_nothing_of_an_import() {
    let lab = Lab::new();
    busybox_tar(&lab);
    half_an_import(&lab).signal(Signal::INT).wait().exits(130);
    assert_eq!(stored(&lab), "");
}

#[test]
fn a_killed_import_leaves_the_old_image_and_the_next_command_clears_up() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    let import = half_an_import(&lab);
    lab.dago(&["image", "import", "busybox.tar", "--name", "other"]).ok();
    assert!(stored(&lab).contains(".work-"), "live work was cleared away");
    import.signal(Signal::KILL).wait();
    lab.dago(&["image", "list"]).ok().never_says("work");
    inside(&lab, "busybox", "echo whole").prints("whole\n");
    lab.dago(&["image", "remove", "other"]).ok();
    assert_eq!(stored(&lab), "busybox");
}

#[test]
fn an_image_in_another_format_is_refused_and_can_be_removed() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    tamper(&lab, "sender/images/busybox/image.json", b"\"format\": 2", b"\"format\": 3");
    inside(&lab, "busybox", ":").refuses("stored in format 3, and this DAGO reads");
    lab.dago(&["image", "list"]).exits(1).says("format 3").says("\nhost ");
    lab.dago(&["image", "remove", "busybox"]).ok();
}

#[test]
fn a_name_is_never_a_path_and_host_is_taken() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    for name in ["..", "../images/busybox", "/", ".work-x"] {
        lab.dago(&["image", "remove", name]).refuses("is not the name of an image");
        inside(&lab, name, ":").refuses("is not the name of an image");
    }
    lab.dago(&["image", "import", "busybox.tar", "--name", "host"]).refuses("the host's own");
    lab.dago(&["image", "remove", "host"]).refuses("the host's own");
}

#[test]
fn a_damaged_record_is_named_and_its_image_can_be_removed() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    let path = lab.write("sender/images/busybox/image.json", [0; 100]).display().to_string();
    inside(&lab, "busybox", ":").refuses(&format!("{path} is damaged"));
    assert_eq!(
        lab.dago(&["doctor", "--json"]).findings().get("storage", "failed")["subject"],
        path
    );
    lab.dago(&["image", "remove", "busybox"]).ok();
}
