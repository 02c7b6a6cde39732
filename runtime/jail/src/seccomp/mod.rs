//! Which system calls a jail may make. See docs/seccomp.md.

mod calls;
mod compile;
mod program;

use std::borrow::Cow;

use anyhow::{Context, Error, Result};
use dago_common::grants::Profile;

pub(super) use calls::load;
pub use calls::{Call, Calls, Denial, HeldCall};

/// Classic BPF, ready to load.
pub type Filter = Cow<'static, [u8]>;

const DEFAULT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/default.bpf"));
const STRICT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/strict.bpf"));

/// The shipped ones were compiled with DAGO. Any other is read and compiled now.
pub fn filter_of(profile: &Profile) -> Result<Filter> {
    match profile {
        Profile::Default => Ok(DEFAULT.into()),
        Profile::Strict => Ok(STRICT.into()),
        Profile::File(path) => std::fs::read_to_string(path)
            .map_err(Error::from)
            .and_then(|json| compile::compile(&json).map(Filter::from))
            .with_context(|| format!("can't use the seccomp profile {profile}")),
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
