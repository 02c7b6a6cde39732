//! One visit, from the host's side: it starts the supervisor, and takes that one's events to the
//! mechanisms and the audit log.
//!
//! This thread may wait for the disk or another host. The limits hold meanwhile, since the
//! supervisor has a thread of its own, and whatever needs a verdict waits in the jail.

mod commands;
mod denials;
mod environment;
mod events;
mod mechanisms;
mod report;
mod variables;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dago_agent::{Envelope, Id, Limit, Report};
use dago_archive::{Contents, Writer, scan};
use dago_common::disk::in_memory;
use dago_common::grants::Protection;
use dago_common::units::Size;
use dago_common::wait::{self, Timed};
use dago_jail::{Attachments, Exec, Jail, Machine};
use dago_rules::mechanisms::{Event, State, names};
pub use dago_supervisor::Output;
use dago_supervisor::{Ending, Entrance, Supervisor, Task};
use dago_wire::archive::{Note, Timestamp};
use dago_wire::control::Agent;
pub use dago_wire::control::Selection;
use dago_wire::request;
use serde_json::json;

use self::commands::Commands;
pub use self::commands::{Check, Standing};
use self::denials::Denials;
use self::environment::environment;
pub use self::mechanisms::Denied;
use crate::Host;
use crate::admission::Admission;
use crate::audit::{Audit, Kind, Subject};
use crate::disclosure::ForOwner;
use crate::services::granted;
use crate::services::mechanism_state::StateFile;
use crate::services::variables::Variables;
use crate::spool::Record;

/// What is to run.
pub struct Job<'a> {
    pub record: &'a Record,
    pub work: Work<'a>,
    /// The visit is killed as soon as this file exists.
    pub kill_mark: Option<PathBuf>,
}

pub enum Work<'a> {
    /// The agent or the command of the record, with its files.
    Archive(&'a File, Output),
    Sandbox(Entrance, Check),
}

pub struct Visit<'a> {
    pub host: &'a Host,
    pub admission: &'a Admission,
    supervisor: Supervisor,
    attachments: Attachments,
    /// Holds a request, and then its answer.
    mailbox: File,
    id: Id,
    hop: u32,
    /// As [`Record::number`].
    number: u64,
    uid: u32,
    missing: Vec<Protection>,
    held_by_job: Vec<Protection>,
    /// How many more agents this visit may send, with theirs.
    pub children_left: u32,
    pub audit: Audit,
    pub variables: Variables,
    /// `None` with no mechanisms, and while an event is judged.
    mechanisms: Option<(StateFile, State)>,
    /// For the commands that mechanisms invoke.
    identity: Vec<(&'static str, String)>,
    denials: Denials,
    /// The destinations that have had a line in the audit log.
    dialled: BTreeSet<String>,
    /// Only a sandbox has them.
    commands: Option<Commands>,
    /// What the agent hears from `why_denied`.
    pub last_denial: Option<String>,
    is_halted: bool,
    // What the supervisor has told us.
    has_request: bool,
    done: Option<Result<()>>,
    has_ended: bool,
    is_stopped: bool,
}

