//! A host as ssh is to be told it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use dago_common::text::is_plain_name;

/// `[USER@]HOST[:PORT]`. Nothing in it can be an option, a URL or a `%` token to ssh.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub(super) login: String,
    pub(super) port: Option<u16>,
}

dago_common::stored_as_text!(Destination);

impl FromStr for Destination {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (login, port) = text.trim().split_once(':').unwrap_or((text.trim(), ""));
        let number = port.parse().ok().filter(|&number| number > 0);
        ensure!(
            login.splitn(2, '@').all(is_plain_name) && (port.is_empty() || number.is_some()),
            "{text:?} is not a host; write HOST, USER@HOST or HOST:PORT"
        );
        Ok(Self { login: login.to_owned(), port: number })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.login)?;
        self.port.iter().try_for_each(|port| write!(out, ":{port}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Destination;

    #[test]
    fn only_a_plain_host_is_a_destination() {
        for text in ["penne", "agent@db.lab", "10.0.0.1:2222"] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), text);
        }
        for text in
            ["", " ", "-oProxyCommand=x", "ssh://h", "../x", "a%h", "a b", "a@-b", "a@b@c", "h:0"]
        {
            assert!(text.parse::<Destination>().is_err(), "{text}");
        }
    }
}
