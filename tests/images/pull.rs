//! `dago image pull`, from a real registry on loopback.

use std::net::TcpStream;

use dago_tests::{Lab, Run, Running, until};

use crate::fixtures::*;
use crate::server::{Server, answer};

struct Registry {
    address: String,
    _server: Running,
}

impl Registry {
    /// A guarded one speaks TLS with the certificate `tls.crt`, and takes ada:sesame only.
    fn start(lab: &Lab, guarded: bool) -> Self {
        let [b, c, d] = [(); 3].map(|()| fastrand::u8(1..255));
        let (host, root) = (format!("127.{b}.{c}.{d}"), lab.at(""));
        let address = format!("{host}:25000");
        let mut settings = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {root}registry}}}}\nhttp:\n  net: tcp\n"
        );
        if guarded {
            certificate(lab, &format!("IP:{host}"));
            sh(lab, "htpasswd -Bbc passwords ada sesame");
            settings += &format!(
                "  tls: {{certificate: {root}tls.crt, key: {root}tls.key}}\n\
                 auth: {{htpasswd: {{realm: lab, path: {root}passwords}}}}\n"
            );
        }
        lab.write("registry.yml", settings);
        Self { _server: serve(lab, &address), address }
    }

    /// Pushes the layout's image, and returns its reference.
    fn push(&self, lab: &Lab, options: &str) -> String {
        let reference = format!("{}/team/tool:1.2", self.address);
        let options = format!("-q --dest-tls-verify=false {options}");
        sh(lab, &format!("skopeo copy {options} oci:layout:one docker://{reference}"));
        reference
    }
}

/// By the settings in `registry.yml`.
fn serve(lab: &Lab, address: &str) -> Running {
    let mut command = lab.command("docker-registry");
    let mut server =
        command.args(["serve", "registry.yml"]).env("REGISTRY_HTTP_ADDR", address).start();
    until("the registry listened", || {
        assert!(server.child.try_wait().unwrap().is_none(), "{}", server.output());
        TcpStream::connect(address).is_ok()
    });
    server
}

#[test]
fn an_agent_runs_in_a_pulled_image() {
    let lab = Lab::new();
    layout(&lab);
    let registry = Registry::start(&lab, false);
    lab.agent("agent", "result $GREETING from $DAGO_IMAGE");
    for format in ["oci", "v2s2"] {
        let reference = registry.push(&lab, &format!("--format {format}"));
        lab.dago(&["image", "pull", &reference])
            .ok()
            .says("using plain HTTP")
            .says("fetching layer 1 of 1");
        lab.dago_run(&["--image", "tool:1.2", "agent.tar"]).ok().prints("hello from tool:1.2\n");
        let inspect = format!("skopeo inspect --tls-verify=false docker://{reference}");
        let listed = lab.dago(&["image", "list", "--json"]).json();
        assert_eq!(listed[1]["digest"], lab.bash(&inspect).ok().json()["Digest"]);
        remove(&lab, "tool:1.2");
    }
}

#[test]
fn a_reference_is_taken_as_people_type_it_or_refused_with_its_form() {
    let lab = Lab::new();
    layout(&lab);
    let registry = Registry::start(&lab, false);
    let reference = registry.push(&lab, "");
    for typed in [format!("docker://{reference}"), reference.replacen("127.0.0.1", "LOCALHOST", 1)]
    {
        lab.dago(&["image", "pull", &typed]).ok().says("stored tool:1.2");
        remove(&lab, "tool:1.2");
    }
    for typed in [format!("https://{reference}"), reference.replace("/tool:", "/Tool:")] {
        lab.dago(&["image", "pull", &typed]).fails().says("write REGISTRY/NAME:TAG");
    }
}

#[test]
fn a_pull_takes_this_machines_image_from_an_index() {
    let lab = Lab::new();
    layout(&lab);
    make_index(&lab, &["s390x", ARCHITECTURE, "riscv64"]);
    let registry = Registry::start(&lab, false);
    for format in ["oci", "v2s2"] {
        let reference = registry.push(&lab, &format!("--all --format {format}"));
        lab.dago(&["image", "pull", &reference, "--name", format]).ok();
        assert_eq!(inside(&lab, format, "echo $BUILT_FOR").line(), ARCHITECTURE);
    }
}

