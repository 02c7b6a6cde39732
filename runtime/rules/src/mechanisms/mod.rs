//! Rules over what an agent does: mechanisms, the monitor that applies them, and the search for
//! interference among them. Pure logic; docs/policy.md has the language.

mod condition;
mod dead;
mod event;
mod interference;
mod mechanism;
mod monitor;
mod pattern;
#[cfg(test)]
mod properties;
mod rules;
mod search;
mod state;

pub use dead::{Dead, Limits, Unlimited};
pub use event::{Event, Term, names};
pub use interference::{Analysis, Finding};
pub use mechanism::Mechanism;
pub use monitor::{Step, Stop, Verdict, World};
pub use rules::Rules;
pub use state::{Saved, State};
