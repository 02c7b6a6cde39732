//! TCP from inside to a server on the host's loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Instant;

use dago_tests::{Lab, Run, project};
use rustix::event::{PollFd, PollFlags, poll};

use crate::measure::table;

/// With this and an address as its arguments, the benchmark is the client.
pub const CLIENT: &str = "tcp-client";
const PIECE: usize = 128 << 10;
const PIECES: usize = 16_000;
const ROUND_TRIPS: usize = 10_000;
const CONNECTIONS: usize = 1000;
/// A connection's first byte says what it is for.
const SINK: u8 = b's';
const ECHO: u8 = b'e';

fn serve(listener: TcpListener) {
    let mut buffer = vec![0; PIECE];
    for mut stream in listener.incoming().flatten() {
        let mut purpose = None;
        while let Ok(count @ 1..) = stream.read(&mut buffer) {
            if *purpose.get_or_insert(buffer[0]) == ECHO {
                stream.write_all(&buffer[..count]).unwrap();
            }
        }
    }
}

/// A relay with no namespace, no check, and one connection at a time.
fn relay(listener: TcpListener, port: u16) {
    let mut buffer = vec![0; PIECE];
    for near in listener.incoming().flatten() {
        let sockets = [near, TcpStream::connect(("127.0.0.1", port)).unwrap()];
        let mut open = vec![0, 1];
        while !open.is_empty() {
            let interest = |&side: &usize| PollFd::new(&sockets[side], PollFlags::IN);
            let mut interests = Vec::from_iter(open.iter().map(interest));
            poll(&mut interests, None).unwrap();
            let index = interests.iter().position(|one| !one.revents().is_empty()).unwrap();
            let (mut from, mut to) = (&sockets[open[index]], &sockets[1 - open[index]]);
            match from.read(&mut buffer).unwrap() {
                0 => _ = (open.remove(index), to.shutdown(Shutdown::Write)),
                count => to.write_all(&buffer[..count]).unwrap(),
            }
        }
    }
}

/// Prints megabytes a second, microseconds for a round trip, and connections a second.
pub fn client(address: &str) {
    let address = address.to_socket_addrs().unwrap().next().unwrap();
    let connect = || TcpStream::connect(address).unwrap();
    let ask = |mut stream: &TcpStream| {
        stream.write_all(&[ECHO]).and_then(|()| stream.read_exact(&mut [0])).unwrap()
    };
    let seconds = |work: &dyn Fn()| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    let bulk = seconds(&|| {
        let (mut stream, piece) = (connect(), vec![SINK; PIECE]);
        (0..PIECES).for_each(|_| stream.write_all(&piece).unwrap());
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    });
    let trips = seconds(&|| {
        let stream = connect();
        (0..ROUND_TRIPS).for_each(|_| ask(&stream));
    });
    let connections = seconds(&|| (0..CONNECTIONS).for_each(|_| ask(&connect())));
    let rate = (PIECES * PIECE) as f64 / 1e6 / bulk;
    println!("{rate} {} {}", trips * 1e6 / ROUND_TRIPS as f64, CONNECTIONS as f64 / connections);
}

pub fn main(lab: &Lab) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(|| serve(listener));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let relayed = listener.local_addr().unwrap();
    std::thread::spawn(move || relay(listener, port));
    let program = project("suite");
    let (program, asked) = (program.display(), format!("{CLIENT} 127.0.0.1:{port}"));
    let jail = format!("dago-run --quiet --allow-port {port} --share {program}:/suite -- /suite");
    let pasta = format!("pasta --quiet -t none -u none -U none -T {port} -- {program}");
    let pattern = jail
        .replace(&format!("port {port}"), &format!("port *.test:{port} --allow-network 127.0.0.1"));
    let mut contenders = vec![
        ("dago-run, by a pattern", format!("{pattern} {CLIENT} bench.test:{port}")),
        ("dago-run, to host: by the veth", format!("{jail} {CLIENT} host:{port}")),
        ("dago-run, to localhost", format!("{jail} {asked}")),
        ("pasta", format!("{pasta} {asked}")),
        ("a bare relay", format!("{program} {CLIENT} {relayed}")),
        ("direct", format!("{program} {asked}")),
    ];
    lab.write("names", "127.0.0.1 localhost bench.test\n");
    let with_name =
        ["unshare", "--mount", "sh", "-c", "mount --bind names /etc/hosts && exec \"$@\"", "-"];
    let run = |words: &str| {
        let mut words = words.split_whitespace();
        lab.command_under(&with_name, words.next().unwrap()).args(words).run()
    };
    let trial = run(&contenders[3].1);
    if trial.status != 0 || trial.stdout.is_empty() {
        println!("\npasta does not run here: {}", trial.stderr.trim());
        contenders.remove(3);
    }
    let mut figures = vec![[const { Vec::<f64>::new() }; 3]; contenders.len()];
    for _ in 0..9 {
        for ((_, words), figures) in contenders.iter().zip(&mut figures) {
            for (figure, all) in run(words).line().split(' ').zip(figures) {
                all.push(figure.parse().unwrap());
            }
        }
    }
    let titles = ["TCP one way, in MB/s", "A round trip, in µs", "Connections a second"];
    for (kind, title) in titles.into_iter().enumerate() {
        let rows = contenders.iter().zip(&figures).map(|((name, _), all)| (*name, &all[kind][..]));
        table(title, &rows.collect::<Vec<_>>());
    }
}
