//! Whether a host's settings make sense, and its peers take its agents.

use std::path::Path;

use anyhow::{Result, ensure};
use dago_jail::Machine;
use dago_jail::diagnosis::Cause;
use dago_rules::Terms;
use dago_transport::Destination;
use rustix::fs::Access;

use super::findings::Findings;
use super::trial::Trials;
use crate::{Home, Host};

/// With no `peers`, all that are known are asked.
pub fn examine(home: &Home, peers: Vec<Destination>) -> Findings {
    let mut findings = Findings::default();
    match load(home, &mut findings) {
        Some(host) if host.config.exists => {
            let plans = settings(&host, &mut findings);
            super::peers::examine(&host, &plans, peers, &mut findings);
        }
        Some(_) => {
            let what = format!("there is no {}", home.host_toml().display());
            let fix = "run `dago host init`, or pass --home";
            findings.on("config").fail(Cause::Unclassified.told(what, fix));
        }
        None => {}
    }
    findings
}

/// `None` if `host.toml` is wrong.
pub(super) fn load(home: &Home, findings: &mut Findings) -> Option<Host> {
    let host = Host::load(home.clone()).map_err(|why| findings.on("config").fail(why)).ok()?;
    if host.config.exists {
        findings.on("config").pass(format!("{} is valid", home.host_toml().display()));
    }
    if let Some(drain) = super::drain_notice(home) {
        findings.on("admissions").warn(Cause::Draining.told(drain, "run `dago host undrain`"));
    }
    Some(host)
}

/// Looks for all that `host.toml` names. Returns the plans of the tiers that are sound.
fn settings(host: &Host, findings: &mut Findings) -> Vec<Terms> {
    let config = &host.config;
    let machine = Machine::probe(config.uids, false).or_else(|wrong| {
        findings.on("config").fail(wrong);
        Machine::probe(None, false)
    });
    let plans =
        machine.map(|machine| super::tiers::examine(host, &Trials::new(host, &machine), findings));
    let plans = plans.map_err(|why| findings.on("jail").fail(why)).unwrap_or_default();
    for (name, service) in &config.service {
        let program = Path::new(&service.command[0]);
        findings.on("service").of(name).judge(runnable(program, "mend its `command`"));
    }
    if plans.iter().any(Terms::may_mail) {
        let fix = "install a mail system, or set `sendmail`";
        findings.on("mail").judge(runnable(&config.sendmail, fix));
    }
    plans
}

fn runnable(program: &Path, fix: &str) -> Result<String> {
    let shown = program.display();
    ensure!(
        !program.is_absolute()
            || program.is_file() && rustix::fs::access(program, Access::EXEC_OK).is_ok(),
        "{shown} is not a program that the account may run; {fix}"
    );
    Ok(format!("runs {shown}"))
}
