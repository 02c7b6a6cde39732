//! What an image is called.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};

const HOST: &str = "host";
const LATEST: &str = ":latest";

/// Safe as the name of a folder, and never that of a hidden one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageName(String);

crate::stored_as_text!(ImageName);

impl ImageName {
    /// The host's own programs, which need no store.
    pub fn host() -> Self {
        Self(HOST.into())
    }

    pub fn is_host(&self) -> bool {
        self.0 == HOST
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// With `:latest` if it has none, and otherwise without. Docker takes both for one image.
    pub fn other_spelling(&self) -> Self {
        Self(self.0.strip_suffix(LATEST).map_or_else(|| [&self.0, LATEST].concat(), Into::into))
    }
}

impl FromStr for ImageName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= 200
                && text.starts_with(|first: char| first.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c)),
            "{:?} is not the name of an image, which has letters, digits and -._: only; {}see \
             `dago image list`",
            text.chars().take(80).collect::<String>(),
            if text.contains('/') { "a pulled one goes by what follows the last /; " } else { "" }
        );
        Ok(Self(text.into()))
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}
