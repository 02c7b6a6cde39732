//! The way to another host: its block in `ssh_config`, its pinned key, and leave to go there.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use dago_agent::Key;
use dago_common::destination::is_user_name;

use super::access::{self, Grant};
use super::keys::key_in;
use super::settings::Edit;
use super::{PublicKeys, account_name, files, plain_name};
use crate::Home;
use crate::services::keys::HostKey;

const BEGIN: &str = "# BEGIN dago host link ";
const END: &str = "# END dago host link ";

pub struct Link<'a> {
    /// What agents call it. With an authority it may be a pattern.
    pub name: &'a str,
    pub address: Option<&'a str>,
    pub port: u16,
    pub user: Option<&'a str>,
    pub host_keys: &'a PublicKeys,
    /// Whether `host_keys` are those of an authority that certifies host keys.
    pub by_authority: bool,
    /// The keys with which it logs in here, if agents may come from it.
    pub login_keys: Option<&'a PublicKeys>,
    /// Whose agents may go there.
    pub tiers: &'a [String],
}

pub fn name_or_pattern(text: &str) -> Result<String> {
    plain_name(&text.replace(['*', '?'], "x"))?;
    Ok(text.trim().to_owned())
}

pub fn address(text: &str) -> Result<String> {
    match text.trim().parse::<IpAddr>() {
        Ok(address) => Ok(address.to_string()),
        Err(_) => plain_name(text),
    }
}

pub fn user(text: &str) -> Result<String> {
    ensure!(is_user_name(text.trim()), "use only letters, digits, -, _, ., + and @");
    Ok(text.trim().to_owned())
}

fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?'])
}

pub fn add(home: &Home, link: &Link) -> Result<()> {
    let (mut edit, name) = (Edit::open(home)?, link.name);
    ensure!(
        !is_pattern(name)
            || link.by_authority && link.address.is_none() && link.login_keys.is_none(),
        "a pattern stands for many hosts, so it takes --host-ca, and neither --address nor --key"
    );
    let is_revoked =
        link.host_keys.fingerprints().iter().any(|key| edit.config.revoked.contains(key));
    ensure!(
        !is_revoked,
        "that host key is revoked; if it is sound, take it out of `revoked` in host.toml"
    );
    let block = block(home, link)?;
    for tier in link.tiers {
        if !edit.config.tier(tier)?.go.iter().any(|listed| listed == name) {
            edit.list(&["tier", tier], "go")?.push(name);
        }
    }
    // The block names this file, which is otherwise made at the first visit.
    HostKey::of(home)?;
    match link.login_keys {
        Some(keys) => {
            let (listed, given) = (edit.config.keys.get(name), keys.fingerprints());
            ensure!(
                listed.is_none_or(|party| party.key.iter().all(|key| given.contains(key))),
                "[keys.{name}] has another key; if that one is out of use, `dago host revoke {name}`"
            );
            let grant = Grant { keys, name: Some(name), tier: None, peer: true, principals: None };
            access::allow_within(&mut edit, &grant)?;
        }
        None => edit.save()?,
    }

    let hosts = match (link.by_authority, is_pattern(name)) {
        (true, true) => format!("@cert-authority {name},[{name}]:{}", link.port),
        (true, false) => format!("@cert-authority {name}"),
        (false, _) => name.to_owned(),
    };
    let pins = link.host_keys.lines()?.into_iter().map(|key| format!("{hosts} {key} link:{name}"));
    write(home, name, &block, &pins.collect::<Vec<_>>())
}

pub(super) fn exists(home: &Home, name: &str) -> Result<bool> {
    let begin = format!("{BEGIN}{name}");
    Ok(files::read(&home.ssh_config())?.lines().any(|line| line.trim() == begin))
}

/// The names of the links that pin one of `keys`.
pub(super) fn pinning(home: &Home, keys: &[Key]) -> Result<BTreeSet<String>> {
    let pins = files::read(&home.known_hosts())?;
    let pins = pins.lines().filter(|line| key_in(line).is_some_and(|key| keys.contains(&key)));
    Ok(pins.filter_map(|line| Some(line.trim_end().rsplit_once(" link:")?.1.to_owned())).collect())
}

pub(super) fn remove(edit: &mut Edit, name: &str) -> Result<()> {
    write(edit.home, name, "", &[])?;
    let config = edit.config.clone();
    for (tier, _) in config.tiers().filter(|(_, tier)| tier.go.iter().any(|host| host == name)) {
        edit.prune(&["tier", tier], "go", |host| host == name)?;
    }
    edit.save()
}

fn block(home: &Home, link: &Link) -> Result<String> {
    let Link { name, port, .. } = link;
    let user = match link.user {
        Some(user) => user,
        None => account_name()?,
    };
    let (identity, pins) =
        (files::word(&home.keys().join("host"))?, files::word(&home.known_hosts())?);
    // A warm connection is kept only while this file is the same, so a new pin must show in it.
    let pinned = link.host_keys.fingerprints().into_iter().map(|key| format!("# Pinned: {key}"));
    let mut lines: Vec<String> = pinned.collect();
    lines.extend(link.address.map(|address| format!("HostName {address}")));
    lines.extend((!is_pattern(name)).then(|| format!("HostKeyAlias {name}")));
    lines.extend([
        format!("Port {port}"),
        format!("User {user}"),
        format!("IdentityFile {identity}"),
        "IdentitiesOnly yes".into(),
        "IdentityAgent none".into(),
        format!("UserKnownHostsFile {pins}"),
        "GlobalKnownHostsFile /dev/null".into(),
        "StrictHostKeyChecking yes".into(),
        "UpdateHostKeys no".into(),
    ]);
    let body: String = lines.iter().map(|line| format!("    {line}\n")).collect();
    // `Host *` leaves what follows with the meaning that it has at the top of a file.
    Ok(format!("{BEGIN}{name}\nHost {name}\n{body}Host *\n{END}{name}\n"))
}

/// Puts `block` and `pins` in the place of those that `name` had.
fn write(home: &Home, name: &str, block: &str, pins: &[String]) -> Result<()> {
    let (path, tag) = (home.ssh_config(), format!("link:{name}"));
    let old = if path.exists() { files::read(&path)? } else { super::init::SSH_CONFIG.to_owned() };
    let mut lines: Vec<&str> = old.lines().collect();
    let find = |mark: &str| lines.iter().position(|line| line.trim() == format!("{mark}{name}"));
    match (find(BEGIN), find(END)) {
        (Some(first), Some(last)) if first < last => drop(lines.drain(first..=last)),
        (None, None) => {}
        _ => anyhow::bail!("{} has lost a BEGIN or END line of {name}; mend that", path.display()),
    }
    // ssh takes the first value that it meets, so names go before patterns.
    let after_links = lines.iter().rposition(|line| line.starts_with(END)).map_or(0, |at| at + 1);
    let at = if is_pattern(name) { after_links } else { 0 };
    lines.splice(at..at, block.lines());
    files::edit_lines(
        &home.known_hosts(),
        |line| line.trim_end().ends_with(&format!(" {tag}")),
        pins,
    )?;
    files::replace(&path, &(lines.join("\n") + "\n"), |_| Ok(()))
}
