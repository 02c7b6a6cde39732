//! `agent.data` and `agent.result`, which PID 1 changes for the agent.

use std::fs;
use std::io::{ErrorKind, Read, Write};

use anyhow::{Context, Result};
use dago_wire::data::{self, Data, Value};
use dago_wire::request::HomeRequest;
use dago_wire::{DATA, RESULT};
use rustix::fs::OFlags;

use crate::home::open_regular;

/// Returns the body of the answer.
pub fn carry_out(request: HomeRequest) -> Result<Vec<u8>> {
    match request {
        HomeRequest::GetData(name) => return get(name),
        HomeRequest::SetData(name, value) => set(name, value)?,
        HomeRequest::AddResult(bytes) => {
            open_regular(RESULT, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE)
                .and_then(|mut file| file.write_all(bytes))
                .context("can't add to agent.result")?
        }
    }
    Ok(Vec::new())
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

fn get(name: &str) -> Result<Vec<u8>> {
    let data = load_data()?;
    let (kind, items) = match data.get(name) {
        None => ("unset", &[][..]),
        Some(value @ Value::Text(_)) => ("text", value.items()),
        Some(value @ Value::Array(_)) => ("array", value.items()),
    };
    Ok([&[kind.into()], items].concat().join(&0))
}

fn set(name: &str, value: Value) -> Result<()> {
    const NEW: &str = ".agent.data.new";
    let mut data = load_data()?;
    data.set(name, value)?;
    let text = data.render()?;
    let _ = fs::remove_file(NEW);
    // A full home must leave the old state whole.
    open_regular(NEW, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .and_then(|()| fs::rename(NEW, DATA))
        .inspect_err(|_| drop(fs::remove_file(NEW)))
        .context("can't write agent.data")
}
