//! Sandboxes, from the client's side: finding one by its name, on this machine or another.

mod connection;
pub mod copy;
mod forward;
mod places;
mod tar;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Error, Result, anyhow, bail};
use dago_agent::Report;
use dago_common::parallel;
use dago_common::wait::until_interrupted;
use dago_host::journey::handover::briefly;
use dago_host::prelude::{self, Place};
use dago_host::sandbox::{self as local, Answer, Owner, Refusal, check_name};
use dago_transport::bootstrap::Program;
use dago_transport::{Client, Destination, Fault, FaultKind, Link};
use dago_wire::sandbox::{
    self as protocol, Ask, Cause, Creation, Listed, Opening, Purpose, SANDBOX, Start, Tell, VERSION,
};

pub use self::connection::{Connection, Control, Ended, Piece, Running};
use self::connection::{Lost, checked};
use self::places::Places;
pub use self::places::Remote;
use crate::Sender;

/// How many machines a listing asks at once.
const AT_ONCE: usize = 8;

pub struct Sandboxes {
    pub sender: Sender,
    /// The machine that the caller has named. It goes before the home's notes.
    pub given: Option<Remote>,
    /// What a bootstrap copies.
    pub dago_run: PathBuf,
    /// Hears DAGO's own words.
    pub on_note: fn(&str),
}

/// One line of a listing.
pub struct Row {
    pub name: String,
    /// `None` for this machine.
    pub host: Option<Destination>,
    /// Or why they can't be had.
    pub facts: Result<Listed, String>,
}

impl Sandboxes {
    pub fn remote(&self, host: Destination, bootstrap: bool) -> Remote {
        Remote { host, bootstrap, ssh_config: self.sender.client.config.clone(), socket: None }
    }

    fn places(&self) -> Places {
        Places(self.sender.home.remote_sandboxes())
    }

    pub fn place_of(&self, name: &str) -> Result<Option<Remote>> {
        check_name(name)?;
        self.given.clone().map_or_else(|| self.places().load(name), |given| Ok(Some(given)))
    }

    fn client(&self, remote: &Remote) -> Client {
        let mut client = self.sender.client_for(&remote.ssh_config);
        client.known_socket = remote.socket.clone().filter(|_| client.config == remote.ssh_config);
        client
    }

    /// Returns the first answer, and the connection if that stays open.
    fn open(
        &self,
        at: Option<&Remote>,
        name: &str,
        purpose: Purpose,
    ) -> Result<(Tell, Option<Connection>)> {
        self.open_hearing(at, name, purpose, &self.on_note)
    }

    /// `on_note` hears the notes that come before that answer.
    fn open_hearing(
        &self,
        at: Option<&Remote>,
        name: &str,
        purpose: Purpose,
        on_note: &dyn Fn(&str),
    ) -> Result<(Tell, Option<Connection>)> {
        let opening = Opening { version: VERSION, purpose };
        let Some(remote) = at else {
            return match local::open(&self.sender.home, Owner::Account, &opening) {
                Answer::Told(message) => Ok((message, None)),
                Answer::Connected(socket) => {
                    let socket = File::from(OwnedFd::from(socket));
                    let mut connection = Connection::new(name, (socket.try_clone()?, socket), None);
                    Ok((connection.receive(on_note)?, Some(connection)))
                }
            };
        };
        let (client, host) = (self.client(remote), &remote.host);
        let program =
            remote.bootstrap.then(|| Program::for_sandboxes(&self.dago_run)).transpose()?;
        let on_copy = |size: dago_common::units::Size| {
            (self.on_note)(&format!("copying dago-run ({}) to {host}", size.rounded()));
        };
        // Nothing has been done for good until there is an answer, so a fault can be tried again.
        briefly(&client, &mut until_interrupted, |watch| {
            let mut opening = opening.clone();
            let link = match &program {
                None => client.join(host, protocol::SSH_COMMAND, watch)?,
                Some(program) => match program.start(&client, host, on_copy) {
                    Ok(link) => match self.begin(&link, &mut opening) {
                        Ok(()) => link,
                        Err(error) => return Ok(Err(error)),
                    },
                    Err(error) => return error.downcast().map_or_else(|other| Ok(Err(other)), Err),
                },
            };
            Self::greet(link, name, &opening, on_note)
        })?
    }

