//! A host as ssh is to be told it.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use anyhow::{Context, Error, Result};

use crate::text::is_plain_name;

/// `[USER@]HOST[:PORT]`. Nothing in it can be an option, a URL or a word of a shell's to ssh.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    /// Empty, or the user's name with the `@` after it.
    user: String,
    /// An IPv6 address is in its shortest form, with no brackets.
    host: String,
    port: Option<u16>,
}

crate::stored_as_text!(Destination);

impl Destination {
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// The argument for ssh, which has no place for the port.
    pub fn login(&self) -> String {
        format!("{}{}", self.user, self.host)
    }

    fn parse(text: &str) -> Option<Self> {
        // As in ssh, the last `@` ends the user's name.
        let (user, place) = text.split_at(text.rfind('@').map_or(0, |at| at + 1));
        user.strip_suffix('@').is_none_or(is_user_name).then_some(())?;
        let (host, port) = match place.strip_prefix('[') {
            Some(rest) => match rest.split_once(']')? {
                (address, "") => (ipv6(address)?, ""),
                (address, port) => (ipv6(address)?, port.strip_prefix(':')?),
            },
            None if place.matches(':').count() > 1 => (ipv6(place)?, ""),
            None => {
                let (name, port) = place.split_once(':').unwrap_or((place, ""));
                (is_plain_name(name).then(|| name.to_owned())?, port)
            }
        };
        let number = port.parse().ok().filter(|&number| number > 0);
        (port.is_empty() || number.is_some()).then(|| Self {
            user: user.into(),
            host,
            port: number,
        })
    }
}

/// A directory's accounts are named like mail addresses, or `DOMAIN\name`, and a machine's end in `$`.
pub fn is_user_name(text: &str) -> bool {
    let plain = text.strip_suffix('$').unwrap_or(text).replace(char::is_alphanumeric, "a");
    text.len() <= 253 && plain.split(['@', '+', '\\']).all(is_plain_name)
}

/// It may name its interface, as in `fe80::1%eth0`.
fn ipv6(text: &str) -> Option<String> {
    let (address, zone) = text.split_at(text.find('%').unwrap_or(text.len()));
    let address: Ipv6Addr = address.parse().ok()?;
    zone.strip_prefix('%').is_none_or(is_plain_name).then(|| format!("{address}{zone}"))
}

impl FromStr for Destination {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text.trim()).with_context(|| {
            format!("{text:?} is not a host; write HOST, USER@HOST, HOST:PORT or [IPV6]:PORT")
        })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(out, "{}[{}]", self.user, self.host)?,
            false => out.write_str(&self.login())?,
        }
        self.port.iter().try_for_each(|port| write!(out, ":{port}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Destination;

    #[test]
    fn each_destination_has_one_spelling() {
        for (text, shown, login) in [
            ("penne", "penne", "penne"),
            ("agent@10.0.0.1:2222", "agent@10.0.0.1:2222", "agent@10.0.0.1"),
            ("ada+x@corp.example@db", "ada+x@corp.example@db", "ada+x@corp.example@db"),
            ("::1", "[::1]", "::1"),
            ("ada@[2001:DB8:0::01]:22", "ada@[2001:db8::1]:22", "ada@2001:db8::1"),
            ("fe80::1%eth0", "[fe80::1%eth0]", "fe80::1%eth0"),
        ] {
            let to: Destination = text.parse().unwrap();
            assert_eq!([to.to_string(), to.login()], [shown, login]);
            assert_eq!(shown.parse::<Destination>().unwrap(), to);
        }
    }

    #[test]
    fn nothing_that_ssh_or_a_shell_would_act_on_is_one() {
        let texts = "|-oProxyCommand=x|ssh://h|../x|a%h|a b|a@-b|-a@b|@b|a@|a@@b|a;b@c|h:0|h:1:2|[h]|\
                     [::1|[::1]22|[::1]:0|::1%|::1%$x|::1%a/b";
        for text in texts.split('|') {
            assert!(text.parse::<Destination>().is_err(), "{text}");
        }
    }
}
