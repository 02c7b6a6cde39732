//! A TCP server for tests of allowed ports.

use std::io::{self, Read, Write};
use std::net::TcpListener;

/// Answers each connection, once the client has closed its half, with all that it sent.
pub fn echo_server(address: &str) -> String {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            std::thread::spawn(move || -> io::Result<()> {
                let mut heard = Vec::new();
                stream.read_to_end(&mut heard)?;
                stream.write_all(&heard)
            });
        }
    });
    port.to_string()
}

/// A shell line that prints `hello` if it reaches an [`echo_server`].
pub fn ask(host: &str, port: &str) -> String {
    format!("echo hello | socat -t60 - TCP4:{host}:{port}")
}
