//! What was denied, summed up for the agent's owner.

/// More kinds than this are only counted.
const MAX_KINDS: usize = 20;

#[derive(Default)]
pub(super) struct Denials {
    /// What, why or what would allow it, and how often.
    kinds: Vec<(String, String, u64)>,
    others: u64,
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

    /// A line for each kind since the last call.
    pub fn take_summary(&mut self) -> Vec<String> {
        let Self { kinds, others } = std::mem::take(self);
        let times = |count| if count == 1 { "once".to_owned() } else { format!("{count} times") };
        let line = |(what, why, count)| format!("denied {}: {what}; {why}", times(count));
        let rest = (others > 0).then(|| format!("denied {}: other things", times(others)));
        kinds.into_iter().map(line).chain(rest).collect()
    }
}
