//! Image files as tools other than Docker write them.

use dago_tests::{Lab, Ran};
use serde_json::{Value, json};
use tar::EntryType::{self, Char, Link, Regular};

use crate::fixtures::*;

/// Imports a docker archive as Jib writes one, with `change` made to its configuration.
fn import_with(lab: &Lab, change: impl Fn(&mut Value)) -> Ran {
    let layer = format!("sha256:{}", &sh(lab, "sha256sum busybox.tar")[..64]);
    let mut config = json!({
        "architecture": ARCHITECTURE, "os": "linux", "config": {"Env": ["GREETING=hi"]},
        "rootfs": {"type": "layers", "diff_ids": [layer]},
    });
    change(&mut config);
    lab.write("config.json", config.to_string());
    let list =
        json!([{"config": "config.json", "repoTags": ["jib:1"], "layers": ["busybox.tar.gz"]}]);
    lab.write("manifest.json", list.to_string());
    sh(lab, "tar -cf jib.tar config.json manifest.json busybox.tar.gz");
    lab.dago(&["image", "import", "jib.tar"])
}

fn lab_with_layer() -> Lab {
    let lab = Lab::new();
    busybox_tar(&lab);
    sh(&lab, "gzip -1k busybox.tar");
    lab
}

#[test]
fn a_docker_archives_configuration_may_have_any_name() {
    let lab = lab_with_layer();
    import_with(&lab, |_| {}).ok();
    inside(&lab, "jib", "echo $GREETING").prints("hi\n");
    let listed = lab.dago(&["image", "list", "--json"]).json();
    assert_eq!(listed[1]["digest"], format!("sha256:{}", &sh(&lab, "sha256sum config.json")[..64]));
}

#[test]
fn a_configuration_that_skopeo_takes_is_taken() {
    let lab = lab_with_layer();
    for (key, value) in [
        ("config", json!({"Volumes": {"/d": null}})),
        ("config", json!({"ExposedPorts": {"80/tcp": null}, "Labels": {"a": null}, "Env": null})),
        ("config", json!(null)),
        ("history", json!([null, {"created": null}])),
        ("architecture", json!(std::env::consts::ARCH)),
        ("architecture", json!("")),
        ("os", json!(null)),
    ] {
        import_with(&lab, |config| config[key] = value.clone()).ok();
        sh(&lab, "skopeo copy -q docker-archive:jib.tar dir:copy");
    }
}

#[test]
fn a_variable_that_no_process_can_have_is_left_out() {
    let lab = lab_with_layer();
    import_with(&lab, |it| it["config"]["Env"] = json!(["=x", "BARE", "A=\0", "B=1=2"])).ok();
    assert_eq!(lab.dago(&["image", "list", "--json"]).json()[1]["env"], json!({"B": "1=2"}));
}

#[test]
fn what_is_no_image_or_does_not_add_up_is_refused_with_the_way_out() {
    let lab = lab_with_layer();
    import_with(&lab, |it| *it = json!({"name": "chart"})).refuses("is an artifact");
    import_with(&lab, |it| it["rootfs"] = json!({})).refuses("lists 0; make it anew");
    import_with(&lab, |it| it["os"] = json!("windows")).refuses("get one that is built for");
}

#[test]
fn an_index_needs_no_more_than_digests_and_its_artifacts_are_passed_over() {
    let lab = Lab::new();
    layout(&lab);
    let signature = json!({"digest": format!("sha256:{}", "0".repeat(64)), "artifactType": "a/b"});
    let digest = &tagged(&lab, "one")["digest"];
    let image = json!({"digest": digest, "platform": {}, "annotations": {"a": null}});
    lab.write("layout/index.json", json!({"manifests": [signature, image]}).to_string());
    lab.dago(&["image", "import", "layout"]).ok();
}

#[test]
fn skopeos_own_folder_and_an_archive_with_no_end_marker_are_taken() {
    let lab = Lab::new();
    layout(&lab);
    make_index(&lab, &["s390x", ARCHITECTURE]);
    sh(
        &lab,
        "skopeo copy -q oci:layout:one dir:single; skopeo copy -q --all oci:layout:one dir:all
         tar -b1 -C layout -c . | head -c -1024 >unended.tar; skopeo inspect oci-archive:unended.tar",
    );
    for source in ["single", "all", "unended.tar"] {
        lab.dago(&["image", "import", source, "--name", "it"]).ok();
        assert_eq!(inside(&lab, "it", "echo $BUILT_FOR").line(), ARCHITECTURE);
    }
}

#[test]
fn a_hard_link_to_itself_keeps_the_file() {
    let lab = Lab::new();
    sh(
        &lab,
        "mkdir -p root/usr; echo kept >root/usr/a; ln -s usr root/bin
         tar -C root -cf twice.tar bin usr usr/a ./usr/a bin/a; dago image import twice.tar",
    );
    lab.bash("tar -tvf twice.tar").says("usr/a link to usr/a");
    assert_eq!(lab.read(&format!("{}/usr/a", files_of(&lab, "twice"))), "kept\n");
}

#[test]
fn old_folders_blank_modes_and_links_to_devices_are_taken() {
    let lab = Lab::new();
    let import = |entries: &[(EntryType, &str, &str)]| {
        let mut tar = tar::Builder::new(Vec::new());
        for &(kind, path, target) in [(Regular, "file", "")].iter().chain(entries) {
            let (mut header, body) = (tar::Header::new_old(), &b"x"[..usize::from(path == "file")]);
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(kind);
            header.set_size(body.len() as u64);
            header.set_cksum();
            tar.append(&header, body).unwrap();
        }
        lab.write("layer.tar", tar.into_inner().unwrap());
        lab.dago(&["image", "import", "layer.tar"])
    };
    import(&[(Regular, "./", ""), (Regular, "tmp/", ""), (Char, "tty", ""), (Link, "twin", "tty")])
        .ok()
        .says("left out 2 devices");
    assert_eq!(sh(&lab, &format!("ls -p {} | xargs", files_of(&lab, "layer"))), "file tmp/");
    import(&[(Link, "absent", "absent")]).refuses("no file of the image; make the layer anew");
}
