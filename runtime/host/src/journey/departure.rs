//! Getting an agent that has left the jail to its next host.

use std::io;
use std::time::Duration;

use anyhow::Result;
use dago_common::units::Time;
use dago_transport::{Destination, FaultKind, Link};

use super::handover::{self, Backoff, Offered, Outgoing, Settled};
use super::worker::Worker;
use crate::audit::Kind;
use crate::spool::{Part, Pointer, Record, State};
use crate::visit::Visit;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Makes `record` the departure record. It must be on disk before the commit is said.
pub(super) fn begin(record: &mut Record, to: &Destination, host_id: String) {
    record.state = State::Departing { to: to.to_string(), host_id, since: Time::now(), why: None };
    record.sent_to.insert(to.to_string());
}

impl Worker<'_> {
    /// Ends the visit of an agent that has left. With a `link`, the next host need not wait for that.
    pub(super) fn finish_departure(&mut self, visit: Visit, link: Option<Link>) -> Result<()> {
        let finish = || drop(visit.finish());
        let Some(link) = link else {
            finish();
            return Ok(());
        };
        self.commit(link, finish)
    }

    /// Says "commit" on a link that has heard "ready", once the departure record is on disk. With
    /// no answer, that stays `Departing`.
    fn commit(&mut self, link: Link, meanwhile: impl FnOnce()) -> Result<()> {
        let to = link.to.clone();
        match handover::commit_and(link, &mut dago_common::wait::until_interrupted, meanwhile) {
            Ok(settled) => self.settle(&to, settled),
            Err(_) => Ok(()),
        }
    }

    fn settle(&mut self, to: &Destination, settled: Settled) -> Result<()> {
        match settled {
            Settled::Have { host_id } => {
                self.record.state = State::Moved(Pointer { to: to.to_string(), host_id });
                self.save()?;
                self.record_line(Kind::Hop, serde_json::json!({"to": to.to_string()}));
                Ok(())
            }
            Settled::Never(why) => self.fail(why),
        }
    }

    fn with_outgoing<T>(
        &self,
        committed: Option<(&str, Time)>,
        send: impl FnOnce(&Outgoing) -> T,
    ) -> Result<T> {
        let (envelope, hop) = (self.record.envelope.onward(), self.record.envelope.hop);
        let (archive, output) =
            (self.journey.open(hop, Part::Departure)?, self.journey.open(hop, Part::Output)?);
        Ok(send(&Outgoing {
            envelope: &envelope,
            archive: &archive,
            output: Some(&output),
            committed,
        }))
    }

    /// Offers a parked agent until `to` is ready, the time is up, or it is killed.
    pub(super) fn unpark(&mut self, to: &Destination, until: Time, mut why: String) -> Result<()> {
        let (mut pauses, mark) = (Backoff::up_to(LONGEST_PAUSE), self.journey.kill_mark());
        let watch = &mut || if mark.exists() { Err(io::Error::other("killed")) } else { Ok(()) };
        loop {
            let _ = pauses.wait(&mut || {
                if Time::now() < until { watch() } else { Err(io::ErrorKind::TimedOut.into()) }
            });
            let offered = self.with_outgoing(None, |outgoing| {
                handover::offer(&self.host.home.client(), to, outgoing, watch)
            })?;
            match offered {
                _ if mark.exists() => return self.kill(),
                Ok(Offered::Ready { link, host_id, .. }) => {
                    begin(&mut self.record, to, host_id);
                    self.save()?;
                    return self.commit(link, || ());
                }
                Ok(Offered::Settled(settled)) => return self.settle(to, settled),
                Err(fault) if fault.kind == FaultKind::Refused => return self.fail(fault),
                Err(fault) if Time::now() >= until => {
                    return self.fail(format!("the wait for {to} is over: {fault}"));
                }
                Err(fault) if fault.why != why => {
                    why = fault.why;
                    self.record.state =
                        State::Parked { to: to.to_string(), until, why: why.clone() };
                    self.save()?;
                }
                Err(_) => {}
            }
        }
    }

    /// Asks `to` until it says that it has the agent or never will. No other answer is safe to act on.
    pub(super) fn resolve(&mut self, to: &Destination, host_id: &str, since: Time) -> Result<()> {
        let (mut pauses, retention) =
            (Backoff::up_to(LONGEST_PAUSE), self.host.config.spool.retention);
        loop {
            let repeat = |outgoing: &Outgoing| {
                handover::repeat(&self.host.home.client(), to, outgoing, &mut || Ok(()))
            };
            match self.with_outgoing(Some((host_id, since)), repeat)? {
                Ok(settled) => return self.settle(to, settled),
                Err(fault) if since.age() > retention.0 => {
                    return self.fail(format!(
                        "{to} has not said in {retention} whether it took the agent: {fault}"
                    ));
                }
                Err(fault) => {
                    if let State::Departing { why, .. } = &mut self.record.state
                        && why.replace(fault.why.clone()) != Some(fault.why)
                    {
                        self.save()?;
                    }
                    pauses.wait(&mut || Ok(()))?;
                }
            }
        }
    }
}