    /// Says the first words to a bootstrap's copy, which bring along the image that `opening` names.
    fn begin(&self, link: &Link, opening: &mut Opening) -> Result<()> {
        let named = match &mut opening.purpose {
            Purpose::Create(creation) => creation.requests.get_mut("image"),
            _ => None,
        };
        let mut image = named.as_ref().and_then(|name| name.as_str()?.parse().ok());
        let (reading, writing) = (&mut until_interrupted, &mut until_interrupted);
        let (to, streams) = (
            Place { name: &link.to.to_string(), is_node: false },
            (link.reader(reading), link.writer(writing)),
        );
        prelude::send(&self.sender.home, to, &mut image, streams, &self.on_note)?;
        named.zip(image).into_iter().for_each(|(named, image)| *named = image.to_string().into());
        Ok(())
    }

    /// The outer error is one of the link.
    fn greet(
        link: Link,
        name: &str,
        opening: &Opening,
        on_note: &dyn Fn(&str),
    ) -> Result<Result<(Tell, Option<Connection>)>, Fault> {
        let sent = protocol::encode(SANDBOX, opening).map_err(io::Error::other).and_then(|frame| {
            let _ = link.writer(&mut until_interrupted).write_all(&frame);
            link.await_answer(&mut until_interrupted).and_then(|()| link.streams())
        });
        let mut connection = match sent {
            Ok(streams) => Connection::new(name, streams, None),
            Err(error) => return Err(link.fault(&error)),
        };
        let mut link = link;
        let error = match connection.receive(on_note) {
            Ok(Tell::Refused { message, .. }) if message.contains(dago_rules::EXPIRED) => {
                return Err(Fault { kind: FaultKind::Refused, why: message });
            }
            Ok(message) => {
                connection.link = Some(link);
                return Ok(Ok((message, Some(connection))));
            }
            Err(error) if error.is::<io::Error>() => return Ok(Err(error)),
            Err(error) if !error.is::<Lost>() => {
                io::Error::new(ErrorKind::InvalidData, format!("{error:#}"))
            }
            Err(_) => ErrorKind::UnexpectedEof.into(),
        };
        // It has taken the command for a person's mistake, and has listed its verbs.
        if link.exit_status() == Some(Report::REFUSED.into()) && link.log().contains("submit") {
            let host = &link.to;
            return Ok(Err(anyhow!(
                "DAGO on {host} is too old for sandboxes; its owner has to upgrade it"
            )));
        }
        Err(link.fault(&error))
    }

