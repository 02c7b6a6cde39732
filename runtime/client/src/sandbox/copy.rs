//! `cp`: the client's half of a copy into or out of a sandbox.

use std::io::{self, BufRead, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dago_agent::Report;
use dago_archive::out::staged::{Options, Staged};
use dago_archive::returned::listed;
use dago_archive::skip::Skip;
use dago_wire::sandbox::{Copy, MAX_DATA, Start, Stream};
use dago_wire::tree::{self, Kind, Place, Problem, Record};
use rustix::io::Errno;

use super::{Connection, Piece, Running, tar};

/// How much is kept of what a sandbox says besides its files.
const MAX_WORDS: usize = 4096;
const MAX_PROBLEMS: usize = 10_000;

/// One copy. Whatever is left out by design is named in `warnings`, even if it fails.
#[derive(Default)]
pub struct Copier<'a> {
    pub options: Options,
    /// What stays behind of a copy in.
    pub skip: Skip,
    /// Hears how many bytes have been copied, and of how many.
    pub progress: Option<&'a mut (dyn FnMut(u64, u64) + Send)>,
    pub warnings: Vec<String>,
}

/// This machine's end of a copy.
pub enum Local<'a, T> {
    Path(&'a Path),
    Tar(T),
}

impl Copier<'_> {
    pub fn copy_in(
        &mut self,
        connection: &mut Connection,
        from: Local<impl Read>,
        to: &Path,
    ) -> Result<()> {
        let to_shown = inside(connection, to);
        let (source, archive) = match from {
            Local::Path(path) => (path, None),
            Local::Tar(input) => (Path::new("."), Some(tar::check(input)?)),
        };
        let skipper = self.skip.in_folder(source)?;
        if skipper.skips_top(source.is_dir()) {
            self.warnings.push(format!("left out {}, which --exclude names", source.display()));
            return Ok(());
        }
        let skips = &|path: &Path, is_folder| skipper.skips(path, is_folder);
        let copy = Copy::In {
            path: or_home(to).as_os_str().into(),
            name: tree::name_of(source).map(Into::into),
        };
        let running =
            connection.start(Start { copy: Some(copy), input: true, ..Start::default() })?;
        let (control, mut unread) = (running.control(), Vec::new());
        let total = match (&self.progress, &archive) {
            (None, _) => 0,
            (_, Some(archive)) => archive.metadata()?.len(),
            (_, None) => tree::total(source, skips),
        };
        let progress = &mut self.progress;
        let (answer, sent) = std::thread::scope(|scope| {
            let sending = scope.spawn(|| {
                let counted = Counted { inner: control.clone(), count: 0, total, progress };
                let mut output = BufWriter::with_capacity(MAX_DATA / 2, counted);
                let sent = match &archive {
                    Some(archive) => tar::to_records(archive, &mut output),
                    None => Ok(tree::send(source, (u64::MAX, skips), &mut output, |one| {
                        unread.push(one.clone())
                    })?),
                };
                let sent = sent.and_then(|()| Ok(output.flush()?));
                control.close(Stream::Stdin);
                sent
            });
            (read_problems(running), sending.join().expect("it does not panic"))
        });
        let (unwritten, ending, notes) = answer?;
        self.warnings.extend(notes);
        if let [Problem { path, error: Some(error) }] = &unwritten[..]
            && path.as_os_str().is_empty()
        {
            return Err(unwritable(&to_shown, *error));
        }
        self.settle(&to_shown, unwritten)?;
        // It has stopped reading only if it has failed, and then its own words are the better.
        let is_ours = |error: &anyhow::Error| {
            error
                .downcast_ref::<io::Error>()
                .is_none_or(|error| error.kind() != ErrorKind::BrokenPipe)
        };
        sent.or_else(|error| if is_ours(&error) { Err(error) } else { Ok(()) })?;
        ending.and_then(|()| self.settle(source, unread))
    }

    pub fn copy_out(
        &mut self,
        connection: &mut Connection,
        from: &Path,
        to: Local<impl Write>,
    ) -> Result<()> {
        let from_shown = inside(connection, from);
        let copy =
            Copy::Out { path: or_home(from).as_os_str().into(), total: self.progress.is_some() };
        let running = connection.start(Start { copy: Some(copy), ..Start::default() })?;
        let mut records = Records {
            output: Output::new(running),
            unread: Vec::new(),
            progress: self.progress.take(),
        };
        let name = tree::name_of(from);
        let written = match to {
            Local::Tar(output) => tar::from_records(&mut records, name, output).map(|()| None),
            Local::Path(path) => stage(&mut records, path, name),
        };
        let Records { mut output, unread, .. } = records;
        // If the stream has ended early, its end tells why.
        if written.is_ok() || output.is_over() {
            let ending = output.finish()?;
            self.warnings.append(&mut output.notes);
            ending?;
        }
        if let Some((staged, shown)) = written? {
            let unwritten = staged.move_in(self.options, &mut self.warnings)?;
            self.settle(&shown, unwritten)?;
        }
        self.settle(&from_shown, unread)
    }

    /// Warns of what was left out by design, and fails for the rest.
    fn settle(&mut self, top: &Path, problems: Vec<Problem>) -> Result<()> {
        let (failed, special): (Vec<_>, Vec<_>) =
            problems.into_iter().partition(|one| one.error.is_some());
        ensure!(
            !special.iter().any(|one| one.path.as_os_str().is_empty()),
            "{} is a FIFO, a socket or a device, and only files, folders and links are copied",
            top.display()
        );
        let special = listed("special file", "", special.iter().map(|one| &one.path));
        self.warnings.extend(special.map(|what| format!("left out {what}")));
        failed.first().map_or(Ok(()), |first| Err(failure(top, first, failed.len() - 1)))
    }
}

