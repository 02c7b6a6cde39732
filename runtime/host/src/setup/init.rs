//! The files of a new host. One that is there already stays as it is.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use dago_common::disk;
use dago_common::grants::Protection;
use nix::unistd::geteuid;
use ssh_key::PrivateKey;

use super::files::{self, literal, word};
use super::{AS_THE_ACCOUNT, account_name, sshd};
use crate::Home;
use crate::services::keys::{HostKey, new_ssh_key};

pub(super) const SSH_CONFIG: &str = include_str!("templates/ssh_config");
/// As the package has it.
const UNIT: &str = include_str!("templates/dago.service");
const PACKAGED_UNIT: &str = "/usr/lib/systemd/system/dago.service";

/// What takes the host's connections.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// `dago host serve`, in a unit of the system's.
    SystemUnit,
    /// `dago host serve`, in a unit of the account's own systemd.
    UserUnit,
    SystemSshd,
}

pub struct Setup<'a> {
    pub route: Route,
    pub name: Option<&'a str>,
    pub listen: Option<IpAddr>,
    pub port: u16,
    pub waive: &'a [Protection],
}

pub struct Done {
    /// Each file, and whether it is new.
    pub files: Vec<(PathBuf, bool)>,
    /// The files for systemd or the system's sshd that were kept, and say something else.
    pub differing: Vec<PathBuf>,
    /// The commands that open the host.
    pub steps: Vec<String>,
}

pub fn init(home: &Home, setup: &Setup) -> Result<Done> {
    ensure!(!geteuid().is_root(), "a host does not run as root; {AS_THE_ACCOUNT}");
    sshd::program()?;
    let place = Place::find(home)?;
    let mut wanted = vec![
        (home.host_toml(), host_toml(setup)),
        (home.ssh_config(), SSH_CONFIG.to_owned()),
        (home.authorized_keys(), String::new()),
    ];
    let steps = match setup.route {
        Route::SystemSshd => place.for_system_sshd(&mut wanted)?,
        _ => place.for_own_sshd(setup, &mut wanted)?,
    };

    let differs = |(path, text): &&(PathBuf, String)| {
        path.extension().is_some_and(|end| end == "service" || end == "conf")
            && fs::read_to_string(path).is_ok_and(|kept| kept != *text)
    };
    let differing = wanted.iter().filter(differs).map(|(path, _)| path.clone()).collect();
    let login_key = HostKey::of(home)?.line("")?;
    wanted.push((home.keys().join("host.pub"), login_key + "\n"));
    let mut done = Vec::new();
    for (path, text) in wanted {
        done.push((path.clone(), create(&path, &text)?));
    }
    if setup.route != Route::SystemSshd {
        let path = sshd::key_file(home);
        create(&path, &new_ssh_key()?)?;
        let key = PrivateKey::from_openssh(files::read(&path)?);
        let key = key.with_context(|| format!("{} is not an OpenSSH key", path.display()))?;
        let path = path.with_extension("pub");
        done.push((path.clone(), create(&path, &(key.public_key().to_openssh()? + "\n"))?));
    }
    Ok(Done { files: done, differing, steps })
}

fn create(path: &Path, text: &str) -> Result<bool> {
    let folder = path.parent().context("no folder")?;
    disk::make_private_folder(folder)
        .with_context(|| format!("can't make {}", folder.display()))?;
    files::create(path, text)
}

/// Puts each value in the place of its `{name}`. No value has a brace.
fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let put =
        |text: String, (name, value): &(&str, &str)| text.replace(&format!("{{{name}}}"), value);
    values.iter().fold(template.to_owned(), put)
}

fn host_toml(setup: &Setup) -> String {
    let name = setup.name.map_or_else(crate::machine_name, str::to_owned);
    let waive: Vec<String> = setup.waive.iter().map(|one| format!("\"{one}\"")).collect();
    fill(include_str!("templates/host.toml"), &[("name", &name), ("waive", &waive.join(", "))])
}

/// The account, and how sshd and systemd are to find the programs and the home.
struct Place<'a> {
    home: &'a Home,
    account: &'static str,
    dago: String,
    dago_run: String,
    /// `--home DIR` with a space before it, or nothing.
    option: String,
    /// Quoted assignments, for XDG folders that are not the usual ones.
    variables: Vec<String>,
}

impl<'a> Place<'a> {
    fn find(home: &'a Home) -> Result<Self> {
        let dago = env::current_exe().context("can't find this program")?;
        let dago_run = dago.with_file_name("dago-run");
        ensure!(dago_run.is_file(), "{} is missing; install it beside dago", dago_run.display());
        let (mut option, mut variables) = (String::new(), Vec::new());
        if home.config == home.state {
            option = format!(" --home {}", word(&home.config)?);
        } else {
            let usual = &dago_common::lookup::account().context("this UID has no account")?.dir;
            for (variable, folder, default) in [
                ("XDG_CONFIG_HOME", &home.config, ".config/dago"),
                ("XDG_STATE_HOME", &home.state, ".local/state/dago"),
            ] {
                if let Some(base) = folder.parent().filter(|_| *folder != usual.join(default)) {
                    variables.push(format!("\"{variable}={}\"", literal(base)?));
                }
            }
        }
        let (dago, dago_run) = (word(&dago)?, word(&dago_run)?);
        Ok(Self { home, account: account_name()?, dago, dago_run, option, variables })
    }

