//! Images to test with, made by tar and umoci.

use std::fs;

use dago_tests::{Lab, Ran};
use serde_json::{Value, json};

/// Runs a script that must succeed. A tool that is missing is named by bash.
#[track_caller]
pub fn sh(lab: &Lab, script: &str) -> String {
    lab.bash(&format!("set -eo pipefail; {script}")).line()
}

/// The folder `root` and `busybox.tar`, with busybox and nothing else.
pub fn busybox_tar(lab: &Lab) {
    sh(
        lab,
        "mkdir -p root/bin; cp /bin/busybox root/bin
         for name in sh cat ls id env stat touch cut grep; do ln -s busybox root/bin/$name; done
         tar -C root -cf busybox.tar .",
    );
}

/// Stores the image `busybox` in the DAGO home `home`.
pub fn busybox(lab: &Lab, home: &str) {
    busybox_tar(lab);
    lab.dago(&["--home", home, "image", "import", "busybox.tar"]).ok();
}

/// The OCI layout `layout`, whose image `one` has busybox and the variable GREETING.
pub fn layout(lab: &Lab) {
    busybox_tar(lab);
    sh(
        lab,
        "umoci init --layout layout; umoci new --image layout:one
         umoci raw add-layer --image layout:one busybox.tar
         umoci config --image layout:one --config.env GREETING=hello; umoci gc --layout layout",
    );
}

/// Leaves the layout one image, `one`: an index of images for these architectures. Each has its
/// own in the variable BUILT_FOR.
pub fn make_index(lab: &Lab, architectures: &[&str]) {
    let entry = |name: &&str| {
        let flags = format!("--tag {name} --architecture {name} --config.env BUILT_FOR={name}");
        sh(lab, &format!("umoci config --image layout:one {flags}"));
        let mut entry = tagged(lab, name);
        entry["annotations"] = json!({});
        entry["platform"] = json!({"os": "linux", "architecture": name});
        entry
    };
    let kind = "application/vnd.oci.image.index.v1+json";
    let entries: Vec<Value> = architectures.iter().map(entry).collect();
    let index = json!({"schemaVersion": 2, "mediaType": kind, "manifests": entries}).to_string();
    lab.write("index", &index);
    let digest = format!("sha256:{}", &sh(lab, "sha256sum index")[..64]);
    lab.write(&blob(&json!(digest)), &index);
    let name = json!({"org.opencontainers.image.ref.name": "one"});
    let top =
        json!({"mediaType": kind, "digest": digest, "size": index.len(), "annotations": name});
    lab.write("layout/index.json", json!({"schemaVersion": 2, "manifests": [top]}).to_string());
}

/// This machine's, as OCI names it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };

/// The layout's descriptor of the image `tag`.
pub fn tagged(lab: &Lab, tag: &str) -> Value {
    let index = lab.read_json("layout/index.json");
    let is_it = |one: &&Value| one["annotations"]["org.opencontainers.image.ref.name"] == tag;
    index["manifests"].as_array().unwrap().iter().find(is_it).unwrap().clone()
}

pub fn blob(digest: &Value) -> String {
    format!("layout/blobs/{}", digest.as_str().unwrap().replace(':', "/"))
}

/// Changes the first `from` in a file to `to`.
#[track_caller]
pub fn tamper(lab: &Lab, file: &str, from: &[u8], to: &[u8]) {
    let bytes = fs::read(lab.path(file)).unwrap();
    let at = bytes.windows(from.len()).position(|window| window == from).unwrap();
    lab.write(file, [&bytes[..at], to, &bytes[at + from.len()..]].concat());
}

/// A line for sh, in a jail of that image.
#[track_caller]
pub fn inside(lab: &Lab, image: &str, script: &str) -> Ran {
    lab.dago_run(&["--image", image, "--", "sh", "-c", script])
}

/// All that the store's folder holds, hidden work too, but for the layers that its images have.
pub fn stored(lab: &Lab) -> String {
    let unused = "for id in $(ls -A .layers); do grep -qs $id */image.json || echo $id; done";
    sh(lab, &format!("cd sender/images; {{ ls -A -I .layers; {unused}; }} | xargs"))
}

/// The folder with the files of an image that has one layer.
pub fn files_of(lab: &Lab, image: &str) -> String {
    let record = lab.read_json(&format!("sender/images/{image}/image.json"));
    assert_eq!(record["layers"].as_array().unwrap().len(), 1);
    format!("sender/images/.layers/{}", record["layers"][0]["id"].as_str().unwrap())
}

/// Removes an image, so that the next of its layers is read and not taken from the store.
pub fn remove(lab: &Lab, image: &str) {
    lab.dago(&["image", "remove", image]).ok();
}

/// `tls.crt` and `tls.key`, for a server called `name`, as in `DNS:localhost`.
pub fn certificate(lab: &Lab, name: &str) {
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key";
    let marks = format!("-addext subjectAltName={name} -addext basicConstraints=CA:false");
    sh(lab, &format!("openssl req -x509 {key} {marks} -subj /CN=lab -out tls.crt"));
}
