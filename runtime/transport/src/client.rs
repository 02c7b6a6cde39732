//! Runs the system's ssh.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use dago_common::disk::make_private_folder;
use dago_common::environment::{self, Variables};
use dago_common::sha256;
use dago_common::wait::{self, Watch};

use crate::link::{Channel, IdleLink};
use crate::master::Session;
use crate::settings::Settings;
use crate::{Destination, Fault, FaultKind, Link};

/// ssh adds a suffix of its own, and the whole must fit a socket's address.
const MAX_CONTROL_PATH: usize = 90;
/// For settings that have none.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where ssh gets its environment, and so whose ssh-agent it may use.
#[derive(Debug, Clone)]
enum Environment {
    /// The same for all the host's work.
    Fixed,
    /// That of this process.
    Inherited,
    /// The fixed one, with some of a person's variables.
    With(Variables),
}

#[derive(Debug, Clone)]
pub struct Client {
    /// For `-F`. Without one, ssh reads the user's own.
    pub config: Option<PathBuf>,
    /// How long a host may take to answer, before the login and after it. `None` leaves the first
    /// to ssh's settings.
    pub connect_timeout: Option<Duration>,
    /// Hears of a fault that is being tried again for longer than a moment.
    pub on_retry: fn(&Fault),
    /// What [`Self::control_path`] has once been. While that connection is warm, ssh is not asked
    /// for its settings.
    pub known_socket: Option<String>,
    connections: PathBuf,
    /// A person's settings decide on host keys; between hosts they are always strict.
    for_person: bool,
    /// Whether ssh may ask for a passphrase or about a new host key.
    pub may_ask: bool,
    /// Whether it only tries the proxy, and does not log in.
    is_probe: bool,
    environment: Environment,
    /// What [`Self::settings`] has found.
    settings: Arc<Mutex<BTreeMap<Destination, Settings>>>,
    /// Where a link waits between two conversations, if anywhere.
    pub(super) idle: Weak<IdleLink>,
}

impl Client {
    /// `config` is used if it exists. `connections` is the folder for the sockets of warm ones.
    pub fn for_host(config: PathBuf, connections: PathBuf) -> Self {
        Self {
            config: Some(config).filter(|path| path.exists()),
            connect_timeout: None,
            on_retry: |_| (),
            known_socket: None,
            connections,
            for_person: false,
            may_ask: false,
            is_probe: false,
            environment: Environment::Fixed,
            settings: Arc::default(),
            idle: Weak::new(),
        }
    }

    pub fn for_person(self) -> Self {
        Self { for_person: true, may_ask: true, ..self.in_our_environment() }
    }

    /// For work that the account does in front of its user, whose ssh-agent then counts.
    pub fn in_our_environment(self) -> Self {
        Self { environment: Environment::Inherited, ..self }
    }

    /// For work that such a user has left behind. No `variables` change nothing.
    pub fn with_variables(self, variables: &Variables) -> Self {
        match variables.is_empty() {
            true => self,
            false => Self { environment: Environment::With(variables.clone()), ..self },
        }
    }

    /// One whose conversations with a host share a session, for as long as `idle` lasts.
    pub fn sharing(&self, idle: &Arc<IdleLink>) -> Self {
        Self { idle: Arc::downgrade(idle), ..self.clone() }
    }

    /// The link that an earlier conversation with `to` has left.
    pub fn take_idle(&self, to: &Destination) -> Option<Link> {
        self.idle.upgrade()?.take(to)
    }

    /// Has the warm connection to `to` close as soon as no session uses it.
    pub fn release(&self, to: &Destination) {
        let _ = self.control_path(to).map(|socket| Session::stop_listening(&socket));
    }

    /// The same for every warm connection of the home.
    pub fn release_all(&self) {
        let sockets = fs::read_dir(&self.connections).into_iter().flatten().flatten();
        sockets.for_each(|socket| drop(Session::stop_listening(&socket.path().to_string_lossy())));
    }

