//! Getting an agent that has left the jail to its next host.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use dago_common::disk::{Damaged, in_memory};
use dago_common::units::Time;
use dago_common::wait::until_interrupted;
use dago_transport::{Destination, Fault, Link};

use super::handover::{self, Backoff, Offered, Outgoing, Output};
use super::protocol::{self, Rest};
use super::settlement::{Standing, Step};
use super::worker::Worker;
use crate::audit::Kind;
use crate::spool::{Part, Pointer, Record, State};
use crate::visit::Visit;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a host may take to settle the hop of a killed agent. It is longer than ssh takes to
/// find that a host is down.
const KILL_GRACE: Duration = Duration::from_secs(30);

/// Makes `record` the departure record. It must be on disk before the commit is said.
pub(super) fn begin(record: &mut Record, link: &Link, host_id: String) {
    let to = link.to.to_string();
    record.state = State::Departing { to: to.clone(), host_id, since: Time::now(), why: None };
    match link.takes_rest {
        true => record.handed.insert(to.clone(), record.envelope.hop + 1),
        false => record.handed.remove(&to),
    };
    record.sent_to.insert(to);
}

impl Worker<'_> {
    /// Ends the visit of an agent that has left. With a `link`, the next host need not wait for that.
    pub(super) fn finish_departure(&mut self, visit: Visit, link: Option<Link>) -> Result<()> {
        let finish = || drop(visit.finish());
        let Some(link) = link else {
            finish();
            return Ok(());
        };
        let (to, mut watch) = (link.to.clone(), self.watch());
        let watch = &mut || until_interrupted().and_then(|()| watch());
        self.act(&to, handover::commit_and(link, watch, finish).map(Offered::Settled))
    }

    /// Offers a parked or departing agent to `to`, until it is neither.
    pub(super) fn hand_over(&mut self, to: &Destination) -> Result<()> {
        let (mut pauses, mark) = (Backoff::up_to(LONGEST_PAUSE), self.journey.kill_mark());
        let (mut knows_of_kill, mut checked, mut is_whole) = (false, None, true);
        while self.standing().is_some() {
            let _ = pauses.wait(&mut || match self.standing() {
                Some(Standing::Parked { is_overdue: true, .. }) => {
                    Err(io::ErrorKind::TimedOut.into())
                }
                _ if !knows_of_kill && mark.exists() => Err(io::ErrorKind::Interrupted.into()),
                _ => Ok(()),
            });
            knows_of_kill = mark.exists();
            let stamps = Some(self.stamps());
            if std::mem::replace(&mut checked, stamps.clone()) != stamps {
                is_whole = self.damage()?.is_none();
            }
            if !is_whole && matches!(self.record.state, State::Parked { .. }) {
                return self.give_up("its files were damaged".into());
            }
            let heard = self.offer(to, is_whole)?;
            self.act(to, heard)?;
        }
        Ok(())
    }

    /// Tells cheaply whether the files have been touched.
    fn stamps(&self) -> Vec<Option<(u64, SystemTime)>> {
        let stamp = |part| {
            let file = self.journey.path(self.record.envelope.hop, part).metadata().ok()?;
            Some((file.len(), file.modified().ok()?))
        };
        self.record.parts().into_iter().map(stamp).collect()
    }

    fn damage(&self) -> Result<Option<Damaged>> {
        let check = |part| self.journey.open_whole(&self.record, part).err();
        let found = self.record.parts().into_iter().find_map(check);
        let found = found.or_else(|| self.journey.whole(&self.record).err());
        found.map(anyhow::Error::downcast).transpose()
    }

    /// Damage goes before `why`, since that may only be the other host's word for it.
    fn give_up(&mut self, why: String) -> Result<()> {
        match self.damage()? {
            Some(damage) => self.fail(damage),
            None => self.fail(why),
        }
    }

    fn standing(&self) -> Option<Standing> {
        let is_killed = self.journey.kill_mark().exists();
        match self.record.state {
            State::Parked { until, .. } => {
                Some(Standing::Parked { is_killed, is_overdue: Time::now() >= until })
            }
            State::Departing { since, .. } => {
                let is_overdue = since.age() > self.host.config.spool.retention.0;
                Some(Standing::Departing { is_killed, is_overdue })
            }
            _ => None,
        }
    }

    /// Ends a conversation once the agent is killed: at once, unless the other host may have it.
    fn watch(&self) -> impl FnMut() -> io::Result<()> + use<> {
        let is_open = matches!(self.record.state, State::Departing { .. });
        let grace = if is_open { KILL_GRACE } else { Duration::ZERO };
        let (mark, mut seen) = (self.journey.kill_mark(), None);
        move || match mark.exists() && seen.get_or_insert_with(Instant::now).elapsed() >= grace {
            true => Err(io::Error::new(io::ErrorKind::TimedOut, "no answer came after the kill")),
            false => Ok(()),
        }
    }

    /// Damaged files are offered as empty ones, to which the answer is "have" or "never".
    fn offer(&self, to: &Destination, is_whole: bool) -> Result<Result<Offered<Link>, Fault>> {
        let (id, hop) = (self.record.envelope.id(), self.record.envelope.hop);
        // Without its older trail, only a host that has that can still tell what became of it.
        let (envelope, rest) = match self.journey.whole(&self.record) {
            Ok(whole) => (whole.onward(), None),
            Err(_) => {
                (self.journey.since(&self.record, hop)?.onward(), Some(Rest { id, first: hop }))
            }
        };
        let open = |part| if is_whole { self.journey.open(hop, part) } else { Ok(in_memory()?) };
        let (archive, output) = (&open(Part::Departure)?, open(Part::Output)?);
        let committed = match &self.record.state {
            State::Departing { host_id, since, .. } => Some((&**host_id, *since)),
            _ => None,
        };
        let output = Some(Output { file: &output, checksum: None });
        let outgoing = Outgoing { envelope: &envelope, archive, output, rest, committed };
        let client = self.host.home.client().with_variables(&self.record.ssh_variables);
        let link = client.join(to, protocol::COMMAND, &mut self.watch());
        let offered =
            link.and_then(|link| handover::offer_on(link, &outgoing, &mut self.watch(), || ()));
        // Each try would keep that connection warm, with its old certificate.
        if offered.as_ref().is_err_and(|fault| fault.why.contains(dago_rules::EXPIRED)) {
            client.release(to);
        }
        Ok(offered)
    }

    fn act(&mut self, to: &Destination, heard: Result<Offered<Link>, Fault>) -> Result<()> {
        let Some(standing) = self.standing() else { return Ok(()) };
        let link = match standing.step(&to.to_string(), heard) {
            Step::Depart { link, host_id } => {
                begin(&mut self.record, &link, host_id);
                self.save().map(|()| link)?
            }
            Step::Commit(link) => link,
            Step::Moved { host_id } => {
                self.record.state = State::Moved(Pointer { to: to.to_string(), host_id });
                self.save()?;
                self.record_line(Kind::Hop, serde_json::json!({"to": to.to_string()}));
                return Ok(());
            }
            Step::Wait(why) => return self.note_cause(why),
            Step::Keep(why) => return self.give_up(why),
            Step::Kill => return self.kill(),
            Step::Abandon(why) => return self.abandon(to, &why),
        };
        self.act(to, handover::commit(link, &mut self.watch()).map(Offered::Settled))
    }

    fn note_cause(&mut self, cause: String) -> Result<()> {
        let before = self.record.state.clone();
        match &mut self.record.state {
            State::Parked { why, .. } => *why = cause,
            State::Departing { why, .. } => *why = Some(cause),
            _ => {}
        }
        // Ours is the only whole copy of a record that has been damaged or deleted.
        let is_stored = self.journey.load(self.record.envelope.hop).is_ok();
        if self.record.state == before && is_stored { Ok(()) } else { self.save() }
    }

    fn abandon(&mut self, to: &Destination, why: &str) -> Result<()> {
        let (id, retention) = (self.record.envelope.id(), self.host.config.spool.retention);
        match self.journey.kill_mark().exists() {
            true => self.kill_saying(format!(
                "killed on request, but {to} has not said whether it took the agent ({why}); if it \
                 did, `dago kill {id} --host {to}` ends it there"
            )),
            false => self
                .fail(format!("{to} has not said in {retention} whether it took the agent: {why}")),
        }
    }
}
