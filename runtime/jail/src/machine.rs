//! What this machine can give a jail, and what it lacks.

use std::path::PathBuf;

use anyhow::Result;
use dago_common::grants::Protection;

use crate::diagnosis::{self, Cause, Diagnosis};
use crate::ids::{self, Ids};
use crate::subordinate::UidRange;
use crate::{Spec, delegation, job, landlock, live, logout, obstacles};

/// A protection that is not in force.
#[derive(Debug, Clone)]
pub struct Missing {
    pub protection: Protection,
    pub why: Diagnosis,
}

/// A way by which agents come, other than through the calling process.
#[derive(Clone, Copy)]
pub enum Route {
    /// The account's own sshd, which has this PID.
    Listener(u32),
    /// Logins through the system's sshd.
    Login,
}

pub struct Machine {
    pub(super) ids: Ids,
    /// The cgroup under which jails get theirs.
    pub cgroup: Option<PathBuf>,
    /// The account's copy of the shim.
    pub(super) shim: Option<PathBuf>,
    pub missing: Vec<Missing>,
    /// The limits that the cgroup of a Slurm job holds, where the jail has none of its own.
    pub held_by_job: Vec<Protection>,
}

impl Machine {
    /// Finds the best that there is. This may move the calling process to another cgroup.
    /// `unattended` says that jails must outlive the caller's login.
    pub fn probe(uids: Option<UidRange>, unattended: bool) -> Result<Self> {
        let mut missing = Vec::new();
        let mut lack = |protection, why| missing.push(Missing { protection, why });
        let cgroup = delegation::find()
            .map_err(|why| lack(Protection::Cgroup, Cause::NoDelegation.unless_known(why)))
            .ok();
        if let Some(Err(why)) = cgroup.as_deref().map(delegation::require_cpu) {
            lack(Protection::Cpu, why.into());
        }
        obstacles::masked_proc().into_iter().for_each(|why| lack(Protection::Proc, why));
        if unattended
            && let Some(why) = delegation::cgroup_of("self").ok().and_then(|own| logout::ends(&own))
        {
            lack(Protection::Linger, why);
        }
        let ids = ids::find(uids)?.unwrap_or_else(|why| {
            lack(Protection::Subuid, why);
            Ids::Own
        });
        Ok(Self { ids, cgroup, shim: super::shim::keep(), missing, held_by_job: Vec::new() })
    }

    /// As it serves the jail of `spec`.
    pub fn for_jail(mut self, spec: &Spec) -> Self {
        if spec.has_accounts_rights() && !nix::unistd::geteuid().is_root() {
            self.ids = Ids::Own;
            self.missing.retain(|one| one.protection != Protection::Subuid);
        }
        if let Some(index) =
            self.missing.iter().position(|one| one.protection == Protection::Cgroup)
        {
            self.held_by_job = job::holds(spec);
            match self.held_by_job[..] {
                [] => {}
                [Protection::Memory] => self.missing[index].protection = Protection::Cpu,
                [_] => self.missing[index].protection = Protection::Memory,
                _ => drop(self.missing.remove(index)),
            }
        }
        if spec.observation.is_some() && !landlock::guards_fifos() {
            self.missing
                .push(Missing { protection: Protection::Landlock, why: diagnosis::no_landlock() });
        }
        self
    }

    pub(super) fn has_own_proc(&self) -> bool {
        self.missing.iter().all(|one| one.protection != Protection::Proc)
    }

    /// Why an agent that came by `route` would lack `protection`. It starts in sshd's cgroup and
    /// under sshd's restrictions, not ours.
    pub fn lack(&self, protection: Protection, route: Option<Route>) -> Option<Diagnosis> {
        let own = self.missing.iter().find(|one| one.protection == protection);
        let own = own.map(|one| one.why.clone());
        let pid = match route {
            Some(Route::Listener(pid)) => pid,
            Some(Route::Login) if protection == Protection::Linger => return self.login_ends(),
            _ => return own,
        };
        let cgroup = delegation::cgroup_of(pid).unwrap_or_default();
        match (protection, delegation::predict(&cgroup)) {
            (Protection::Cgroup, Some(predicted)) => predicted.err().map(Diagnosis::from),
            (Protection::Cpu, Some(top)) => {
                delegation::require_cpu(top.ok()?).err().map(Diagnosis::from)
            }
            (Protection::Cgroup | Protection::Cpu, None)
            | (Protection::Landlock | Protection::Memory | Protection::Proc, _) => own,
            (Protection::Linger, None) if self.cgroup.is_some() => self.login_ends(),
            (Protection::Linger, _) => logout::ends(&cgroup),
            (Protection::Subuid, _) => own.or_else(|| {
                let is_set = live::field(&live::read(pid, "status"), "NoNewPrivs:") == Some(1);
                (is_set && !nix::unistd::geteuid().is_root()).then(diagnosis::no_new_privs)
            }),
        }
    }

    /// Why the jails of a login end with it, if they do. They stay in its scope unless the
    /// account's systemd takes them, and the system's own takes root's.
    fn login_ends(&self) -> Option<Diagnosis> {
        let has_manager = delegation::require_v2().is_ok() && !nix::unistd::geteuid().is_root();
        delegation::has_systemd().then_some(())?;
        let of_manager = has_manager.then(logout::ends_the_manager).flatten();
        of_manager.or_else(|| self.cgroup.is_none().then(logout::ends_a_session).flatten())
    }
}
