//! Holds a jail to its `disk`. A helper counts the files, which takes a while. The supervisor only
//! asks, and meanwhile watches the free space of the whole file system, which takes no time.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use dago_common::units::Size;
use dago_common::wait;
use dago_wire::control::Channel;
use rustix::event::PollFlags;

use super::helper::{Helper, Task};
use super::walks;

/// Between two looks at the free space, while the jail is at work and while it sleeps.
const INTERVALS: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];
/// Without a sign of danger, counts are this far apart, or take a twentieth of the time.
const USUAL_PAUSE: Duration = Duration::from_millis(500);
/// A count that is this quick is made at the end of every program.
const QUICK: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Excess {
    /// Its files have passed its limit.
    Own,
    /// The host's file system is nearly full, and is still filling.
    Host,
}

pub(crate) struct Disk {
    helper: Helper,
    files: File,
    limit: u64,
    used: u64,
    /// What was free when the last count began, and at the last look.
    free: (u64, u64),
    /// When the last count began.
    asked: Instant,
    cost: Duration,
    /// How many counts have been asked for and not answered.
    pending: u32,
    /// How many of those a program's end waits for.
    awaited: u32,
    last_look: Instant,
    excess: Option<Excess>,
}

/// The bytes that the account may still write, and how many of those no jail may take. A file system
/// that is as short of inodes has no bytes.
pub(super) fn free_and_reserve(folder: impl AsFd) -> Result<(u64, u64)> {
    let system = rustix::fs::fstatvfs(folder)?;
    let reserve = (system.f_blocks * system.f_frsize / 10).min(1 << 30);
    let has_inodes = system.f_files == 0 || system.f_favail > (system.f_files / 10).min(20_000);
    Ok((if has_inodes { system.f_bavail * system.f_frsize } else { 0 }, reserve))
}

impl Disk {
    /// The helper keeps `lock` until it has deleted the files.
    pub(super) fn start(
        namespace: &OwnedFd,
        limit: Size,
        files: File,
        lock: &File,
    ) -> Result<Self> {
        let helper = Helper::start(namespace, &Task::Watch, &[files.as_fd(), lock.as_fd()])?;
        let (free, now) = (free_and_reserve(&files)?.0, Instant::now());
        let (used, cost, pending, awaited, excess) = Default::default();
        Ok(Self {
            helper,
            files,
            limit: limit.0,
            used,
            free: (free, free),
            asked: now,
            cost,
            pending,
            awaited,
            last_look: now,
            excess,
        })
    }

    pub(super) fn connect(&self, proc: &OwnedFd) -> Result<()> {
        self.helper.channel.send(&(), &[proc.as_fd()])
    }

    pub fn room(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    pub fn interval(&self, awake: Instant) -> Duration {
        if self.awaited > 0 {
            QUICK / 4
        } else {
            (awake.elapsed() / 4).clamp(INTERVALS[0], INTERVALS[1])
        }
    }

    /// Whether as much has been written to the file system as the jail had left.
    fn may_be_over(&self) -> bool {
        self.free.0.saturating_sub(self.free.1) >= self.room()
    }

    fn ask(&mut self) -> Result<()> {
        (self.free.0, self.asked) = (self.free.1, Instant::now());
        self.pending += 1;
        self.helper.channel.send(&(), &[])
    }

    /// `awake` is when the jail was last seen to have run.
    pub fn measure(&mut self, awake: Instant) -> Result<Option<Excess>> {
        while self.pending > 0 && wait::ready(&self.helper.channel, PollFlags::IN, Duration::ZERO)?
        {
            (self.used, self.cost) = self.helper.answer()?;
            (self.pending, self.awaited) = (self.pending - 1, self.awaited.saturating_sub(1));
            self.excess = self.excess.or((self.used > self.limit).then_some(Excess::Own));
        }
        let (free, reserve) = free_and_reserve(&self.files)?;
        let has_run = awake >= std::mem::replace(&mut self.last_look, Instant::now());
        if has_run && free < reserve && (free < self.free.1 || free == 0) {
            self.excess.get_or_insert(Excess::Host);
        }
        self.free.1 = free;
        let pause =
            if self.may_be_over() { 2 * self.cost } else { USUAL_PAUSE.max(20 * self.cost) };
        if self.pending == 0 && awake >= self.asked && self.asked.elapsed() >= pause {
            self.ask()?;
        }
        Ok(self.excess)
    }

    pub fn settle(&mut self) -> Result<()> {
        self.free.1 = free_and_reserve(&self.files)?.0;
        if self.may_be_over() || self.cost < QUICK {
            // The second of two that wait has not begun yet.
            (self.pending < 2).then(|| self.ask()).transpose()?;
            self.awaited = self.pending;
        }
        Ok(())
    }

    pub fn is_settled(&self) -> bool {
        self.awaited == 0
    }

    /// Waits until the files are deleted.
    pub(super) fn finish(self) {
        drop(self.helper);
    }
}

/// The helper's side.
pub(super) fn watch(channel: &Channel, folder: &OwnedFd) -> Result<()> {
    let mut proc = None;
    while let Ok(Some(((), files))) = channel.receive() {
        if let Some(file) = files.into_iter().next() {
            proc = Some(file);
            continue;
        }
        let start = Instant::now();
        let used =
            walks::size(folder).saturating_add(proc.as_ref().map_or(0, walks::size_of_deleted));
        let _ = channel.send(&Ok::<_, String>((used, start.elapsed())), &[]);
    }
    // If the supervisor was killed, the jail's processes are still dying.
    for _ in (0..500).take_while(|_| proc.as_ref().is_some_and(walks::has_processes)) {
        std::thread::sleep(Duration::from_millis(10));
    }
    walks::empty(folder)
}
