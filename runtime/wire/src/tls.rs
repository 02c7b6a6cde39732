//! Between a jail's relay and the two confined children that read TLS for it.

use serde::{Deserialize, Serialize};

/// The only argument of the child that finds the server name in a client's first bytes. Each packet on
/// its standard input is those bytes, and it answers each with a [`Hello`].
pub const HELLO_FLAG: &str = "--internal-hello";
/// A ClientHello with post-quantum keys has some 2,000.
pub const MAX_HELLO: usize = 32 << 10;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Hello {
    Incomplete,
    /// `None` if it names no server, or is malformed.
    Names(Option<String>),
}

/// The only argument of the child that puts secrets into requests. Its standard input is a
/// [`Channel`](crate::control::Channel). The first message carries a file with its [`Setup`], in whose
/// place it writes the certificates that the jail is to trust. Each later one is a server's index, and
/// carries the jail's end and the server's end of a connection.
pub const SECRETS_FLAG: &str = "--internal-secrets";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    pub servers: Vec<Server>,
    /// In place of the system's.
    pub roots: Option<std::path::PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Server {
    pub host: String,
    /// Each stand-in, with its value.
    pub secrets: Vec<(String, String)>,
}

impl std::fmt::Debug for Setup {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_list().entries(self.servers.iter().map(|server| &server.host)).finish()
    }
}
