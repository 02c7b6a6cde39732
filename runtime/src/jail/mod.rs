//! The jail, seen from outside. It knows nothing of agents or SSH.
//!
//! This side runs as the account. It must not open a path that the jail's program chose, and must
//! not believe what PID 1 says about limits.

mod attach;
mod cgroup;
mod delegation;
pub mod diagnosis;
mod etc;
mod ids;
mod init;
mod landlock;
mod lease;
pub mod live;
mod logout;
mod machine;
mod meter;
mod mounts;
pub mod net;
mod obstacles;
mod privileges;
mod seccomp;
mod shares;
mod shim;
mod sizes;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use dago_wire::control::{Channel, Notice, Order};
use nix::sched::CloneFlags;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub use attach::MAX_ATTACHABLE;
pub use ids::UidRange;
pub use landlock::has_landlock;
pub use lease::NoFreeUid;
pub use machine::{Entrance, Machine, Protection};
pub use meter::Usage;
pub use seccomp::{Call, Calls, Filter, Heard, Profile};
pub use shares::Share;

use self::attach::Shelf;
use self::cgroup::Cgroup;
use self::lease::Lease;
use self::meter::{Census, Meter};
use self::net::{Port, Relay};
use crate::image::{Image, Name};
pub use crate::sys::Held;
use crate::sys::{self, TaskClock};
use crate::units::{Cores, Size};

/// The UID and GID that the program sees.
const INSIDE_ID: u32 = 1000;

/// The jail's PID 1 got a SIGKILL, which its program can't send.
#[derive(Debug)]
pub struct Killed;

impl std::error::Error for Killed {}

impl std::fmt::Display for Killed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("the jail's PID 1 was killed, by hand or for want of memory")
    }
}

/// Everything about a jail, decided and checked beforehand.
#[derive(Debug, Clone)]
pub struct Spec {
    pub hostname: String,
    pub memory: Size,
    pub cpu: Cores,
    pub pids: u32,
    pub storage: Size,
    pub open_files: u32,
    pub ports: Vec<Port>,
    /// Their sources exist, and are canonical.
    pub shares: Vec<Share>,
    /// Shares that are absent until [`Jail::attach`].
    pub attachable: Vec<Share>,
    pub keep_groups: bool,
    /// `None` shows the host's own programs.
    pub image: Option<Arc<Image>>,
    /// The profile of the last of `filters`.
    pub seccomp: Profile,
    /// Loaded in this order. A call must pass them all.
    pub filters: Vec<Filter>,
    /// Calls that wait until the supervisor has answered.
    pub watched: Vec<Call>,
}

impl Spec {
    pub fn image_name(&self) -> Name {
        self.image.as_ref().map_or_else(Name::host, |image| image.name.clone())
    }

    /// The number of CPUs that programs should size themselves for.
    pub fn cpu_count(&self) -> u32 {
        let usable = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
        (self.cpu.0.ceil() as u32).min(usable).max(1)
    }
}

/// What PID 1 is to start.
pub struct Program<'a> {
    /// Empty for an agent.
    pub command: &'a [String],
    pub environment: Vec<String>,
    /// Whether standard error is to be the same pipe as standard output, which keeps their order.
    pub one_output: bool,
}

/// The outer ends of the program's standard streams. None blocks.
pub struct Pipes {
    pub stdin: File,
    pub stdout: File,
    pub stderr: File,
}

/// A standing jail. Dropping it ends every process inside, then frees its cgroup, then its UID.
pub struct Jail {
    init: sys::Child,
    pub channel: Channel,
    pub relay: Relay,
    /// `None` where the machine gives no seccomp listener.
    pub calls: Option<Calls>,
    shelf: Shelf,
    meter: Meter,
    cgroup: Option<Cgroup>,
    lease: Lease,
}

impl Jail {
    pub fn build(spec: &Spec, machine: &Machine, program: &Program) -> Result<(Self, Pipes)> {
        Self::assemble(spec, machine, program).map_err(obstacles::explain)
    }

