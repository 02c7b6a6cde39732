//! The way from sshd to `dago-run`: sshd's settings as sshd itself reads them, and the login shell.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use dago_jail::diagnosis::{Cause, Diagnosis, quoted};
use dago_jail::{Route, live};
use nix::unistd::geteuid;
use wildmatch::WildMatch;

use super::findings::Findings;
use super::shell;
use crate::Host;
use crate::setup::sshd::{self, Effective};

const SYSTEMS: &str = "/etc/ssh/sshd_config";

/// Checks each sshd that leads to DAGO, and returns those that agents can come through now.
pub fn examine(host: &Host, given: Option<&Path>, findings: &mut Findings) -> Vec<Route> {
    let Some(account) = dago_common::lookup::account() else { return Vec::new() };
    let own = host.home.sshd_config();
    let files = match given {
        Some(file) => vec![std::path::absolute(file).unwrap_or(file.into())],
        None => [own.clone(), SYSTEMS.into()].into_iter().filter(|file| file.exists()).collect(),
    };
    let mut routes = Vec::new();
    for file in files {
        // The account may well have an ordinary login there.
        let is_optional = given.is_none() && file != own;
        match Sshd::read(&file, &account.name) {
            Ok(sshd) if is_optional && !sshd.settings.forces_dago() => {}
            Ok(sshd) => {
                sshd.examine(host, findings);
                let by_root = (file != own).then_some(Route::Login);
                routes.extend(listener(&file).map(Route::Listener).or(by_root));
            }
            Err(_) if is_optional && !(host.config.exists && routes.is_empty()) => {}
            Err(why) if is_optional => findings.on("sshd").of(SYSTEMS).warn(
                Cause::NotChecked.told(format!("{why:#}"), "let the account read those settings"),
            ),
            Err(why) => findings.on("sshd").of(file.display()).fail(why),
        }
    }
    if routes.is_empty() && host.config.exists {
        findings.on("sshd").warn(Cause::NoSshd.told(
            "none is running that leads to DAGO",
            match own.exists() {
                true => "start the host's unit or `dago host serve`, which says why if it can't",
                false => "run `dago host init`, or name its settings with --sshd-config",
            },
        ));
    }
    if host.config.exists || !routes.is_empty() {
        findings.on("shell").judge(shell::examine(&account.shell, &account.name, &account.dir));
    }
    routes
}

/// The account's own sshd that was started with `file`.
fn listener(file: &Path) -> Option<u32> {
    let identity = |path: &Path| path.canonicalize().ok();
    live::pids().find(|&pid| {
        if live::read(pid, "comm") != "sshd\n" {
            return false;
        }
        // sshd joins its arguments with spaces, and adds a note on its state.
        let title = live::read(pid, "cmdline").replace('\0', " ");
        let rest = title.split_once(" -f ").map_or("", |(_, rest)| rest);
        let folder = PathBuf::from(format!("/proc/{pid}/cwd"));
        let mut names = rest.match_indices(' ').map(|(end, _)| folder.join(&rest[..end]));
        live::field(&live::read(pid, "status"), "Uid:") == Some(geteuid().as_raw().into())
            && names.any(|name| identity(&name) == identity(file))
    })
}

/// What `sshd -T` says that a login of the account gets.
struct Sshd<'a> {
    file: &'a Path,
    account: &'a str,
    settings: Effective,
}

impl<'a> Sshd<'a> {
    fn read(file: &'a Path, account: &'a str) -> Result<Self> {
        sshd::program().map_err(|why| Cause::NoSshd.unless_known(why))?;
        let settings = Effective::for_login(file, account);
        let settings = settings.map_err(|why| Cause::SshdSettings.told(format!("{why:#}"), ""))?;
        Ok(Self { file, account, settings })
    }

    fn get(&self, keyword: &str) -> &str {
        self.settings.get(keyword).unwrap_or_default()
    }

    /// The line goes first, since sshd takes the first value that it meets.
    fn to_set(&self, lines: &str) -> String {
        let place = match self.file == Path::new(SYSTEMS) {
            true => format!("first under `Match User {}` in sshd's settings", self.account),
            false => format!("at the top of {}", self.file.display()),
        };
        format!("put {lines} {place}, and restart sshd")
    }

