//! Public keys, as an administrator hands them over.

use std::fs::File;
use std::io::{self, Read};
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use dago_agent::{Certificate, Key};
use ssh_key::{Algorithm, PublicKey};

const MAX_BYTES: u64 = 64 << 10;
pub(super) const OF_SEVERAL: &str = "these keys may be several people's; allow each by itself, or \
                                     give --name if they are one's";

/// One or more.
#[derive(Debug, Clone)]
pub struct PublicKeys(Vec<PublicKey>);

impl PublicKeys {
    /// `given` is the line of a `.pub` file, the path of such a file, or `-`.
    pub fn read(given: &str) -> Result<Self> {
        let is_line = given.contains(" AAAA") || given.contains("\tAAAA") || given.contains('\n');
        if is_line {
            return given.parse();
        }
        let mut bytes = Vec::new();
        let mut read = |input: &mut dyn Read| input.take(MAX_BYTES + 1).read_to_end(&mut bytes);
        match given {
            "-" => read(&mut io::stdin()),
            path => File::open(path).and_then(|mut file| read(&mut file)),
        }
        .with_context(|| {
            format!(
                "can't read {given:.200}; give the line of a .pub file, a file that this account \
                 may read, or - and the file on standard input"
            )
        })?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{given} is over 64 KiB; give a .pub file");
        str::from_utf8(&bytes).with_context(|| format!("{given} is not UTF-8; save it so"))?.parse()
    }

    pub fn fingerprints(&self) -> Vec<Key> {
        self.0.iter().map(|key| key.key_data().into()).collect()
    }

    /// Each as its type and its Base64, with no comment.
    pub fn lines(&self) -> Result<Vec<String>> {
        let bare = |key: &PublicKey| Ok(PublicKey::new(key.key_data().clone(), "").to_openssh()?);
        self.0.iter().map(bare).collect()
    }

    /// `ada`, of keys whose comments are `ada@laptop` and `ada@desk`.
    pub fn holder(&self) -> Result<String> {
        let holder = |key: &PublicKey| {
            super::plain_name(key.comment().as_str_lossy().split('@').next()?).ok()
        };
        ensure!(self.0.iter().all(|key| holder(key) == holder(&self.0[0])), OF_SEVERAL);
        holder(&self.0[0]).context("the key's comment has no name; give --name")
    }
}

impl FromStr for PublicKeys {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            !text.contains("PRIVATE KEY") && !text.contains("PuTTY-User-Key-File"),
            "that is a private key, which its holder must keep; give the .pub file"
        );
        ensure!(
            !text.contains("BEGIN SSH2 PUBLIC KEY"),
            "that key is in the format of RFC 4716; convert it with `ssh-keygen -i -f FILE`"
        );
        let mut keys: Vec<PublicKey> = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            ensure!(
                line.parse::<Certificate>().is_err(),
                "that is a certificate; give the key's own .pub file, or else its authority's"
            );
            let key = PublicKey::from_openssh(&line).ok().with_context(|| {
                format!("line {number} is not a public key, which is like `ssh-ed25519 AAAA…`")
            })?;
            ensure!(
                key.algorithm() != Algorithm::Dsa,
                "line {number} is a DSA key, which sshd refuses; make one with `ssh-keygen -t ed25519`"
            );
            if keys.iter().all(|earlier| earlier.key_data() != key.key_data()) {
                keys.push(key);
            }
        }
        ensure!(!keys.is_empty(), "there is no key in it; give a .pub file");
        Ok(Self(keys))
    }
}

/// The key in a line of `authorized_keys`, whatever options stand before it.
pub fn key_in(line: &str) -> Option<Key> {
    let words: Vec<&str> = line.split_whitespace().collect();
    words.windows(2).find_map(|pair| pair.join(" ").parse().ok())
}
