//! A DAGO host: a real sshd of the unprivileged account, with a home of its own in the lab.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::{Lab, Process, Ran, Run, Running, processes, project, until};

/// Below the ports that clients get. Each host has a loopback address to itself.
const PORT: u16 = 22022;

pub struct HostBuilder<'a> {
    host: Host<'a>,
    settings: String,
    tier: String,
    sshd: String,
}

impl<'a> HostBuilder<'a> {
    pub(crate) fn new(lab: &'a Lab, name: &str) -> Self {
        let [b, c, d] = [(); 3].map(|()| fastrand::u8(1..255));
        let (name, address) = (name.to_owned(), format!("127.{b}.{c}.{d}"));
        let (programs, wrapper) = (project("bin"), Vec::new());
        let host = Host { lab, name, address, programs, wrapper, as_root: false, sshd: None };
        Self { host, settings: String::new(), tier: String::new(), sshd: String::new() }
    }

    /// The top of host.toml. Unless it has `waive`, the host may run without a cgroup.
    pub fn settings(mut self, lines: &str) -> Self {
        self.settings = lines.to_owned();
        self
    }

    /// Lines of `[tier.default]`. Unless they have `go`, agents may go anywhere.
    pub fn tier(mut self, lines: &str) -> Self {
        self.tier = lines.to_owned();
        self
    }

    /// Lines of sshd_config, which go before the usual ones and so win.
    pub fn sshd(mut self, lines: &str) -> Self {
        self.sshd = lines.to_owned();
        self
    }

    pub fn address(mut self, address: &str) -> Self {
        self.host.address = address.to_owned();
        self
    }

    /// The folder of its `dago` and `dago-run`, if they are not the checkout's.
    pub fn programs(mut self, folder: PathBuf) -> Self {
        self.host.programs = folder;
        self
    }

    /// What starts sshd and the host's other commands, such as `nsenter`.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.host.wrapper = wrapper.iter().map(|word| word.to_string()).collect();
        self
    }

    /// The wrapper starts sshd directly, without first becoming the account.
    pub fn as_root(mut self) -> Self {
        self.host.as_root = true;
        self
    }

    pub fn start(self) -> Host<'a> {
        let mut host = self.down();
        host.start();
        host
    }

    /// A host that others know of, but whose sshd does not run yet.
    pub fn down(self) -> Host<'a> {
        let Self { host, settings, tier, sshd } = self;
        let Host { lab, name, address, .. } = &host;
        host.configure(&settings, &tier);
        lab.folder("hosts");
        lab.new_key(&format!("hosts/{name}.key"));
        let append = |file: &str, line: String| {
            lab.write(file, fs::read_to_string(lab.path(file)).unwrap_or_default() + &line);
        };
        append(
            "known",
            format!("[{address}]:{PORT} {}", lab.read(&format!("hosts/{name}.key.pub"))),
        );
        append("authorized", lab.identity(name) + &lab.identity("sender"));
        lab.write(
            &format!("hosts/{name}.ssh"),
            format!("Host {name}\nHostName {address}\nPort {PORT}\n"),
        );
        let (program, root) = (host.programs.join("dago-run"), lab.at(""));
        lab.write(
            &format!("hosts/{name}.sshd"),
            format!(
                "{sshd}\nListenAddress {address}:{PORT}\nHostKey {root}hosts/{name}.key\nPidFile none\n\
                 AuthorizedKeysFile {root}authorized\nStrictModes no\nPasswordAuthentication no\n\
                 ForceCommand exec {} --home {root}{name}\nSubsystem sftp dago-sftp\n\
                 ExposeAuthInfo yes\nDisableForwarding yes\nPermitTTY no\nPermitUserRC no\n",
                program.display()
            ),
        );
        host
    }
}

pub struct Host<'a> {
    lab: &'a Lab,
    pub name: String,
    pub address: String,
    programs: PathBuf,
    wrapper: Vec<String>,
    as_root: bool,
    sshd: Option<Running>,
}

