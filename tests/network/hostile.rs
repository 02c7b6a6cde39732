//! Bad input from the jail.

use dago_tests::{Lab, Ran};

use crate::{WEB, World};

#[track_caller]
fn python(world: &World, options: &str, program: &str) -> Ran {
    world.lab.write("p.py", format!("import os, random, socket, ssl\nrandom.seed(1)\n{program}"));
    world.jail(
        &format!("{WEB} --in p.py {options}"),
        "python3 p.py && curl -sS https://api.pkg.test",
    )
}

#[test]
fn malformed_dns_and_10_000_names_leave_the_resolver_working() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let program = r#"server = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
resolver = socket.socket(type=socket.SOCK_DGRAM)
for length in list(range(80)) + [9000]:
    for head in b"", b"id\0\0\0\1\0\0\0\0\0\0", b"id\0\0\0\1\0\0\0\0\0\0\xc0\x0c":
        resolver.sendto(head + random.randbytes(length), (server, 53))
print(len({socket.gethostbyname(f"n{number}.pkg.test") for number in range(10_000)}))
for number in range(1000):
    try: print(socket.gethostbyname(f"n{number}.test"))
    except OSError: pass"#;
    let ran = python(&world, "", program).ok().prints("10000\n203.0.113.2\n");
    assert_eq!(ran.report["denied"].as_array().unwrap().len(), 50);
    assert!(world.asked("dns").iter().all(|name| name == "api.pkg.test"));
}

#[test]
fn malformed_tls_is_reset_and_a_hello_in_pieces_is_still_read() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let program = r#"def hello(name):
    output = ssl.MemoryBIO()
    try: ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), output, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError: return output.read()
def is_passed_on(*pieces):
    with socket.create_connection(("api.pkg.test", 443)) as link:
        try:
            for piece in pieces:
                link.sendall(piece)
            link.shutdown(socket.SHUT_WR)
            link.recv(1)
            return True
        except OSError:
            return False
def in_records(whole):
    return [b"\x16\3\1" + len(part).to_bytes(2, "big") + part for part in (whole[5:60], whole[60:140], whole[140:])]
ours, other = hello("api.pkg.test"), hello("elsewhere.test")
print(is_passed_on(ours[:1], ours[1:9], ours[9:]), is_passed_on(*in_records(ours)))
bad = [[other[:1], other[1:]], [b"\x16\2" + other[2:]], in_records(other), [b"\x15\3\1\0\2\1\x5a", other], [ours[:-1]], [b"\x16\3\1\xff\xff" + bytes(99_000)]]
print(any(is_passed_on(*pieces) for pieces in bad + [[b"\x16\3" + random.randbytes(size)] for size in range(50)]))"#;
    python(&world, "", program).ok().prints("True True\nFalse\n203.0.113.2\n");
}

#[test]
fn connections_that_never_speak_hold_up_neither_others_nor_a_limit() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let program = r#"links = [socket.create_connection(("files.pkg.test", 443)) for _ in range(200)]
for link in links[:100]: link.send(b"\x16\3\1")
os.system("curl -sS https://api.pkg.test")
links[0].recv(1)"#;
    python(&world, "--wall-time 8s", program).exits(124).prints("203.0.113.2\n");
}