    /// The lines of sshd_config that make the account a host.
    fn confinement(&self) -> Result<String> {
        let mut lines = fill(
            include_str!("templates/confinement"),
            &[
                ("command", &format!("{}{}", self.dago_run, self.option)),
                ("authorized_keys", &word(&self.home.authorized_keys())?),
            ],
        );
        if !self.variables.is_empty() {
            lines += &format!("SetEnv {}\n", self.variables.join(" "));
        }
        Ok(lines)
    }

    /// The lines of a unit that run `dago host VERB`.
    fn exec_start(&self, verb: &str) -> String {
        let variables = self.variables.iter().map(|one| format!("Environment={one}\n"));
        let command = format!("ExecStart={}{} host {verb}\n", self.dago, self.option);
        variables.chain([command]).collect()
    }

    fn for_own_sshd(
        &self,
        setup: &Setup,
        wanted: &mut Vec<(PathBuf, String)>,
    ) -> Result<Vec<String>> {
        let listen = setup.listen.map_or("#ListenAddress 192.0.2.1".into(), |address| {
            format!("ListenAddress {address}")
        });
        let sshd_config = fill(
            include_str!("templates/sshd_config"),
            &[
                ("port", &setup.port.to_string()),
                ("listen", &listen),
                ("host_key", &word(&sshd::key_file(self.home))?),
                ("account", self.account),
                ("confinement", &self.confinement()?),
            ],
        );
        wanted.push((self.home.sshd_config(), sshd_config));

        let unit = UNIT.replace("ExecStart=/usr/bin/dago host serve\n", &self.exec_start("serve"));
        if setup.route == Route::UserUnit {
            // The account's systemd knows none of the system's targets.
            let is_for_system =
                |line: &&str| ["User=", "Wants=", "After="].iter().any(|key| line.starts_with(key));
            let lines = unit.lines().filter(|line| !is_for_system(line));
            let unit: String = lines.flat_map(|line| [line, "\n"]).collect();
            let folder = Home::find(None)?.config.with_file_name("systemd/user");
            wanted.push((folder.join("dago.service"), unit.replace("multi-user", "default")));
            return Ok(vec![
                format!("sudo loginctl enable-linger {}", self.account),
                "systemctl --user enable --now dago".into(),
            ]);
        }
        let unit = unit.replace("User=dago\n", &format!("User={}\n", self.account));
        let mut steps = Vec::new();
        if !fs::read_to_string(PACKAGED_UNIT).is_ok_and(|packaged| packaged == unit) {
            steps.push(self.install("dago.service", unit, "/etc/systemd/system", wanted)?);
        }
        steps.push("sudo systemctl enable --now dago".into());
        Ok(steps)
    }

    fn for_system_sshd(&self, wanted: &mut Vec<(PathBuf, String)>) -> Result<Vec<String>> {
        ensure!(
            !self.home.sshd_config().exists(),
            "this host has an sshd of its own; to change over, disable its unit and remove {}",
            self.home.sshd_config().display()
        );
        let own_keys =
            dago_common::lookup::account().map(|one| one.dir.join(".ssh/authorized_keys"));
        if let Some(file) = own_keys.filter(|file| file.exists()) {
            bail!(
                "that would end the SSH logins of {}; {AS_THE_ACCOUNT}, or use --user. If you mean \
                 it, remove {} first",
                self.account,
                file.display()
            );
        }
        let body: String =
            self.confinement()?.lines().map(|line| format!("    {line}\n")).collect();
        let block = format!(
            "# Logins of this account run DAGO, and nothing else.\nMatch User {}\n{body}",
            self.account
        );
        let service = fill(
            include_str!("templates/dago-recover.service"),
            &[
                ("uid", &geteuid().to_string()),
                ("account", self.account),
                ("exec_start", self.exec_start("recover").trim_end()),
            ],
        );
        let timer = include_str!("templates/dago-recover.timer").to_owned();
        Ok(vec![
            self.install("dago-recover.service", service, "/etc/systemd/system", wanted)?,
            self.install("dago-recover.timer", timer, "/etc/systemd/system", wanted)?,
            self.install("dago.conf", block, "/etc/ssh/sshd_config.d", wanted)?,
            format!("sudo loginctl enable-linger {}", self.account),
            "sudo systemctl enable --now dago-recover.timer".into(),
            "sudo systemctl reload ssh".into(),
        ])
    }

    /// Returns the command that copies a file to where root's programs read it. A link would let
    /// the account change it afterwards.
    fn install(
        &self,
        name: &str,
        text: String,
        folder: &str,
        wanted: &mut Vec<(PathBuf, String)>,
    ) -> Result<String> {
        let path = self.home.config.join(name);
        let command = format!("sudo install -m 644 {} {folder}/", word(&path)?);
        wanted.push((path, text));
        Ok(command)
    }
}
