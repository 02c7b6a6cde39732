//! Asks the host for the addresses of names, anew for each connection, without waiting.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use dago_common::lookup::Lookup;

/// Each is a process of the host's.
const AT_ONCE: usize = 16;
/// So that a jail can't keep the host busy with one name, an answer stands for this long if it was a
/// failure, or if the name has been looked up [`OFTEN`] in that time.
const WHILE: Duration = Duration::from_secs(1);
const OFTEN: u32 = 10;

pub type Found = Result<Vec<IpAddr>, String>;

#[derive(Default)]
pub struct Lookups {
    pub running: Vec<(String, Lookup)>,
    /// The last answer, when the count began, and the count.
    recent: BTreeMap<String, (Found, Instant, u32)>,
}

impl Lookups {
    /// `None` means that the answer will come from [`Self::advance`], or else that it is to be asked again.
    pub fn ask(&mut self, name: &str) -> Option<Found> {
        if let Ok(address) = name.parse() {
            return Some(Ok(vec![address]));
        }
        let stands = |(found, since, count): &&(Found, Instant, u32)| {
            since.elapsed() < WHILE && (found.is_err() || *count >= OFTEN)
        };
        if let Some((found, ..)) = self.recent.get(name).filter(stands) {
            return Some(found.clone());
        }
        if self.running.len() < AT_ONCE && self.running.iter().all(|(other, _)| other != name) {
            match Lookup::start(name) {
                Ok(lookup) => self.running.push((name.into(), lookup)),
                Err(cause) => return Some(Err(cause.to_string())),
            }
        }
        None
    }

    /// Takes whether each of [`Self::running`] is ready, and returns the answers that have come.
    pub fn advance(&mut self, ready: &mut impl Iterator<Item = bool>) -> Vec<(String, Found)> {
        let mut answers = Vec::new();
        self.running.retain_mut(|(name, lookup)| {
            let Some(found) = ready.next().filter(|&is| is).and_then(|_| lookup.advance()) else {
                return true;
            };
            answers.push((name.clone(), found.map_err(|cause| cause.to_string())));
            false
        });
        for (name, found) in &answers {
            self.recent.retain(|_, (_, since, _)| since.elapsed() < WHILE);
            let (since, count) =
                self.recent.get(name).map_or((Instant::now(), 0), |last| (last.1, last.2));
            self.recent.insert(name.clone(), (found.clone(), since, count + 1));
        }
        answers
    }
}
