//! `agent.data` and `agent.result`, which PID 1 changes for the agent.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use anyhow::{Context, Result};
use dago_wire::data::{self, Data, Value};
use dago_wire::request::HomeRequest;
use dago_wire::{DATA, RESULT};
use rustix::fs::OFlags;

use crate::home::{Stamp, open_regular};

/// Up to this size, `agent.data` is written anew at each change.
const SMALL: usize = 4096;

/// Remembers `agent.data` for as long as the agent leaves the file alone.
#[derive(Default)]
pub struct State(Option<Known>);

struct Known {
    data: Data,
    stamp: Stamp,
    /// The bytes and the strings that may be appended before the file is written anew. It at most
    /// doubles in that way, so any number of changes take linear time.
    room: (usize, usize),
    has_appended: bool,
}

impl State {
    /// Returns the body of the answer.
    pub fn carry_out(&mut self, request: HomeRequest) -> Result<Vec<u8>> {
        match request {
            HomeRequest::GetData(name) => return self.get(name),
            HomeRequest::SetData(name, value) => self.set(name, value)?,
            HomeRequest::AddResult(bytes) => {
                open_regular(RESULT, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE)
                    .and_then(|mut file| file.write_all(bytes))
                    .context("can't add to agent.result")?
            }
        }
        Ok(Vec::new())
    }

    /// Leaves the file sorted, with each name once. It means the same if that fails.
    pub fn tidy(&mut self) {
        if self.take_known().is_some_and(|known| known.has_appended) {
            self.0 = load_data().and_then(write).ok();
        }
    }

    fn take_known(&mut self) -> Option<Known> {
        self.0
            .take()
            .filter(|known| fs::symlink_metadata(DATA).is_ok_and(|now| known.stamp.fits(&now)))
    }

    fn get(&mut self, name: &str) -> Result<Vec<u8>> {
        let answer = |data: &Data| {
            let (kind, items) = match data.get(name) {
                None => ("unset", &[][..]),
                Some(value @ Value::Text(_)) => ("text", value.items()),
                Some(value @ Value::Array(_)) => ("array", value.items()),
            };
            [&[kind.into()], items].concat().join(&0)
        };
        if let Some(known) = self.take_known() {
            return Ok(answer(&self.0.insert(known).data));
        }
        let (before, data) = (fs::symlink_metadata(DATA).ok(), load_data()?);
        let body = answer(&data);
        self.0 = before.map(|file| Known {
            data,
            stamp: Stamp::of(&file),
            room: (0, 0),
            has_appended: false,
        });
        Ok(body)
    }

    fn set(&mut self, name: &str, value: Value) -> Result<()> {
        let (line, strings) = (value.assignment_to(name), value.strings());
        let (mut data, room) = match self.take_known() {
            Some(known) => (known.data, known.room),
            None => (load_data()?, (0, 0)),
        };
        data.set(name, value)?;
        let room = room.0.checked_sub(line.len()).zip(room.1.checked_sub(strings));
        self.0 = Some(match room.and_then(|room| Some((room, append(&line).ok()?))) {
            Some((room, stamp)) => Known { data, stamp, room, has_appended: true },
            None => write(data)?,
        });
        Ok(())
    }
}

/// The state as it is now. The agent may also write the file itself.
pub fn load_data() -> Result<Data> {
    let mut text = Vec::new();
    match open_regular(DATA, OFlags::RDONLY) {
        Ok(file) => drop(file.take(data::MAX_BYTES as u64 + 1).read_to_end(&mut text)?),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error).context("can't read agent.data"),
    }
    Data::parse(&text)
}

fn write(data: Data) -> Result<Known> {
    const NEW: &str = ".agent.data.new";
    let text = data.render()?;
    let _ = fs::remove_file(NEW);
    // A full home must leave the old state whole.
    let stamp = open_regular(NEW, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)
        .and_then(|mut file| {
            file.write_all(text.as_bytes())?;
            fs::rename(NEW, DATA)?;
            stamp(&file)
        })
        .inspect_err(|_| drop(fs::remove_file(NEW)))
        .context("can't write agent.data")?;
    let bytes = if text.len() > SMALL { text.len().min(data::MAX_BYTES - text.len()) } else { 0 };
    let room = (bytes, data::MAX_STRINGS - data.strings());
    Ok(Known { data, stamp, room, has_appended: false })
}

/// A later assignment takes the place of an earlier one.
fn append(line: &str) -> io::Result<Stamp> {
    let mut file = open_regular(DATA, OFlags::WRONLY | OFlags::APPEND)?;
    let before = file.metadata()?;
    if before.nlink() > 1 {
        return Err(ErrorKind::TooManyLinks.into());
    }
    file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(before.len())))?;
    stamp(&file)
}

/// Gives the file a time that is finer than the kernel's tick, so that any other write shows.
fn stamp(file: &File) -> io::Result<Stamp> {
    file.set_modified(SystemTime::now())?;
    Ok(Stamp::of(&file.metadata()?))
}
