//! The jail, seen from outside: [`Jail::build`] it once, then [`Jail::spawn`] any number of programs.
//!
//! This side runs as the account. It must not wait for PID 1 once the jail stands, open a path that
//! a program in the jail chose, or believe what PID 1 says about limits. It knows nothing of agents,
//! archives or SSH.

mod anew;
mod attach;
mod cgroup;
mod commands;
mod delegation;
pub mod diagnosis;
mod etc;
mod host_image;
mod ids;
mod init;
mod job;
mod landlock;
mod lease;
pub mod live;
mod logout;
mod machine;
mod meter;
mod mount_table;
mod mounts;
pub mod net;
mod observation;
mod obstacles;
mod privileges;
mod processes;
mod rlimits;
pub mod scratch;
mod seccomp;
mod shares;
mod shim;
mod sizes;
mod storage;
mod subordinate;
mod systemd;
mod terminal;

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dago_common::disk::in_memory;
use dago_common::grants::Profile;
use dago_common::units::{Cores, Size};
use dago_sys::TaskClock;
use dago_wire::control::{Channel, Notice, Order, Rlimit};
use nix::sched::CloneFlags;
use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;

use self::cgroup::Cgroup;
use self::commands::Groups;
use self::lease::Lease;
use self::meter::Meter;
use self::net::{Relay, Secrets};
use self::observation::{Facts, Statuses};
use self::processes::{AmongOurs, Processes};
use self::scratch::{Changes, Scratch};

pub use attach::{Attachments, MAX_ATTACHABLE};
pub use cgroup::remove_cgroup_of;
pub use commands::Sweep;
pub use dago_wire::control::{Exec, ExecId, Exit};
pub use job::JOB_OVERHEAD;
pub use landlock::{has_landlock, has_signal_scope};
pub use lease::NoFreeUid;
pub use machine::{Machine, Missing, Route};
pub use meter::Usage;
pub use net::{MAX_PORTS, Reach};
pub use observation::Observation;
pub use rlimits::{inherited_limits, lift_own_limits};
pub use seccomp::{Call, Calls, Denial, Filter, HeldCall, filter_of};
pub use shares::OpenShare;
pub use subordinate::UidRange;
pub use terminal::Terminal;

/// The UID and GID that a program sees, unless it is root.
const AGENT_ID: u32 = 1000;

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
    /// `None` gives the usual size, which a program may raise.
    pub stack: Option<Size>,
    pub reach: Reach,
    pub shares: Vec<OpenShare>,
    /// Shares that are absent until [`Attachments::attach`].
    pub attachable: Vec<OpenShare>,
    pub keep_groups: bool,
    /// Those of an image, the lowest first. With none, the host's own programs show.
    pub layers: Vec<Layer>,
    /// What the home starts with, the lowest first.
    pub home_layers: Vec<Layer>,
    /// Whether the program is UID 0, and may write over the image.
    pub is_root: bool,
    /// With it, the home, the temporary folders and a root's changes are on disk.
    pub disk: Option<Size>,
    /// The folder for those, and for copies of layers.
    pub scratch: PathBuf,
    /// The profile of the last of `filters`.
    pub seccomp: Profile,
    /// Loaded in this order. A call must pass them all.
    pub filters: Vec<Filter>,
    /// Calls that wait until the supervisor has answered.
    pub watched: Vec<Call>,
    /// Whether it runs many commands, each of which can be killed and counted apart.
    pub is_sandbox: bool,
    /// With it, the root is the machine's. Such a jail has no layers, no disk and no UID 0.
    pub observation: Option<Observation>,
}

/// A folder as overlayfs takes it, which never changes.
#[derive(Debug, Clone)]
pub struct Layer {
    /// In hexadecimal digits.
    pub id: String,
    pub path: PathBuf,
    /// About how much of a disk a copy takes.
    pub room: u64,
}

impl Spec {
    /// The UID and GID that the program sees.
    fn inside_id(&self) -> u32 {
        if self.is_root { 0 } else { AGENT_ID }
    }

