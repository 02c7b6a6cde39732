//! Moves bytes between a sandbox's commands and its clients.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use dago_agent::Limit;
use dago_common::wait;
use dago_wire::frames::Kind;
use dago_wire::sandbox::{End, MAX_DATA, SANDBOX, Stream, Tell};
use rustix::event::{PollFd, PollFlags};

use super::client::Client;
use super::command::{Command, Stage};
use super::input::WIDE_WINDOWS;
use super::{MAX_CLIENTS, Number, Sandbox};
use crate::{Ending, Event};

const STREAMS: [(Stream, Kind); 2] =
    [(Stream::Stdout, Kind::Stdout), (Stream::Stderr, Kind::Stderr)];
/// How long a client of a sandbox that has ended may go without taking any of its last output.
const LAST_PATIENCE: Duration = Duration::from_secs(60);

/// Whose descriptor is polled.
#[derive(Clone, Copy)]
pub enum Source {
    Listener,
    Client(Number),
    Input(Number),
    Output(Number, usize),
    Discard,
}

impl Sandbox {
    pub fn interests(&self) -> (Vec<Source>, Vec<PollFd<'_>>) {
        let (mut all, listens) = (Vec::<(Source, BorrowedFd, PollFlags)>::new(), self.listens());
        if listens && self.clients.len() < MAX_CLIENTS {
            all.push((Source::Listener, self.listener.as_fd(), PollFlags::IN));
        }
        for (&number, client) in &self.clients {
            let mut flags = PollFlags::RDHUP;
            flags.set(
                PollFlags::IN,
                listens && client.may_be_heard() && !client.decoder.has_frame(),
            );
            flags.set(PollFlags::OUT, client.has_unsent());
            all.push((Source::Client(number), client.as_fd(), flags));
        }
        for (&number, command) in &self.commands {
            let input = command.input.wants_room();
            all.extend(input.map(|file| (Source::Input(number), file.as_fd(), PollFlags::OUT)));
            let outputs = command.outputs.iter().enumerate();
            for (index, output) in
                outputs.filter(|(_, one)| one.is_live() && self.has_room(command))
            {
                let file = output.file.iter();
                all.extend(
                    file.map(|file| (Source::Output(number, index), file.as_fd(), PollFlags::IN)),
                );
            }
        }
        all.extend(self.discard.pipes().map(|pipe| (Source::Discard, pipe.as_fd(), PollFlags::IN)));
        all.into_iter()
            .map(|(source, file, flags)| (source, PollFd::from_borrowed_fd(file, flags)))
            .unzip()
    }

    /// Takes what `poll` has said of each of the [`Self::interests`].
    pub fn advance(&mut self, sources: &[Source], ready: &[PollFlags]) {
        for (&source, &flags) in sources.iter().zip(ready).filter(|(_, flags)| !flags.is_empty()) {
            match source {
                Source::Listener => self.accept(),
                Source::Client(number) => {
                    let Some(client) = self.clients.get_mut(&number) else { continue };
                    flags.contains(PollFlags::OUT).then(|| client.flush());
                    match flags.contains(PollFlags::IN) {
                        true => client.read(),
                        false => client.is_gone |= flags != PollFlags::OUT,
                    }
                }
                Source::Input(number) => {
                    let Some(command) = self.commands.get_mut(&number) else { continue };
                    // A terminal that nobody has open any longer says so for ever.
                    match flags.contains(PollFlags::HUP) {
                        true => command.input.disconnect(),
                        false => command.input.flush(),
                    }
                }
                Source::Output(number, index) => self.read_output(number, index),
                Source::Discard => self.discard.read(&mut [0; 1 << 16]),
            }
        }
    }

    /// What a command writes for a client that has gone is read, and dropped.
    fn has_room(&self, command: &Command) -> bool {
        let takes =
            |client: &Client| command.window > 0 && (client.takes_output() || self.is_ending);
        !command.has_unjudged && self.clients.get(&command.client).is_none_or(takes)
    }

    pub(super) fn has_rest(&self) -> bool {
        let has_rest = |one: &&Command| one.outputs.iter().any(|output| output.has_rest());
        self.commands.values().filter(has_rest).any(|command| self.has_room(command))
    }

