//! Which name each address in the jail stands for. No query leaves the machine for that.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use dago_common::grants::Port;
use dago_common::text::is_plain_name;
use dago_wire::dns::{Answer, Question};

use super::{FIRST_ASKED, Reach, address, endpoints};

/// Beyond this many, a new name takes the address of the oldest.
const MAX_NAMES: usize = 16_384;

/// Where a connection is to go.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub port: Port,
    /// Whether only a pattern allows it.
    pub is_guarded: bool,
}

#[derive(Default)]
pub struct Names {
    /// By their addresses, which follow [`FIRST_ASKED`].
    asked: Vec<String>,
    places: HashMap<String, usize>,
    count: usize,
}

impl Names {
    /// `question` is as PID 1 has read it, and so may be made up.
    pub fn answer(&mut self, reach: &Reach, question: &Question) -> Answer {
        let name = &question.name;
        let exact = reach.ports.iter().find(|port| port.matches(name));
        // The host's C library would read it as an address.
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        let is_allowed = exact.is_some()
            || !is_number && reach.patterns.iter().any(|pattern| pattern.matches(name));
        // Under `*`, a reverse look-up would seem to be a host's name.
        if !is_allowed || !is_plain_name(name) || name.ends_with(".arpa") && !question.wants_address
        {
            return Answer::NoSuchName;
        } else if !question.wants_address {
            return Answer::Nothing;
        }
        Answer::Address(
            exact.map_or_else(|| self.address_of(name), |port| address(port, &reach.ports)),
        )
    }

    fn address_of(&mut self, name: &str) -> Ipv4Addr {
        let place = self.places.get(name).copied().unwrap_or_else(|| {
            let place = self.count % MAX_NAMES;
            self.count += 1;
            match self.asked.get_mut(place) {
                Some(oldest) => drop(self.places.remove(&std::mem::replace(oldest, name.into()))),
                None => self.asked.push(name.into()),
            }
            self.places.insert(name.into(), place);
            place
        });
        Ipv4Addr::from_bits(FIRST_ASKED.to_bits() + 1 + place as u32)
    }

    /// What the jail means by an address that the resolver has given.
    pub fn meaning(&self, to: SocketAddr) -> Option<Port> {
        let IpAddr::V4(ip) = to.ip() else { return None };
        let name = self.asked.get(ip.to_bits().checked_sub(FIRST_ASKED.to_bits() + 1)? as usize)?;
        Some(Port { host: Some(name.clone()), number: to.port() })
    }

    /// For a connection that was made to `to`. The error is what it would take, if anything could allow it.
    pub fn target(&self, reach: &Reach, to: SocketAddr) -> Result<Target, Option<Port>> {
        if let Some((_, port)) =
            endpoints(&reach.ports).into_iter().find(|(at, _)| SocketAddr::V4(*at) == to)
        {
            return Ok(Target { port: port.clone(), is_guarded: false });
        }
        let port = self.meaning(to).or_else(|| super::port_for(&reach.ports, to));
        let covered =
            port.clone().filter(|port| reach.patterns.iter().any(|pattern| pattern.covers(port)));
        covered.map(|port| Target { port, is_guarded: true }).ok_or(port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(names: &mut Names, reach: &Reach, name: &str) -> Option<IpAddr> {
        let labels =
            name.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
        let packet =
            [&b"id\0\0\0\x01\0\0\0\0\0\0"[..], &Vec::from_iter(labels), &[0, 0, 1, 0, 1]].concat();
        let answer = names.answer(reach, &Question::parse(&packet).unwrap());
        if let Answer::Address(address) = answer { Some(address.into()) } else { None }
    }

    fn reach(ports: &[&str], patterns: &[&str]) -> Reach {
        let parse = |all: &[&str]| all.iter().map(|one| one.parse().unwrap()).collect();
        Reach { ports: parse(ports), patterns: parse(patterns), ..Reach::default() }
    }

    #[test]
    fn an_address_leads_only_to_its_name_and_only_at_a_port_that_is_allowed_for_it() {
        let (reach, names) =
            (reach(&["db.a.org:5432", "7"], &["*.a.org:443", "*.b.org:80"]), &mut Names::default());
        let [db, web] = ["db.a.org", "web.a.org"].map(|name| ask(names, &reach, name).unwrap());
        assert_eq!([ask(names, &reach, "a.org"), ask(names, &reach, "-x.a.org")], [None, None]);
        let target = |ip, number| {
            names
                .target(&reach, (ip, number).into())
                .ok()
                .map(|to| (to.port.to_string(), to.is_guarded))
        };
        assert_eq!(target(db, 5432), Some(("db.a.org:5432".into(), false)));
        assert_eq!(target(db, 443), Some(("db.a.org:443".into(), true)));
        assert_eq!(target(web, 443), Some(("web.a.org:443".into(), true)));
        let others = [
            (web, 80),
            (web, 5432),
            (super::super::GATEWAY.into(), 443),
            ([198, 19, 9, 9].into(), 443),
        ];
        assert!(others.into_iter().all(|(ip, number)| target(ip, number).is_none()));
    }

    #[test]
    fn any_number_of_names_takes_bounded_memory() {
        let (reach, names) = (reach(&[], &["*:1"]), &mut Names::default());
        for number in 0..3 * MAX_NAMES {
            let name = format!("n{number}");
            let address = ask(names, &reach, &name).unwrap();
            assert_eq!(names.meaning((address, 1).into()).unwrap().host, Some(name));
        }
        assert_eq!([names.asked.len(), names.places.len()], [MAX_NAMES; 2]);
    }
}
