//! As much of DNS as a stub resolver sends and needs. PID 1 reads it, inside the jail.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// Where a jail's resolver listens, on its own loopback.
pub const SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
const HEADER: usize = 12;
const TTL: u8 = 60;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// In lower case, with no dot at its end. Empty if it is none that a host could have.
    pub name: String,
    /// Whether it asks for an IPv4 address.
    pub wants_address: bool,
    /// The query up to the end of its question, which the answer repeats.
    bytes: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    NoSuchName,
    /// The name is allowed, and has nothing of the kind that was asked for.
    Nothing,
    Address(Ipv4Addr),
}

impl Question {
    /// `None` for anything but a query with one question.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let header = packet
            .first_chunk::<HEADER>()
            .filter(|header| header[2] & 0xf8 == 0 && header[4..6] == [0, 1])?;
        let (mut labels, mut at) = (Vec::new(), header.len());
        while let length @ 1.. = usize::from(*packet.get(at)?) {
            labels.push(
                packet
                    .get(at + 1..=at + length)
                    .filter(|_| length < 64 && at + length < HEADER + 254)?,
            );
            at += 1 + length;
        }
        let (bytes, kind) = (packet.get(..at + 5)?.to_vec(), &packet[at + 1..at + 5]);
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
        if !labels.concat().iter().all(is_plain) {
            labels.clear();
        }
        let name = String::from_utf8(labels.join(&b'.')).ok()?.to_ascii_lowercase();
        Some(Self { name, wants_address: kind == [0, 1, 0, 1], bytes })
    }

    pub fn reply(&self, answer: Answer) -> Vec<u8> {
        let mut packet = self.bytes.clone();
        packet.resize(packet.len().max(HEADER), 0);
        // An authoritative response, by a server that recurses.
        packet[2] = 0x84 | packet[2] & 1;
        packet[3] = if answer == Answer::NoSuchName { 0x83 } else { 0x80 };
        packet[6..HEADER].fill(0);
        if let Answer::Address(address) = answer {
            packet[7] = 1;
            packet.extend([0xc0, HEADER as u8, 0, 1, 0, 1, 0, 0, 0, TTL, 0, 4]);
            packet.extend(address.octets());
        }
        packet
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(name: &[u8], kind: u8) -> Vec<u8> {
        [b"id\x01\0\0\x01\0\0\0\0\0\x01", name, &[0, 0, kind, 0, 1], b"an EDNS record"].concat()
    }

    #[test]
    fn an_answer_repeats_the_question_as_it_was_spelt() {
        let question = Question::parse(&query(b"\x01A\x03Org", 1)).unwrap();
        assert_eq!((&*question.name, question.wants_address), ("a.org", true));
        let reply = question.reply(Answer::Address(Ipv4Addr::new(198, 19, 0, 1)));
        let expected = b"id\x85\x80\0\x01\0\x01\0\0\0\0\x01A\x03Org\0\0\x01\0\x01\xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04\xc6\x13\0\x01";
        assert_eq!(reply, expected);
        assert!(!Question::parse(&query(b"\x01a", 28)).unwrap().wants_address);
    }

    #[test]
    fn a_label_can_not_pass_for_two_and_a_pointer_is_not_followed() {
        assert_eq!(Question::parse(&query(b"\x05a.org", 1)).unwrap().name, "");
        assert_eq!(Question::parse(&query(b"\xc0\x0c", 1)), None);
        assert_eq!(Question::parse(&query(&b"\x01a".repeat(128), 1)), None);
        assert_eq!(Question::parse(&query(&b"\x01a".repeat(127), 1)).unwrap().name.len(), 253);
    }
}
