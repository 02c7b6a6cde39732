//! What a sender is told of a fault of the host's: the cause, and not where the host keeps things.
//! The audit log has the whole words.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Error;
use dago_common::grants::Profile;

use crate::Host;
use crate::journey::protocol::Status;

/// An error about one of the host's shares. Its words are those of the error inside.
#[derive(Debug)]
pub struct ForOwner(Error);

impl ForOwner {
    pub(crate) fn about_share(error: Error) -> Error {
        Self(error).into()
    }

    /// The error inside, for the owner's own checks.
    pub(crate) fn opened(error: Error) -> Error {
        error.downcast().map_or_else(|other| other, |Self(inner)| inner)
    }
}

impl std::error::Error for ForOwner {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

impl fmt::Display for ForOwner {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.0)
    }
}

impl Host {
    pub(crate) fn for_sender(&self, error: &Error) -> String {
        match error.is::<ForOwner>() {
            true => format!(
                "{} can't offer one of its shares; ask {} to run `dago host check`",
                self.name(),
                self.owner()
            ),
            false => self.without_paths(&format!("{error:#}")),
        }
    }

    /// `words` with the host's own folders taken off the front of each path.
    pub(crate) fn without_paths(&self, words: &str) -> String {
        let mut folders = self.private_folders();
        folders.sort_by_key(|folder| std::cmp::Reverse(folder.as_os_str().len()));
        let shorten = |words: String, folder: &PathBuf| {
            let (folder, mut rest, mut short) = (folder.to_string_lossy(), &*words, String::new());
            while let Some((before, after)) = rest.split_once(&*folder) {
                let goes_on =
                    after.starts_with(|next: char| next.is_alphanumeric() || "-_".contains(next));
                let stand_in = match after.starts_with('/') {
                    _ if goes_on || before.ends_with(char::is_alphanumeric) => &*folder,
                    true => "…",
                    false => "a folder of the host's",
                };
                short.extend([before, stand_in]);
                rest = after;
            }
            short + rest
        };
        folders.iter().fold(words.to_owned(), shorten)
    }

    pub(crate) fn status_for_sender(&self, mut status: Status) -> Status {
        let message = status.report.iter_mut().flat_map(|report| &mut report.message);
        message.chain(&mut status.detail).for_each(|words| *words = self.without_paths(words));
        status
    }

    fn private_folders(&self) -> Vec<PathBuf> {
        let (config, tiers) = (&self.config, || self.config.tiers().map(|(_, tier)| tier));
        let programs = config.service.values().filter_map(|service| service.command.first());
        let profiles = tiers().filter_map(|tier| match &tier.seccomp {
            Some(Profile::File(path)) => Some(path.as_path()),
            _ => None,
        });
        let secrets =
            tiers().flat_map(|tier| tier.secrets.values()).filter_map(|one| one.file.as_deref());
        let files =
            programs.map(Path::new).chain(profiles).chain(secrets).chain(config.ca_file.as_deref());
        let folders = files.filter_map(|file| Some(file.parent()?.to_owned()));
        let is_telling = |folder: &PathBuf| {
            let usual = ["/", "/bin", "/sbin", "/usr/bin", "/usr/sbin", "/etc", "/tmp"];
            folder.is_absolute() && !usual.iter().any(|usual| folder == Path::new(usual))
        };
        let own = [self.home.config.clone(), self.home.state.clone()];
        folders.chain(own).chain(config.scratch.clone()).filter(is_telling).collect()
    }
}