#[test]
fn what_a_registry_has_changed_is_refused() {
    let lab = Lab::new();
    layout(&lab);
    let registry = Registry::start(&lab, false);
    let digest = tagged(&lab, "one")["digest"].clone();
    let manifest = lab.read_json(&blob(&digest));
    let reference = registry.push(&lab, "--preserve-digests");
    let pinned = reference.replace(":1.2", &format!("@{}", digest.as_str().unwrap()));
    lab.dago(&["image", "pull", &pinned]).ok();
    remove(&lab, "tool");
    for (digest, from, to) in [
        (&manifest["layers"][0]["digest"], &b"\x1f\x8b\x08\0\0"[..], &b"\x1f\x8b\x08\0\x01"[..]),
        (&manifest["config"]["digest"], b"hello", b"HELLO"),
        (&digest, b"{", b"{ "),
    ] {
        let hex = &digest.as_str().unwrap()["sha256:".len()..];
        let file = format!("registry/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]);
        tamper(&lab, &file, from, to);
        lab.dago(&["image", "pull", &pinned, "--name", "changed"]).refuses("digest");
        tamper(&lab, &file, to, from);
    }
    assert_eq!(stored(&lab), "");
}

#[test]
fn a_pull_checks_the_certificate_and_logs_in_from_the_usual_files() {
    let lab = Lab::new();
    layout(&lab);
    let registry = Registry::start(&lab, true);
    let reference = registry.push(&lab, "--dest-creds ada:sesame");
    let pull =
        |variables: &str| lab.bash(&format!("HOME=$PWD {variables} dago image pull {reference}"));
    let trusting = "SSL_CERT_FILE=tls.crt";
    pull(trusting).refuses("refuses a pull without a login");

    let login = "skopeo login --tls-verify=false -u ada -p sesame --authfile";
    sh(&lab, &format!("mkdir .docker; {login} .docker/config.json {}", registry.address));
    pull("").refuses("certificate").never_says("plain HTTP");
    pull(trusting).ok().never_says("plain HTTP");
    sh(&lab, "mkdir -p run/containers; mv .docker/config.json run/containers/auth.json");
    pull(&format!("{trusting} XDG_RUNTIME_DIR=run")).ok();

    let wrong = serde_json::json!({"auths": {&registry.address: {"auth": "YWRhOndyb25n"}}});
    lab.write("wrong.json", wrong.to_string());
    pull(&format!("{trusting} REGISTRY_AUTH_FILE=wrong.json")).refuses("refuses the login of ada");
}

#[test]
fn a_registrys_root_and_our_own_certificate_come_from_certs_d() {
    let lab = Lab::new();
    layout(&lab);
    let registry = Registry::start(&lab, true);
    let reference = registry.push(&lab, "--dest-creds ada:sesame");
    let (address, folder) = (registry.address.clone(), ".config/containers/certs.d");
    drop(registry);
    sh(&lab, "sed -i '/^auth/d; s|tls.key|&, clientcas: [tls.crt]|' registry.yml");
    let _server = serve(&lab, &address.replace(":25000", ":25002"));
    let [address, reference] = [address, reference].map(|text| text.replace(":25000", ":25002"));
    let (pull, folder) =
        (format!("HOME=$PWD dago image pull {reference}"), format!("{folder}/{address}"));
    lab.bash(&pull).refuses(&format!("save that as ~/{folder}/ca.crt"));
    sh(&lab, &format!("install -D tls.crt {folder}/ca.crt"));
    lab.bash(&pull).refuses("client.cert");
    sh(&lab, &format!("cp tls.crt {folder}/client.cert; cp tls.key {folder}/client.key; {pull}"));
}

#[test]
fn a_registry_on_loopback_is_not_reached_through_a_proxy() {
    let lab = Lab::new();
    layout(&lab);
    let registry = Registry::start(&lab, false);
    let (reference, closed) =
        (registry.push(&lab, ""), registry.address.replace(":25000", ":25001"));
    sh(&lab, &format!("env {{http,https}}_proxy=http://{closed} dago image pull {reference}"));
    lab.dago(&["image", "pull", &reference.replace("tool:1.2", "tool:9")])
        .refuses("manifest unknown");
    lab.dago(&["image", "pull", &format!("{closed}/tool")]).refuses("Connection refused");
}

#[test]
fn a_registry_and_the_server_that_it_points_to_are_found_by_name() {
    let lab = Lab::new();
    layout(&lab);
    lab.write("hosts", "127.0.0.1 blobs.lab\n");
    let by_name = |server: &Server, name| server.address.replace("127.0.0.1", name);
    let blobs = Server::start(&lab, |_, usual| usual);
    let pull_from = |name| {
        let other = by_name(&blobs, name);
        let registry = Server::start(&lab, move |request, usual| match request.is_for("/blobs/") {
            true => answer(307, &format!("Location: http://{other}{}\r\n", &request.line[4..]), ""),
            false => usual,
        });
        let pull = format!("dago image pull {}/team/tool", by_name(&registry, "localhost"));
        lab.bash(&format!("HOME=$PWD unshare -rm sh -c 'mount --bind hosts /etc/hosts && {pull}'"))
    };
    pull_from("--help").refuses("starts with a hyphen");
    pull_from("blobs.lab").ok();
    assert!(!blobs.requests("/blobs/").is_empty());
}

#[test]
fn a_pull_replaces_an_image_from_another_source_only_by_name() {
    let lab = Lab::new();
    layout(&lab);
    let registries = [(); 2].map(|()| Registry::start(&lab, false));
    let [first, second] = registries.each_ref().map(|registry| registry.push(&lab, ""));
    let source = || lab.dago(&["image", "list", "--json"]).json()[1]["source"].clone();
    lab.dago(&["image", "pull", &first]).ok();
    lab.dago(&["image", "pull", &first]).ok();
    lab.dago(&["image", "pull", &second]).refuses(&format!("is from {first}")).says("--name");
    assert_eq!(source(), first);
    lab.dago(&["image", "pull", &second, "--name", "tool:1.2"]).ok();
    assert_eq!(source(), second);
}

#[test]
fn only_dago_holds_the_registry_client() {
    let lab = Lab::new();
    // Words of the registry's logins and of its protocol.
    for word in ["REGISTRY_AUTH_FILE", "docker-content-digest"] {
        let search = format!("cd $(dirname $(command -v dago)) && grep -lF {word} dago dago-run");
        lab.bash(&search).ok().prints("dago\n");
    }
}

#[test]
fn neither_program_needs_a_library() {
    for program in ["dago", "dago-run"] {
        Lab::new().bash(&format!("ldd $(which {program})")).prints("\tstatically linked\n");
    }
}
