//! A TCP destination that a jail may reach.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

/// An allowed TCP destination: `4444` on the host's loopback, `db.lab:5432`, or a pattern such as
/// `*.example.org:443`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    /// A name or a pattern in lower case, or an IPv4 address. `None` is the host's loopback.
    pub host: Option<String>,
    pub number: u16,
}

crate::stored_as_text!(Port);

impl Port {
    /// The first half of the addresses that a jail's own network has from its start.
    const JAILS_NETWORK: [u8; 2] = [198, 18];

    /// Whether it is on the host's loopback.
    pub fn is_local(&self) -> bool {
        self.host.is_none()
    }

    pub fn is_pattern(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.starts_with('*'))
    }

    /// Whether it stands for `name`. A `*` stands for one or more labels, and never for an address.
    pub fn matches(&self, name: &str) -> bool {
        match self.host.as_deref().map(|host| (host, host.strip_prefix('*'))) {
            Some((_, Some(ending))) => name.ends_with(ending) && name.parse::<Ipv4Addr>().is_err(),
            Some((host, None)) => host == name,
            None => false,
        }
    }

    /// Whether it allows all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self == other
            || self.number == other.number
                && other.host.as_ref().is_some_and(|name| self.matches(name))
    }
}

impl FromStr for Port {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (host, number) = lower.rsplit_once(':').unwrap_or(("host", &lower));
        let number = number.trim().parse().ok().filter(|&number| number > 0);
        let number = number.with_context(|| {
            match lower.contains('.') && !lower.contains(':') || lower == "*" {
                true => format!("{text:?} is not a port; add its number, as in {lower}:443"),
                false => format!("{text:?} is not a port; write 4444 or NAME:4444"),
            }
        })?;
        let host = host.trim();
        let name = if host == "*" { "any" } else { host.strip_prefix("*.").unwrap_or(host) };
        ensure!(
            crate::text::is_plain_name(name),
            "{host:?} is not a host name or an IPv4 address{}",
            if host.contains('*') {
                "; a pattern is * or starts with *., as in *.example.org"
            } else {
                ""
            }
        );
        // After a single label, the dot keeps the host from trying its own domains.
        let host =
            Some(host.trim_end_matches('.')).filter(|bare| bare.contains('.')).unwrap_or(host);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_the_same_with_its_final_dot_and_one_with_no_number_is_told_so() {
        let read = |text: &str| {
            text.parse::<Port>().map_or_else(|why| why.to_string(), |port| port.to_string())
        };
        assert_eq!(
            ["A.org.:80", "*.org.:80", "db.:80"].map(read),
            ["a.org:80", "*.org:80", "db.:80"]
        );
        assert!(read("*.a.org").ends_with("as in *.a.org:443"));
        assert!(read("a.org:http").ends_with("NAME:4444"));
    }

    #[test]
    fn a_pattern_covers_the_names_and_the_patterns_below_it_and_no_address() {
        let covers =
            |one: &str, other: &str| one.parse::<Port>().unwrap().covers(&other.parse().unwrap());
        for other in [
            "a.example.org:443",
            "A.b.Example.org:443",
            "*.a.example.org:443",
            "*.example.org.:443",
        ] {
            assert!(covers("*.example.org:443", other) && covers("*:443", other), "{other}");
        }
        for other in
            ["example.org:443", "badexample.org:443", "a.example.org:80", "*.org:443", "*:443"]
        {
            assert!(!covers("*.example.org:443", other), "{other}");
        }
        assert!(
            !covers("*:443", "443")
                && !covers("*:443", "10.0.0.1:443")
                && !covers("a.org:1", "*.a.org:1")
        );
        assert!(
            ["a*.org:1", "*a.org:1", "a.*:1", "*.:1", "**:1", "*"]
                .iter()
                .all(|bad| bad.parse::<Port>().is_err())
        );
    }
}