    fn ssh(&self, to: &Destination) -> Command {
        let mut ssh = Command::new("ssh");
        match &self.environment {
            Environment::Fixed => ssh.env_clear().envs(environment::fixed()),
            Environment::Inherited => &mut ssh,
            Environment::With(more) => ssh.env_clear().envs(environment::fixed()).envs(more),
        };
        if let Some(config) = &self.config {
            ssh.arg("-F").arg(config);
        }
        if let Some(port) = to.port() {
            ssh.arg("-p").arg(port.to_string());
        }
        ssh
    }

    pub(super) fn settings(&self, to: &Destination) -> Settings {
        let known = || self.settings.lock().expect("no thread panics");
        if let Some(settings) = known().get(to) {
            return settings.clone();
        }
        let settings = self.settings_with(to, &[]);
        known().insert(to.clone(), settings.clone());
        settings
    }

    /// Empty if ssh fails. It says why when it is to connect.
    fn settings_with(&self, to: &Destination, options: &[&str]) -> Settings {
        let mut ssh = self.ssh(to);
        let printed = ssh
            .args(options)
            .args(["-G", "-oRemoteCommand=none", "--", &to.login(), "true"])
            .stdin(Stdio::null())
            .output();
        Settings(String::from_utf8_lossy(&printed.map(|ran| ran.stdout).unwrap_or_default()).into())
    }

    /// The files of the keys that ssh would try at `to`.
    pub(super) fn identity_files(&self, to: &Destination) -> impl Iterator<Item = PathBuf> {
        let patterns: Vec<_> = self.settings(to).all("identityfile").map(str::to_owned).collect();
        patterns.into_iter().filter_map(move |pattern| {
            match pattern.strip_prefix("~/").zip(dago_common::lookup::account()) {
                // ssh prints these as they were written, but expands the same tokens in ControlPath.
                _ if pattern.contains(['%', '$'])
                    || pattern.starts_with('~') && !pattern.starts_with("~/") =>
                {
                    Some(self.settings_with(to, &["-S", &pattern]).get("controlpath")?.into())
                }
                Some((rest, account)) => Some(account.dir.join(rest)),
                None => Some(pattern.into()),
            }
        })
    }

    /// [`Self::connect`], but with no new ssh where a connection is warm and has room.
    pub fn join(&self, to: &Destination, command: &str, watch: Watch) -> Result<Link, Fault> {
        let mut through = |socket: &str| {
            Link::new(self, to, |streams| {
                Session::open(socket, command, streams, watch).map(Channel::Master)
            })
            .ok()
        };
        let joined = self.known_socket.as_deref().and_then(&mut through);
        let joined = joined.or_else(|| through(&self.control_path(to)?));
        joined.map_or_else(|| self.connect(to, command), Ok)
    }

    /// Starts `command` on `to`.
    pub fn connect(&self, to: &Destination, command: &str) -> Result<Link, Fault> {
        self.start(to, command).map_err(|error| {
            let fix = match error.downcast_ref::<io::Error>().map(io::Error::kind) {
                Some(io::ErrorKind::NotFound) => "; install OpenSSH's client",
                _ => "",
            };
            Fault { kind: FaultKind::Unreachable, why: format!("can't run ssh: {error:#}{fix}") }
        })
    }

