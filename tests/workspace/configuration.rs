//! An image's entry point, command, working folder and user.

use dago_tests::Lab;

use crate::layers::{add_layer, layout};
use crate::{run, sh};

#[test]
fn with_no_command_the_images_own_runs_and_a_given_one_keeps_its_meaning() {
    let lab = Lab::new();
    let _host = lab.host("a", "images = ['*']");
    layout(&lab);
    add_layer(
        &lab,
        "base",
        "app",
        r"mkdir app; printf '#!/bin/sh\necho $PWD $*\n' >app/start; chmod +x app/start",
    );
    sh(
        &lab,
        "umoci config --image layout:app --config.entrypoint ./start --config.cmd usual --config.workingdir /app",
    );
    sh(
        &lab,
        "for home in sender a; do for tag in app base; do dago --home $home image import layout --tag $tag --name $tag; done; done",
    );
    for program in ["dago-run -q", "dago send -qn a"] {
        let run = |words: &str| lab.bash(&format!("{program} {words}"));
        run("--image app").ok().prints("/app usual\n");
        run("--image app -- pwd").ok().prints("/home/agent\n");
        run("--image app --entrypoint /app/start --workdir /etc -- other words")
            .ok()
            .prints("/etc other words\n");
        run("--image app --entrypoint=").exits(125);
        run("--image app --entrypoint pwd").ok().prints("/home/agent\n");
        run("--image base").refuses("names no program");
        run("--workdir /absent -- true").exits(126).says("/absent is not there").says("--root");
    }
    sh(
        &lab,
        "umoci config --image layout:base --config.cmd pwd --config.workingdir /in/no/layer
         dago image import layout --tag base --name lacking",
    );
    lab.dago_run(&["--image", "lacking"]).ok().prints("/in/no/layer\n");
    run(&lab, "--image app --root", "pwd; echo $HOME $USER")
        .ok()
        .prints("/app\n/home/agent root\n");
    lab.write("project/file", "");
    run(&lab, "--image app --root --in project --workdir project", "ls").ok().prints("file\n");
    let w = lab.sandbox("--image app --root");
    assert_eq!(
        sh(&lab, &format!("dago sandbox exec {0} pwd; dago sandbox exec {0} --cwd . pwd", w.name)),
        "/app\n/home/agent"
    );
    lab.agent("agent", "result ran");
    lab.dago_run(&["--image", "app", "--root", "agent"]).ok().prints("ran\n");
    lab.dago_run(&["--workdir", "/", "agent"]).refuses("--workdir is for commands");
}

#[test]
fn what_the_images_user_may_read_is_readable_and_the_rest_of_roots_is_not() {
    let lab = Lab::new();
    layout(&lab);
    let files = r"mkdir -m 700 root; mkdir -m 770 group; printf '#!/bin/sh\necho tool\n' >root/tool; chmod 700 root/tool
                  echo group >group/file; chmod 770 group/file; echo private >private; chmod 600 private";
    add_layer(&lab, "base", "root", files);
    sh(
        &lab,
        "umoci config --image layout:root --tag user --config.user 1001; for tag in root user; do dago image import layout --tag $tag --name $tag; done",
    );
    let read = "/root/tool; cat /group/file /private";
    run(&lab, "--image root", read).ok().prints("tool\ngroup\nprivate\n");
    run(&lab, "--image user", read).fails().prints("group\n");
    run(&lab, "--image user --root", &format!("{read}; stat -c %a /root /group/file"))
        .ok()
        .prints("tool\ngroup\nprivate\n700\n770\n");
    assert_eq!(lab.dago(&["image", "list", "--json"]).json()[2]["own_bytes"], 0);
}
