//! A sandbox's side of `cp`. It runs as a command does, with a command's rights, so nothing that the
//! sandbox has planted can lead it anywhere that the sandbox could not go itself.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use dago_wire::sandbox::{Copy, MAX_DATA};
use dago_wire::tree::{self, Entry, Extractor, Kind, Place, Problem, Record};
use rustix::io::Errno;

use crate::venv;

/// Of the files that a copy in can't write.
const MAX_TOLD: usize = 1000;

/// Returns the exit status, which is 0 if the whole stream was read, or all of it written.
pub fn run(copy: Copy, max_holes: u64) -> u8 {
    let done = match copy {
        Copy::In { path, name } => {
            receive(Path::new(&OsString::from(path)), name.map(OsString::from))
        }
        Copy::Out { path, total } => send(Path::new(&OsString::from(path)), total, max_holes),
        Copy::Read { path } => return status(read(OsString::from(path).as_ref())),
        Copy::Write { path } => return status(write(OsString::from(path).as_ref())),
    };
    done.map_or_else(|error| writeln!(io::stderr(), "{error:#}").map_or(1, |()| 1), |()| 0)
}

fn status(done: io::Result<u64>) -> u8 {
    done.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO) as u8, |_| 0)
}

/// It never waits, as for a FIFO it would.
fn open_regular(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()? {
        found if found.is_file() => Ok(file),
        found => Err(if found.is_dir() { Errno::ISDIR } else { Errno::INVAL }.into()),
    }
}

fn read(path: &Path) -> io::Result<u64> {
    pass(open_regular(path, File::options().read(true))?, unbuffered(io::stdout())?)
}

fn write(path: &Path) -> io::Result<u64> {
    let open = || open_regular(path, File::options().write(true).create(true).truncate(true));
    let file = open().or_else(|error| match path.parent() {
        Some(folder) if error.kind() == io::ErrorKind::NotFound => {
            fs::create_dir_all(folder).and_then(|()| open())
        }
        _ => Err(error),
    })?;
    pass(unbuffered(io::stdin())?, file)
}

/// With no `splice`, which would send the file's pages as they are later.
fn pass(from: File, mut to: File) -> io::Result<u64> {
    let from: &mut dyn io::Read = &mut &from;
    io::copy(&mut BufReader::with_capacity(MAX_DATA, from), &mut to)
}

/// Past the standard library's own buffers, which are small or flush at each line.
fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

fn send(source: &Path, with_total: bool, max_holes: u64) -> Result<()> {
    let mut output = BufWriter::with_capacity(MAX_DATA / 2, unbuffered(io::stdout())?);
    if with_total {
        Record::Total(tree::total(source, &|_, _| false)).write(&mut output)?;
    }
    tree::send(source, (max_holes, &|_, _| false), &mut output, |_| {})?;
    Ok(output.flush()?)
}

fn receive(destination: &Path, name: Option<OsString>) -> Result<()> {
    let mut input = BufReader::with_capacity(MAX_DATA, unbuffered(io::stdin())?);
    let mut output = BufWriter::new(unbuffered(io::stdout())?);
    let mut has_failed = false;
    let mut tell = |problem| {
        has_failed = true;
        Record::Problem(problem).write(&mut output)
    };
    if let Some(top) = next_entry(&mut input)? {
        match Place::of(destination, name.as_deref(), top.kind == Kind::Folder) {
            Ok(place) => {
                // The client knows only the destination.
                let name = place.name.clone().filter(|_| place.folder == destination);
                let mut tell = |Problem { path, error }| {
                    tell(Problem {
                        path: name.as_deref().into_iter().chain(&path).collect(),
                        error,
                    })
                };
                write_all(top, place, &mut input, &mut tell)?;
            }
            Err(error) => tell(Problem::new(Path::new(""), error))?,
        }
    }
    output.flush()?;
    // A mechanism may withhold the problems.
    if has_failed { bail!("not all could be written") } else { Ok(()) }
}

/// The sender knows of its own problems.
fn next_entry(input: &mut impl BufRead) -> Result<Option<Entry>> {
    loop {
        match Record::read(input)? {
            Record::Entry(entry) => return Ok(Some(entry)),
            Record::End => return Ok(None),
            Record::Problem(_) | Record::Total(_) => {}
        }
    }
}

/// It stops at a full storage, which would make a problem of every file after it.
fn write_all(
    top: Entry,
    place: Place,
    input: &mut impl BufRead,
    tell: &mut impl FnMut(Problem) -> io::Result<()>,
) -> Result<()> {
    if !top.path.as_os_str().is_empty() {
        bail!("the copy does not start with its top");
    }
    let copy = place.path();
    let mut extractor = match Extractor::new(place) {
        Ok(extractor) => extractor,
        Err(error) => return Ok(tell(Problem::new(Path::new(""), error))?),
    };
    let (mut next, mut environments, mut problems) = (Some(top), Vec::new(), 0);
    while let Some(entry) = next {
        match extractor.add(&entry, input)? {
            None => environments.extend(venv::marked_by(&entry.path).map(PathBuf::from)),
            Some(problem) => {
                let is_last = problem.is_for_want_of_room() || problem.path.as_os_str().is_empty();
                problems += 1;
                (problems <= MAX_TOLD).then(|| tell(problem)).transpose()?;
                if is_last {
                    break;
                }
            }
        }
        next = next_entry(input)?;
    }
    for environment in environments {
        let scripts = fs::canonicalize(copy.join(&environment)).map(|at| venv::relocated(&at));
        let rewritten =
            scripts.and_then(|all| all.into_iter().try_for_each(|(at, text)| fs::write(at, text)));
        if let Err(error) = rewritten {
            tell(Problem::new(&environment, Errno::from_io_error(&error).unwrap_or(Errno::IO)))?;
        }
    }
    Ok(extractor.finish().into_iter().try_for_each(tell)?)
}
