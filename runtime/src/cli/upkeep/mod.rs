//! The verbs that look after a host once it is set up.

use anyhow::Result;

use super::options::Format;
use super::{json, print};
use crate::journey::{Site, dispatch, removal};
use crate::policy::{Home, Host};
use crate::text::say;

#[derive(clap::Subcommand)]
pub enum Verb {}

#[derive(clap::Subcommand)]
pub enum HostVerb {
    /// Resume whatever a crash or a reboot left, and remove what is past its retention
    Recover(Format),
}

pub fn main(verb: Verb, _: Home) -> Result<u8> {
    match verb {}
}

pub fn host(verb: HostVerb, home: Home) -> Result<u8> {
    match verb {
        HostVerb::Recover(format) => recover(home, format.json),
    }
}

fn recover(home: Home, as_json: bool) -> Result<u8> {
    let site = Site::open(Host::load(home)?)?;
    let (found, expired) = (dispatch::resume(&site)?, removal::sweep(&site, true)?);
    let dispatch::Resumed { started, queued, busy, mut problems } = found;
    let unreadable =
        site.spool.ids()?.into_iter().filter_map(|id| site.spool.journey(&id).latest().err());
    problems.extend(unreadable.map(|error| format!("{error:#}")));
    print(match as_json {
        true => json(
            &serde_json::json!({"resumed": started, "queued": queued, "busy": busy, "expired": expired, "problems": problems}),
        )?,
        false => format!(
            "{started} resumed, {queued} queued, {busy} already at work, {expired} expired\n"
        ),
    })?;
    problems.iter().for_each(say);
    Ok(u8::from(!problems.is_empty()))
}
