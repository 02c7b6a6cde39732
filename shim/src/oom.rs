//! Makes PID 1's children the first choice of the OOM killer.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use rustix::process::Pid;

/// PID 1's own `oom_score_adj`, which a child inherits. A child could set its own only by becoming
/// dumpable, and the other programs could then reach the file that tells how its start went.
pub struct Score {
    /// `None` in a jail with no /proc of its own.
    file: Option<File>,
    usual: Vec<u8>,
}

impl Score {
    /// Only a dumpable process owns its files in /proc, so this comes first.
    pub fn open() -> io::Result<Self> {
        let path = crate::layout::own("/proc/self/oom_score_adj");
        let mut file = match File::options().read(true).write(true).open(path) {
            Err(error) if matches!(error.kind(), io::ErrorKind::ReadOnlyFilesystem) => None,
            opened => Some(opened?),
        };
        let mut usual = Vec::new();
        file.as_mut().map(|file| file.read_to_end(&mut usual)).transpose()?;
        Ok(Self { file, usual })
    }

    /// As [`dago_sys::fork`].
    pub fn fork(
        &self,
        environment: &[(String, String)],
        child: impl FnOnce() -> u8,
    ) -> io::Result<Pid> {
        self.file.iter().try_for_each(|file| file.write_all_at(b"1000", 0))?;
        let pid = dago_sys::fork(environment, child);
        // The kernel always lets a process return to where it was.
        let _ = self.file.iter().try_for_each(|file| file.write_all_at(&self.usual, 0));
        pid
    }
}
