//! A TCP destination that a jail may reach.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

/// An allowed TCP destination: `4444` on the host's loopback, or `db.lab:5432`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    /// A name in lower case, or an IPv4 address. `None` is the host's loopback.
    pub host: Option<String>,
    pub number: u16,
}

crate::stored_as_text!(Port);

impl Port {
    /// The first half of every address that a jail's own network has.
    const JAILS_NETWORK: [u8; 2] = [198, 18];

    /// Whether it is on the host's loopback.
    pub fn is_local(&self) -> bool {
        self.host.is_none()
    }
}

impl FromStr for Port {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (host, number) = lower.rsplit_once(':').unwrap_or(("host", &lower));
        let number = number.trim().parse().ok().filter(|&number| number > 0);
        let number =
            number.with_context(|| format!("{text:?} is not a port; write 4444 or NAME:4444"))?;
        let host = host.trim();
        ensure!(crate::text::is_plain_name(host), "{host:?} is not a host name or an IPv4 address");
        let own = |address: Ipv4Addr| address.octets()[..2] == Self::JAILS_NETWORK;
        ensure!(
            !host.parse().is_ok_and(|address| own(address) || Ipv4Addr::is_unspecified(&address)),
            "the jail can't reach {host} by its address; give it a name"
        );
        let host = (!matches!(host, "host" | "localhost" | "127.0.0.1")).then(|| host.to_owned());
        Ok(Self { host, number })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.host.iter().try_for_each(|host| write!(out, "{host}:"))?;
        write!(out, "{}", self.number)
    }
}
