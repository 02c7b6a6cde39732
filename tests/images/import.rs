//! `dago image import`.

use dago_tests::Lab;
use serde_json::json;

use crate::fixtures::*;

#[test]
fn an_agent_runs_in_an_image_that_has_only_busybox() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    lab.agent(
        "agent",
        "setdata word kept; result $DAGO_IMAGE $(getdata word) $(id -un) $(ls /bin/bash)",
    );
    lab.dago_run(&["--image", "busybox", "agent.tar"]).ok().prints("busybox kept agent\n");
    lab.jail(&[], "echo $DAGO_IMAGE; ls /bin/bash").ok().prints("host\n/bin/bash\n");
}

#[test]
fn an_image_is_read_only_and_has_nothing_of_the_host_below_it() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    inside(&lab, "busybox", "touch /bin/new").fails().says("Read-only");
    inside(&lab, "busybox", "touch ~/new /tmp/new /var/tmp/new").ok();
    inside(&lab, "busybox", "ls /usr || ls /../usr || ls /etc/ssl").fails();
    inside(&lab, "busybox", "cut -d' ' -f5 /proc/self/mountinfo | grep -cx /").prints("1\n");
}

#[test]
fn each_form_of_an_image_gives_the_same_files() {
    let lab = Lab::new();
    layout(&lab);
    sh(
        &lab,
        "skopeo copy -q oci:layout:one docker-archive:saved.tar:team/tool:1
         skopeo copy -q oci:layout:one oci-archive:packed.tar
         skopeo copy -q --dest-compress-format zstd docker-archive:saved.tar oci:zstd
         gzip <saved.tar >zipped.tar.gz; gzip <busybox.tar | dago image import - --name piped",
    );
    let compare = |name: &str| {
        sh(&lab, &format!("diff -r --no-dereference root {}", files_of(&lab, name)));
        remove(&lab, name);
    };
    compare("piped");
    for source in ["layout", "saved.tar", "packed.tar", "zstd", "zipped.tar.gz"] {
        lab.dago(&["image", "import", source]).ok().says("unpacking layer 1 of 1");
        let name = source.split('.').next().unwrap();
        inside(&lab, name, "echo $GREETING").ok().prints("hello\n");
        compare(name);
    }
}

