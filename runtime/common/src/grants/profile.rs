//! Which system calls a jail may make, by name.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};

#[derive(Debug, Clone, PartialEq)]
pub enum Profile {
    Default,
    /// Allows nothing that `Default` does not.
    Strict,
    /// An administrator's own, in OCI's format.
    File(PathBuf),
}

crate::stored_as_text!(Profile);

impl FromStr for Profile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text {
            "default" => Self::Default,
            "strict" => Self::Strict,
            path => {
                ensure!(
                    path.contains('/') || path.ends_with(".json"),
                    "{text:?} is not a seccomp profile; write default, strict or the path of a file"
                );
                Self::File(path.into())
            }
        })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Default => out.write_str("default"),
            Self::Strict => out.write_str("strict"),
            Self::File(path) => path.display().fmt(out),
        }
    }
}
