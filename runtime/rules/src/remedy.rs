//! What to tell someone whose agent lacks a grant.

/// Who can grant what is lacking. A sender's flags are only requests, so they are no remedy.
#[derive(Debug, Clone)]
pub enum Grantor {
    /// Whoever starts a local run.
    Caller,
    /// The owner of the host that has this name.
    Host(String),
}

impl Grantor {
    /// What it takes: `flag` grants it in a local run, and `setting` in a tier.
    pub fn remedy(&self, flag: &str, setting: &str) -> String {
        match self {
            Self::Caller => format!("{flag}, or {setting} in the tier"),
            Self::Host(name) => {
                format!("{setting} in the tier, which only the owner of {name} can set")
            }
        }
    }
}
