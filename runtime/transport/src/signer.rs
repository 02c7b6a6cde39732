//! Signs with a person's own SSH key. Through ssh-keygen, ssh-agent and security keys work too.

use std::ffi::OsString;
use std::fs;
use std::io::{Seek, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use dago_agent::signed::Signer;
use dago_agent::{Certificate, Key};
use dago_common::disk::in_memory;
use ssh_key::encoding::{Decode, Decoder};
use ssh_key::{HashAlg, LineEnding, PrivateKey, Signature, SshSig};

use crate::{Client, Destination};

pub struct SshKeygen {
    key: Key,
    /// The line of a `.pub` file, which may be a certificate's.
    public: String,
    /// The private key, unless only the agent has it.
    file: Option<PathBuf>,
    /// A key that needs no passphrase needs no ssh-keygen either, which is slow to start.
    plain: Option<PrivateKey>,
    agent: Agent,
}

/// The socket of an ssh-agent, if one is to be used.
#[derive(Clone)]
struct Agent(Option<OsString>);

impl Agent {
    /// `setting` is that of `IdentityAgent`.
    fn named(setting: Option<&str>) -> Self {
        Self(match setting {
            None | Some("SSH_AUTH_SOCK") => std::env::var_os("SSH_AUTH_SOCK"),
            Some("none") => None,
            Some(other) => other.strip_prefix('$').map_or(Some(other.into()), std::env::var_os),
        })
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_remove("SSH_AUTH_SOCK").stdin(Stdio::null());
        command.envs(self.0.iter().map(|socket| ("SSH_AUTH_SOCK", socket)));
        command
    }

    /// Its line for the `wanted` key, or else its first.
    fn find(&self, wanted: Option<Key>) -> Option<String> {
        self.0.as_ref()?;
        let listed = self.command("ssh-add").arg("-L").output().ok()?.stdout;
        let fits = |line: &&str| line.parse().is_ok_and(|key| wanted.is_none_or(|one| one == key));
        String::from_utf8_lossy(&listed).lines().find(fits).map(str::to_owned)
    }
}

impl SshKeygen {
    /// `file` is a private key, or the public half of one that ssh-agent has.
    pub fn with_file(file: &Path) -> Result<Self> {
        Self::read(file, &Agent::named(None), true)
            .with_context(|| format!("can't read an SSH key from {}", file.display()))
    }

    /// The `wanted` key, or else the first, of those that ssh has for `to`.
    pub fn find(client: &Client, to: &Destination, wanted: Option<Key>) -> Result<Self> {
        let agent = Agent::named(client.settings(to).get("identityagent"));
        let in_files = |may_ask| {
            let found = client
                .identity_files(to)
                .filter_map(|file| Self::read(&file, &agent, may_ask).ok());
            found.into_iter().find(|found| wanted.is_none_or(|wanted| wanted == found.key))
        };
        let in_agent = || {
            let public = agent.find(wanted)?;
            let key = public.parse().ok()?;
            Some(Self { key, public, file: None, plain: None, agent: agent.clone() })
        };
        let found =
            in_files(false).or_else(in_agent).or_else(|| client.may_ask.then(|| in_files(true))?);
        found.with_context(|| {
            let which = wanted.map_or("no SSH key was found".into(), |key| format!("{key} logs in, but was not found"));
            format!("{which} in ssh's files or in ssh-agent; name a key with --key, or add it with ssh-add")
        })
    }

    /// A PEM file with no `.pub` beside it shows its key only once it is decrypted. `may_ask` allows
    /// asking for the passphrase for that.
    fn read(file: &Path, agent: &Agent, may_ask: bool) -> Result<Self> {
        let with_ending =
            |ending: &str| PathBuf::from([file.as_os_str(), ending.as_ref()].join("".as_ref()));
        let line_in = |path: &Path| {
            let line = String::from_utf8_lossy(&fs::read(path).ok()?).into_owned();
            line.parse::<Key>().is_ok().then_some(line)
        };
        let private = fs::read(file).ok().and_then(|pem| PrivateKey::from_openssh(pem).ok());
        let (public, file) = match (&private, line_in(file)) {
            (Some(private), _) => (private.public_key().to_openssh()?, file.to_owned()),
            // The private key lies beside it, if anywhere.
            (None, Some(line)) => {
                let path = file.to_string_lossy();
                let stem = path.strip_suffix("-cert.pub").or(path.strip_suffix(".pub"));
                (line, stem.unwrap_or_default().into())
            }
            (None, None) => {
                let beside =
                    [".pub", "-cert.pub"].into_iter().find_map(|end| line_in(&with_ending(end)));
                (beside.map_or_else(|| public_half(file, may_ask), Ok)?, file.to_owned())
            }
        };
        // ssh-keygen says why it won't use a key that others may read.
        let is_secret = file.metadata().is_ok_and(|found| found.mode() & 0o077 == 0);
        let plain = private.filter(|key| is_secret && key.key_data().is_ed25519());
        let file = Some(file).filter(|file| file.exists());
        Ok(Self { key: public.parse()?, public, file, plain, agent: agent.clone() })
    }
}

fn public_half(file: &Path, may_ask: bool) -> Result<String> {
    file.metadata()?;
    let mut command = Agent(None).command("ssh-keygen");
    run(command
        .args((!may_ask).then_some(["-P", ""]).iter().flatten())
        .args(["-y", "-f"])
        .arg(file))
}

fn run(ssh_keygen: &mut Command) -> Result<String> {
    let output = ssh_keygen.output().context("can't run ssh-keygen; install OpenSSH's client")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Signer for SshKeygen {
    fn key(&self) -> Key {
        self.key
    }

    fn sign(&self, namespace: &str, text: &str) -> Result<String> {
        if let Some(key) = &self.plain {
            return Signer::sign(key, namespace, text);
        }
        // ssh-keygen asks the agent for just what the public file has, and then looks beside that.
        let public = self.agent.find(Some(self.key)).unwrap_or_else(|| self.public.clone());
        let folder = tempfile::tempdir().context("can't make a temporary folder")?;
        let path = folder.path().join("key");
        fs::write(path.with_extension("pub"), &public)?;
        if let Some(file) = &self.file {
            symlink(std::path::absolute(file)?, &path)?;
        }
        let mut input = in_memory()?;
        input.write_all(text.as_bytes())?;
        input.rewind()?;
        let mut command = self.agent.command("ssh-keygen");
        command.args(["-q", "-Y", "sign", "-n", namespace, "-f"]).arg(&path).stdin(input);
        let signature = run(&mut command).with_context(|| match &self.file {
            Some(file) => format!("ssh-keygen can't sign with {}", file.display()),
            None => format!("ssh-agent does not sign with {}; add that key with ssh-add", self.key),
        })?;
        match public.parse() {
            Ok(certificate) => by_the_holder(&signature, &certificate)
                .context("ssh-keygen's signature is malformed"),
            Err(_) => Ok(signature),
        }
    }
}

/// The same signature, naming the key in place of its certificate. That name is not part of what is
/// signed, and hosts know a signer by the key.
fn by_the_holder(pem: &str, certificate: &Certificate) -> ssh_key::Result<String> {
    let input = &mut Decoder::from_pem(pem)?;
    let _magic_version_and_certificate = (input.drain(10)?, input.drain_prefixed()?);
    let (namespace, _reserved) = (String::decode(input)?, input.drain_prefixed()?);
    let (hash, signature) = (HashAlg::decode(input)?, input.read_prefixed(Signature::decode)?);
    SshSig::new(certificate.holder().clone(), namespace, hash, signature)?.to_pem(LineEnding::LF)
}
