//! `agent_send`. A child is a fork of its parent's trail with other files. It starts as a parked
//! agent in this host's spool, and so is handed over as any hop is.

use std::io::{self, Seek};

use anyhow::{Result, ensure};
use dago_agent::inventory::Baseline;
use dago_agent::trail::Birth;
use dago_agent::{Id, Metadata, Report};
use dago_archive::source;
use dago_common::disk::in_memory;
use dago_common::units::{Span, Time};
use dago_rules::mechanisms::{Event, names};
use dago_wire::request::Child;

use super::requests::Session;
use super::trail::{self, VisitEnd};
use super::{arrival, conclusion, dispatch, unwinding};
use crate::spool::{Part, Record, State};

const USUAL_WAIT: Span = Span::seconds(3600);
/// The list of a child's files is in its trail.
const MAX_FILES: usize = 1000;

impl Session<'_, '_> {
    pub fn send(&mut self, request: &Child) -> Result<Id> {
        let Child { to, method, wait, children: share, name, bytes } = *request;
        unwinding::check_method("method", method, "ssh")?;
        let (host, (to, wait)) = (self.host, self.check_departure(to, wait)?);
        self.visit.permit(&Event::new(names::AGENT_SEND, [to.to_string().to_lowercase()]))?;
        let mut archive = in_memory()?;
        source::pack_stream(
            bytes,
            name.as_ref(),
            Default::default(),
            &archive,
            self.terms.storage,
        )?;
        let metadata = Metadata::of(&archive)?;
        let baseline = Baseline::new(&archive, &metadata.manifest.state)?;
        ensure!(
            baseline.files.paths().count() <= MAX_FILES,
            "a child may start with {MAX_FILES} files at most"
        );

        let (number, id) = self.next_number(&to.to_string(), &baseline.files.digest())?;
        let left = self.visit.children_left;
        ensure!(
            share < left,
            "this takes {} of the agent's children, and {left} are left (max_children)",
            u64::from(share) + 1
        );

        let mut child = Record {
            envelope: host.spool.journey(&self.record.envelope.id()).whole(self.record)?,
            metadata,
            children: Vec::new(),
            children_left: share,
            sent_to: Default::default(),
            handed: Default::default(),
            trail_files: Vec::new(),
            is_return: false,
            checksums: Default::default(),
            ..self.record.clone()
        };
        conclusion::note_permissions(self.visit, &mut child);
        child.keep_login();
        child.envelope.name = format!("child of {:.40}", self.record.name());
        let (files, inherits) = (&baseline.files.clone(), self.trust.signer.is_some());
        let (report, birth) = (
            Report { id: Some(id.clone()), ..self.visit.report() },
            Birth { number, inherits, baseline },
        );
        let end = VisitEnd {
            report,
            to: Some(to.to_string()),
            archive: &archive,
            files,
            birth: Some(birth),
        };
        trail::sign_entry(self.host, &mut child, end)?;
        let patience = wait.map(|wait| Time(Time::now().0 + wait.0));
        let wait = wait.unwrap_or(USUAL_WAIT).0.min(self.host.config.spool.max_wait.0);
        child.state = State::Parked {
            to: to.to_string(),
            until: Time(Time::now().0 + wait),
            why: "it is new".into(),
        };

        let (journey, hop) = (host.spool.journey(&id), child.envelope.hop);
        // If it is here, an earlier attempt at this visit has sent it.
        if journey.hops()?.is_empty() && !host.spool.is_spent(&id) {
            let bytes = archive.metadata()?.len();
            let ticket =
                self.with_room(patience, |_| arrival::reserve(host, &child.envelope, bytes))?;
            child.ticket = ticket.label.stamp;
            ticket.sync()?;
            journey.create()?;
            let mut stored = journey.open_to_write(hop, Part::Departure)?;
            stored.set_len(0)?;
            archive.rewind()?;
            io::copy(&mut archive, &mut stored)?;
            journey.commit_parts(&mut child, &[Part::Departure, Part::Output])?;
            journey.save(&child)?;
            journey.note_keys(&child);
        }
        let _ = dispatch::resume(host);
        self.count(id.clone(), share);
        Ok(id)
    }

    /// Passes over the children of an earlier attempt that went elsewhere, or had other files.
    fn next_number(&mut self, to: &str, files: &str) -> Result<(u32, Id)> {
        loop {
            let (hop, number) = (self.record.envelope.hop, self.record.children.len() as u32);
            let id = self.record.envelope.id().child(hop, number);
            let earlier = self.host.spool.journey(&id).latest()?;
            match earlier.as_ref().and_then(|record| record.envelope.entry(hop)) {
                Some(stop)
                    if stop.files != files || stop.to.as_ref().is_some_and(|went| went != to) =>
                {
                    self.count(id, stop.children_left)
                }
                _ => return Ok((number, id)),
            }
        }
    }

    fn count(&mut self, child: Id, share: u32) {
        self.record.children.push(child);
        self.record.children_left =
            self.record.children_left.saturating_sub(share.saturating_add(1));
        self.visit.children_left = self.visit.children_left.saturating_sub(share.saturating_add(1));
    }
}
