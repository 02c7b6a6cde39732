//! A sandbox's side of `forward`: one connection, as a command whose input and output it is.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};
use std::os::fd::AsFd;

/// Returns the exit status, which is 0 if both sides have ended in good order.
pub fn run(port: u16) -> u8 {
    carry(port).map_or_else(|error| writeln!(io::stderr(), "{error}").map_or(1, |()| 1), |()| 0)
}

fn carry(port: u16) -> io::Result<()> {
    let connect = |address: IpAddr| TcpStream::connect((address, port));
    let socket = connect(Ipv4Addr::LOCALHOST.into())
        .or_else(|first| connect(Ipv6Addr::LOCALHOST.into()).or(Err(first)))?;
    socket.set_nodelay(true)?;
    let [input, output] = [io::stdin().as_fd(), io::stdout().as_fd()]
        .map(|stream| stream.try_clone_to_owned().map(File::from));
    // So that the end of the output shows while the input goes on.
    rustix::stdio::dup2_stdout(File::create("/dev/null")?)?;
    let (inward, input) = (socket.try_clone()?, input?);
    let sending = std::thread::Builder::new()
        .spawn(move || pass(input, &inward).and_then(|()| inward.shutdown(Shutdown::Write)))?;
    pass(&socket, output?)?;
    // A server that has said all and closed need not have heard all.
    let _ = sending.join();
    Ok(())
}

fn pass(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..count])?;
    }
    Ok(())
}