    fn forwarding(&self) -> Option<Diagnosis> {
        let kinds = [
            "AllowTcpForwarding",
            "AllowStreamLocalForwarding",
            "AllowAgentForwarding",
            "X11Forwarding",
        ];
        let is_on = |kind: &&str| self.get(kind) != "no";
        let open = kinds.into_iter().find(is_on).filter(|_| self.get("DisableForwarding") != "yes");
        let (kind, line) = match open {
            Some(kind) => (kind, "`DisableForwarding yes`"),
            // Not every version counts this as forwarding.
            None => (Some("PermitTunnel").filter(is_on)?, "`PermitTunnel no`"),
        };
        let what =
            format!("it still allows forwarding ({kind}), which leads senders past the jail");
        Some(Cause::SshdForwards.told(what, self.to_set(line)))
    }

    /// The setting that keeps the account from logging in, if one does.
    fn shuts_out(&self) -> Option<Diagnosis> {
        let groups = Command::new("id").arg("-Gn").output().ok()?.stdout;
        let groups = String::from_utf8_lossy(&groups);
        let groups: Vec<_> = groups.split_whitespace().collect();
        for (kind, names) in [("Users", &[self.account][..]), ("Groups", &groups)] {
            let (allow, deny) = (format!("Allow{kind}"), format!("Deny{kind}"));
            let fits =
                |pattern: &str| names.iter().any(|name| WildMatch::new(pattern).matches(name));
            // `user@address` lets some senders in, and shuts only some out.
            let lets_in = |pattern: &str| fits(pattern.split('@').next().unwrap_or_default());
            let fix = if self.settings.all(&deny).any(fits) {
                format!("take it out of `{deny}`")
            } else if self.settings.get(&allow).is_some() && !self.settings.all(&allow).any(lets_in)
            {
                format!("add {} to `{allow}`", names.first()?)
            } else {
                continue;
            };
            let what = format!("it does not let {} log in", self.account);
            return Some(Cause::SshdSettings.told(what, fix + ", and restart sshd"));
        }
        None
    }

    fn examine(&self, host: &Host, findings: &mut Findings) {
        let lacks = |is_set: bool, what: &str, line: &str| {
            (!is_set).then(|| Cause::SshdSettings.told(what, self.to_set(&format!("`{line}`"))))
        };
        let program = std::env::current_exe().unwrap_or_default().with_file_name("dago-run");
        let is_own = self.file == host.home.sshd_config();
        if is_own && let Err(why) = self.settings.check_as_own(&host.home) {
            let why = Cause::SshdSettings.unless_known(why);
            return findings.on("sshd").of(self.file.display()).fail(why);
        }
        let failures = [
            self.forwarding(),
            self.shuts_out(),
            self.settings.lost_program().map(|lost| {
                let fix = format!("make `ForceCommand` run {}, and restart sshd", quoted(&program));
                Cause::SshdSettings.told(format!("it runs {}, which is gone", lost.display()), fix)
            }),
            lacks(
                self.settings.forces_dago(),
                "it gives senders a shell, and not DAGO",
                &format!("ForceCommand exec {}", quoted(&program)),
            ),
            lacks(
                self.get("ExposeAuthInfo") == "yes",
                "it does not tell DAGO whose key logged in",
                "ExposeAuthInfo yes",
            ),
        ];
        let warnings = [
            lacks(self.get("PermitTTY") == "no", "it gives senders a terminal", "PermitTTY no"),
            lacks(self.get("PermitUserRC") == "no", "it runs ~/.ssh/rc", "PermitUserRC no"),
            (!self.settings.all("Subsystem").any(|one| one.starts_with("sftp "))).then(|| {
                let fix = "put `Subsystem sftp dago-sftp` before any `Match`, and restart sshd";
                Cause::SshdSettings.told("scp and SFTP can't reach DAGO", fix)
            }),
            self.settings.other_home(&host.home).map(|home| {
                let fix = format!("to examine that, run `dago doctor --home {}`", quoted(&home));
                Cause::NotChecked.told(format!("it serves another home, {}", home.display()), fix)
            }),
        ];
        let file = self.file.display();
        if failures.iter().all(Option::is_none) {
            findings.on("sshd").of(&file).pass("it runs only dago-run, and forwards nothing");
        }
        failures.into_iter().flatten().for_each(|why| findings.on("sshd").of(&file).fail(why));
        warnings.into_iter().flatten().for_each(|why| findings.on("sshd").of(&file).warn(why));
    }
}
