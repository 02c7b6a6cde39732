//! One test's folder, and the commands that run in it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::{User, geteuid};
use tempfile::TempDir;

use crate::{Host, HostBuilder, Ran, Run, processes, until};

/// Whom commands run as, also in a suite that runs as root.
pub const ACCOUNT: &str = "dago-test";

/// Dropping it ends every process that names its folder, and removes that.
pub struct Lab {
    folder: TempDir,
}

impl Default for Lab {
    fn default() -> Self {
        Self::new()
    }
}

impl Lab {
    pub fn new() -> Self {
        let lab = Self { folder: tempfile::Builder::new().prefix("lab").tempdir().unwrap() };
        lab.folder("");
        lab
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// [`Self::path`] as text.
    pub fn at(&self, name: &str) -> String {
        self.path(name).to_str().unwrap().to_owned()
    }

    /// Makes a folder of the account's that all may read.
    pub fn folder(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(&path).unwrap();
        for step in path.ancestors().take_while(|step| step.starts_with(self.folder.path())) {
            fs::set_permissions(step, fs::Permissions::from_mode(0o755)).unwrap();
            give_to_account(step);
        }
        path
    }

    /// Writes a file, at one stroke, and the folders on its way.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, new) = (self.path(name), self.path(&format!("{name}.new")));
        if !path.parent().unwrap().exists() {
            self.folder(name.rsplit_once('/').unwrap().0);
        }
        fs::write(&new, content).unwrap();
        give_to_account(&new);
        fs::rename(new, &path).unwrap();
        path
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    #[track_caller]
    pub fn read_json(&self, name: &str) -> serde_json::Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// `program` as the account, in the lab's folder, with `sender/` as its DAGO home.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_under(&[], program)
    }

    /// The same, started by `wrapper`, which keeps the suite's own rights.
    pub fn command_under(&self, wrapper: &[&str], program: impl AsRef<OsStr>) -> Command {
        let mut words: Vec<&OsStr> = wrapper.iter().map(OsStr::new).collect();
        if geteuid().is_root() {
            let setpriv = ["setpriv", "--reuid", ACCOUNT, "--regid", ACCOUNT, "--init-groups"];
            words.extend(setpriv.map(OsStr::new));
        }
        words.push(program.as_ref());
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(self.folder.path());
        command.env("DAGO_HOME", self.path("sender")).env("HOME", account().dir);
        command
    }

    /// A line for bash, outside any jail.
    #[track_caller]
    pub fn bash(&self, script: &str) -> Ran {
        self.command("bash").args(["-c", script]).run()
    }

    #[track_caller]
    pub fn dago(&self, arguments: &[&str]) -> Ran {
        self.command("dago").args(arguments).run()
    }

    /// `dago-run ARGUMENTS`, with its report.
    #[track_caller]
    pub fn dago_run(&self, arguments: &[&str]) -> Ran {
        let report = format!("report-{}.json", fastrand::u64(..));
        let mut ran = self.command("dago-run").args(["--report", &report]).args(arguments).run();
        if self.path(&report).exists() {
            ran.report = self.read_json(&report);
            fs::remove_file(self.path(&report)).unwrap();
        }
        ran
    }

    /// A line for bash, in a jail.
    #[track_caller]
    pub fn jail(&self, options: &[&str], script: &str) -> Ran {
        self.dago_run(&[options, &["--", "bash", "-c", script]].concat())
    }

    /// A Python program, in a jail.
    #[track_caller]
    pub fn python(&self, options: &[&str], program: &str) -> Ran {
        self.dago_run(&[options, &["--", "/usr/bin/python3", "-c", program]].concat())
    }

    /// Writes the agent `name`, as a folder and as `name.tar`. Returns the tar's bytes.
    pub fn agent(&self, name: &str, code: &str) -> Vec<u8> {
        self.write(&format!("{name}/agent.code"), code);
        let tar = format!("{name}.tar");
        self.command("tar").args(["-cf", &tar, "-C", name, "."]).run().ok();
        fs::read(self.path(&tar)).unwrap()
    }

    /// Starts a host whose default tier has the lines `tier`, and may `go` anywhere.
    pub fn host(&self, name: &str, tier: &str) -> Host<'_> {
        self.build_host(name).tier(tier).start()
    }

    pub fn build_host(&self, name: &str) -> HostBuilder<'_> {
        HostBuilder::new(self, name)
    }

    /// Stock ssh, scp or sftp with the key and settings of `who`, such as `sender`.
    pub fn client(&self, program: &str, who: &str) -> Command {
        let mut command = self.command(program);
        command.arg("-F").arg(self.path(who).join("ssh_config"));
        command
    }

    /// Gives `who` a key and an `ssh_config` that knows every host. Returns the public key.
    pub fn identity(&self, who: &str) -> String {
        let key = format!("{who}/key");
        if !self.path(&key).exists() {
            let (path, hosts, known) = (self.at(&key), self.at("hosts/*.ssh"), self.at("known"));
            let settings = format!(
                "Include {hosts}\nHost *\nIdentityFile {path}\nIdentitiesOnly yes\nBatchMode yes\n\
                 UserKnownHostsFile {known}\nKexAlgorithms curve25519-sha256\n"
            );
            self.write(&format!("{who}/ssh_config"), settings);
            self.new_key(&key);
        }
        self.read(&format!("{key}.pub"))
    }

    /// Lets `who` log in at every host. Returns the table of host.toml that lists the key, with `lines`.
    pub fn person(&self, who: &str, lines: &str) -> String {
        let key = self.identity(who);
        self.write(
            "authorized",
            fs::read_to_string(self.path("authorized")).unwrap_or_default() + &key,
        );
        format!("[keys.{who}]\nkey = '{}'\n{lines}\n", key.trim())
    }

    pub fn fingerprint(&self, who: &str) -> String {
        self.bash(&format!("ssh-keygen -lf {who}/key.pub | cut -d' ' -f2")).line()
    }

    pub fn new_key(&self, name: &str) {
        self.command("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", name]).run().ok();
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let mark = self.at("");
        until("the lab's processes ended", || {
            let left = processes(&mark);
            left.iter().for_each(crate::Process::kill);
            left.is_empty()
        });
        if std::thread::panicking() {
            let show = "tail -n 5 hosts/*.log */spool/errors.log 2>/dev/null";
            eprintln!("{}", self.bash(show).stdout);
        }
    }
}

/// The entry of [`ACCOUNT`].
pub fn account() -> User {
    User::from_name(ACCOUNT).unwrap().expect("run the suites with tests/run")
}

fn give_to_account(path: &Path) {
    let User { uid, gid, .. } = account();
    chown(path, Some(uid.as_raw()), Some(gid.as_raw())).unwrap();
}
