//! The way to a child. It starts on some host of its family's, and its ID names that family, so a
//! search along all of the family's hops finds it.

use std::collections::BTreeSet;

use anyhow::Result;
use dago_agent::Id;
use dago_transport::{Fault, FaultKind};

use super::Caller;
use super::protocol::{self, Reply, Request};
use crate::Host;

/// Where this host has sent the journey `id`, or if that is a child, any of its family.
pub(super) fn sent_to(host: &Host, caller: &Caller, id: &Id) -> Result<BTreeSet<String>> {
    let mut ids = vec![id.clone()];
    if id.is_child() {
        ids = host.spool.ids()?.into_iter().filter(|other| other.family() == id.family()).collect();
    }
    let records = ids.iter().filter_map(|id| host.matching(caller, id.as_str()).ok()).flatten();
    Ok(records.flat_map(|record| record.sent_to).collect())
}

/// Whether the child is here or beyond. `visited` has the IDs of the hosts that have been asked.
pub fn locate(host: &Host, caller: &Caller, id: &Id, visited: &mut Vec<String>) -> Result<bool> {
    if visited.contains(host.spool.host_id()?) {
        return Ok(false);
    }
    Ok(!host.entries(caller, id.as_str())?.is_empty()
        || next_host(host, caller, id, visited)?.is_some())
}

/// The host through which the child is reached. One that can't be asked is an error, unless
/// another leads there.
pub(super) fn next_host(
    host: &Host,
    caller: &Caller,
    id: &Id,
    visited: &mut Vec<String>,
) -> Result<Option<String>> {
    visited.push(host.spool.host_id()?.clone());
    let mut failure = None;
    for name in sent_to(host, caller, id)? {
        let (to, request) =
            (name.parse()?, Request::Locate { id: id.clone(), visited: visited.clone() });
        match protocol::ask(&caller.client(host), &to, &request) {
            Ok(Reply::Located { found: true, .. }) => return Ok(Some(name)),
            Ok(Reply::Located { hosts, .. }) => *visited = hosts,
            Ok(_) => failure = Some(protocol::out_of_turn(&to)),
            Err(fault) => failure = Some(Fault { kind: FaultKind::Unreachable, ..fault }),
        }
    }
    failure.map_or(Ok(None), |fault| Err(fault.into()))
}
