//! Layers that no tool would make. Each aims at the lab's folder `outside`, which stays as it was.

use dago_tests::{Lab, Ran};
use tar::EntryType::{self, Block, Char, Directory, Fifo, Link, Regular, Symlink};

use crate::fixtures::*;

/// Each entry is a kind, a path, and a link's target or a file's content.
fn import(lab: &Lab, entries: &[(EntryType, &str, &str)]) -> Ran {
    let mut tar = tar::Builder::new(Vec::new());
    for &(kind, path, text) in [(Regular, "plain", "plain")].iter().chain(entries) {
        let (body, target) = if kind == Regular { (text, "") } else { ("", text) };
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o6777);
        header.set_size(body.len() as u64);
        header.set_cksum();
        tar.append(&header, body.as_bytes()).unwrap();
    }
    lab.write("layer.tar", tar.into_inner().unwrap());
    lab.write("outside/victim", "untouched");
    let look = "stat -c '%n %a %h %s %y %z' outside outside/*; cat outside/victim";
    let before = sh(lab, look);
    let ran = lab.dago(&["image", "import", "layer.tar"]);
    assert_eq!(sh(lab, look), before);
    ran
}

/// From the root of an image in the making.
const UP: &str = "../../../../../outside";

#[test]
fn a_path_with_two_dots_is_refused() {
    let lab = Lab::new();
    for name in ["victim", "new", ".wh.victim", ".wh..wh..opq"] {
        import(&lab, &[(Regular, &format!("{UP}/{name}"), "x")]).refuses("must not have ..");
    }
    import(&lab, &[(Link, "twin", &format!("{UP}/victim"))]).refuses("must not have ..");
    import(&lab, &[(Regular, ".wh...", "")]).refuses("a whiteout must name a file");
    import(&lab, &[(Symlink, ".", &lab.at("outside"))]).refuses("must be a folder");
    assert_eq!(stored(&lab), "");
}

#[test]
fn an_absolute_path_is_one_in_the_image() {
    let lab = Lab::new();
    let victim = lab.at("outside/victim");
    import(&lab, &[(Regular, &victim, "inside")]).ok();
    assert_eq!(lab.read(&format!("{}{victim}", files_of(&lab, "layer"))), "inside");
    import(&lab, &[(Link, "twin", &victim)]).refuses("no file of the image");
}

#[test]
fn a_link_that_points_out_leads_to_a_place_in_the_image() {
    let lab = Lab::new();
    for (target, landing) in [(lab.at("outside"), lab.at("outside")), (UP.into(), "outside".into())]
    {
        let door = (Symlink, "door", &*target);
        import(&lab, &[door, (Regular, "door/victim", "inside")]).ok();
        assert_eq!(lab.read(&format!("{}/{landing}/victim", files_of(&lab, "layer"))), "inside");
        import(&lab, &[door, (Regular, "door/.wh.victim", "")]).ok();
        import(&lab, &[door, (Regular, "door/.wh..wh..opq", "")]).ok();
        import(&lab, &[door, (Directory, "door", "")]).ok();
        import(&lab, &[door, (Link, "twin", "door/victim")]).refuses("no file of the image");

        let file = (Symlink, "file", &*format!("{target}/victim"));
        import(
            &lab,
            &[file, (Link, "twin", "file"), (Regular, "file", "a"), (Regular, "twin", "b")],
        )
        .ok();
    }
}

#[test]
fn links_in_a_circle_are_refused() {
    let circle = [(Symlink, "a", "b"), (Symlink, "b", "a"), (Regular, "a/file", "")];
    import(&Lab::new(), &circle).refuses("go round in a circle");
}

#[test]
fn no_device_fifo_or_special_mode_bit_is_stored() {
    let lab = Lab::new();
    import(&lab, &[(Char, "c", ""), (Block, "b", ""), (Fifo, "f", ""), (Directory, "d", "")])
        .ok()
        .says("left out 3 devices and FIFOs");
    assert_eq!(
        sh(&lab, &format!("cd {}; stat -c '%n %a' *", files_of(&lab, "layer"))),
        "d 755\nplain 755"
    );
}

#[test]
fn an_archives_link_can_not_bring_in_a_file_of_the_host() {
    let lab = Lab::new();
    layout(&lab);
    let layer = blob(&lab.read_json(&blob(&tagged(&lab, "one")["digest"]))["layers"][0]["digest"]);
    sh(&lab, &format!("mv {layer} layout/moved; ln -s ../../moved {layer}"));
    sh(&lab, "tar -C layout -cf within.tar .; dago image import within.tar; dago image rm within");
    sh(&lab, &format!("ln -sf $PWD/layout/moved {layer}; tar -C layout -cf without.tar ."));
    lab.dago(&["image", "import", "without.tar"]).refuses("is missing");
}

#[test]
fn an_images_links_do_not_steer_the_making_of_the_jail() {
    let lab = Lab::new();
    busybox_tar(&lab);
    lab.write("outside/passwd", "secret:x:7:7::/:/bin/sh\n");
    sh(
        &lab,
        "chmod 777 outside; for name in etc dev proc sys tmp home run dago data; do
             ln -s $PWD/outside root/$name
         done
         ln -s /dev/fd/../../sys root/trap; ln -s /proc/sys root/door
         tar -C root -c . | dago image import - --name links",
    );
    lab.write("data/file", "shared\n");
    let script = "cat /data/in/file /etc/passwd; touch /tmp/a ~/a";
    let run = |share| lab.dago_run(&["--image=links", "--share", share, "--", "sh", "-c", script]);
    run("data:/data/in").ok().says("shared\n").says("agent:x:").never_says("secret");
    assert_eq!(sh(&lab, "ls -A outside"), "passwd");
    // A share there would hide the caps on what the jail may take of the account's budgets.
    run("data:/door").refuses("the jail needs /proc/sys for itself");
    run("data:/trap").refuses("the jail needs /proc/sys for itself");
}

#[test]
fn an_image_beyond_the_limits_is_refused() {
    let lab = Lab::new();
    sh(
        &lab,
        "truncate -s 3M zeros; tar -czf big.tgz zeros; tar -cSf sparse.tar zeros
         mkdir many; echo x | tee many/{1..20}; tar -cf many.tar many
         tar -cf deep.tar --transform \"s|^|$(printf 'a/%.0s' {1..200})|\" many/1",
    );
    let import = |source, limit| lab.dago(&["image", "import", source, limit]);
    for source in ["big.tgz", "sparse.tar"] {
        import(source, "--max-size=2M").refuses("larger than 2MiB; raise --max-size");
        import(source, "--max-size=3M").ok();
    }
    import("many.tar", "--max-entries=20").refuses("over 20 entries; raise --max-entries");
    import("many.tar", "--max-entries=21").ok();
    import("deep.tar", "--name=deep").refuses("over 128 folders deep");

    let mut tar = tar::Builder::new(Vec::new());
    tar.append_data(&mut tar::Header::new_gnu(), "n".repeat(2 << 20), &b""[..]).unwrap();
    lab.write("name.tar", tar.into_inner().unwrap());
    import("name.tar", "--name=name").refuses("bytes that belong to no file");
}
