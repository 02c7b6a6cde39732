//! A terminal for one command of a sandbox. It is one of the jail's own, so the caller's terminal
//! never enters the jail, and the supervisor opens it, so nothing in the jail holds its outer end.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use dago_wire::sandbox::Size;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

/// The outer end. It does not block.
pub struct Terminal(File);

impl Terminal {
    /// Returns the inner end too.
    pub(super) fn open(devpts: &OwnedFd, size: Size) -> Result<(Self, OwnedFd)> {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let outer = rustix::fs::openat(devpts, "ptmx", flags, Mode::empty())
            .context("can't open another terminal; end a command that has one, or leave out -t")?;
        unlockpt(&outer)?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let inner = ioctl_tiocgptpeer(&outer, flags)?;
        // Backspace then erases a character, and not a byte of one.
        let mut modes = tcgetattr(&inner)?;
        modes.input_modes |= InputModes::IUTF8;
        tcsetattr(&inner, OptionalActions::Now, &modes)?;
        let terminal = Self(outer.into());
        terminal.resize(size)?;
        Ok((terminal, inner))
    }

    /// One more descriptor for it.
    pub fn file(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    pub fn resize(&self, Size { rows, columns }: Size) -> io::Result<()> {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(&self.0, size)?)
    }
}
