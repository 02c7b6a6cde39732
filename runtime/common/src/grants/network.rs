//! The addresses that a name may lead to when only a pattern has allowed it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use ipnet::IpNet;

/// A range of addresses, as in `10.1.0.0/16`, or one address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Network(pub IpNet);

crate::stored_as_text!(Network);

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let range = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(Into::into));
        Ok(Self(
            range
                .ok()
                .with_context(|| {
                    format!("{text:?} is not a network; write 10.1.0.0/16 or fd00::/8")
                })?
                .trunc(),
        ))
    }
}

impl fmt::Display for Network {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// Whether it is out on the internet, also once the IPv4 address that it may carry is taken out.
pub fn is_public(address: IpAddr) -> bool {
    let carried = |high: u16, low: u16| {
        is_public(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
    };
    match address.to_canonical() {
        IpAddr::V4(address) => !matches!(
            address.octets(),
            [0 | 10 | 127 | 224.., ..]
                | [100, 64..128, ..]
                | [169, 254, ..]
                | [172, 16..32, ..]
                | [192, 168, ..]
                | [192, 0, 0, _]
                | [198, 18 | 19, ..]
                // Azure's machines find their platform's services there.
                | [168, 63, 129, 16]
        ),
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => carried(high, low),
            // Teredo.
            [0x2001, 0, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_spelling_of_an_inner_address_is_public() {
        let inner = "0.0.0.0 127.9.9.9 10.0.0.1 172.31.0.1 192.168.1.1 169.254.0.1 100.64.0.1 198.19.0.1 224.0.0.1 \
                     255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 fe80::1 fd00::1 fec0::1 ff02::1 \
                     64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001:0:1::";
        let public = "203.0.113.1 172.32.0.1 100.128.0.1 2001:db8::1 ::ffff:203.0.113.1 64:ff9b::203.0.113.1";
        for (addresses, expected) in [(inner, false), (public, true)] {
            for address in addresses.split_whitespace() {
                assert_eq!(super::is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
