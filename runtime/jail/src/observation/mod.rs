//! A jail that sees the machine itself, read-only. docs/fleet.md has what it shows.
//!
//! The jail is built as any other. The machine's tree then becomes its root, and its own tree moves
//! to [`OBSERVING_ROOT`]. A read-only mount does not stop a connection to a Unix socket or a write to
//! a FIFO: the seccomp filter stops the first, and Landlock the second.

mod copies;
mod hidden;

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dago_wire::OBSERVING_ROOT;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use self::copies::Copies;
pub(crate) use self::copies::Statuses;
use crate::Spec;
use crate::mounts::{DEVICES, READ_ONLY, attach, bind};

/// In the jail's own tree, what is laid over parts of the machine's.
const COVERS: &str = "/dago/covers";
const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);

#[derive(Debug, Clone)]
pub struct Observation {
    /// Files and folders that the jail must not read. They need not exist.
    pub hidden: Vec<PathBuf>,
    /// Whether it reads all that the account can, and not only what a leased UID can.
    pub has_accounts_rights: bool,
}

/// What the supervisor has found out in the machine's own namespaces.
pub(crate) struct Facts {
    hidden: Vec<PathBuf>,
    copies: Copies,
    /// The supervisor's /proc/self/net.
    net: File,
}

impl Facts {
    pub fn gather(observation: &Observation, uid: u32) -> Result<Self> {
        let hidden = hidden::with_aliases(&observation.hidden)?;
        Ok(Self { hidden, copies: Copies::gather(uid), net: File::open("/proc/self/net")? })
    }

    /// Runs in the jail's first process, before it leaves the machine's mount namespace. Only the
    /// working directory comes along as something that can be mounted.
    pub fn carry_over(&self) -> Result<()> {
        Ok(rustix::process::fchdir(&self.net)?)
    }

    /// Runs right after that, and with the account's UID still, which may enter its private folders.
    pub fn open(&self) -> Result<View<'_>> {
        let net = open_tree(CWD, ".", CLONE)?;
        let tree = open_tree(CWD, "/", CLONE | OpenTreeFlags::AT_RECURSIVE)?;
        let mut hidden = Vec::new();
        for path in &self.hidden {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            match rustix::fs::openat(&tree, path.strip_prefix("/")?, flags, Mode::empty()) {
                // What we can't reach, the jail can't either.
                Err(Errno::NOENT | Errno::ACCESS) => {}
                opened => {
                    hidden.push(opened.with_context(|| format!("can't hide {}", path.display()))?)
                }
            }
        }
        Ok(View { copies: &self.copies, tree, net, hidden })
    }

    /// `folder` is what [`View::enter`] has returned.
    pub fn into_statuses(self, folder: OwnedFd) -> Statuses {
        self.copies.into_statuses(folder)
    }
}

/// The machine's mounts, not attached yet.
pub(crate) struct View<'a> {
    copies: &'a Copies,
    tree: OwnedFd,
    net: OwnedFd,
    hidden: Vec<OwnedFd>,
}

impl View<'_> {
    /// Runs in the jail's own root, and makes the machine's the root. Returns a writable mount of the
    /// copies, which is for the supervisor.
    pub fn enter(self, spec: &Spec, own: &OwnedFd) -> Result<OwnedFd> {
        let covers = Path::new(COVERS);
        for folder in ["machine", "net", "closed-folder", "proc"] {
            fs::create_dir_all(covers.join(folder))?;
        }
        File::create(covers.join("closed-file"))?;
        for closed in ["closed-folder", "closed-file"] {
            fs::set_permissions(covers.join(closed), Permissions::from_mode(0o000))?;
        }
        for (link, target) in [("net-link", "net"), ("mounts-link", "proc/mounts")] {
            symlink(format!("{OBSERVING_ROOT}{COVERS}/{target}"), covers.join(link))?;
        }
        self.copies.write(&covers.join("proc")).context("can't copy parts of /proc")?;
        let writable = open_tree(CWD, covers.join("proc"), CLONE)?;
        dago_sys::restrict_mount(own, READ_ONLY)?;
        dago_sys::restrict_mount(&self.net, READ_ONLY)?;
        attach(&self.net, &covers.join("net"))?;

        let machine = format!("{COVERS}/machine");
        attach(&self.tree, Path::new(&machine))?;
        dago_sys::restrict_mount_at(&machine, READ_ONLY)?;
        fs::create_dir(OBSERVING_ROOT)?;
        bind(Path::new("/dev/shm"), &format!("{machine}/dev/shm"))?;
        nix::unistd::pivot_root(&*machine, &*format!("{machine}{OBSERVING_ROOT}"))
            .context("pivot_root failed")?;
        self.cover(spec).map(|()| writable)
    }

    fn cover(&self, spec: &Spec) -> Result<()> {
        let covers = &PathBuf::from(spec.own(COVERS));
        for place in &self.hidden {
            let is_folder = FileType::from_raw_mode(rustix::fs::fstat(place)?.st_mode).is_dir();
            let closed = covers.join(if is_folder { "closed-folder" } else { "closed-file" });
            let flags =
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
            move_mount(open_tree(CWD, closed, CLONE)?, "", place, "", flags)
                .context("can't hide the account's keys")?;
        }
        let mut own = Vec::from_iter(DEVICES.map(|device| format!("/dev/{device}")));
        // A command keeps the machine's, by which `ps` names terminals.
        own.extend(spec.is_sandbox.then(|| "/dev/pts".into()));
        if !spec.reach.ports.is_empty() {
            own.extend(["/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"].map(String::from));
        }
        for place in own.iter().filter(|place| Path::new(place).exists()) {
            bind(Path::new(&spec.own(place)), place)?;
        }
        crate::mounts::mask("/proc/keys")?;
        // These links lead to the namespaces of whoever follows them.
        let links = [("net", "/proc/net"), ("mounts", "/proc/mounts"), ("mounts", "/etc/mtab")];
        for (name, place) in links.into_iter().filter(|(_, place)| Path::new(place).is_symlink()) {
            let link = covers.join(format!("{name}-link"));
            let link = open_tree(CWD, link, CLONE | OpenTreeFlags::AT_SYMLINK_NOFOLLOW)?;
            move_mount(link, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
                .with_context(|| format!("can't show the machine's {place}"))?;
        }
        self.copies.mount(&covers.join("proc"))
    }
}
