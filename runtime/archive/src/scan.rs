//! The one gate for others' archives. The [`Scanner`] reads them in a confined child, and this side
//! only stores what that writes.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};

use anyhow::{Result, anyhow, ensure};
use dago_common::confined::{self, InputFailed};
use dago_common::disk::temporary_beside;
use dago_common::units::Size;

use crate::Contents;
pub use crate::scanner::most_bytes;
use crate::scanner::{CUT_SHORT, Scanner, TOO_LARGE};

/// Checks all of `input` and writes it to `output` in the checked form.
pub fn scan(input: impl Read, output: &File, storage: Size) -> Result<Contents> {
    scan_with(input, output, storage, false, &mut |_| Ok(()))
}

/// [`scan`] for an agent as people pack one: without macOS's extra files, or folders around it.
pub fn scan_agent(input: impl Read, output: &File, storage: Size) -> Result<Contents> {
    scan_with(input, output, storage, true, &mut |_| Ok(()))
}

/// [`scan`] or [`scan_agent`]. `may_grow` is asked before `output` gets to each new length.
pub fn scan_with(
    input: impl Read,
    mut output: &File,
    storage: Size,
    as_agent: bool,
    may_grow: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<Contents> {
    let contents = store(&Scanner { storage, as_agent, inside: None }, input, output, may_grow)?;
    if !as_agent || contents.wrapper.is_none() {
        return Ok(contents);
    }
    let mut wrapped = temporary_beside(output)?;
    io::copy(&mut output, &mut wrapped)?;
    wrapped.rewind()?;
    store(&Scanner { storage, as_agent, inside: contents.wrapper }, wrapped, output, may_grow)
}

fn store(
    scanner: &Scanner,
    input: impl Read,
    mut output: &File,
    may_grow: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<Contents> {
    output.set_len(0)?;
    output.rewind()?;
    let mut length = 0;
    let contents = confined::run(scanner, input, |piece| {
        length += piece.len() as u64;
        ensure!(length <= most_bytes(scanner.storage), TOO_LARGE);
        may_grow(length)?;
        Ok(output.write_all(piece)?)
    });
    output.rewind()?;
    contents.map_err(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::UnexpectedEof) if error.is::<InputFailed>() => anyhow!(CUT_SHORT),
        _ => error,
    })
}
