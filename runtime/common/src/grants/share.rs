//! A folder or a file of the host that a jail may read.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};

/// `SRC[:DEST]`. A `?` after `SRC` lets it be absent.
#[derive(Debug, Clone, PartialEq)]
pub struct Share {
    pub source: PathBuf,
    /// Where the jail sees it; by default at the same path.
    pub place: Option<PathBuf>,
    pub optional: bool,
}

crate::stored_as_text!(Share);

impl Share {
    pub fn place(&self) -> &Path {
        self.place.as_ref().unwrap_or(&self.source)
    }

    /// Refuses a place that would hide what the jail is made of.
    pub fn check_place(place: &Path) -> Result<()> {
        let shown = place.display();
        ensure!(
            place.is_absolute() && !place.components().any(|part| part == Component::ParentDir),
            "a share's place in the jail must be an absolute path without .., not {shown}"
        );
        let parts = ["/proc", "/dago", dago_wire::RUN];
        ensure!(
            !parts.iter().any(|part| place.starts_with(part))
                && !parts
                    .iter()
                    .chain(&["/dev", dago_wire::HOME])
                    .any(|part| Path::new(part).starts_with(place)),
            "the jail needs {shown} for itself; give the share another place, as in SRC:/data"
        );
        Ok(())
    }
}

impl FromStr for Share {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts: Vec<&str> = text.split(':').map(str::trim).collect();
        let (source, place) = match parts[..] {
            [.., "rw"] => bail!("shares are always read-only; use --out to get files back"),
            [source] | [source, "ro"] => (source, None),
            [source, place] | [source, place, "ro"] => (source, Some(PathBuf::from(place))),
            _ => bail!("{text:?} is not a share; write SRC or SRC:DEST"),
        };
        let (source, optional) =
            source.strip_suffix('?').map_or((source, false), |bare| (bare, true));
        ensure!(!source.is_empty(), "a share needs a source; write SRC or SRC:DEST");
        place.as_deref().map(Self::check_place).transpose()?;
        Ok(Self { source: source.into(), place, optional })
    }
}

impl fmt::Display for Share {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}", self.source.display(), if self.optional { "?" } else { "" })?;
        self.place.iter().try_for_each(|place| write!(out, ":{}", place.display()))
    }
}
