//! Who may log in. `authorized_keys` tells sshd, and `host.toml` says what each key gets.
//!
//! A key enters `host.toml` first and leaves it last, so sshd never lets in one that has no entry.

use anyhow::{Context, Result, bail, ensure};
use dago_agent::Key;
use dago_rules::DEFAULT_TIER;
use toml_edit::{Array, value};

use super::keys::{OF_SEVERAL, key_in};
use super::settings::Edit;
use super::{PublicKeys, account_name, files, link};
use crate::Home;

const PARTIES: &str = "keys";
const AUTHORITIES: &str = "authority";

/// What is not given stays as it is, for a key that is listed already.
pub struct Grant<'a> {
    pub keys: &'a PublicKeys,
    pub name: Option<&'a str>,
    pub tier: Option<&'a str>,
    pub peer: bool,
    /// If the keys are those of an authority, the principals whose certificates count.
    pub principals: Option<&'a [String]>,
}

pub struct Allowed {
    pub name: String,
    pub tier: String,
    pub was_revoked: bool,
}

pub fn allow(home: &Home, grant: &Grant) -> Result<Allowed> {
    allow_within(&mut Edit::open(home)?, grant)
}

pub(super) fn allow_within(edit: &mut Edit, grant: &Grant) -> Result<Allowed> {
    grant.tier.iter().try_for_each(|tier| edit.config.tier(tier).map(drop))?;
    let (name, keys) = (name_for(edit, grant)?, grant.keys.fingerprints());
    let path = [if grant.principals.is_some() { AUTHORITIES } else { PARTIES }, &name];
    let is_given = |text: &str| text.parse().is_ok_and(|key| keys.contains(&key));

    edit.prune(&path, "key", is_given)?;
    edit.list(&path, "key")?.extend(grant.keys.lines()?);
    let principals = match (grant.principals, edit.config.authority.get(&name)) {
        (Some([]), Some(listed)) => Some(listed.principals.clone()),
        (Some([]), None) => Some(vec![account_name()?.to_owned()]),
        (given, _) => given.map(<[String]>::to_vec),
    };
    let entry = edit.table(&path)?;
    if let Some(principals) = &principals {
        entry.insert("principals", value(Array::from_iter(principals)));
    }
    if let Some(tier) = grant.tier {
        entry.insert("tier", value(tier));
    }
    if grant.peer {
        entry.insert("peer", value(true));
        if principals.is_some() && !entry.contains_key("trusted") {
            entry.insert("trusted", value(true));
        }
    }
    let tier = entry.get("tier").and_then(|tier| tier.as_str()).unwrap_or(DEFAULT_TIER).to_owned();
    let was_revoked = keys.iter().any(|key| edit.config.revoked.contains(key));
    if was_revoked {
        edit.prune(&[], "revoked", is_given)?;
    }
    let options = match &principals {
        Some(names) => {
            names.iter().try_for_each(|name| principal(name).map(drop))?;
            format!("restrict,cert-authority,principals=\"{}\"", names.join(","))
        }
        None => "restrict".to_owned(),
    };
    edit.save()?;

    // A line that is there already may have options of the administrator's, such as `from`.
    let (file, label) = (edit.home.authorized_keys(), dago_common::text::printable(&name));
    let old = files::read(&file)?;
    let is_plain = |line: &&str| !line.trim_start().starts_with('#') && !is_authority(line);
    let present: Vec<Key> = old.lines().filter(is_plain).filter_map(key_in).collect();
    let new = (grant.keys.lines()?.into_iter().zip(&keys))
        .filter(|(_, key)| principals.is_some() || !present.contains(key))
        .map(|(line, _)| format!("{options} {line} {label}"));
    let is_replaced = |line: &str| {
        principals.is_some()
            && is_authority_called(line, &name)
            && key_in(line).is_some_and(|key| keys.contains(&key))
    };
    files::edit_lines(&file, is_replaced, &new.collect::<Vec<_>>())?;
    Ok(Allowed { name, tier, was_revoked })
}

/// A principal that stays itself within the options of `authorized_keys`.
pub fn principal(text: &str) -> Result<String> {
    let is_inert = |c: char| c.is_alphanumeric() || "-._@+:/=".contains(c);
    let name = text.trim();
    ensure!(
        !name.is_empty() && name.chars().all(is_inert),
        "{name:?} is not a principal; use letters, digits and -._@+:/="
    );
    Ok(name.to_owned())
}

fn is_authority(line: &str) -> bool {
    line.split([',', ' ', '\t']).any(|option| option.eq_ignore_ascii_case("cert-authority"))
}

fn is_authority_called(line: &str, name: &str) -> bool {
    is_authority(line) && line.split_whitespace().last() == Some(name)
}

