//! `agent.toml` and `agent.contact`.

use std::fmt;
use std::io::{Read, Write};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use dago_common::confined::{self, Job};
use dago_wire::MANIFEST;
use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue, Deserializer, ValueDeserializer};

use crate::Requests;

const ONLY_FOR_TIERS: &str =
    "`attach`, `mechanisms` and `release` are keys of tiers; an agent can't ask for them";
const KEYS_OF_TIERS: [(&str, &str); 4] = [
    ("images", "`images` is a key of tiers; an agent asks for one `image`"),
    ("attach", ONLY_FOR_TIERS),
    ("mechanisms", ONLY_FOR_TIERS),
    ("release", ONLY_FOR_TIERS),
];

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub name: Option<String>,
    /// Runs a script that has no `#!` line.
    pub interpreter: Option<String>,
    /// Patterns of the files that a signed agent may change, beside its state and its result.
    pub state: Vec<String>,
    pub requests: Requests,
}

impl Manifest {
    /// [`Self::parse`], in a confined child.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [] => Ok(Self::default()),
            _ => confined::run(&ManifestReader, bytes, |_| bail!("the reader wrote out of turn")),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let manifest = parse_toml(MANIFEST, bytes, |text| {
            let mut table = DeTable::parse(text)?;
            for (key, why) in KEYS_OF_TIERS {
                match table.get_mut().remove(key).map(toml::Spanned::into_inner) {
                    None => {}
                    Some(DeValue::Array(items)) if items.is_empty() => {}
                    Some(DeValue::Table(items)) if items.is_empty() => {}
                    Some(_) => return Err(serde::de::Error::custom(why)),
                }
            }
            let mut take = |key: &str| {
                let value = table.get_mut().remove(key);
                value.map(|value| String::deserialize(ValueDeserializer::from(value))).transpose()
            };
            let (name, interpreter) = (take("name")?, take("interpreter")?);
            let state = table.get_mut().remove("state").map(ValueDeserializer::from);
            Ok(Self {
                state: state.map(Vec::deserialize).transpose()?.unwrap_or_default(),
                name,
                interpreter,
                requests: Requests::deserialize(Deserializer::from(table))?,
            })
        })?;
        let mut texts = manifest.name.iter().chain(&manifest.interpreter).chain(&manifest.state);
        ensure!(manifest.state.len() <= 100, "agent.toml: `state` may have 100 patterns at most");
        ensure!(texts.all(|text| text.len() <= 200), "agent.toml: a name is over 200 bytes long");
        Ok(manifest)
    }
}

/// The confined child's side of [`Manifest::read`].
#[derive(Serialize, Deserialize)]
pub struct ManifestReader;

impl Job for ManifestReader {
    const NAME: &str = "manifest";
    type Answer = Manifest;

    fn cpu_time(&self) -> Duration {
        Duration::from_secs(60)
    }

    fn read(&self, input: &mut dyn Read, _: &mut dyn Write) -> Result<Manifest> {
        let mut bytes = Vec::new();
        input.read_to_end(&mut bytes)?;
        Manifest::parse(&bytes)
    }
}

/// Runs `parse` on the text of the TOML `file`. An error is one line, which names the place.
pub fn parse_toml<T>(
    file: &str,
    bytes: &[u8],
    parse: impl FnOnce(&str) -> Result<T, toml::de::Error>,
) -> Result<T> {
    let text = str::from_utf8(bytes).with_context(|| format!("{file} is not UTF-8; save it so"))?;
    parse(text).map_err(|error| match error.span() {
        Some(span) => {
            let line = 1 + bytes.iter().take(span.start).filter(|&&byte| byte == b'\n').count();
            anyhow!("{file}, line {line}: {}", error.message())
        }
        None => anyhow!("{file}: {}", error.message()),
    })
}

/// One plain e-mail address, safe in a header and as an argument.
#[derive(Debug, Clone, PartialEq)]
pub struct Address(String);

dago_common::stored_as_text!(Address);

impl Address {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Address {
    type Err = Error;

    /// Also takes `Name <address>` and `mailto:address`.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let named = text.strip_suffix('>').and_then(|text| text.split_once('<'));
        let address =
            named.filter(|(name, _)| !name.contains('\n')).map_or(text, |(_, inner)| inner);
        let address = address.strip_prefix("mailto:").unwrap_or(address);
        // No % or !, by which a mail server may pass a message on to another address.
        let is_plain = |(user, domain): (&str, &str)| {
            user.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && user.chars().all(|c| c.is_ascii_alphanumeric() || "._+-='".contains(c))
                && dago_common::text::is_plain_name(domain)
        };
        ensure!(
            address.len() <= 254 && address.split_once('@').is_some_and(is_plain),
            "{:?} is not one e-mail address, like ada@example.org",
            text.chars().take(80).collect::<String>()
        );
        Ok(Self(address.to_owned()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_key_is_refused_by_line() {
        let error = Manifest::parse(b"\xef\xbb\xbfname = 'x'\r\nmemroy = '1G'\r\n").unwrap_err();
        assert!(error.to_string().starts_with("agent.toml, line 2: unknown field `memroy`"));
    }

    #[test]
    fn an_address_is_one_and_plain() {
        for text in
            ["ada@example.org", "\u{feff} Ada L. <ada@example.org>\r\n", "mailto:ada@example.org"]
        {
            assert_eq!(text.parse::<Address>().unwrap().as_str(), "ada@example.org");
        }
        for text in ["ada", "-f@x.org", "a@x.org\nBcc: b@x.org", "a@x.org,b@x.org", "a%y.org@x.org"]
        {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