    pub fn has_accounts_rights(&self) -> bool {
        self.observation.as_ref().is_some_and(|observation| observation.has_accounts_rights)
    }

    /// Where the program finds what is at `path` in a jail that does not observe.
    pub fn own(&self, path: &str) -> String {
        [if self.observation.is_some() { dago_wire::OBSERVING_ROOT } else { "" }, path].concat()
    }

    /// Those of which the jail needs a copy that its UID owns, since it writes over them.
    fn owned_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(|_| self.is_root).chain(&self.home_layers)
    }

    /// The number of CPUs that programs should size themselves for.
    pub fn cpu_count(&self) -> u32 {
        let usable = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
        (self.cpu.0.ceil() as u32).min(usable).max(1)
    }
}

/// The outer ends of the program's standard streams. None blocks.
pub struct Pipes {
    pub stdin: File,
    pub stdout: File,
    pub stderr: File,
}

impl Pipes {
    /// Takes what [`Notice::Spawned`] carries. Each pipe is opened anew: PID 1 may have kept the end
    /// that it sent, and could make that block.
    pub fn open(ends: Vec<OwnedFd>) -> Result<Self> {
        const PIPEFS: u32 = 0x5049_5045;
        let reopen = |index: usize, access: OFlags| -> Result<File> {
            let end = ends.get(index).context("the jail sent too few descriptors")?;
            ensure!(rustix::fs::fstatfs(end)?.f_type as u32 == PIPEFS, "the jail sent no pipe");
            let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
            Ok(rustix::fs::open(shares::by_descriptor(end), flags, Mode::empty())?.into())
        };
        let stdin = reopen(0, OFlags::WRONLY)?;
        Ok(Self { stdin, stdout: reopen(1, OFlags::RDONLY)?, stderr: reopen(2, OFlags::RDONLY)? })
    }
}

/// A standing jail. Dropping it ends every process inside, then frees its cgroup, its
/// files on disk and its UID.
pub struct Jail {
    init: dago_sys::Child,
    /// To PID 1. Sending never blocks; receive only when it is readable.
    pub channel: Channel,
    pub relay: Relay,
    /// `None` where the machine gives no seccomp listener.
    pub calls: Option<Calls>,
    pub attachments: Attachments,
    processes: Processes,
    meter: Meter,
    /// The jail's own /dev/pts.
    terminals: OwnedFd,
    statuses: Option<Statuses>,
    groups: Groups,
    command_limits: [(Rlimit, u64); 2],
    spawned: u64,
    cgroup: Option<Cgroup>,
    scratch: Scratch,
    lease: Lease,
}

impl Jail {
    /// The calling process must have one thread.
    pub fn build(spec: &Spec, machine: &Machine) -> Result<Self> {
        Self::assemble(spec, machine).map_err(obstacles::explain)
    }

