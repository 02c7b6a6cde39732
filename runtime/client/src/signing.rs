//! Signing an agent as its owner.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use dago_agent::inventory::Baseline;
use dago_agent::signed::{Signed, Signer};
use dago_agent::{Header, Key, Metadata, Requests, sealed, wound};
use dago_archive::source::Source;
use dago_common::disk::in_memory;
use dago_common::random::random_hex;
use dago_common::units::{Span, Time};
use dago_host::journey::protocol::{self, Reply, Request};
use dago_host::services::keys;
use dago_transport::{Client, Destination, SshKeygen};

use crate::Sender;

#[derive(Clone, Copy)]
pub struct Signing<'a> {
    /// The file of an SSH key, in place of ssh's own.
    pub key: Option<&'a Path>,
    /// No host takes the agent after this long.
    pub expires: Span,
}

/// The key in `file`, or else the first that ssh has.
pub fn signer(sender: &Sender, file: Option<&Path>) -> Result<SshKeygen> {
    match file {
        Some(file) => SshKeygen::with_file(file),
        None => SshKeygen::find(&sender.client, &"localhost".parse()?, None),
    }
}

impl Signing<'_> {
    /// The key that was named, or else the one that logs in at `host`.
    pub(crate) fn signer_for(&self, client: &Client, host: &Destination) -> Result<SshKeygen> {
        if let Some(file) = self.key {
            return SshKeygen::with_file(file);
        }
        let Reply::Key { key } = protocol::ask(client, host, &Request::Key)? else {
            bail!(protocol::out_of_turn(host))
        };
        SshKeygen::find(client, host, Some(key))
            .context("can't sign it; --unsigned sends it as it is")
    }

    pub(crate) fn header(
        &self,
        sender: &Sender,
        signer: &dyn Signer,
        baseline: Baseline,
        (command, requests): (&[String], &Requests),
    ) -> Result<Signed<Header>> {
        let header = Header {
            signer: signer.key(),
            nonce: random_hex(),
            expires: Time(Time::now().0 + self.expires.0),
            recipient: keys::owner_identity(&sender.home)?.to_public().to_string(),
            command: command.to_vec(),
            requests: requests.clone(),
            baseline,
        };
        Signed::new(&header, signer).and_then(|signed| signed.check_bounds().map(|()| signed))
    }

    /// Puts a header into `archive`, in place of any that it has.
    pub fn sign_archive(&self, sender: &Sender, archive: &File, state: &[String]) -> Result<()> {
        Signed::detach(archive)?;
        let (signer, baseline) = (signer(sender, self.key)?, Baseline::new(archive, state)?);
        self.header(sender, &signer, baseline, (&[], &Requests::default()))?.attach(archive)
    }
}

/// Signs `agent`, and encrypts it for `host`, which may be given as its age recipient. Only the
/// agents of `owner`, or else of the signer, may unwind it.
pub fn wind(
    sender: &Sender,
    agent: &Path,
    host: &str,
    owner: Option<Key>,
    signer: &dyn Signer,
) -> Result<impl AsRef<[u8]> + use<>> {
    let (mut file, mut archive) = (in_memory()?, Vec::new());
    Source { agent: Some(agent), ..Source::default() }.pack(&file, wound::MAX_ARCHIVE)?;
    Metadata::of(&file)?;
    file.read_to_end(&mut archive)?;
    let recipient = match host.starts_with("age1") {
        true => host.to_owned(),
        false => {
            let info = sender.info(&host.parse()?)?;
            info["recipient"].as_str().context("the host named no recipient")?.to_owned()
        }
    };
    wound::wind(&archive, &sealed::recipient(&recipient)?, owner.unwrap_or(signer.key()), signer)
}