impl Host<'_> {
    /// Writes host.toml anew. See [`HostBuilder::settings`] and [`HostBuilder::tier`].
    pub fn configure(&self, settings: &str, tier: &str) {
        let unless = |lines: &str, line: &'static str| {
            if lines.contains(line.split_once('=').unwrap().0) { "" } else { line }
        };
        let waive = if settings.contains("waive") {
            String::new()
        } else {
            format!("waive = {:?}", crate::missing())
        };
        let go = unless(tier, "go = ['*']");
        let name = &self.name;
        self.lab.write(
            &format!("{name}/host.toml"),
            format!("name = '{name}'\naudit.syslog = ''\n{waive}\n{settings}\n[tier.default]\n{go}\n{tier}\n"),
        );
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let wrapper: Vec<&str> = self.wrapper.iter().map(String::as_str).collect();
        self.lab.command_under(&wrapper, program)
    }

    pub fn start(&mut self) {
        let mut sshd = self.command("/usr/sbin/sshd");
        if self.as_root {
            sshd = Command::new(&self.wrapper[0]);
            sshd.args(&self.wrapper[1..]).arg("/usr/sbin/sshd");
        }
        let file = |kind: &str| format!("hosts/{}.{kind}", self.name);
        let log = self.lab.write(&file("log"), "");
        sshd.arg("-D").arg("-f").arg(self.lab.path(&file("sshd"))).arg("-E").arg(log);
        let mut running = sshd.start();
        until("sshd listened", || {
            let (ended, log) = (running.child.try_wait().unwrap(), self.lab.read(&file("log")));
            assert!(ended.is_none(), "sshd ended: {log} {}", running.output());
            log.contains("Server listening")
        });
        self.sshd = Some(running);
    }

    /// sshd's listener, and the processes that it has started and that are still its own.
    pub fn sshd_processes(&self) -> Vec<Process> {
        let mut found = processes(&self.lab.at(&format!("hosts/{}.sshd", self.name)));
        let (mut others, mut next) = (processes("sshd"), 0);
        while let Some(parent) = found.get(next).map(|process| process.pid) {
            found.extend(others.extract_if(.., |process| process.parent == parent));
            next += 1;
        }
        found
    }

    /// The `dago-run` and ssh processes that work in this host's home.
    pub fn processes(&self) -> Vec<Process> {
        let home = self.lab.at(&self.name);
        [processes(&format!("{home} ")), processes(&format!("{home}/"))].concat()
    }

    /// Ends sshd and its connections. Agents run on.
    pub fn stop(&mut self) {
        until("sshd ended", || {
            let left = self.sshd_processes();
            left.iter().for_each(Process::kill);
            left.is_empty()
        });
        self.sshd = None;
    }

    /// Starts sshd anew, with the `dago` and `dago-run` of `folder`. Agents run on.
    pub fn restart_with(&mut self, folder: PathBuf) {
        self.stop();
        let file = format!("hosts/{}.sshd", self.name);
        let [old, new] = [&self.programs, &folder].map(|path| format!("exec {}/", path.display()));
        self.lab.write(&file, self.lab.read(&file).replace(&old, &new));
        self.programs = folder;
        self.start();
    }

    /// Kills everything of this host's, as a power cut would.
    pub fn crash(&mut self) {
        self.stop();
        until("the host's processes ended", || {
            let left = self.processes();
            left.iter().for_each(Process::kill);
            left.is_empty()
        });
    }

    #[track_caller]
    pub fn recover(&self) -> Value {
        self.dago(&["host", "recover", "--json"]).ok().json()
    }

    /// `dago WORDS` by the host's administrator.
    #[track_caller]
    pub fn dago(&self, words: &[&str]) -> Ran {
        let home = self.lab.at(&self.name);
        self.command(self.programs.join("dago")).args(["--home", &home]).args(words).run()
    }

    /// The table of host.toml that lists this host's two keys, with the `lines` about them.
    pub fn entry(&self, lines: &str) -> String {
        let (login, own) = (self.lab.identity(&self.name), self.dago(&["host", "key"]).line());
        format!("[keys.{}]\nkey = ['{}', '{own}']\n{lines}\n", self.name, login.trim())
    }

    /// `ssh HOST WORDS` by the sender, with nothing on standard input.
    #[track_caller]
    pub fn ssh(&self, words: &str) -> Ran {
        self.feed(words, [])
    }

    #[track_caller]
    pub fn feed(&self, words: &str, input: impl AsRef<[u8]>) -> Ran {
        self.lab.client("ssh", "sender").args([&self.name, words]).feed(input)
    }

    /// Hands in a shell agent with stock ssh, and returns its ID.
    #[track_caller]
    pub fn submit(&self, code: &str) -> String {
        self.feed("submit", self.lab.agent(&format!("agent{}", fastrand::u32(..)), code)).line()
    }

    #[track_caller]
    pub fn status(&self, id: &str) -> Value {
        self.ssh(&format!("status {id} --json")).ok().json()
    }

    #[track_caller]
    pub fn await_state(&self, id: &str, state: &str) {
        until(&format!("{id} was {state}"), || self.status(id)["state"] == state);
    }

    /// The names in one of the spool's folders.
    pub fn spool(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.lab.path(&format!("{}/spool/{folder}", self.name)));
        let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
        entries.into_iter().flatten().flatten().map(name).collect()
    }
}

impl Drop for Host<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}
