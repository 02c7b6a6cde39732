//! Which system calls a jail may make. See docs/seccomp.md.

mod calls;
mod compile;
mod program;

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

pub(super) use calls::load;
pub use calls::{Call, Calls, Heard};

/// Classic BPF, ready to load.
pub type Filter = Cow<'static, [u8]>;

const DEFAULT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/default.bpf"));
const STRICT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/strict.bpf"));

#[derive(Debug, Clone, PartialEq)]
pub enum Profile {
    Default,
    /// Allows nothing that `Default` does not.
    Strict,
    /// An administrator's own, in OCI's format.
    File(PathBuf),
}

crate::units::stored_as_text!(Profile);

impl Profile {
    /// The shipped ones were compiled with DAGO.
    pub fn filter(&self) -> Result<Filter> {
        match self {
            Self::Default => Ok(DEFAULT.into()),
            Self::Strict => Ok(STRICT.into()),
            Self::File(path) => std::fs::read_to_string(path)
                .map_err(Error::from)
                .and_then(|json| compile::compile(&json).map(Filter::from))
                .with_context(|| format!("can't use the seccomp profile {self}")),
        }
    }
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text {
            "default" => Self::Default,
            "strict" => Self::Strict,
            path => {
                ensure!(
                    path.contains('/') || path.ends_with(".json"),
                    "{text:?} is not a seccomp profile; write default, strict or the path of a file"
                );
                Self::File(path.into())
            }
        })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Default => out.write_str("default"),
            Self::Strict => out.write_str("strict"),
            Self::File(path) => path.display().fmt(out),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    const SHIPPED: [&str; 2] = [
        include_str!("../../../../seccomp-profiles/default.json"),
        include_str!("../../../../seccomp-profiles/strict.json"),
    ];

    fn rules(profile: &str) -> Vec<Value> {
        let profile: Value = serde_json::from_str(profile).unwrap();
        assert_eq!(profile["defaultAction"], "SCMP_ACT_ERRNO");
        profile["syscalls"].as_array().unwrap().clone()
    }

    /// Each allowed call, with its conditions.
    fn allowed(profile: &str) -> Vec<(Value, Vec<Value>)> {
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let mut calls = Vec::new();
        for rule in rules(profile).iter().filter(|rule| rule["action"] != "SCMP_ACT_ERRNO") {
            calls.extend(list(&rule["names"]).into_iter().map(|name| (name, list(&rule["args"]))));
        }
        calls
    }

    #[test]
    fn strict_allows_nothing_that_default_does_not() {
        let [default, strict] = SHIPPED.map(allowed);
        assert!(strict.len() < default.len());
        for (name, conditions) in strict {
            let covers = |(other, fewer): &(Value, Vec<Value>)| {
                *other == name && fewer.iter().all(|condition| conditions.contains(condition))
            };
            assert!(default.iter().any(covers), "{name}");
        }
    }

    #[test]
    fn every_shipped_rule_has_its_reason() {
        for rule in SHIPPED.into_iter().flat_map(rules) {
            assert!(rule["comment"].as_str().is_some_and(|text| !text.is_empty()), "{rule}");
        }
    }
}
