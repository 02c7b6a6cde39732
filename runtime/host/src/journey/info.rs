//! What a caller would get here: `info`.

use std::collections::BTreeMap;

use anyhow::Result;
use dago_agent::{Envelope, Key};
use dago_common::grants::Protection;
use dago_rules::{Access, Bounds, Tier};
use serde::Serialize;

use super::drain::Drain;
use crate::Host;
use crate::admission::{self, Admission};
use crate::services::credits::Ledger;
use crate::services::keys::{self, HostKey};
use crate::services::variables::Variables;

#[derive(Serialize)]
struct Info<'a> {
    name: &'a str,
    version: &'a str,
    owner: String,
    greet: String,
    /// Signs its entries in trails.
    key: String,
    /// For `dago wind`.
    recipient: String,
    require_signature: bool,
    max_agents: u32,
    missing: Vec<Protection>,
    #[serde(skip_serializing_if = "Option::is_none")]
    draining: Option<Drain>,
    you: You<'a>,
    tier: Tier,
    variables: BTreeMap<&'a str, Shown>,
    spool: &'a Bounds,
}

#[derive(Serialize)]
struct You<'a> {
    key: Key,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    tier: &'a str,
    /// Whether it may hand over agents that are under way.
    peer: bool,
    credits: u64,
}

#[derive(Serialize)]
struct Shown {
    value: String,
    status: String,
}

pub fn info(host: &Host, key: Key) -> Result<serde_json::Value> {
    let (config, home) = (&host.config, &host.home);
    let (tier, values, mut variables) = (config.tier_of(key), Variables::of(home), BTreeMap::new());
    for (name, variable) in &config.variable {
        if variable.is_in(tier) && variable.access != Access::Hidden {
            variables.insert(
                &**name,
                Shown { value: values.get(name, variable)?, status: variable.status() },
            );
        }
    }
    let name = config.party(key).map(|(name, _)| name);
    let mut under_way = Envelope::new("", "");
    under_way.hop = 1;
    let peer = admission::trust(host, &under_way, key).is_ok();
    Ok(serde_json::to_value(Info {
        name: host.name(),
        version: env!("CARGO_PKG_VERSION"),
        owner: host.owner(),
        greet: config.greet(),
        key: HostKey::of(home)?.line(host.name())?,
        recipient: keys::host_identity(home)?.to_public().to_string(),
        require_signature: config.require_signature,
        max_agents: config.max_agents,
        missing: host.unattended_machine()?.missing.iter().map(|one| one.protection).collect(),
        draining: Drain::of(home)?,
        you: You { key, name, tier, peer, credits: Ledger::of(home).balance(key)? },
        tier: Admission::of_tier(host, config.tier(tier)?)?.as_tier(),
        variables,
        spool: &config.spool,
    })?)
}