#[test]
fn a_docker_archive_that_is_also_a_layout_needs_no_entry_in_its_index() {
    let lab = Lab::new();
    busybox_tar(&lab);
    let store = |file: &str| {
        let hex = sh(&lab, &format!("sha256sum {file} | cut -c-64"));
        sh(&lab, &format!("install -D {file} saved/blobs/sha256/{hex}"));
        hex
    };
    let layer = store("busybox.tar");
    let config = json!({
        "architecture": ARCHITECTURE, "os": "linux", "container_config": {},
        "config": {"Env": ["GREETING=hi"], "Cmd": null, "Volumes": {"/d": null}, "Labels": null},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{layer}")]},
    });
    lab.write("config", config.to_string());
    let [config, layer] = [store("config"), layer].map(|hex| format!("blobs/sha256/{hex}"));
    let list = json!([{"Config": config, "RepoTags": null, "Layers": [layer]}]);
    lab.write("saved/manifest.json", list.to_string());
    lab.write("saved/index.json", r#"{"schemaVersion": 2, "manifests": null}"#);
    lab.write("saved/oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#);
    sh(&lab, "tar -C saved -c . | dago image import - --name saved");
    inside(&lab, "saved", "echo $GREETING").prints("hi\n");
    lab.bash("tar -c saved | dago image import - --name wrapped").says("if a folder wraps it");
}

#[test]
fn whiteouts_remove_what_lower_layers_made_just_as_in_umoci() {
    let lab = Lab::new();
    layout(&lab);
    sh(
        &lab,
        "mkdir -p 1/{gone/deep,opaque/sub,kept,swap,usr/lib} 2/{opaque/sub,kept,lib,flip}
         touch 1/{gone/deep/a,opaque/old,opaque/sub/old,kept/a,kept/b,swap/a,flip,usr/lib/old}
         echo first >1/kept/linked; ln 1/kept/linked 1/kept/twin; ln -s usr/lib 1/lib
         touch 2/{.wh.gone,opaque/{a,sub/new,.wh..wh..opq,z},kept/{.wh.a,.wh.never},swap,flip/a}
         touch 2/lib/{new,.wh.old}; echo second >2/kept/linked
         tar -C 1 -cf 1.tar .
         tar -C 2 -cf 2.tar .wh.gone opaque/{a,sub,.wh..wh..opq,z} kept swap flip lib/{new,.wh.old}
         for layer in 1 2; do umoci raw add-layer --image layout:one $layer.tar; done
         umoci unpack --rootless --image layout:one bundle; dago image import layout",
    );
    let look = "ls -RF gone kept opaque swap flip usr 2>/dev/null | grep .";
    let unpacked = sh(&lab, &format!("cd bundle/rootfs; busybox {look} || true"));
    assert_eq!(inside(&lab, "layout", &format!("cd /; {look}")).line(), unpacked);
    inside(&lab, "layout", "cd /; echo gone* opaque/* opaque/sub/* kept/* lib/*; cat kept/[lt]*")
        .prints(
            "gone* opaque/a opaque/sub opaque/z opaque/sub/new kept/b kept/linked kept/twin \
             lib/new\nsecond\nfirst\n",
        );
}

#[test]
fn an_index_gives_the_image_for_this_machine() {
    let lab = Lab::new();
    layout(&lab);
    make_index(&lab, &["s390x", ARCHITECTURE, "riscv64"]);
    lab.dago(&["image", "import", "layout"]).ok();
    assert_eq!(inside(&lab, "layout", "echo $BUILT_FOR").line(), ARCHITECTURE);
}

#[test]
fn an_image_for_other_machines_is_refused_by_their_names() {
    let lab = Lab::new();
    layout(&lab);
    sh(&lab, "cp -r layout single; umoci config --image single:one --architecture s390x");
    lab.dago(&["image", "import", "single"]).refuses("is for linux/s390x, and this machine is");
    make_index(&lab, &["s390x", "riscv64"]);
    lab.dago(&["image", "import", "layout"]).refuses("is for linux/s390x, linux/riscv64, and");
}

#[test]
fn one_of_several_images_is_picked_by_its_tag() {
    let lab = Lab::new();
    layout(&lab);
    sh(&lab, "umoci config --image layout:one --tag two --config.env GREETING=bye");
    lab.dago(&["image", "import", "layout"]).refuses("pick one with --tag: one, two");
    lab.dago(&["image", "import", "layout", "--tag", "ne"]).refuses("no image called ne");
    lab.dago(&["image", "import", "layout", "--tag", "two"]).ok();
    inside(&lab, "layout", "echo $GREETING").prints("bye\n");
}

#[test]
fn the_images_variables_apply_but_not_over_dagos_or_the_callers() {
    let lab = Lab::new();
    layout(&lab);
    let variables = "--config.env={HOME=/root,PATH=/bin,LANG=C,DAGO_IMAGE=x,DAGO_OTHER=x}";
    sh(&lab, &format!("umoci config --image layout:one {variables}; dago image import layout"));
    lab.agent("agent", "result $GREETING $HOME $PATH $LANG $DAGO_IMAGE $DAGO_OTHER");
    lab.dago_run(&["--image", "layout", "--env", "GREETING=mine", "agent.tar"])
        .prints("mine /home/agent /dago/bin:/bin C layout\n");
}

#[test]
fn an_image_keeps_its_users_and_its_own_user_may_read_all_its_files() {
    let lab = Lab::new();
    busybox_tar(&lab);
    lab.write("more/etc/passwd", "daemon:x:2:2::/:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\n");
    sh(
        &lab,
        "echo words | tee more/roots more/nodes; chmod 600 more/roots more/nodes
         tar -C more -rf busybox.tar --owner=root:0 etc roots
         tar -C more -rf busybox.tar --owner=node:1000 --mtime=@1234567 nodes
         umask 077; dago image import busybox.tar",
    );
    inside(&lab, "busybox", "id -un; id -u daemon; id -u root").prints("agent\n2\n0\n");
    inside(&lab, "busybox", "cat /nodes; stat -c %Y /nodes").prints("words\n1234567\n");
    inside(&lab, "busybox", "cat /roots").ok().prints("words\n");
}

#[test]
fn a_share_can_be_put_anywhere_in_an_image() {
    let lab = Lab::new();
    busybox_tar(&lab);
    lab.write("data/file", "shared ");
    sh(&lab, "ln -s /bin root/link; tar -C root -c . | dago image import - --name linked");
    let shares = ["--share=data:/a/b", "--share=data:/bin/c", "--share=data/file:/link/d/e"];
    let cat = ["--image", "linked", "--", "/link/cat", "/a/b/file", "/bin/c/file", "/bin/d/e"];
    lab.dago_run(&[&shares[..], &cat].concat()).ok().prints("shared shared shared ");
}

#[test]
fn a_changed_manifest_configuration_or_layer_is_refused() {
    let lab = Lab::new();
    layout(&lab);
    let manifest = blob(&tagged(&lab, "one")["digest"]);
    let parts = lab.read_json(&manifest);
    sh(&lab, "cp -r layout whole; dago image import whole; dago image rm whole");
    // Each change leaves the file valid, so that only its digest can tell.
    for (what, file, from, to) in [
        ("the manifest", manifest.clone(), &b"{"[..], &b"{ "[..]),
        ("the configuration", blob(&parts["config"]["digest"]), b"hello", b"HELLO"),
        (
            "layer 1 of 1",
            blob(&parts["layers"][0]["digest"]),
            b"\x1f\x8b\x08\0\0",
            b"\x1f\x8b\x08\0\x01",
        ),
    ] {
        tamper(&lab, &file, from, to);
        lab.dago(&["image", "import", "layout"]).refuses(&format!("{what}: its digest is"));
        sh(&lab, "rm -r layout; cp -r whole layout");
    }
    assert_eq!(stored(&lab), "");
}

#[test]
fn a_changed_docker_archive_is_refused() {
    let lab = Lab::new();
    layout(&lab);
    sh(&lab, "skopeo copy -q oci:layout:one docker-archive:layer.tar; cp layer.tar config.tar");
    lab.dago(&["image", "import", "layer.tar"]).ok();
    remove(&lab, "layer");
    tamper(&lab, "layer.tar", b"BusyBox v", b"Changed v");
    lab.dago(&["image", "import", "layer.tar"]).refuses("layer 1 of 1: its digest is");
    tamper(&lab, "config.tar", b"GREETING=hello", b"GREETING=HELLO");
    lab.dago(&["image", "import", "config.tar"]).refuses("the configuration: its digest is");
}

#[test]
fn a_file_that_is_no_image_is_called_what_it_is() {
    let lab = Lab::new();
    busybox_tar(&lab);
    sh(
        &lab,
        "python3 -m zipfile -c files.zip root/bin/busybox; seq 1000 >text; tar -cf empty.tar -T /dev/null
         head -c 100000 busybox.tar >cut.tar; tar -b1 -cf - text | head -c -1024 >unended.tar",
    );
    for (source, words) in [
        ("files.zip", "it is a zip file"),
        ("text", "can't read it as a tar"),
        ("empty.tar", "it holds no files"),
        ("cut.tar", "the tar is cut short"),
        ("unended.tar", "the tar is cut short"),
        ("root", "it is not an OCI layout"),
        ("absent.tar", "No such file"),
    ] {
        lab.dago(&["image", "import", source]).refuses(words);
    }
    assert_eq!(stored(&lab), "");
}

#[test]
fn the_tars_of_other_tools_give_the_same_files() {
    let lab = Lab::new();
    busybox_tar(&lab);
    sh(
        &lab,
        "cd root; truncate -s 1M holes; echo middle >>holes; truncate -s 2M holes; echo a >$'é\\nb'",
    );
    for pack in [
        "bsdtar -czf - -C root .",
        "bsdtar -cf - --zstd -C root .",
        "tar -c -C root . | pzstd -q",
        "tar -cS --format=pax -C root .",
        "tar -c -V label -C root .",
        "tar -c -g snapshot -C root .",
    ] {
        sh(&lab, &format!("{pack} | dago image import - --name packed"));
        sh(&lab, &format!("diff -r --no-dereference root {}", files_of(&lab, "packed")));
    }
}

#[test]
fn opaque_markers_do_not_have_a_folder_listed_again() {
    let lab = Lab::new();
    let listings = |markers: u32| {
        let script = format!(
            "mkdir -p root/usr/lib; echo a >root/usr/lib/a; touch root/usr/.wh..wh..opq
             (echo usr/lib/a; printf 'usr/.wh..wh..opq\\n%.0s' {{1..{markers}}}) | tar -C root -cf {markers}.tar -T -
             strace -f -o calls -e trace=getdents64 dago --home home{markers} image import {markers}.tar
             grep -c getdents64 calls"
        );
        sh(&lab, &script)
    };
    assert_eq!(listings(100), listings(1));
}
