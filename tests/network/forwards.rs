//! `dago sandbox forward`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use dago_tests::{Lab, Run, Running, Sandbox};

/// Echoes each piece at once, and says more after the client's half has closed.
const ECHO: &str = r#"import socket, threading
def serve(link):
    with link:
        while piece := link.recv(1 << 16):
            link.sendall(piece)
        link.sendall(b"end")
listener = socket.create_server(("127.0.0.1", 7000))
print("ready", flush=True)
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]]).start()"#;

/// Returns the address too.
fn forward(w: &Sandbox, host: &str, ports: &str) -> (Running, String) {
    // Twenty connections to a host take more descriptors than this.
    let line = format!("ulimit -Sn 32; exec dago sandbox forward {host} {} {ports}", w.name);
    let running = w.lab.command("bash").args(["-c", &line]).start().hear("\n");
    let address = running.output().trim().to_owned();
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    (running, address)
}

#[test]
fn it_carries_a_page_a_dialogue_and_a_half_close_here_and_from_a_host() {
    let lab = Lab::new();
    let _host = lab.host("a", "sandboxes = 1");
    lab.write("echo.py", ECHO);
    for host in ["", "--host a"] {
        let w = lab.sandbox(&format!("{host} --in echo.py"));
        let _servers = [
            w.start(
                "",
                "echo ready; echo page >index.html; python3 -u -m http.server --bind ::1 8000",
            )
            .hear("Serving"),
            w.start("", "python3 echo.py").hear("ready"),
        ];
        let (_page, address) = forward(&w, host, "0:8000");
        lab.bash(&format!("curl -sS --parallel '{address}/?[1-20]' 2>/dev/null | uniq -c | xargs"))
            .prints("20 page\n");
        lab.bash(&format!("dago sandbox forward {host} {} {}:1", w.name, &address[10..]))
            .refuses("can't listen");

        let (echo, address) = forward(&w, host, "0:7000");
        let (link, large) = (TcpStream::connect(address).unwrap(), vec![7; 20 << 20]);
        // In turns, as after a WebSocket's opening.
        for byte in 0..5 {
            let mut answer = [9];
            (&link).write_all(&[byte]).and_then(|()| (&link).read_exact(&mut answer)).unwrap();
            assert_eq!(answer, [byte]);
        }
        let mut rest = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (&link).write_all(&large).and_then(|()| link.shutdown(Shutdown::Write)).unwrap()
            });
            (&link).read_to_end(&mut rest).unwrap();
        });
        assert!(rest == [&large[..], b"end"].concat());

        let (closed, address) = forward(&w, host, "0:9");
        lab.bash(&format!("curl -s {address}")).fails();
        closed.hear("port 9");
        w.remove().ok();
        echo.wait().exits(125).says("removed");
    }
}