/// Keys of one name speak for each other, so only `--name` adds a key to an entry.
fn name_for(edit: &Edit, grant: &Grant) -> Result<String> {
    let (config, keys) = (&edit.config, grant.keys.fingerprints());
    let mut listed: Vec<&str> = match grant.principals {
        None => keys.iter().filter_map(|&key| Some(config.party(key)?.0)).collect(),
        // One authority may have an entry for each of several principals.
        Some(_) => Vec::new(),
    };
    ensure!(grant.name.is_some() || [0, keys.len()].contains(&listed.len()), OF_SEVERAL);
    listed.extend(grant.name);
    listed.dedup();
    let name = match listed[..] {
        [] => {
            let name = grant.keys.holder()?;
            let is_taken = config.keys.get(&name).is_some_and(|party| !party.key.is_empty())
                || config.authority.contains_key(&name);
            ensure!(
                !is_taken,
                "there is a {name} already; give `--name {name}` to add to that entry, or another \
                 name"
            );
            name
        }
        [name] => name.to_owned(),
        [name, ..] => bail!("that key is {name}'s already; `dago host revoke {name}` frees it"),
    };
    let is_other_kind = match grant.principals {
        None => config.authority.contains_key(&name),
        Some(_) => config.keys.get(&name).is_some_and(|party| !party.key.is_empty()),
    };
    ensure!(!is_other_kind, "a key and an authority can't both be {name}; give another --name");
    Ok(name)
}

pub struct Revoked {
    pub keys: Vec<Key>,
    /// The links that are gone: one of that name, and those that pinned one of the keys.
    pub links: Vec<String>,
    /// Whether any of the host's files had the name or one of the keys.
    pub was_known: bool,
}

/// `who` is the name of a sender, a host or an authority; or a key, in any form.
pub fn revoke(home: &Home, who: &str) -> Result<Revoked> {
    let (mut edit, who) = (Edit::open(home)?, who.trim());
    let (config, was_linked) = (edit.config.clone(), link::exists(home, who)?);
    let mut keys = match (config.keys.get(who), config.authority.get(who)) {
        (Some(party), _) => party.key.clone(),
        (_, Some(authority)) => {
            // Its other entries go on, for their own principals.
            let others = || config.authority.iter().filter(|(name, _)| *name != who);
            let is_shared = |key: &Key| others().any(|(_, other)| other.key.contains(key));
            authority.key.iter().copied().filter(|key| !is_shared(key)).collect()
        }
        _ if was_linked => Vec::new(),
        _ if who.starts_with("SHA256:") => vec![who.parse()?],
        _ => PublicKeys::read(who)
            .with_context(|| format!("host.toml has nobody called {:?}", format!("{who:.40}")))?
            .fingerprints(),
    };
    let mut links = link::pinning(home, &keys)?;
    let others = links.iter().filter(|name| *name != who).filter_map(|name| config.keys.get(name));
    keys.extend(others.flat_map(|party| &party.key));
    let is_gone = |line: &str| key_in(line).is_some_and(|key| keys.contains(&key));
    let is_stale = |line: &str| is_gone(line) || is_authority_called(line, who);
    links.extend(was_linked.then(|| who.to_owned()));
    let was_known = !links.is_empty()
        || files::read(&home.authorized_keys())?.lines().any(is_stale)
        || keys.iter().all(|&key| config.party(key).is_some());
    files::edit_lines(&home.authorized_keys(), is_stale, &[])?;

    let parties = config.keys.iter().map(|(name, party)| (PARTIES, name, &party.key));
    let authorities = config.authority.iter().map(|(name, one)| (AUTHORITIES, name, &one.key));
    let mut left = 0;
    for (kind, name, listed) in parties.chain(authorities) {
        if name == who || listed.iter().all(|key| keys.contains(key)) {
            edit.table(&[kind])?.remove(name);
            continue;
        }
        left += 1;
        if listed.iter().any(|key| keys.contains(key)) {
            let is_gone = |text: &str| text.parse().is_ok_and(|key| keys.contains(&key));
            edit.prune(&[kind, name], "key", is_gone)?;
        }
    }
    if left == 0 && config.keys.len() + config.authority.len() > 0 {
        // A host that lists nobody takes whoever sshd lets in for a peer.
        edit.list(&[PARTIES, "nobody"], "key")?;
    }
    for key in keys.iter().filter(|key| !config.revoked.contains(key)) {
        edit.list(&[], "revoked")?.push(key.to_string());
    }
    edit.save()?;
    links.iter().try_for_each(|name| link::remove(&mut edit, name))?;
    Ok(Revoked { keys, links: Vec::from_iter(links), was_known })
}
