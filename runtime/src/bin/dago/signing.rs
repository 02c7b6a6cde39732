//! The options for signing, and `dago wind`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use dago::cli::print;
use dago_agent::Key;
use dago_agent::signed::Signer;
use dago_client::Sender;
use dago_client::signing::{self, Signing};
use dago_common::units::Span;
use dago_host::services::keys::HostKey;
use dago_transport::SshKeygen;

#[derive(clap::Args)]
struct KeyChoice {
    /// Sign with this SSH key; a .file stands for a key in ssh-agent [default: ssh's own]
    #[arg(long, env = "DAGO_KEY", value_name = "FILE", help_heading = "Signing")]
    key: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct SigningFlags {
    #[command(flatten)]
    choice: KeyChoice,

    /// No host takes the agent after this long
    #[arg(long, value_name = "TIME", default_value = "30d", help_heading = "Signing")]
    expires: Span,
}

impl SigningFlags {
    pub fn signing(&self) -> Signing<'_> {
        Signing { key: self.choice.key.as_deref(), expires: self.expires }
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

pub fn wind(Wind { agent, host, owner, as_host, choice }: Wind, sender: &Sender) -> Result<u8> {
    let signer: Box<dyn Signer> = match as_host {
        true => Box::new(HostKey::of(&sender.home)?),
        false => Box::new(signing::signer(sender, choice.key.as_deref())?),
    };
    print(signing::wind(sender, &agent, &host, owner, &*signer)?)?;
    Ok(0)
}