    fn assemble(spec: &Spec, machine: &Machine) -> Result<Self> {
        obstacles::old_kernel().map_or(Ok(()), Err)?;
        lift_own_limits()?;
        rlimits::check(spec)?;
        dago_sys::signals::keep_children();

        let lease = machine.ids.lease(scratch::sweep(spec, &machine.ids))?;
        let mut scratch = Scratch::reserve(spec, &lease)?;
        let cgroup =
            machine.cgroup.as_deref().map(|parent| Cgroup::create(parent, spec)).transpose()?;
        let secrets =
            (!spec.reach.secret_ports.is_empty()).then(|| Secrets::start(&spec.reach.secrets));
        let (secrets, certificates) =
            secrets.transpose().context("can't prepare the secrets")?.unzip();
        // One that observes keeps their numbers, so that the machine's tables name them rightly.
        let (inside, outside) =
            (spec.observation.is_none().then(|| spec.inside_id()), (lease.uid, lease.gid));
        let facts = spec.observation.as_ref().map(|wanted| Facts::gather(wanted, lease.uid));
        let facts = facts.transpose().context("can't look at the machine")?;
        let prepared = init::Prepared {
            places: &scratch.places,
            certificates: certificates.as_deref(),
            facts: facts.as_ref(),
            ids: inside.map_or(outside, |id| (id, id)),
        };
        let (channel, inner) = Channel::pair()?;
        // PID 1 makes the other namespaces itself, while its ID maps are written.
        let namespaces = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWPID;
        let folder = cgroup.as_ref().map(Cgroup::as_fd);
        let init = dago_sys::clone(namespaces.bits(), folder, channel.as_fd(), || {
            init::run(spec, machine, prepared, &inner);
        })
        .context("can't make namespaces")?;
        drop(inner);

        // The lease names PID 1 before PID 1 can have the UID.
        lease.record(init.pid())?;
        let among_ours =
            (!machine.has_own_proc()).then(|| AmongOurs::of(init.pid())).transpose()?;
        let explain = |error: anyhow::Error| if init.was_killed() { Killed.into() } else { error };
        let mapping = machine.ids.start_mapping(init.pid(), inside, outside).map_err(explain)?;
        let clock = cgroup.is_none().then(|| TaskClock::attach(init.pid()).ok()).flatten();
        mapping.wait().map_err(explain)?;
        scratch.prepare(spec, init.pid()).map_err(explain)?;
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
        let (proc, storage) = (next()?, next()?);
        scratch.connect(&proc, &storage)?;
        let processes = Processes::new(proc, among_ours);
        let meter = Meter::new(spec, clock, storage);
        let terminals = next()?;
        let statuses =
            facts.map(|facts| next().map(|copies| facts.into_statuses(copies))).transpose()?;
        if let Some(cgroup) = cgroup.as_ref().filter(|_| spec.is_sandbox) {
            cgroup.divide(init.pid(), spec).context("can't give each command a cgroup")?;
        }
        let attachments = Attachments::new(spec.attachable.len(), &mut next)?;
        if spec.reach.has_resolver {
            // If PID 1 has failed, the next order finds that out.
            let _ = channel.send(&Order::Resolve, &[next()?.as_fd()]);
        }
        let relay = Relay::new(&spec.reach, secrets, &mut files)?;
        let calls =
            files.next().map(|listener| Calls::new(listener, spec, init.pid().as_raw_pid()));
        Ok(Self {
            init,
            channel,
            relay,
            calls,
            attachments,
            processes,
            meter,
            terminals,
            statuses,
            groups: Groups::default(),
            command_limits: rlimits::of_programs(spec, cgroup.is_some()),
            spawned: 0,
            cgroup,
            scratch,
            lease,
        })
    }

    /// The program's UID, as the host sees it.
    pub fn uid(&self) -> u32 {
        self.lease.uid
    }

    /// Has PID 1 start a program, and does not wait. The channel then brings [`Notice::Spawned`]
    /// with its [`Pipes`], and [`Notice::Exited`] when it has ended.
    pub fn spawn(&mut self, exec: &Exec) -> Result<ExecId> {
        let procs = self.cgroup.as_ref().map(Cgroup::procs).transpose()?;
        let id = self.next_id();
        self.order_spawn(id, exec, procs.as_ref().map(File::as_fd).as_slice()).map(|()| id)
    }

    fn next_id(&mut self) -> ExecId {
        self.spawned += 1;
        ExecId(self.spawned)
    }

    fn order_spawn(&self, id: ExecId, exec: &Exec, others: &[BorrowedFd]) -> Result<()> {
        // In a file, since arguments may be far longer than a message.
        let mut file = in_memory()?;
        file.write_all(&serde_json::to_vec(exec)?)?;
        self.channel.send(&Order::Spawn(id), &[&[file.as_fd()], others].concat())
    }

    /// Whether something outside has killed PID 1. Ask only after a failure, since it may wait.
    pub fn was_killed(&self) -> bool {
        self.init.was_killed()
    }

