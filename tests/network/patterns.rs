//! What a pattern allows, and what it never does.

use dago_tests::{Lab, Run};
use serde_json::{Value, json};

use crate::{WEB, World};

#[test]
fn no_query_leaves_before_a_connection_and_each_connection_asks_afresh() {
    let lab = Lab::new();
    let world = World::new(&lab);
    world.jail(WEB, "getent hosts a.pkg.test A.b.PKG.test. >/dev/null").ok();
    for name in ["pkg.test", "a.other.test", "apkg.test", "a.pkg.test.org"] {
        world.jail(WEB, &format!("getent hosts {name}")).exits(2);
    }
    assert_eq!(world.asked("dns"), [""; 0]);

    world.bash(&format!("set -f; dago sandbox create --name w {WEB}")).ok();
    let fetch = || world.bash("dago sandbox exec w -- curl -sS moving.pkg.test");
    for (addresses, answer) in [
        ("203.0.113.2", "203.0.113.2\n"),
        ("2a00::2", "2a00::2\n"),
        // The first of each has no route, or does not answer.
        ("2a01::9 203.0.113.3", "203.0.113.3\n"),
        ("2a00::9 203.0.113.2", "203.0.113.2\n"),
        ("10.9.0.2 203.0.113.3", "203.0.113.3\n"),
    ] {
        world.add_names(&format!("moving.pkg.test {addresses}"));
        fetch().ok().prints(answer);
    }
    world.add_names("moving.pkg.test 10.9.0.2");
    fetch().fails().says("no public address");
    world.bash("dago sandbox exec w -- curl -sS gone.pkg.test").fails().says("can't reach it");
}

#[test]
fn a_pattern_reaches_no_inner_address_unless_its_network_is_allowed() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let serve = "exec /usr/bin/python3 -u -m http.server --bind :: --directory site 8000";
    lab.write("site/index.html", "private\n");
    let _own = world.command(serve).start().hear("Serving");
    let addresses = [
        "127.0.0.1",
        "127.9.9.9",
        "::1",
        "0.0.0.0",
        "::ffff:127.0.0.1",
        "10.9.0.1",
        "203.0.113.1",
        "2a00::1",
    ];
    for address in addresses {
        world.add_names(&format!("own.pkg.test {address}"));
        let fetch = "curl -sS own.pkg.test:8000";
        world.jail("--allow-port own.pkg.test:8000", fetch).ok().prints("private\n");
        world.jail("--allow-port *:8000", fetch).fails().prints("").says("--allow-network");
    }
    // The host's C library would read each of these as an address.
    let program = r#"import socket, struct
for name in "2130706433", "0x7f.1", "0177.0.0.1", "127.1", "127.0.0.1", "localhost", "a.localhost", "203.0.113.1":
    labels = b"".join(bytes([len(one)]) + one for one in name.encode().split(b"."))
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.sendto(struct.pack("!6H", 1, 0, 1, 0, 0, 0) + labels + b"\0\0\1\0\1", (open("/etc/resolv.conf").read().split("nameserver")[1].split()[0], 53))
        reply = resolver.recv(512)
    try:
        link = socket.create_connection((socket.inet_ntoa(reply[-4:]) if reply[7] else name, 8000))
        link.sendall(b"GET / HTTP/1.0\r\n\r\n")
        print(name, link.recv(9))
    except OSError:
        pass"#;
    lab.write("spelled.py", program);
    world.jail("--allow-port *:8000 --in spelled.py", "python3 spelled.py").ok().prints("");

    let fetch = "curl -sS inner.pkg.test";
    world
        .jail(WEB, fetch)
        .fails()
        .says("--allow-network 10.9.0.2")
        .reports("denied", json!(["inner.pkg.test:80"]));
    world.jail(&format!("{WEB} --allow-network 10.8.0.0/16"), fetch).fails();
    assert_eq!(world.asked("get"), [""; 0]);
    world.jail(&format!("{WEB} --allow-network 10.9.0.0/16"), fetch).ok().prints("10.9.0.2\n");
}

#[test]
fn tls_must_name_the_server_that_was_dialled_if_a_pattern_allowed_it() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let fronted = "curl -sSk --connect-to ::api.pkg.test: https://elsewhere.test/";
    let unnamed = "curl -sSk --connect-to ::api.pkg.test: https://192.0.2.1/";
    world.jail(WEB, "curl -sS https://API.pkg.test/").ok().prints("203.0.113.2\n");
    world.asked("get");
    world.jail(WEB, fronted).fails().says("TLS named elsewhere.test");
    world.jail(WEB, unnamed).fails().says("TLS named no server");
    assert_eq!(world.asked("get"), [""; 0]);
    world.jail("--allow-port api.pkg.test:443", &format!("{fronted} && {unnamed}")).ok();
}

#[test]
fn a_denial_is_reported_and_a_failed_run_names_the_flag() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let options = "--allow-port *.pkg.test:443";
    world
        .jail(options, "curl -s api.pkg.test:81; curl -s https://other.test")
        .fails()
        .says("--allow-port api.pkg.test:81")
        .says("--allow-port other.test:443")
        .reports("denied", json!(["api.pkg.test:81", "other.test"]));
    world.jail("", "curl -s https://other.test").fails().says("--allow-port other.test:443");
    world
        .jail("", "getent hosts other.test; true")
        .ok()
        .never_says("denied")
        .reports("denied", json!(["other.test"]));
}

#[test]
fn a_sender_gets_only_what_the_tiers_patterns_cover_and_the_log_has_each_name() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let _host = world.host("a").tier("ports = ['*.pkg.test:80']").start();
    let send = |options: &str, url: &str| {
        world.bash(&format!("set -f; dago send a {options} -- curl -sSL {url}"))
    };
    send("", "index.pkg.test").ok().prints("203.0.113.3\n");
    let log = lab.read("a/audit/audit.log");
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let traffic = Vec::from_iter(lines.filter(|line| line["event"] == "traffic"));
    assert_eq!(
        json!(Vec::from_iter(traffic.iter().map(|line| &line["to"]))),
        json!(["files.pkg.test:80", "index.pkg.test:80"])
    );
    assert!(traffic.iter().all(|line| {
        ["sent_bytes", "received_bytes"].iter().all(|key| line[key].as_u64() > Some(50))
    }));

    send("--allow-port api.pkg.test:80", "api.pkg.test").ok();
    send("--allow-port *.a.pkg.test:80", "api.pkg.test").exits(6);
    // To ask for it by its name does not make it more than the pattern allows.
    send("--allow-port inner.pkg.test:80", "inner.pkg.test")
        .fails()
        .says("`networks`")
        .never_says("10.9");
    for options in [
        "--allow-port *:80",
        "--allow-port *.test:80",
        "--allow-port api.pkg.test:443",
        "--allow-network 10.0.0.0/8",
    ] {
        send(options, "api.pkg.test").refuses("not granted");
    }
}

#[test]
fn a_mechanism_sees_the_name() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let tier = "ports = ['*.pkg.test:80']\nmechanisms = ['m']\n\
                [[mechanism]]\nname = 'm'\non = 'connect:files.pkg.test:80'\ndo = 'return'";
    let _host = world.host("a").tier(tier).start();
    world.bash("dago send a -- curl -sS api.pkg.test").ok();
    world.bash("dago send a -- curl -sS files.pkg.test").fails().prints("");
}