fn failure(top: &Path, problem: &Problem, more: usize) -> anyhow::Error {
    let Problem { path, error } = problem;
    let advice = match error {
        _ if problem.is_for_want_of_room() => "; the copy has stopped there",
        Some(Errno::ISDIR | Errno::NOTDIR) if !path.as_os_str().is_empty() => {
            "; remove what is in the way, and copy again"
        }
        _ => "",
    };
    let whole = if path.as_os_str().is_empty() { top.into() } else { top.join(path) };
    let more = if more > 0 { format!("; {more} more could not be copied") } else { String::new() };
    anyhow!("{} {}{advice}{more}", whole.display(), error.map(tree::cause).unwrap_or_default())
}

fn unwritable(destination: &Path, error: Errno) -> anyhow::Error {
    match error {
        Errno::NOENT => anyhow!("the folder for {} is not there", destination.display()),
        error => failure(destination, &Problem::new(Path::new(""), error), 0),
    }
}

/// A path as the user has typed it.
fn inside(connection: &Connection, path: &Path) -> PathBuf {
    format!("{}:{}", connection.name, or_home(path).display()).into()
}

fn or_home(path: &Path) -> &Path {
    if path.as_os_str().is_empty() { Path::new(".") } else { path }
}

/// Returns the path that the copy is to have too. `None` if there was nothing to copy.
fn stage(
    records: &mut Records,
    to: &Path,
    name: Option<&std::ffi::OsStr>,
) -> Result<Option<(Staged, PathBuf)>> {
    let Some(top) = records.entry()? else { return Ok(None) };
    let at_top = |error| unwritable(to, error);
    let place = Place::of(to, name, top.kind == Kind::Folder).map_err(at_top)?;
    let path = place.path();
    let mut staged = Staged::new(place).map_err(at_top)?;
    let mut next = Some(top);
    while let Some(entry) = next {
        if let Some(problem) = staged.add(&entry, records)? {
            return Err(failure(&path, &problem, 0));
        }
        let known = records.unread.len();
        next = records.entry()?;
        if records.unread[known..].iter().any(|problem| problem.path == entry.path) {
            staged.discard(&entry.path);
        }
    }
    Ok(Some((staged, path)))
}