    /// The memory and the storage that are free, as of the last [`Self::measure`].
    pub fn room(&self) -> Result<(u64, u64)> {
        let (memory, storage) = self.meter.room(self.cgroup.as_ref())?;
        Ok((memory, self.scratch.disk.as_ref().map_or(storage, |disk| disk.room())))
    }

    /// What the jail has used so far.
    pub fn measure(&mut self) -> Result<&Usage> {
        self.meter.measure(self.cgroup.as_ref(), &self.processes)?;
        let awake = self.meter.awake;
        self.statuses.iter_mut().for_each(Statuses::refresh);
        self.meter.usage.disk =
            self.scratch.disk.as_mut().map_or(Ok(None), |disk| disk.measure(awake))?;
        Ok(&self.meter.usage)
    }

    /// A program has ended. Has the files on disk counted anew, if they may have passed the limit.
    pub fn settle_disk(&mut self) -> Result<()> {
        self.scratch.disk.iter_mut().try_for_each(|disk| disk.settle())
    }

    /// Whether [`Self::measure`] has taken in that count.
    pub fn is_disk_settled(&self) -> bool {
        self.scratch.disk.as_ref().is_none_or(|disk| disk.is_settled())
    }

    /// What reads the jail's changes for a snapshot. Only a sandbox has it, once.
    pub fn take_changes(&mut self) -> Option<Changes> {
        self.scratch.changes.take()
    }

    /// Counts a peak that [`Self::measure`] may have missed, where there is no cgroup.
    pub fn note_exit(&mut self, exit: &Exit) {
        if self.cgroup.is_none() {
            self.meter.note_exit(exit);
        }
    }

    /// A sandbox's command has failed. The next [`Self::measure`] counts it among the processes.
    pub fn note_failure(&mut self) {
        self.meter.has_command_ended = self.cgroup.is_none();
    }

    /// For a sandbox, which outlives them: [`Self::measure`] no longer tells of the limits that have
    /// been met so far.
    pub fn forget_limits(&mut self) {
        self.meter.forget_limits();
    }

    /// Whether the last [`Self::measure`] found no process but PID 1. With a cgroup it does not look.
    pub fn is_empty(&self) -> bool {
        self.meter.is_empty
    }

    /// How long the next [`Self::measure`] can wait.
    pub fn next_measure(&self) -> Duration {
        let interval = self.meter.interval(self.cgroup.is_some());
        self.scratch
            .disk
            .as_ref()
            .map_or(interval, |disk| interval.min(disk.interval(self.meter.awake)))
    }

    /// Whether [`Self::freeze`] is sure to succeed in the end, and to hold. Without a cgroup it only
    /// sends signals, and a parent inside `vfork` never shows as stopped.
    pub fn has_freezer(&self) -> bool {
        self.cgroup.is_some()
    }

    /// Tells all but PID 1 to stand still. Call it until it returns that they do.
    pub fn freeze(&self) -> Result<bool> {
        self.cgroup.as_ref().map_or_else(|| self.processes.stop(), Cgroup::freeze)
    }

    pub fn thaw(&self) -> Result<()> {
        self.cgroup
            .as_ref()
            .map_or_else(|| self.processes.signal(Signal::CONT).map(drop), Cgroup::thaw)
    }

    /// Kills all but PID 1, without its help. Call it until it returns that none is left.
    pub fn kill_programs(&self) -> Result<bool> {
        self.cgroup.iter().for_each(Cgroup::kill);
        self.processes.signal(Signal::KILL).map(|count| count == 0)
    }

    /// Whether PID 1 waits for something, or has been stopped, and so does not merely lack a CPU.
    pub fn is_init_idle(&self) -> bool {
        !matches!(self.processes.state(1), Some('R' | 'D'))
    }

    /// Kills PID 1, and with it every other process. It does not wait.
    pub fn kill(&self) {
        self.init.kill();
    }

    /// Ends every process, and returns all that they used.
    pub fn end(mut self) -> Usage {
        let reaped = *self.init.end();
        self.meter.close(self.cgroup.as_ref(), &self.processes, &reaped)
    }
}