    fn read_output(&mut self, number: Number, index: usize) {
        let has_room = self.commands.get(&number).is_some_and(|command| self.has_room(command));
        let Some(command) = self.commands.get_mut(&number).filter(|_| has_room) else { return };
        if self.buffer.is_empty() {
            self.buffer = vec![0; MAX_DATA];
        }
        let client = self.clients.get_mut(&command.client);
        let most = client.as_ref().map_or(u64::MAX, |_| command.window).min(MAX_DATA as u64);
        let mut bytes = command.outputs[index].read(&mut self.buffer[..most as usize]);
        let allowed = self.max_output - self.output_bytes;
        if bytes.len() as u64 > allowed {
            bytes = &bytes[..allowed as usize];
            // It was over the limit before it ended by itself.
            command.outcome.ending.take_if(|ending| matches!(ending, Ending::Exited(_)));
            command.end(Ending::Limit(Limit::Output));
            self.demand.get_or_insert(Ending::Limit(Limit::Output));
        }
        self.output_bytes += bytes.len() as u64;
        command.outcome.output_bytes += bytes.len() as u64;
        let (stream, kind) = STREAMS[index];
        let has_ended =
            command.tells_end && stream == Stream::Stdout && command.outputs[index].file.is_none();
        match client.filter(|_| !bytes.is_empty() || has_ended) {
            Some(_) if command.is_judged => {
                command.has_unjudged = true;
                self.unjudged.push_back((number, stream, bytes.to_vec()));
                self.events.push(Event::Output(if command.is_copy_out {
                    Kind::Data
                } else {
                    kind
                }));
            }
            Some(client) => {
                command.window -= bytes.len() as u64;
                client.send_data(command.channel, stream, bytes);
            }
            None => {}
        }
    }

    /// Passes the oldest output that waits, or says once why a command's is missing.
    pub fn judge(&mut self, verdict: Result<(), String>) {
        let Some((number, stream, bytes)) = self.unjudged.pop_front() else { return };
        let Some(command) = self.commands.get_mut(&number) else { return };
        command.has_unjudged = false;
        let Some(client) = self.clients.get_mut(&command.client) else { return };
        match verdict {
            // Half of either is of no use.
            Err(why) if command.is_copy_out || command.is_connection => {
                command.close(Stream::Stdout);
                command.outcome.ending = None;
                self.kill(
                    number,
                    Ending::Policy(format!("what it would bring out is withheld: {why}")),
                );
            }
            Ok(()) => {
                command.window -= bytes.len() as u64;
                client.send_data(command.channel, stream, &bytes);
            }
            Err(_) if std::mem::replace(&mut command.has_withheld, true) => {}
            Err(why) => {
                client.tell(
                    command.channel,
                    &Tell::Note { text: format!("output is withheld: {why}") },
                );
            }
        }
    }

    /// Grants input, passes on what ended commands have left, and hands those to the caller.
    pub(super) fn move_streams(&mut self) {
        let mut wide = self.commands.values().filter(|command| command.input.is_wide).count();
        for number in Vec::from_iter(self.commands.keys().copied()) {
            for index in 0..STREAMS.len() {
                if self.commands[&number].outputs[index].has_rest() {
                    self.read_output(number, index);
                }
            }
            let Some(command) = self.commands.get_mut(&number) else { continue };
            command.input.retype_end();
            let was_wide = command.input.is_wide;
            let grant = command.input.grant(wide < WIDE_WINDOWS);
            wide += usize::from(command.input.is_wide && !was_wide);
            if let Some((client, count)) = self.clients.get_mut(&command.client).zip(grant) {
                client.grant(command.channel, count);
            }
            let is_drained = !command.outputs.iter().any(|output| output.has_rest());
            if command.stage == Stage::Draining && is_drained && !command.has_unjudged {
                command.conclude().for_each(|pipe| self.discard.add(pipe));
                self.events.push(Event::Over(number, Box::new(command.outcome.clone())));
            }
        }
    }

    pub fn into_clients(self) -> Clients {
        Clients { listener: self.listener, clients: self.clients.into_values().collect() }
    }
}

/// Those who are still connected to a sandbox that has ended, or were about to be.
pub struct Clients {
    listener: UnixListener,
    clients: Vec<Client>,
}

impl Clients {
    /// Tells each of them why it has ended, and waits until they have taken all that is theirs.
    pub fn dismiss(mut self, end: End) {
        let waiting = std::iter::from_fn(|| self.listener.accept().ok());
        self.clients.extend(waiting.map(|(socket, _)| Client::new(socket)));
        let ended = Tell::Ended(end);
        self.clients.iter_mut().for_each(|client| client.tell(SANDBOX, &ended));
        let mut last_progress = Instant::now();
        loop {
            self.clients.retain(Client::has_unsent);
            if self.clients.is_empty() || last_progress.elapsed() > LAST_PATIENCE {
                return;
            }
            let interests = self.clients.iter().map(|client| PollFd::new(client, PollFlags::OUT));
            let mut interests: Vec<_> = interests.collect();
            if wait::poll(&mut interests, LAST_PATIENCE).is_err() {
                return;
            }
            if interests.iter().any(|interest| !interest.revents().is_empty()) {
                last_progress = Instant::now();
            }
            self.clients.iter_mut().for_each(Client::flush);
        }
    }
}
