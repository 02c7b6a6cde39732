//! An agent inside an agent: signed, then encrypted for one host.

use anyhow::{Context, Result, ensure};
use dago_common::sha256;
use dago_common::units::Size;
use serde::{Deserialize, Serialize};

use crate::Key;
use crate::sealed::{self, Identity, Recipient};
use crate::signed::{Signed, Signer, Statement};

/// The largest archive whose armour fits in a request.
pub const MAX_ARCHIVE: Size = Size::mebibytes(8);

/// The first line of the clear text. The archive follows.
#[derive(Serialize, Deserialize)]
struct Label {
    signer: Key,
    /// Only this owner's agents may unwind it.
    owner: Key,
    /// So that the host that it is for can't wind it anew for another.
    recipient: String,
    archive: String,
}

impl Statement for Label {
    const NAMESPACE: &str = "dago-wound";

    fn signer(&self) -> Key {
        self.signer
    }
}

pub fn wind(archive: &[u8], host: &Recipient, owner: Key, signer: &dyn Signer) -> Result<String> {
    let label = Label {
        signer: signer.key(),
        owner,
        recipient: host.to_string(),
        archive: sha256::of(archive),
    };
    let label = serde_json::to_vec(&Signed::new(&label, signer)?)?;
    sealed::seal(host, &[&label, &b"\n"[..], archive].concat())
}

/// Returns the archive if `signer` wound it for this host and for `owner`. No error shows any of it.
pub fn unwind(armour: &[u8], host: &Identity, owner: Key, signer: Key) -> Result<Vec<u8>> {
    let clear =
        sealed::open(host, armour).ok().context("it was not wound for this host, or is damaged")?;
    let mut parts = clear.splitn(2, |&byte| byte == b'\n');
    let label = parts.next().and_then(|line| serde_json::from_slice::<Signed<Label>>(line).ok());
    let (label, archive) = label.zip(parts.next()).context("it is not what `dago wind` writes")?;
    ensure!(label.owner == owner, "it was wound for another owner than {owner}");
    label.verify().context("its signature is bad")?;
    ensure!(label.signer == signer, "it is signed by {}, not by {signer}", label.signer);
    ensure!(label.archive == sha256::of(archive), "it was changed after it was signed");
    ensure!(label.recipient == host.to_public().to_string(), "it was signed for another host");
    Ok(archive.to_vec())
}