impl<'a> Visit<'a> {
    pub fn start(
        host: &'a Host,
        admission: &'a Admission,
        machine: &Machine,
        job: Job,
    ) -> Result<Self> {
        let (Admission { trust, terms, plan, .. }, Job { record, work, kill_mark }) =
            (admission, job);
        let (rules, envelope) = (&terms.rules, &record.envelope);
        let (mut mechanisms, mut identity) = (None, Vec::new());
        if !rules.is_empty() {
            let (mut file, mut state) =
                (StateFile::open(&host.home, &envelope.first_id())?, State::new(rules));
            file.lock(rules, &mut state, &mut wait::until_interrupted)?;
            file.unlock();
            mechanisms = Some((file, state));
            identity = granted::identity(host, trust, envelope, record.attempts);
        }

        let mut jail = Jail::build(&plan.jail, machine).map_err(|error| {
            // PID 1 tells of a failure in words only.
            let mut shares = plan.jail.shares.iter().chain(&plan.jail.attachable);
            let words = error.to_string();
            match shares.any(|one| words.contains(&*one.share.source.to_string_lossy())) {
                true => ForOwner::about_share(error),
                false => error,
            }
        })?;
        let (uid, is_observed, attachments) =
            (jail.uid(), jail.calls.is_some(), std::mem::take(&mut jail.attachments));
        ensure!(
            is_observed || !rules.watches(names::DENIED),
            "a mechanism watches denials, which takes a seccomp listener; a container that has its \
             own allows no other"
        );
        let subject =
            Subject { uid: Some(uid), ..Subject::of(envelope, record.sender, Some(trust)) };
        let audit = if record.sender.is_some() { Audit::new } else { Audit::local }(host, subject);
        let detail =
            json!({"name": envelope.name, "attempt": record.attempts, "observed": is_observed});
        audit.require(Kind::Start, detail)?;

        let environment = environment(admission, record);
        let (work, output, commands) = match work {
            Work::Archive(archive, output) => {
                let exec = Box::new(Exec {
                    command: admission.command.clone(),
                    directory: admission
                        .directory(envelope.command == Envelope::IMAGES_OWN_COMMAND)
                        .filter(|_| !envelope.command.is_empty()),
                    makes_directory: true,
                    environment,
                    one_output: output.is_one_file() && !plan.judges_output,
                    is_last: true,
                    ..Exec::default()
                });
                (
                    dago_supervisor::Work::Program { archive: archive.try_clone()?, exec },
                    output,
                    None,
                )
            }
            Work::Sandbox(entrance, check) => {
                let commands =
                    Some(Commands::new(environment, check, jail.take_changes(), record.sender));
                (dago_supervisor::Work::Sandbox(entrance), Output::Direct { quiet: true }, commands)
            }
        };
        let watched = names::AT_HOME.into_iter().filter(|name| rules.watches(name));
        let agent = Agent {
            interpreter: record.metadata.manifest.interpreter.clone(),
            services: terms.services.iter().map(|(name, one)| (name.clone(), one.stdin)).collect(),
            watched: watched.map(str::to_owned).collect(),
        };
        let mailbox = in_memory()?;
        let agent = envelope.command.is_empty().then_some((agent, mailbox.try_clone()?));
        let task = Task { work, agent, output, kill_mark };
        let supervisor = Supervisor::start(plan, jail, task)?;
        dago_jail::inherited_limits(&plan.jail).into_iter().for_each(|line| supervisor.note(line));
        Ok(Self {
            host,
            admission,
            supervisor,
            attachments,
            mailbox,
            id: envelope.id(),
            hop: envelope.hop,
            number: record.number(),
            uid,
            missing: machine.missing.iter().map(|missing| missing.protection).collect(),
            held_by_job: machine.held_by_job.clone(),
            children_left: terms.max_children,
            audit,
            variables: Variables::of(&host.home),
            mechanisms,
            identity,
            denials: Denials::default(),
            dialled: BTreeSet::new(),
            commands,
            last_denial: None,
            is_halted: false,
            has_request: false,
            done: None,
            has_ended: false,
            is_stopped: false,
        })
    }

    /// Waits for the agent's next request, as it wrote it, or (`None`) until the visit is over.
    pub fn next_request(&mut self) -> Option<Result<Vec<u8>>> {
        self.wait_until(|visit| visit.has_ended || visit.has_request);
        self.has_request = false;
        (!self.has_ended).then(|| {
            let length = self.mailbox.metadata()?.len();
            // One byte more is enough for the parser to refuse it.
            let mut request = vec![0; length.min(dago_wire::data::MAX_BYTES as u64 + 1) as usize];
            self.mailbox.read_exact_at(&mut request, 0)?;
            Ok(request)
        })
    }

    /// Answers the last request, and lets the agent go on.
    pub fn answer(&mut self, answer: Result<Vec<u8>>) {
        let bytes = request::encode_answer(answer);
        match self.mailbox.set_len(0).and_then(|()| self.mailbox.write_all_at(&bytes, 0)) {
            Ok(()) => self.supervisor.answer(),
            Err(error) => self.end(Ending::Failed(format!("can't answer the agent: {error}"))),
        }
    }

    /// For a wait on something else: takes the events that have come, and fails once the visit is over.
    pub fn watch(&mut self) -> io::Result<()> {
        self.take_events();
        if self.has_ended { Err(io::Error::other("the visit was ended")) } else { Ok(()) }
    }

    /// Takes events until one of `files` can be read, or for a moment.
    ///
    /// The end of the visit is no error: an agent must not be able to cut a transaction short.
    pub fn attend(&mut self, files: &[BorrowedFd]) -> io::Result<()> {
        self.wait(files, Duration::from_millis(100))?;
        if self.has_ended { wait::until_interrupted() } else { Ok(()) }
    }

    /// Holds the agent still, with all its output passed on, so that it can be packed.
    pub fn pause(&mut self) -> Result<()> {
        self.supervisor.freeze();
        self.await_done()?;
        self.note_denials();
        self.watch()?;
        self.supervisor.require_stored()
    }

    /// Ends the agent's processes. PID 1 stays, to pack. A visit that had not ended ends well.
    pub fn stop(&mut self) {
        self.end(Ending::Finished);
        self.wait_until(|visit| visit.is_stopped);
        self.note_denials();
    }

