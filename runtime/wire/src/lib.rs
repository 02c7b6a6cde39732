//! What two of DAGO's processes both have to know: the jail's layout, the messages between the
//! supervisor and the shim, the frames between machines, and the format of `agent.data`.
//!
//! The shim links it, so it stays small. It must not decide anything, nor say how long to wait.

pub mod archive;
pub mod control;
pub mod data;
pub mod dns;
pub mod frames;
pub mod request;
pub mod sandbox;
pub mod stream;
pub mod tls;
pub mod tree;

use std::path::{Component, Path};

/// The agent's home and working directory.
pub const HOME: &str = "/home/agent";
/// The shim's own file.
pub const SHIM: &str = "/dago/dago-shim";
/// Holds a link to the shim for each of [`COMMANDS`].
pub const BIN: &str = "/dago/bin";
/// The roots that a jail with secrets trusts, with its own authority.
pub const CERTIFICATES: &str = "/dago/ca-certificates.crt";
/// The shim's scratch folder.
pub const RUN: &str = "/run/dago";
/// Holds a link to the shim for each granted command, and in a sandbox for its own commands too.
pub const GRANTED: &str = "/run/dago/bin";
/// Where an agent sends its requests.
pub const SOCKET: &str = "/run/dago/socket";
/// A jail that observes the machine has the machine's root. All paths above then lie under this.
pub const OBSERVING_ROOT: &str = "/dev/shm/jail";
/// Takes the place of [`SOCKET`] there, since such a jail has no Unix sockets.
pub const OBSERVING_SOCKET: &str = "127.0.0.54:6154";
/// The names under which the shim is one of the agent's commands.
pub const COMMANDS: [&str; 12] = [
    "setdata",
    "getdata",
    "result",
    "go",
    "mail_result",
    "query",
    "require",
    "var",
    "unwind_agent",
    "agent_send",
    "attach",
    "why_denied",
];

/// The program.
pub const CODE: &str = "agent.code";
/// The state.
pub const DATA: &str = "agent.data";
/// The results.
pub const RESULT: &str = "agent.result";
/// Its name, its interpreter and what it asks for.
pub const MANIFEST: &str = "agent.toml";
/// Where mail about it goes.
pub const CONTACT: &str = "agent.contact";
/// In the archive of a command that was sent to a host: its standard input.
pub const STDIN: &str = ".dago-stdin";

/// Whether a symbolic link at the relative path `link` is sure to stay inside its archive.
///
/// `..` may only lead the target. After a name it would depend on whether that name is a link too.
pub fn link_stays_inside(link: &Path, target: &Path) -> bool {
    let mut parts = target.components().filter(|part| *part != Component::CurDir).peekable();
    let ups = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    !target.as_os_str().is_empty()
        && ups < link.components().count()
        && parts.all(|part| matches!(part, Component::Normal(_)))
}

/// Text without the byte-order mark and the CRLF line ends that some editors save.
pub fn unix_text(text: &[u8]) -> Vec<u8> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let ends_line = |at: usize| text[at..].starts_with(b"\r\n");
    (0..text.len()).filter(|&at| !ends_line(at)).map(|at| text[at]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_may_climb_only_as_far_as_it_is_deep() {
        let inside = |link, target| link_stays_inside(Path::new(link), Path::new(target));
        assert!(inside("a", "b/c") && inside("a", ".") && inside("d/a", "./../b"));
        assert!(!inside("a", "../b") && !inside("d/a", "../../b") && !inside("a", "/etc"));
        assert!(!inside("a", "self/..") && !inside("a", ""));
    }
}
