//! Images that share layers, and `dago image export`, `list` and `prune`.

use dago_tests::Lab;

use crate::{busybox, run, scratch, sh};

/// The layout `layout`, with busybox as the image `base`.
pub fn layout(lab: &Lab) {
    busybox(lab, "other");
    sh(
        lab,
        "umoci init --layout layout; umoci new --image layout:base; umoci raw add-layer --image layout:base busybox.tar",
    );
}

/// Makes the image `tag` of `below` and what `script` writes.
pub fn add_layer(lab: &Lab, below: &str, tag: &str, script: &str) {
    let tar = "tar -C ../new --owner=0 --group=0 -cf ../new.tar .";
    sh(
        lab,
        &format!(
            "rm -rf new; mkdir new; cd new; {script}; {tar}; cd ..; umoci raw add-layer --image layout:{below} --tag {tag} new.tar"
        ),
    );
}

#[test]
fn ten_images_with_one_base_cost_one_base_until_the_last_is_removed() {
    let lab = Lab::new();
    layout(&lab);
    let room = || sh(&lab, "du -sk sender/images | cut -f1").parse::<u64>().unwrap() << 10;
    let base = lab.path("root/bin/busybox").metadata().unwrap().len();
    for number in 0..10 {
        add_layer(&lab, "base", &format!("i{number}"), &format!("echo {number} >number"));
        sh(&lab, &format!("dago image import layout --tag i{number} --name i{number}"));
    }
    assert!(room() < base * 3 / 2, "{}", room());
    let listed = &lab.dago(&["image", "list", "--json"]).json()[1];
    assert!(listed["size_bytes"].as_u64() > Some(base) && listed["own_bytes"] == 2, "{listed}");
    sh(&lab, "dago image rm i{0..8}");
    run(&lab, "--image i9 --root", "cat /number; stat -c %h /bin/busybox").ok().prints("9\n1\n");
    assert_eq!(scratch(&lab), "copy copy");
    lab.dago(&["image", "prune"]).ok().says("2 idle copies");
    assert_eq!(scratch(&lab), "");

    // As a crash between a layer and its record would leave it.
    sh(&lab, "rm -r sender/images/i9");
    lab.dago(&["image", "prune"]).ok().says("MiB of unused layers");
    assert!(room() < 50_000);
}

/// A layer is compared with what umoci makes of the same image.
#[test]
fn random_stacks_of_layers_show_what_umoci_unpacks_also_after_an_export() {
    let lab = Lab::new();
    layout(&lab);
    let (mut random, mut below) = (fastrand::Rng::with_seed(1), "base".to_owned());
    let look =
        "cd t; find . | sort | while read -r path; do echo $path $(cat $path 2>/dev/null); done";
    for number in 0..40 {
        let mut script = String::from("mkdir t");
        for top in ["a", "b", "c"] {
            let inner = ["x", "y"][random.usize(..2)];
            script += &match random.u8(..8) {
                0 => format!("; touch t/.wh.{top}"),
                1 => format!("; echo {number} >t/{top}"),
                2 => format!(
                    "; mkdir t/{top}; touch t/{top}/.wh..wh..opq; echo {number} >t/{top}/{inner}"
                ),
                3 => format!("; mkdir t/{top}; touch t/{top}/.wh.{inner}"),
                4 | 5 => format!(
                    "; mkdir -p t/{top}/{inner}; echo {number} >t/{top}/{inner}/{}",
                    number % 3
                ),
                _ => String::new(),
            };
        }
        let tag = format!("i{number}");
        add_layer(&lab, &below, &tag, &script);
        below = tag;
        if number % 8 != 7 && number != 33 {
            continue;
        }
        let unpack = |image: &str| {
            sh(
                &lab,
                &format!(
                    "rm -rf u; umoci unpack --rootless --image {image} u; cd u/rootfs; sh -c '{look}'"
                ),
            ) + "\n"
        };
        let expected = unpack(&format!("layout:{below}"));
        sh(&lab, &format!("dago image import layout --tag {below} --name {below}"));
        for options in ["", "--root"] {
            run(&lab, &format!("--image {below} {options} --workdir /"), look).prints(&expected);
        }
        sh(&lab, &format!("rm -rf export; dago image export {below} export"));
        assert_eq!(unpack("export:latest"), expected);
    }
}

#[test]
fn skopeo_takes_an_export_and_it_comes_back_as_it_was() {
    let lab = Lab::new();
    layout(&lab);
    sh(
        &lab,
        "umoci config --image layout:base --config.env A=b --config.cmd cat --config.cmd secret --config.workingdir /opt",
    );
    sh(&lab, "dago image import layout --name base");
    let w = lab.sandbox("--image base --root");
    let change = "echo hush >secret; chmod 600 secret; rm /etc/gone; touch ~/note";
    lab.dago(&["sandbox", "exec", &w.name, "sh", "-c", change]).ok();
    sh(
        &lab,
        &format!("dago sandbox snapshot {} tools:1; dago image export tools:1 export", w.name),
    );
    lab.dago(&["image", "export", "tools:1", "export"]).refuses("is there already");
    sh(
        &lab,
        "skopeo copy --quiet oci:export:1 docker-archive:saved.tar:tools:1; dago --home other image import saved.tar",
    );
    lab.dago_run(&["--home", "other", "--image", "saved"]).ok().prints("hush\n");
    run(&lab, "--home other --image saved --root", "echo $A; stat -c %a secret; ls /etc/gone")
        .prints("b\n600\n");
    assert_eq!(
        sh(&lab, "umoci unpack --rootless --image export:1 u; ls u/rootfs/home/agent"),
        "note"
    );
}

#[test]
fn an_export_keeps_the_owners_that_its_user_needs() {
    let lab = Lab::new();
    layout(&lab);
    sh(
        &lab,
        "mkdir -p new/{app,open}; echo mine >new/app/file; chmod -R go= new/app; tar -C new --owner=7 --group=8 -cf new.tar app open
         umoci raw add-layer --image layout:base new.tar; umoci config --image layout:base --config.user 7:8
         dago image import layout --name app; dago image export app export; dago image import export --name again",
    );
    run(&lab, "--image again", "cat /app/file").ok().prints("mine\n");
    let owners = "for blob in export/blobs/*/*; do tar --numeric-owner -tvf $blob 2>/dev/null || true; done | grep -c ' 7/8 '";
    assert_eq!(sh(&lab, owners), "3");
    lab.bash("mkdir empty; cd empty; dago image export app .").refuses("working folder");
}
