//! Builds jails, and says of each protection whether it is in force.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use dago_common::grants::Protection;
use dago_jail::diagnosis::{Cause, Diagnosis};
use dago_jail::{Machine, Route, live};
use dago_rules::Tier;

use super::findings::{Findings, State};
use super::trial::{Trial, Trials};
use super::{check, login};
use crate::{Home, Host};

const NAMESPACES: [&str; 7] = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"];

/// `sshd_config` has the settings of the sshd that agents come through, if those are in no usual place.
pub fn examine(home: Home, sshd_config: Option<&Path>) -> Result<Findings> {
    let mut findings = Findings::default();
    let host = check::load(&home, &mut findings);
    if host.as_ref().is_some_and(|host| !host.config.exists) {
        let file = home.host_toml();
        let words =
            format!("there is no {}; to examine a host, run this as its account", file.display());
        findings.on("config").pass(words);
    }
    let host = host.unwrap_or_else(|| Host::unconfigured(home));
    super::storage::examine(&host, &mut findings);
    let machine = Machine::probe(host.config.uids, true).or_else(|wrong| {
        findings.on("config").fail(wrong);
        Machine::probe(None, true)
    })?;
    let routes = login::examine(&host, sshd_config, &mut findings);
    let trials = Trials::new(&host, &machine);

    let script =
        format!("cat /proc/self/status; cd /proc/self/ns; readlink {}", NAMESPACES.join(" "));
    let trial = trials.run(&Tier::default(), &["sh", "-c", &script]).and_then(Trial::succeeded);
    let trial = trial.map_err(|why| findings.on("jail").fail(why)).ok();
    if let Some(trial) = &trial {
        findings.on("jail").pass("one was built, and a program ran in it");
        isolation(&trial.stdout, &mut findings);
        network(&trials, &mut findings);
    }
    let uid = trial.as_ref().and_then(|trial| trial.report.uid);
    for protection in [
        Protection::Subuid,
        Protection::Cgroup,
        Protection::Cpu,
        Protection::Proc,
        Protection::Linger,
    ] {
        waivable(protection, &host, &machine, &routes, uid, &mut findings);
    }
    if trial.is_some() {
        super::tiers::examine(&host, &trials, &mut findings);
    }
    Ok(findings)
}

/// `seen` is what a program in the jail read about itself.
fn isolation(seen: &str, findings: &mut Findings) {
    findings.on("namespaces").judge(namespaces(seen));
    findings.on("privileges").judge(privileges(seen));
    findings.on("seccomp").judge(seccomp(seen));
    match dago_jail::has_landlock() {
        true if dago_jail::has_signal_scope() => findings.on("landlock").pass("writing is confined to the jail's own storage"),
        true => findings.on("landlock").pass(
            "writing is confined to the jail's own storage; its scope for signals, which Linux 6.12 has, is left to the PID namespace",
        ),
        false => findings.on("landlock").warn(Cause::NoLandlock.told(
            "not in force, so the mounts have no second wall behind them",
            "boot Linux 5.19 or later, with landlock among those in lsm= on its command line",
        )),
    }
}

fn namespaces(seen: &str) -> Result<String> {
    for kind in NAMESPACES {
        let ours = fs::read_link(format!("/proc/self/ns/{kind}"))?;
        let its = seen.lines().find(|line| line.starts_with(&format!("{kind}:[")));
        ensure!(
            its.is_some_and(|its| ours != Path::new(its)),
            "the {kind} namespace is the host's"
        );
    }
    Ok(format!("its own: {}", NAMESPACES.join(", ")))
}

fn privileges(seen: &str) -> Result<&'static str> {
    let has = |key, value| live::field(seen, key) == Some(value);
    ensure!(
        has("CapPrm:", 0) && has("CapBnd:", 0) && has("NoNewPrivs:", 1),
        "the program has capabilities, or could gain some"
    );
    Ok("no capabilities, and no way to gain any")
}

fn seccomp(seen: &str) -> Result<&'static str> {
    let filters = |status: &str| live::field(status, "Seccomp_filters:");
    let ours = filters(&fs::read_to_string("/proc/self/status")?);
    ensure!(filters(seen) > ours, "the program has no filter of DAGO's");
    Ok("system calls are filtered")
}

/// A jail with no ports needs none of this, so the tiers say whether a lack is a failure.
fn network(trials: &Trials, findings: &mut Findings) {
    let with_port = || {
        let granted = Tier { ports: vec!["4444".parse()?], ..Tier::default() };
        trials.run(&granted, &["true"])?.succeeded()
    };
    match with_port() {
        Ok(_) => findings.on("network").pass("a jail that is allowed a port gets its veth"),
        Err(why) => findings.on("network").warn(Cause::Unclassified.told(
            format!("no port can be allowed: {why:#}"),
            "as root, run `modprobe veth`; the kernel also needs CONFIG_IP_MULTIPLE_TABLES",
        )),
    }
}

/// `uid` is that of the jail that was built, if one was.
fn waivable(
    protection: Protection,
    host: &Host,
    machine: &Machine,
    routes: &[Route],
    uid: Option<u32>,
    findings: &mut Findings,
) {
    let lack = match routes {
        [] => machine.lack(protection, None),
        _ => routes.iter().find_map(|&one| machine.lack(protection, Some(one))),
    };
    // The line on the cgroup has said all.
    if protection.is_part_of_cgroup() && lack.is_none() {
        return;
    }
    let check = findings.on(protection);
    let Some(why) = lack else {
        let is_ours = machine.lack(protection, None).is_none();
        return check.pass(match (protection, uid) {
            (Protection::Subuid, Some(uid)) => format!("each agent has its own UID, such as {uid}"),
            (Protection::Subuid, None) => "the account has UIDs for its agents".into(),
            (Protection::Cgroup, Some(_)) if is_ours => "its limits were set, and read back".into(),
            (Protection::Proc, _) => "each jail has a /proc of its own".into(),
            (Protection::Cgroup | Protection::Cpu | Protection::Memory, _) => {
                "one is delegated to the host".into()
            }
            (Protection::Linger, _) => "agents outlive a logout".into(),
            (Protection::Landlock, _) => "a jail that observes can't write to FIFOs".into(),
        });
    };
    if protection.is_among(&host.config.waive) {
        let what = format!("{}, so {}", why.what, protection.loss());
        check.note(
            State::Waived,
            if protection == Protection::Linger { why } else { Diagnosis { what, ..why } },
        );
    } else if why.cause == Cause::NoDelegation
        && routes.is_empty()
        && host.home.sshd_config().exists()
    {
        let what = "a login has none, and the host's unit is not running to be looked at";
        check.warn(Cause::NotChecked.told(what, "start the unit, and run this again"));
    } else {
        check.fail(why);
    }
}