/// What a copy into a sandbox answers: the problems, how it ended, and DAGO's notes.
fn read_problems(running: Running) -> Result<(Vec<Problem>, Result<()>, Vec<String>)> {
    let (mut output, mut problems) = (Output::new(running), Vec::new());
    while output.fill_buf().is_ok_and(|bytes| !bytes.is_empty()) {
        match Record::read(&mut output) {
            Ok(Record::Problem(problem)) if problems.len() < MAX_PROBLEMS => problems.push(problem),
            _ => bail!("the sandbox has answered the copy with something else"),
        }
    }
    Ok((problems, output.finish()?, output.notes))
}

/// A command's standard output, to be read as a file.
struct Output<'a> {
    running: Running<'a>,
    buffer: Vec<u8>,
    taken: usize,
    /// How much has come, and how much is expected.
    count: (u64, u64),
    words: Vec<u8>,
    notes: Vec<String>,
    end: Option<Result<Box<Report>>>,
}

impl<'a> Output<'a> {
    fn new(running: Running<'a>) -> Self {
        let (buffer, taken, count, words, notes) = Default::default();
        Self { running, buffer, taken, count, words, notes, end: None }
    }

    fn is_over(&self) -> bool {
        self.end.is_some()
    }

    /// The outer error is the connection's, and the inner one the command's.
    fn finish(&mut self) -> Result<Result<()>> {
        ensure!(self.fill_buf()?.is_empty(), "the sandbox has sent more than the copy");
        let report = self.end.take().context("the copy has no end")??;
        let words = String::from_utf8_lossy(&self.words);
        let why = report.message.as_deref().unwrap_or(words.trim());
        Ok(if report.exit_status == 0 {
            Ok(())
        } else {
            Err(anyhow!("the copy has failed: {why}"))
        })
    }
}

impl BufRead for Output<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.taken == self.buffer.len() && self.end.is_none() {
            match self.running.piece() {
                Ok(Piece::Output(Stream::Stdout, bytes)) => {
                    bytes.clone_into(&mut self.buffer);
                    (self.taken, self.count.0) = (0, self.count.0 + bytes.len() as u64);
                }
                Ok(Piece::Output(_, bytes)) => {
                    self.words.extend(bytes.iter().take(MAX_WORDS - self.words.len()))
                }
                Ok(Piece::Note(text)) if self.notes.len() < 100 => self.notes.push(text),
                Ok(Piece::Note(_) | Piece::Other) => {}
                Ok(Piece::Finished(report)) => self.end = Some(Ok(report)),
                Err(error) => self.end = Some(Err(error)),
            }
        }
        Ok(&self.buffer[self.taken..])
    }

    fn consume(&mut self, count: usize) {
        self.taken += count;
    }
}

impl Read for Output<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|&count| self.consume(count))
    }
}

/// The entries that come out of a sandbox. A file's content is read from this too.
pub(super) struct Records<'a, 'p> {
    output: Output<'a>,
    unread: Vec<Problem>,
    progress: Option<&'p mut (dyn FnMut(u64, u64) + Send)>,
}

impl Records<'_, '_> {
    pub fn entry(&mut self) -> Result<Option<tree::Entry>> {
        loop {
            match Record::read(self)? {
                Record::Entry(entry) => return Ok(Some(entry)),
                Record::End => return Ok(None),
                Record::Total(total) => self.output.count.1 = total,
                Record::Problem(problem) => {
                    // An error must count, however many special files have come before it.
                    let most = MAX_PROBLEMS * (1 + usize::from(problem.error.is_some()));
                    self.unread.extend(Some(problem).filter(|_| self.unread.len() < most));
                }
            }
        }
    }
}

impl BufRead for Records<'_, '_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let (count, total) = self.output.count;
        self.progress.iter_mut().for_each(|progress| progress(count.min(total), total));
        self.output.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.output.consume(count);
    }
}

impl Read for Records<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|&count| self.consume(count))
    }
}

struct Counted<'a, 'p, W> {
    inner: W,
    count: u64,
    total: u64,
    progress: &'a mut Option<&'p mut (dyn FnMut(u64, u64) + Send)>,
}

impl<W: Write> Write for Counted<'_, '_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.count += written as u64;
        self.progress
            .iter_mut()
            .for_each(|progress| progress(self.count.min(self.total), self.total));
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
