//! The output of journeys that have left and may come back. It only saves sending it again, so it is
//! charged to nobody, and goes whenever its room is needed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use dago_agent::Id;
use dago_common::disk::make_private_folder;

use super::{Checksum, Part, Record, Spool, State};

/// Less than this is quicker to send again than to keep.
const LEAST: u64 = 64 << 10;

impl Spool {
    fn left(&self) -> PathBuf {
        self.root.join("left")
    }

    /// Keeps that of a visit that has moved on, if the journey has come back before and has not yet again.
    pub fn leave_output(&self, record: &Record) {
        let (id, hop) = (record.envelope.id(), record.envelope.hop);
        let journey = self.journey(&id);
        if matches!(record.state, State::Moved(_))
            && record.is_return
            && record.checksums.get(&Part::Output).is_some_and(|sum| sum.bytes >= LEAST)
            && journey.hops().is_ok_and(|hops| hops.last() == Some(&hop))
            && make_private_folder(&self.left()).is_ok()
        {
            let _ = fs::rename(journey.path(hop, Part::Output), self.left().join(id.as_str()));
        }
    }

    /// Moves what the journey has left to `place`, so only one offer gets it. `None` unless it is whole.
    pub fn take_left_output(&self, id: &Id, place: &Path) -> Option<Checksum> {
        fs::rename(self.left().join(id.as_str()), place).ok()?;
        let journey = self.journey(id);
        let record = journey.latest().ok()??;
        let checksum = record.checksums.get(&Part::Output)?;
        let from = if journey.is_fresh(&record, place) { checksum.bytes } else { 0 };
        checksum.verify(&File::open(place).ok()?, from).ok().map(|()| checksum.clone())
    }

    pub fn drop_left_output(&self, id: &Id) {
        let _ = fs::remove_file(self.left().join(id.as_str()));
    }

    /// Drops some of it until it takes no more than `room`.
    pub fn trim_left_output(&self, mut room: u64) {
        for file in fs::read_dir(self.left()).into_iter().flatten().flatten() {
            match file.metadata().ok().and_then(|found| room.checked_sub(found.len())) {
                Some(rest) => room = rest,
                None => drop(fs::remove_file(file.path())),
            }
        }
    }
}
