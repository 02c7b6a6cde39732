//! Carries one TCP connection into a sandbox.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use anyhow::{Result, bail};
use dago_wire::sandbox::{Ask, MAX_DATA, Start, Stream};

use super::{Piece, Running, Sandboxes};

impl Sandboxes {
    /// Joins `socket` to `port` of the sandbox's loopback, until both have ended. Each direction ends by
    /// itself. After an error `socket` is reset, so that half an answer does not pass for a whole one.
    pub fn forward(&self, name: &str, port: u16, socket: &TcpStream) -> Result<()> {
        socket.set_nodelay(true)?;
        let carried = self.with(name, |connection| {
            let running =
                connection.start(Start { connect: Some(port), input: true, ..Start::default() })?;
            let mut control = running.control();
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    match io::copy(
                        &mut io::BufReader::with_capacity(MAX_DATA, socket),
                        &mut control,
                    ) {
                        Ok(_) => control.close(Stream::Stdin),
                        Err(_) => control.send(&Ask::Kill),
                    }
                });
                let passed = pass_output(running, port, socket);
                let _ = socket.shutdown(Shutdown::Read);
                passed
            })
        });
        carried.inspect_err(|_| {
            let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
        })
    }
}

fn pass_output(mut running: Running, port: u16, mut socket: &TcpStream) -> Result<()> {
    let mut words = String::new();
    loop {
        match running.piece()? {
            Piece::Output(Stream::Stdout, []) => drop(socket.shutdown(Shutdown::Write)),
            // A caller that has gone is no news.
            Piece::Output(Stream::Stdout, bytes) if socket.write_all(bytes).is_err() => {
                return Ok(());
            }
            Piece::Output(Stream::Stdout, _) => {}
            Piece::Output(_, bytes) => words = String::from_utf8_lossy(bytes).trim().into(),
            Piece::Finished(report)
                if report.exit_status == 0 || report.reason == dago_agent::Reason::Killed =>
            {
                return Ok(());
            }
            Piece::Finished(report) => {
                bail!("port {port} in the sandbox: {:.200}", report.message.unwrap_or(words))
            }
            Piece::Note(_) | Piece::Other => {}
        }
    }
}
