//! An OpenSSH certificate, read as sshd reads one.
//!
//! sshd takes options in any order and with any bytes, and names that are not UTF-8. `ssh_key`'s own
//! reader refuses those, so this one passes over all that DAGO has no use for.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use signature::Verifier;
use ssh_key::encoding::{Decode, Decoder};
use ssh_key::public::KeyData;
use ssh_key::{Algorithm, Signature};

use crate::Key;

#[derive(Debug, Clone, PartialEq)]
pub struct Certificate {
    /// The type and the Base64, as in a `-cert.pub` file.
    line: String,
    holder: KeyData,
    principals: Vec<Vec<u8>>,
    valid_before: u64,
    authority: KeyData,
    signed: Vec<u8>,
    signature: Vec<u8>,
}

dago_common::stored_as_text!(Certificate);

impl Certificate {
    /// The key inside.
    pub fn holder(&self) -> &KeyData {
        &self.holder
    }

    pub fn key(&self) -> Key {
        Key::from(&self.holder)
    }

    /// The key that it says has signed it.
    pub fn authority(&self) -> Key {
        Key::from(&self.authority)
    }

    pub fn names(&self, principal: &str) -> bool {
        self.principals.iter().any(|named| named == principal.as_bytes())
    }

    /// In seconds since 1970.
    pub fn valid_before(&self) -> u64 {
        self.valid_before
    }

    /// Whether [`Self::authority`] did sign it. Of one that logs in here, sshd has checked that.
    pub fn is_genuine(&self) -> bool {
        Signature::try_from(&self.signature[..])
            .is_ok_and(|signature| self.authority.verify(&self.signed, &signature).is_ok())
    }

    fn decode(base64: &str) -> ssh_key::Result<Self> {
        let mut text = Decoder::from_base64(base64)?;
        let mut bytes = vec![0; text.remaining_len()];
        text.read(&mut bytes)?;

        let input = &mut Decoder::from_bytes(&bytes)?;
        let kind = String::decode(input)?;
        let _nonce = input.drain_prefixed()?;
        let holder = KeyData::decode_as(input, Algorithm::new_certificate(&kind)?)?;
        let _serial_type_and_id =
            (u64::decode(input)?, u32::decode(input)?, input.drain_prefixed()?);
        let principals = input.read_prefixed(|list| {
            std::iter::from_fn(|| (!list.is_finished()).then(|| Vec::decode(list))).collect()
        })?;
        let (_valid_after, valid_before) = (u64::decode(input)?, u64::decode(input)?);
        for _ in ["critical options", "extensions", "reserved"] {
            input.drain_prefixed()?;
        }
        let authority = input.read_prefixed(KeyData::decode)?;
        let signed = bytes[..bytes.len() - input.remaining_len()].to_vec();
        let (line, signature) = (format!("{kind} {base64}"), Vec::decode(input)?);
        input.ensure_finished()?;
        Ok(Self { line, holder, principals, valid_before, authority, signed, signature })
    }
}

impl FromStr for Certificate {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        let certificate = line.split_whitespace().nth(1).and_then(|text| Self::decode(text).ok());
        certificate.with_context(|| format!("{line:.40} is not an SSH certificate"))
    }
}

impl fmt::Display for Certificate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.line)
    }
}