    fn start(&self, to: &Destination, command: &str) -> anyhow::Result<Link> {
        let mut options = self.timeouts(to);
        options.extend(
            ["ClearAllForwardings=yes", "RemoteCommand=none", "PermitLocalCommand=no"]
                .map(Into::into),
        );
        // An ssh before 8.7 does not know these two, and so does not list them.
        let is_on = |name: &&str| self.settings(to).get(&name.to_lowercase()) == Some("yes");
        options.extend(
            ["StdinNull", "ForkAfterAuthentication"]
                .into_iter()
                .filter(is_on)
                .map(|name| format!("{name}=no")),
        );
        if self.is_probe {
            options.extend(["LogLevel=DEBUG1".into(), "PreferredAuthentications=none".into()]);
        } else {
            options.push("LogLevel=INFO".into());
        }
        options.extend((!self.may_ask).then(|| "BatchMode=yes".into()));
        options.extend((!self.for_person).then(|| "StrictHostKeyChecking=yes".into()));
        if let Some(socket) = self.control_path(to).filter(|_| !self.is_probe) {
            let path = format!("ControlPath=\"{socket}\"");
            options.extend([path, "ControlMaster=auto".into(), "ControlPersist=60".into()]);
        } else if self.is_probe || matches!(self.environment, Environment::Fixed) {
            options.push("ControlPath=none".into());
        }
        let mut ssh = self.ssh(to);
        ssh.args(["-T", "-a", "-x"]).args(options.iter().flat_map(|option| ["-o", option]));
        ssh.args(["--", &to.login(), command]);
        Link::new(self, to, move |[stdin, stdout, stderr]| {
            ssh.stdin(stdin.try_clone_to_owned()?).stdout(stdout.try_clone_to_owned()?);
            ssh.stderr(stderr.try_clone_to_owned()?).spawn().map(Channel::Ssh)
        })
    }

    /// Those that ssh's settings don't have.
    fn timeouts(&self, to: &Destination) -> Vec<String> {
        let settings = self.settings(to);
        // ssh counts the time in which a proxy waits for a password, too.
        let proxy_may_ask = self.may_ask && settings.proxy().is_some();
        let usual = (!settings.has_connect_timeout() && !proxy_may_ask).then_some(CONNECT_TIMEOUT);
        let seconds = self.connect_timeout.or(usual).map(|limit| limit.as_secs_f64().ceil());
        let mut options =
            Vec::from_iter(seconds.map(|seconds| format!("ConnectTimeout={seconds}")));
        if !settings.has_keep_alive() {
            options.extend(["ServerAliveInterval=5".into(), "ServerAliveCountMax=3".into()]);
        }
        options
    }

    /// ssh silences a proxy when it is to keep the connection. One that it won't keep shows why the
    /// proxy fails, if it still does.
    pub(super) fn fault_of_proxy(&self, to: &Destination) -> Option<Fault> {
        let proxy = self.settings(to).proxy()?;
        let mut link =
            Self { is_probe: true, may_ask: false, ..self.clone() }.start(to, "true").ok()?;
        let count = link.reader(&mut wait::until_interrupted).read(&mut [0]).ok()?;
        (count == 0).then(|| link.exit_status())?;
        Fault::of_proxy(to, &proxy, &link.log())
    }

    /// The socket of a connection to keep warm. Its name depends on the settings, so an edit of
    /// them takes effect at once, and on the environment, so that nobody gets another's login, and on
    /// this machine, since ssh removes a socket that it can't connect to.
    /// `None` leaves the matter to a person's settings.
    pub fn control_path(&self, to: &Destination) -> Option<String> {
        let settings = match &self.config {
            Some(config) if !self.for_person => fs::read(config).ok()?,
            _ => self.settings(to).0.into_bytes(),
        };
        let mut lines = settings.split(|&byte| byte == b'\n');
        let login = match &self.environment {
            Environment::Fixed => None,
            _ if lines.any(|line| line.starts_with(b"controlpath ")) => return None,
            Environment::Inherited => Some(environment::for_ssh()),
            Environment::With(variables) => Some(variables.clone()),
        };
        let caller =
            format!("{to} {} {login:?} {}", self.for_person, dago_common::sharing::machine());
        let digest = sha256::of([settings, caller.into()].concat());
        let path = self.connections.join(&digest[..16]);
        let usable =
            |path: &&str| path.len() <= MAX_CONTROL_PATH && !path.contains(['%', '"', '$', '\\']);
        let path = path.to_str().filter(usable)?;
        make_private_folder(Path::new(path).parent()?).ok()?;
        Some(path.to_owned())
    }
}
