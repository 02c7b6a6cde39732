//! What an agent's owner signs.

use std::fs::File;
use std::io::read_to_string;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dago_archive::stored;
use dago_common::units::{Span, Time};
use serde::{Deserialize, Serialize};

use crate::inventory::Baseline;
use crate::signed::{Signed, Statement};
use crate::{Key, Requests};

/// Where a packed archive has the header and its signature. No jail sees them.
const FILES: [&str; 2] = ["agent.header", "agent.sig"];
/// With the longest trail, it has to fit in one frame.
const MAX_TEXT: usize = 6 << 20;
/// A host remembers a journey's ID until its header expires, so that can't be far off.
const LONGEST_LIFE: Span = Span::seconds(366 * 86_400);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub signer: Key,
    /// Makes each signing a journey of its own.
    pub nonce: String,
    pub expires: Time,
    /// The owner's age recipient, for sealed results.
    pub recipient: String,
    pub command: Vec<String>,
    pub requests: Requests,
    #[serde(flatten)]
    pub baseline: Baseline,
}

impl Statement for Header {
    const NAMESPACE: &str = "dago-agent";

    fn signer(&self) -> Key {
        self.signer
    }
}

impl Signed<Header> {
    /// Whether a host may take it now, if its signature is good.
    pub fn check_bounds(&self) -> Result<()> {
        ensure!(
            self.parts()[0].len() <= MAX_TEXT,
            "the list of signed files is over 6MiB; put many small files into one"
        );
        let left = self.expires.since(Time::now());
        ensure!(!left.is_zero(), "the agent's signature expired at {}; sign it anew", self.expires);
        ensure!(left <= LONGEST_LIFE.0, "a signature may last 366 days at most; sign it anew");
        Ok(())
    }

    pub fn attach(&self, archive: &File) -> Result<()> {
        let files: Vec<_> = FILES.into_iter().zip(self.parts()).collect();
        stored::rewrite(archive, |_| true, &files)
    }

    /// Takes the header out of a packed archive, if it has one.
    pub fn detach(archive: &File) -> Result<Option<Self>> {
        let read = |name| -> Result<Option<String>> {
            let Some(body) = stored::file(archive, name)? else { return Ok(None) };
            ensure!(body.limit() <= MAX_TEXT as u64, "{name} is over 6MiB");
            Ok(Some(read_to_string(body).context(name)?))
        };
        let header = match (read(FILES[0])?, read(FILES[1])?) {
            (Some(text), Some(signature)) => Self::parse(text, signature).context(FILES[0])?,
            (None, None) => return Ok(None),
            _ => bail!("a signed agent has both agent.header and agent.sig; sign it anew"),
        };
        stored::rewrite(archive, |path| !FILES.map(Path::new).contains(&path), &[])?;
        Ok(Some(header))
    }
}