    /// Makes one that lasts. `prepare` works on it first: if that fails, there is none.
    pub fn create(
        &self,
        creation: Creation,
        prepare: impl FnOnce(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        self.make(creation, true, prepare).map(drop)
    }

    /// As [`Self::create`]. Unless it `is_kept`, it ends with the connection.
    pub fn make(
        &self,
        creation: Creation,
        is_kept: bool,
        prepare: impl FnOnce(&mut Connection) -> Result<()>,
    ) -> Result<Connection> {
        let (name, places) = (&creation.name.clone(), self.places());
        check_name(name)?;
        let _lock = places.lock(name)?;
        let noted = places.load(name)?;
        if noted.is_some() || self.given.is_some() {
            match self.attach_at(noted.as_ref(), name) {
                Ok(_) => return Err(local::taken(name)),
                Err(error) if is_gone(&error) => {}
                Err(error) => {
                    return Err(error.context(format!(
                        "can't tell whether the earlier sandbox {name} is still there; pick another \
                         name, or `dago sandbox rm --force {name}`"
                    )));
                }
            }
        }
        let note_place = || {
            self.given.iter().try_for_each(|remote| {
                let socket = self.client(remote).control_path(&remote.host);
                places.store(name, &Remote { socket, ..remote.clone() })
            })
        };
        // A job may be pending for hours, in which `ls` and `rm` must find it. Once the login node
        // says anything of it, it lists it too.
        let may_be_pending = is_kept && creation.slurm.is_some();
        let on_note = |words: &str| {
            may_be_pending.then(note_place);
            (self.on_note)(words);
        };
        let answer =
            self.open_hearing(self.given.as_ref(), name, Purpose::Create(creation), &on_note);
        let mut connection = answer
            .and_then(|answer| ready(name, answer))
            .and_then(|mut connection| prepare(&mut connection).map(|()| connection))
            .inspect_err(|_| places.forget(name))?;
        if !is_kept {
            return Ok(connection);
        }
        note_place()?;
        connection.send(SANDBOX, &Ask::Keep)?;
        checked(name, connection.receive(&self.on_note)?).map(|_| connection)
    }

    fn attach_at(&self, at: Option<&Remote>, name: &str) -> Result<Connection> {
        let attach = || ready(name, self.open(at, name, Purpose::Attach { name: name.into() })?);
        // One that is dying may yet take a connection.
        let attached =
            attach().or_else(|error| if error.is::<Lost>() { attach() } else { Err(error) });
        attached
            .inspect_err(|error| at.into_iter().for_each(|at| self.note_if_gone(at, name, error)))
    }

    /// From then on, this machine tells why it ended.
    fn note_if_gone(&self, at: &Remote, name: &str, error: &Error) {
        let is_same = |noted: Remote| (&noted.host, noted.bootstrap) == (&at.host, at.bootstrap);
        if is_gone(error) && self.places().load(name).ok().flatten().is_some_and(is_same) {
            if let Some(Ended { end, .. }) = error.downcast_ref() {
                let _ = local::remember_end(&self.sender.home, name, end);
            }
            self.places().forget(name);
        }
    }

    /// Lets `work` use the sandbox. If that loses it, the error says why.
    pub fn with<T>(
        &self,
        name: &str,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let at = self.place_of(name)?;
        let mut connection = self.attach_at(at.as_ref(), name)?;
        // Ctrl-C is for the command. It would end an ssh of our own, but not the one that stays warm.
        let is_warm = |at: &Remote| self.client(at).control_path(&at.host).is_some();
        if connection.link.as_ref().is_some_and(Link::has_own_ssh)
            && at.as_ref().is_some_and(is_warm)
        {
            connection = self.attach_at(at.as_ref(), name)?;
        }
        work(&mut connection).map_err(|error| {
            if !error.is::<Lost>() {
                return error;
            }
            let mut link = connection.link.take();
            let is_cut = link.as_mut().is_some_and(|link| link.exit_status() != Some(0));
            match link.filter(|_| is_cut) {
                Some(link) => Error::from(link.fault(&ErrorKind::UnexpectedEof.into()))
                    .context(format!("the command is ended, and the sandbox {name} stays")),
                None => self.attach_at(at.as_ref(), name).err().unwrap_or(error),
            }
        })
    }

    /// Returns why it had ended already, if it had. `force` takes one that is not there for removed,
    /// and forgets one whose machine can't be reached.
    pub fn remove(&self, name: &str, force: bool) -> Result<Option<String>> {
        check_name(name)?;
        let outcome = self.place_of(name).and_then(|at| {
            let (message, _) =
                self.open(at.as_ref(), name, Purpose::Remove { name: name.into() })?;
            let error =
                checked(name, message).err().context("the host has answered out of turn")?;
            at.iter().for_each(|at| self.note_if_gone(at, name, &error));
            error.downcast::<Ended>()
        });
        match outcome {
            Ok(ended) => Ok((ended.end.reason != "removed").then(|| ended.to_string())),
            Err(error) if force && is_gone(&error) => Ok(None),
            Err(error) if force && self.places().names().iter().any(|noted| noted == name) => {
                self.places().forget(name);
                Ok(Some(format!("forgotten here, and it will end when it is idle: {error:#}")))
            }
            Err(error) => Err(error),
        }
    }

    /// Stores a sandbox's files as an image, on its own machine. Returns what to tell the user.
    pub fn snapshot(&self, name: &str, image: &str) -> Result<String> {
        self.with(name, |connection| {
            let mut running =
                connection.start(Start { snapshot: Some(image.into()), ..Start::default() })?;
            loop {
                match running.piece()? {
                    Piece::Note(text) => (self.on_note)(&text),
                    Piece::Finished(report) if report.exit_status == 0 => {
                        return Ok(report.message.unwrap_or_default());
                    }
                    Piece::Finished(report) => bail!(report.message.unwrap_or_default()),
                    Piece::Output(..) | Piece::Other => {}
                }
            }
        })
    }

    /// Those at the given machine, after removing some.
    pub fn snapshots(&self, remove: Vec<String>) -> Result<Vec<serde_json::Value>> {
        match checked("", self.open(self.given.as_ref(), "", Purpose::Snapshots { remove })?.0)? {
            Tell::Images { images } => Ok(images),
            _ => bail!("the host has answered out of turn"),
        }
    }

    /// Each name with [`Row::facts`].
    fn list_at(&self, at: Option<&Remote>) -> Result<Vec<(String, Result<Listed, String>)>> {
        let answer = checked("", self.open(at, "", Purpose::List)?.0)?;
        let Tell::Listing { sandboxes, damaged } = answer else {
            bail!("the host has answered out of turn")
        };
        let why =
            "its record is damaged; copy out what you need, and end it with `dago sandbox rm`";
        let damaged = damaged.into_iter().map(|name| (name, Err(why.into())));
        Ok(sandboxes.into_iter().map(|one| (one.name.clone(), Ok(one))).chain(damaged).collect())
    }

    /// Those at the given machine, or else those here and those that were made from here.
    pub fn list(&self) -> Result<Vec<Row>> {
        let row = |at: Option<&Remote>, name: &str, facts| Row {
            name: name.into(),
            host: at.map(|at| at.host.clone()),
            facts,
        };
        let (given, listed) = (self.given.as_ref(), self.list_at(self.given.as_ref())?);
        let mut rows =
            Vec::from_iter(listed.into_iter().map(|(name, facts)| row(given, &name, facts)));
        let mut by_place = BTreeMap::<Remote, Vec<String>>::new();
        for name in self.places().names().into_iter().filter(|_| given.is_none()) {
            match self.places().load(&name) {
                Ok(remote) => remote
                    .into_iter()
                    .for_each(|at| by_place.entry(at).or_default().push(name.clone())),
                Err(why) => rows.push(row(None, &name, Err(format!("{why:#}")))),
            }
        }
        let asked = parallel::map(&Vec::from_iter(by_place), AT_ONCE, |(at, names)| {
            let listed = self.list_at(Some(at));
            let facts = |name: &String| match &listed {
                Err(why) => Some(Err(format!("{why:#}"))),
                Ok(listed) => {
                    let found = listed.iter().find(|one| one.0 == *name).map(|one| one.1.clone());
                    // That fetches why it has ended, and drops the note.
                    found.is_none().then(|| self.attach_at(Some(at), name));
                    found
                }
            };
            Vec::from_iter(names.iter().filter_map(|name| Some(row(Some(at), name, facts(name)?))))
        });
        rows.extend(asked.into_iter().flatten());
        Ok(rows)
    }
}

/// The connection, if the first answer says that the sandbox is ready.
fn ready(name: &str, (message, connection): (Tell, Option<Connection>)) -> Result<Connection> {
    match (checked(name, message)?, connection) {
        (Tell::Ready { version: VERSION, missing }, Some(mut connection)) => {
            connection.missing = missing;
            Ok(connection)
        }
        (Tell::Ready { version, .. }, _) => {
            bail!(
                "the sandbox {name} speaks version {version} of the protocol; use the dago that made it"
            )
        }
        _ => bail!("the sandbox {name} has answered out of turn"),
    }
}

fn is_gone(error: &Error) -> bool {
    error.is::<Ended>() || matches!(error.downcast_ref(), Some(Refusal(Cause::Missing, _)))
}
