//! A company's HTTP proxy, through which the host makes a jail's connections.

use std::fmt;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use dago_common::grants::Port;

#[derive(Clone, PartialEq)]
pub struct Proxy {
    pub(super) host: String,
    pub(super) number: u16,
    login: Option<Vec<u8>>,
    exceptions: Vec<String>,
}

impl Proxy {
    /// `url` is as in `HTTPS_PROXY`, and `exceptions` as in `NO_PROXY`. No error shows the URL, which may
    /// hold a password.
    pub fn parse(url: &str, exceptions: &str) -> Result<Self> {
        const FORM: &str =
            "write http://HOST:PORT, with USER:PASSWORD@ before the host if it needs a login";
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        ensure!(
            scheme.eq_ignore_ascii_case("http"),
            "DAGO speaks only plain HTTP to a proxy; {FORM}"
        );
        let (login, place) =
            rest.rsplit_once('@').map_or((None, rest), |(login, place)| (Some(login), place));
        let place = place.trim_end_matches('/');
        let (host, number) =
            place.rsplit_once(':').filter(|_| !place.ends_with(']')).unwrap_or((place, "80"));
        let host = host.trim_matches(['[', ']']);
        ensure!(
            dago_common::text::is_plain_name(host) || host.parse::<std::net::IpAddr>().is_ok(),
            FORM
        );
        let exceptions =
            exceptions.split([',', ' ']).filter(|one| !one.is_empty()).map(str::to_ascii_lowercase);
        Ok(Self {
            host: host.into(),
            number: number.parse().ok().context(FORM)?,
            login: login.map(|login| percent_encoding::percent_decode_str(login).collect()),
            exceptions: exceptions.collect(),
        })
    }

    /// The host's own ports and bare addresses are reached directly.
    pub(super) fn is_for(&self, port: &Port) -> bool {
        let Some(name) =
            port.host.as_ref().filter(|name| name.parse::<std::net::Ipv4Addr>().is_err())
        else {
            return false;
        };
        let excepts = |one: &String| {
            let domain = one
                .strip_suffix(&format!(":{}", port.number))
                .unwrap_or(one)
                .trim_start_matches(['*', '.']);
            one == "*"
                || name.strip_suffix(domain).is_some_and(|rest| {
                    !domain.is_empty() && (rest.is_empty() || rest.ends_with('.'))
                })
        };
        !self.exceptions.iter().any(excepts)
    }

    pub(super) fn request(&self, port: &Port) -> String {
        let login = self.login.iter().map(|login| {
            format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login))
        });
        format!("CONNECT {port} HTTP/1.1\r\nHost: {port}\r\n{}\r\n", String::from_iter(login))
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_are_read_as_curl_reads_them() {
        let proxy =
            Proxy::parse(" HTTP://me:p%40ss@proxy.lab:3128/ ", "localhost, .Lab,*.corp,a.org:80")
                .unwrap();
        let is_for = |port: &str| proxy.is_for(&port.parse().unwrap());
        assert!(["a.org:443", "slab:1", "lab.org:1"].into_iter().all(is_for));
        assert!(
            !["lab:1", "db.lab:1", "a.b.corp:1", "a.org:80", "443", "203.0.113.1:443"]
                .into_iter()
                .any(is_for)
        );
        assert!(proxy.request(&"a.org:443".parse().unwrap()).contains("Basic bWU6cEBzcw==\r\n"));
        assert_eq!(
            format!("{:?}", ["p:1", "http://[::1]"].map(|url| Proxy::parse(url, "").unwrap())),
            "[p:1, ::1:80]"
        );
        assert!(
            !Proxy::parse("socks5://me:hush@p:1", "").unwrap_err().to_string().contains("hush")
        );
    }
}