    fn end(&mut self, ending: Ending) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.supervisor.end(ending);
        }
    }

    /// Has PID 1 pack the home, and writes it to `archive` through the scanner.
    pub fn pack(&mut self, selection: Selection, archive: &File) -> Result<Contents> {
        // The tmpfs bounds its pages and its inodes apart, and the scanner counts both.
        let (storage, was_over) = (Size(2 * self.admission.terms.room().0), self.has_ended);
        let is_last = was_over && selection != Selection::Result;
        let pipe = self.supervisor.pack(selection)?;
        let watch =
            &mut || self.watch().or_else(|ended| if was_over { Ok(()) } else { Err(ended) });
        // The supervisor ends a PID 1 that holds this up.
        let contents = read_home(
            Timed { file: &pipe, patience: Duration::MAX, watch },
            archive,
            storage,
            is_last,
        );
        drop(pipe);
        self.supervisor.abandon_pack();
        let done = self.await_done();
        self.settle();
        match (contents, done) {
            (Ok(contents), done) => done.map(|()| contents),
            (Err(_), Err(its)) if !its.to_string().contains("Broken pipe") => Err(its),
            (Err(ours), _) => Err(ours),
        }
    }

    /// Makes a share of the tier's `attach` appear. Returns its place.
    pub fn attach(&mut self, name: &str) -> Result<String> {
        let index =
            self.admission.attachable.iter().position(|one| one == name).with_context(|| {
                format!("there is no share {name:.64} to attach; that takes `attach` in the tier")
            })?;
        self.permit(&Event::new(names::ATTACH, [name]))?;
        self.attachments.attach(index)?;
        Ok(self.admission.plan.jail.attachable[index].share.place().display().to_string())
    }

    /// Notes a limit for the report.
    pub fn meet(&self, limit: Limit) {
        self.supervisor.meet(limit);
    }

    /// Whether it is over only because its PID 1 was killed from outside, which is as a crash.
    pub fn was_cut_short(&mut self) -> bool {
        self.stop();
        self.supervisor.was_cut_short()
    }

    /// DAGO's own words, into the agent's output.
    pub fn note(&mut self, words: &str) {
        self.supervisor.note(words.to_owned());
        self.settle();
    }

    fn note_denials(&mut self) {
        let has_failed = self.denials.has_names() && self.report().exit_status != 0;
        self.denials
            .take_summary(has_failed)
            .into_iter()
            .for_each(|line| self.supervisor.note(line));
        self.settle();
    }

    /// The report so far. If the visit has not ended, it is that of one that moves on.
    pub fn report(&self) -> Report {
        report::of(&self.supervisor.outcome(), self.blank_report(), self.admission)
    }

    fn blank_report(&self) -> Report {
        let blank = Report::refusal(Some(&self.id), self.host.name(), "");
        Report {
            uid: Some(self.uid),
            missing: self.missing.clone(),
            held_by_job: self.held_by_job.clone(),
            ..blank
        }
    }

    /// Takes the jail down, then waits until all output has been taken.
    pub fn finish(mut self) -> Report {
        self.settle();
        let blank = Report { denied: self.take_denied(), ..self.blank_report() };
        let (outcome, streams) = self.supervisor.finish();
        let report = report::of(&outcome, blank, self.admission);
        let [sent, received] =
            [0, 1].map(|way| outcome.traffic.values().map(|bytes| bytes[way]).sum::<u64>());
        for (port, [sent, received]) in &outcome.traffic {
            let to = port.as_ref().map_or("others".into(), ToString::to_string);
            self.audit.record(
                Kind::Traffic,
                json!({"to": to, "sent_bytes": sent, "received_bytes": received}),
            );
        }
        let mut detail = json!({"output_bytes": outcome.output_bytes, "sent_bytes": sent, "received_bytes": received});
        let facts = json!(report).as_object().cloned().into_iter().flatten();
        for (key, value) in facts.filter(|(key, _)| !["id", "host", "uid"].contains(&key.as_str()))
        {
            detail[key] = value;
        }
        self.audit.settle();
        self.audit.record(Kind::End, detail);
        streams.flush();
        report
    }
}

/// Most runs leave nothing that is asked for, and an empty tar needs no reader.
fn read_home(mut tar: impl Read, archive: &File, storage: Size, is_last: bool) -> Result<Contents> {
    const EMPTY: [u8; 1024] = [0; 1024];
    let mut head = Vec::new();
    tar.by_ref().take(EMPTY.len() as u64 + 1).read_to_end(&mut head)?;
    if head != EMPTY {
        return scan::scan(head.as_slice().chain(tar), archive, storage);
    }
    let mut writer = Writer::new(archive, storage)?;
    is_last.then(|| writer.note(&Note::Packed(Timestamp::now()))).transpose()?;
    writer.finish()
}