    fn assemble(spec: &Spec, machine: &Machine, program: &Program) -> Result<(Self, Pipes)> {
        // The relay and the shares may need many descriptors.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        sys::signals::keep_children();

        let lease = machine.ids.lease()?;
        let cgroup =
            machine.cgroup.as_deref().map(|parent| Cgroup::create(parent, spec)).transpose()?;
        let (channel, inner) = Channel::pair()?;
        // PID 1 makes the other namespaces itself, while its ID maps are written.
        let namespaces = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWPID;
        let folder = cgroup.as_ref().map(Cgroup::as_fd);
        let init = sys::clone(namespaces, folder, channel.as_fd(), || {
            init::run(spec, machine, program, &inner);
        })
        .context("can't make namespaces")?;
        drop(inner);

        // The lease names PID 1 before PID 1 can have the UID.
        lease.record(init.pid())?;
        let explain = |error: anyhow::Error| if init.was_killed() { Killed.into() } else { error };
        let mapping = machine.ids.start_mapping(init.pid(), &lease).map_err(explain)?;
        let clock = cgroup.is_none().then(|| TaskClock::attach(init.pid()).ok()).flatten();
        mapping.wait().map_err(explain)?;
        // If PID 1 has failed already, its notice says why.
        let _ = channel.send(&Order::Build, &[]);

        let mut files = match channel.receive()? {
            Some((Notice::Built, files)) => files.into_iter(),
            Some((Notice::Failed(why), _)) => bail!("can't build the jail: {why}"),
            _ if init.was_killed() => bail!(Killed),
            _ if matches!(spec.seccomp, Profile::File(_)) => bail!(
                "the jail's first process died; does {} allow what docs/seccomp.md says it needs?",
                spec.seccomp
            ),
            _ => bail!("the jail's first process died"),
        };
        let mut next = || files.next().context("the jail sent too few descriptors");
        let mut pipe = || -> Result<File> {
            let end: OwnedFd = next()?;
            rustix::io::ioctl_fionbio(&end, true)?;
            Ok(end.into())
        };
        let pipes = Pipes { stdin: pipe()?, stdout: pipe()?, stderr: pipe()? };
        let meter = Meter::new(spec, Census::new(next()?, clock), next()?);
        let shelf = Shelf::new(spec.attachable.len(), &mut next)?;
        let relay = Relay::new(&spec.ports, &mut files)?;
        let calls =
            files.next().map(|listener| Calls::new(listener, spec, init.pid().as_raw_pid()));
        Ok((Self { init, channel, relay, calls, shelf, meter, cgroup, lease }, pipes))
    }

    /// The program's UID, as the host sees it.
    pub fn uid(&self) -> u32 {
        self.lease.uid
    }

    /// Tells PID 1 to unpack `archive` and start the program.
    pub fn start(&self, order: &Order, archive: &File, mailbox: &File) -> Result<()> {
        let procs = self.cgroup.as_ref().map(Cgroup::entrance).transpose()?;
        let files: Vec<_> = [archive, mailbox].into_iter().chain(&procs).map(File::as_fd).collect();
        self.channel
            .send(order, &files)
            .map_err(|error| if self.was_killed() { Killed.into() } else { error })
    }

    /// Whether something outside has killed PID 1. Ask only after a failure, since it may wait.
    pub fn was_killed(&self) -> bool {
        self.init.was_killed()
    }

    /// The memory and the storage that are free, as of the last [`Self::measure`].
    pub fn room(&self) -> Result<(u64, u64)> {
        self.meter.room(self.cgroup.as_ref())
    }

    /// Makes one of [`Spec::attachable`] appear.
    pub fn attach(&mut self, index: usize) -> Result<()> {
        self.shelf.attach(index)
    }

    /// What the jail has used so far.
    pub fn measure(&mut self) -> Result<&Usage> {
        self.meter.measure(self.cgroup.as_ref())
    }

    /// How long the next [`Self::measure`] can wait.
    pub fn next_measure(&self) -> Duration {
        self.meter.interval(self.cgroup.is_some())
    }

    /// Freezes or thaws all but PID 1. Returns false if there is no cgroup to do it with.
    pub fn freeze(&self, frozen: bool) -> Result<bool> {
        self.cgroup
            .as_ref()
            .map(|cgroup| cgroup.freeze(frozen))
            .transpose()
            .map(|done| done.is_some())
    }

    /// Ends every process now, PID 1 too.
    pub fn kill(&mut self) {
        self.init.end();
    }

    /// Ends every process, and returns all that they used.
    pub fn end(mut self) -> Usage {
        let reaped = *self.init.end();
        self.meter.close(self.cgroup.as_ref(), &reaped)
    }
}
