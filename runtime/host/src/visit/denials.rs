//! What was denied, summed up for the agent's owner.

use std::collections::BTreeMap;

/// More kinds than this are only counted.
const MAX_KINDS: usize = 20;
const MAX_DESTINATIONS: usize = 50;

#[derive(Default)]
pub(super) struct Denials {
    /// What, why or what would allow it, and how often.
    kinds: Vec<(String, String, u64)>,
    others: u64,
    /// How many of the connections were to each port of the jail's own.
    own: BTreeMap<u16, u64>,
    /// Names that were not found. Many programs try one and do well without, so they are told of only
    /// after a failure.
    names: Option<Box<Denials>>,
    /// For the report.
    destinations: Vec<String>,
}

pub(super) fn connection_to(destination: &str) -> String {
    format!("a connection to {destination}")
}

impl Denials {
    pub fn add(&mut self, what: String, why: String) {
        let has_room = self.kinds.len() < MAX_KINDS;
        match self.kinds.iter_mut().find(|known| known.0 == what && known.1 == why) {
            Some((.., count)) => *count += 1,
            None if has_room => self.kinds.push((what, why, 1)),
            None => self.others += 1,
        }
    }

    pub fn add_name(&mut self, what: String, why: String) {
        self.names.get_or_insert_default().add(what, why);
    }

    pub fn has_names(&self) -> bool {
        self.names.is_some()
    }

    pub fn add_destination(&mut self, destination: &str) {
        if self.destinations.len() < MAX_DESTINATIONS
            && !self.destinations.iter().any(|known| known == destination)
        {
            self.destinations.push(destination.into());
        }
    }

    /// The connection that is added next was to the jail's own loopback.
    pub fn count_own(&mut self, port: u16) {
        *self.own.entry(port).or_default() += 1;
    }

    /// Takes those back, as far as they have not been told of yet.
    pub fn withdraw_own(&mut self, port: u16) {
        let Some(count) = self.own.remove(&port) else { return };
        let destination = port.to_string();
        let what = connection_to(&destination);
        let Some(index) = self.kinds.iter().position(|known| known.0 == what) else { return };
        self.kinds[index].2 = self.kinds[index].2.saturating_sub(count);
        if self.kinds[index].2 == 0 {
            self.kinds.remove(index);
            self.destinations.retain(|known| *known != destination);
        }
    }

    pub fn take_destinations(&mut self) -> Vec<String> {
        std::mem::take(&mut self.destinations)
    }

    /// A line for each kind since the last call.
    pub fn take_summary(&mut self, has_failed: bool) -> Vec<String> {
        self.own.clear();
        let (kinds, others) = (std::mem::take(&mut self.kinds), std::mem::take(&mut self.others));
        let names =
            self.names.take().filter(|_| has_failed).map(|mut names| names.take_summary(true));
        let times = |count| if count == 1 { "once".to_owned() } else { format!("{count} times") };
        let line = |(what, why, count)| format!("denied {}: {what}; {why}", times(count));
        let rest = (others > 0).then(|| format!("denied {}: other things", times(others)));
        kinds.into_iter().map(line).chain(rest).chain(names.into_iter().flatten()).collect()
    }
}
