//! Signs with a person's own SSH key. Through ssh-keygen, ssh-agent and security keys work too.

use std::ffi::OsString;
use std::fs;
use std::io::{Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use dago_agent::Key;
use dago_agent::signed::Signer;
use dago_common::disk::in_memory;
use ssh_key::PrivateKey;
use tempfile::NamedTempFile;

use crate::{Client, Destination};

pub struct SshKeygen {
    key: Key,
    file: PathBuf,
    /// A key that needs no passphrase needs no ssh-keygen either, which is slow to start.
    plain: Option<PrivateKey>,
    /// The socket of the ssh-agent that ssh's settings name.
    agent: Option<OsString>,
    /// Holds `file`, for a key that only the agent has.
    _public: Option<NamedTempFile>,
}

impl SshKeygen {
    /// `file` is a private key, or the public half of one that ssh-agent has.
    pub fn with_file(file: &Path) -> Result<Self> {
        let public = |path: &Path| fs::read_to_string(path).ok()?.parse().ok();
        let private = fs::read(file).ok().and_then(|pem| PrivateKey::from_openssh(pem).ok());
        let beside = || public([file.as_os_str(), ".pub".as_ref()].join("".as_ref()).as_ref());
        let key = private.as_ref().map(|key| key.public_key().key_data().into());
        let key = key.or_else(|| public(file)).or_else(beside);
        let key = key.with_context(|| format!("can't read an SSH key from {}", file.display()))?;
        // ssh-keygen says why it won't use a key that others may read.
        let is_secret = file.metadata().is_ok_and(|found| found.mode() & 0o077 == 0);
        let plain = private.filter(|key| is_secret && key.key_data().is_ed25519());
        Ok(Self { key, file: file.to_owned(), plain, agent: None, _public: None })
    }

    /// The `wanted` key, or else the first, of those that ssh has for `to`.
    pub fn find(client: &Client, to: &Destination, wanted: Option<Key>) -> Result<Self> {
        let settings =
            String::from_utf8_lossy(&client.settings(to).unwrap_or_default()).into_owned();
        let paths = |keyword: &'static str| {
            let values = settings.lines().filter_map(move |line| line.strip_prefix(keyword));
            values.map(|value| {
                match value.strip_prefix("~/").zip(dago_common::lookup::home_folder()) {
                    Some((rest, home)) => home.join(rest),
                    None => value.into(),
                }
            })
        };
        let agent = paths("identityagent ")
            .find(|socket| socket.is_absolute())
            .map(PathBuf::into_os_string);
        let is_wanted = |key: Key| wanted.is_none_or(|wanted| wanted == key);
        let mut in_files = paths("identityfile ").filter_map(|file| Self::with_file(&file).ok());
        if let Some(found) = in_files.find(|found| is_wanted(found.key)) {
            return Ok(Self { agent, ..found });
        }

        let listed = with_agent("ssh-add", &agent).arg("-L").stdin(Stdio::null()).output();
        let listed =
            String::from_utf8_lossy(&listed.map(|output| output.stdout).unwrap_or_default())
                .into_owned();
        let mut keys = listed.lines().filter_map(|line| Some((line.parse().ok()?, line)));
        let (key, line) = keys
            .find(|(key, _)| is_wanted(*key))
            .context("no SSH key was found to sign with; name one with --key")?;
        let mut public = NamedTempFile::new()?;
        writeln!(public, "{line}")?;
        Ok(Self { key, file: public.path().to_owned(), plain: None, agent, _public: Some(public) })
    }
}

fn with_agent(program: &str, agent: &Option<OsString>) -> Command {
    let mut command = Command::new(program);
    command.envs(agent.iter().map(|socket| ("SSH_AUTH_SOCK", socket)));
    command
}

impl Signer for SshKeygen {
    fn key(&self) -> Key {
        self.key
    }

    fn sign(&self, namespace: &str, text: &str) -> Result<String> {
        if let Some(key) = &self.plain {
            return Signer::sign(key, namespace, text);
        }
        let mut input = in_memory()?;
        input.write_all(text.as_bytes())?;
        input.rewind()?;
        let mut command = with_agent("ssh-keygen", &self.agent);
        command.args(["-q", "-Y", "sign", "-n", namespace, "-f"]).arg(&self.file).stdin(input);
        let output = command.output().context("can't run ssh-keygen; install OpenSSH's client")?;
        let words = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "ssh-keygen can't sign with {}: {}",
            self.file.display(),
            words.trim()
        );
        Ok(String::from_utf8(output.stdout)?)
    }
}
