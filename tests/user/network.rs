//! Allowed ports and denied ones. Every target is a listener of the test's own.

use std::net::{TcpListener, UdpSocket};

use dago_tests::{Lab, ask, echo_server};

#[test]
fn with_no_port_allowed_there_is_only_its_own_loopback() {
    let (lab, port) = (Lab::new(), echo_server("127.0.0.1"));
    lab.bash(&ask("localhost", &port)).ok().prints("hello\n");
    lab.jail(&[], &ask("localhost", &port)).fails().says("Connection refused");
    lab.jail(&[], &ask("host", &port)).fails().says("Network is unreachable");
    let own = "import socket; own = socket.create_server(('localhost', 8000)); socket.create_connection(('localhost', 8000))";
    lab.python(&[], own).ok();
}

#[test]
fn an_allowed_port_is_reached_over_a_veth_and_its_neighbour_is_not() {
    let (lab, allowed, other) = (Lab::new(), echo_server("127.0.0.1"), echo_server("127.0.0.1"));
    let options = ["--allow-port", &allowed];
    lab.jail(&options, "cat /proc/net/dev").ok().says("eth0");
    for name in ["host", "localhost"] {
        lab.jail(&options, &ask(name, &allowed)).ok().prints("hello\n");
    }
    lab.jail(&options, &ask("host", &other)).fails().says("Permission denied");
    lab.jail(&options, &ask("localhost", &other)).fails().says("Connection refused");
}

#[test]
fn a_port_is_allowed_at_one_address() {
    let (lab, allowed, other) = (Lab::new(), echo_server("127.0.0.2"), echo_server("127.0.0.2"));
    let options = ["--allow-port", &format!("127.0.0.2:{allowed}")];
    lab.jail(&options, &ask("127.0.0.2", &allowed)).ok().prints("hello\n");
    lab.jail(&options, &ask("127.0.0.2", &other)).fails();
    lab.jail(&options, &ask("host", &allowed)).fails();
}

#[test]
fn ports_that_look_like_another_tools_are_not_taken_in_silence() {
    let lab = Lab::new();
    lab.jail(&["--allow-port", "a.test:80,443"], "true")
        .ok()
        .says("443 is a port of the host's own loopback; write a.test:443");
    lab.jail(&["--allow-port", "80,443,a.test:80,host:81"], "true").ok().never_says("loopback");
    lab.jail(&["--allow-port", "8080:80"], "true").refuses("dago sandbox forward");
}

#[test]
fn udp_to_an_allowed_port_is_denied() {
    let (lab, socket) = (Lab::new(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let port = socket.local_addr().unwrap().port().to_string();
    let send = |host| format!("echo hello | socat -u - UDP4:{host}:{port}");
    lab.bash(&send("localhost")).ok();
    lab.jail(&["--allow-port", &port], &send("host")).fails().says("Permission denied");
}

#[test]
fn binding_to_the_device_reaches_no_other_port() {
    let (lab, allowed, other) = (Lab::new(), echo_server("127.0.0.1"), echo_server("127.0.0.1"));
    let bound = |port| format!("{},so-bindtodevice=eth0", ask("host", port));
    lab.jail(&["--allow-port", &allowed], &bound(&allowed)).ok().prints("hello\n");
    lab.jail(&["--allow-port", &allowed], &bound(&other)).fails().prints("");
}

#[test]
fn many_connections_carry_their_own_bytes_at_once() {
    let (lab, port) = (Lab::new(), echo_server("127.0.0.1"));
    let program = format!(
        "import os, socket
open_ = [(socket.create_connection(('host', {port})), os.urandom(20_000_000 if n == 0 else 50_000)) for n in range(300)]
for connection, data in open_: connection.sendall(data)
for connection, data in open_: connection.shutdown(socket.SHUT_WR)
print(sum(connection.makefile('rb').read() == data for connection, data in open_))"
    );
    lab.python(&["--allow-port", &port], &program).ok().prints("300\n");
}

#[test]
fn an_allowed_port_that_is_closed_fails_and_says_why() {
    let socket = rustix::net::socket(
        rustix::net::AddressFamily::INET,
        rustix::net::SocketType::STREAM,
        None,
    )
    .unwrap();
    rustix::net::bind(&socket, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let port =
        TcpListener::from(socket.try_clone().unwrap()).local_addr().unwrap().port().to_string();
    let read = format!("import socket; socket.create_connection(('host', {port})).recv(1)");
    Lab::new()
        .python(&["--allow-port", &port], &read)
        .exits(1)
        .says("is allowed, but the host can't reach it");
}
