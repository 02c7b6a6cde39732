//! `agent.toml` and `agent.contact`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};
use toml::de::{DeTable, Deserializer, ValueDeserializer};

use super::{Settings, parse_toml};

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub name: Option<String>,
    /// Runs a script that has no `#!` line.
    pub interpreter: Option<String>,
    /// Patterns of the files that a signed agent may change, beside its state and its result.
    pub state: Vec<String>,
    pub requests: Settings,
}

impl Manifest {
    pub const FILE: &str = "agent.toml";

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let manifest = parse_toml(Self::FILE, bytes, |text| {
            let mut table = DeTable::parse(text)?;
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
                requests: Settings::deserialize(Deserializer::from(table))?,
            })
        })?;
        let mut texts = manifest.name.iter().chain(&manifest.interpreter).chain(&manifest.state);
        ensure!(manifest.state.len() <= 100, "agent.toml: `state` may have 100 patterns at most");
        ensure!(texts.all(|text| text.len() <= 200), "agent.toml: a name is over 200 bytes long");
        Ok(manifest)
    }
}

/// One plain e-mail address, safe in a header and as an argument.
#[derive(Debug, Clone, PartialEq)]
pub struct Address(String);

crate::units::stored_as_text!(Address);

impl Address {
    pub const FILE: &str = "agent.contact";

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
                && crate::text::is_plain_name(domain)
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
