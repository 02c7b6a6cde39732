//! Signing an agent as its owner, and `dago wind`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dago_agent::inventory::Baseline;
use dago_agent::signed::{Signed, Signer};
use dago_agent::{Header, Key, Metadata, Requests, sealed, wound};
use dago_archive::source::Source;
use dago_common::disk::in_memory;
use dago_common::random::random_hex;
use dago_common::units::{Span, Time};
use dago_host::services::keys;
use dago_transport::SshKeygen;

use super::notebook::Notebook;
use super::print;

#[derive(clap::Args)]
pub struct KeyChoice {
    /// Sign with this SSH key; a .pub file stands for a key in ssh-agent [default: ssh's own]
    #[arg(long, env = "DAGO_KEY", value_name = "FILE", help_heading = "Signing")]
    pub key: Option<PathBuf>,
}

impl KeyChoice {
    pub fn signer(&self, notebook: &Notebook) -> Result<SshKeygen> {
        match &self.key {
            Some(file) => SshKeygen::with_file(file),
            None => SshKeygen::find(&notebook.client, &"localhost".parse()?, None),
        }
    }
}

#[derive(clap::Args)]
pub struct Signing {
    #[command(flatten)]
    pub choice: KeyChoice,

    /// No host takes the agent after this long
    #[arg(long, value_name = "TIME", default_value = "30d", help_heading = "Signing")]
    expires: Span,
}

impl Signing {
    pub fn header(
        &self,
        notebook: &Notebook,
        signer: &dyn Signer,
        baseline: Baseline,
        (command, requests): (&[String], &Requests),
    ) -> Result<Signed<Header>> {
        let header = Header {
            signer: signer.key(),
            nonce: random_hex(),
            expires: Time(Time::now().0 + self.expires.0),
            recipient: keys::owner_identity(&notebook.home)?.to_public().to_string(),
            command: command.to_vec(),
            requests: requests.clone(),
            baseline,
        };
        Signed::new(&header, signer).and_then(|signed| signed.check_bounds().map(|()| signed))
    }

    /// Puts a header into `archive`, in place of any that it has.
    pub fn sign_archive(
        &self,
        notebook: &Notebook,
        archive: &File,
        state: &[String],
    ) -> Result<()> {
        Signed::detach(archive)?;
        let (signer, baseline) = (self.choice.signer(notebook)?, Baseline::new(archive, state)?);
        self.header(notebook, &signer, baseline, (&[], &Requests::default()))?.attach(archive)
    }
}

/// A key as a person gives it: its fingerprint, the line of its `.pub` file, or that file.
pub fn key_argument(text: &str) -> Result<Key> {
    match Path::new(text).is_file() {
        true => SshKeygen::with_file(text.as_ref()).map(|signer| signer.key()),
        false => text.parse(),
    }
}

#[derive(clap::Args)]
pub struct Wind {
    /// A script, a folder or an archive
    agent: PathBuf,

    /// The host that may open it, or its recipient (age1…) as `dago info` shows it
    #[arg(long = "for", value_name = "HOST")]
    host: String,

    /// Only this key's agents may unwind it [default: the key that signs]
    #[arg(long, value_name = "KEY", value_parser = key_argument)]
    owner: Option<Key>,

    /// Sign with this host's own key, as a granted command would
    #[arg(long, help_heading = "Signing")]
    as_host: bool,

    #[command(flatten)]
    choice: KeyChoice,
}

pub fn wind(Wind { agent, host, owner, as_host, choice }: Wind, notebook: &Notebook) -> Result<u8> {
    let (mut file, mut archive) = (in_memory()?, Vec::new());
    Source { agent: Some(&agent), ..Source::default() }.pack(&file, wound::MAX_ARCHIVE)?;
    Metadata::of(&file)?;
    file.read_to_end(&mut archive)?;
    let recipient = match host.starts_with("age1") {
        true => host,
        false => {
            let info = notebook.info(&host.parse()?)?;
            info["recipient"].as_str().context("the host named no recipient")?.to_owned()
        }
    };
    let signer: Box<dyn Signer> = match as_host {
        true => Box::new(keys::HostKey::of(&notebook.home)?),
        false => Box::new(choice.signer(notebook)?),
    };
    print(wound::wind(
        &archive,
        &sealed::recipient(&recipient)?,
        owner.unwrap_or(signer.key()),
        &*signer,
    )?)?;
    Ok(0)
}
