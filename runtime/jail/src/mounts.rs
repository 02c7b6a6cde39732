//! The jail's file tree, built in the working directory and then made the root.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dago_common::grants::Share;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::fs::{CWD, Mode};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags};

use crate::host_image::HostImage;
use crate::observation::View;
use crate::scratch::Folders;
use crate::shares::{self, by_descriptor};
use crate::storage::{self, STAGE, Storage};
use crate::{Machine, Spec, attach, etc, shim, sizes};

pub(super) const INERT: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub(super) const READ_ONLY: MountAttrFlags = INERT.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

pub(super) const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// Files of /proc that tell the host's secrets, not the jail's.
const MASKED: [&str; 2] = ["proc/keys", "proc/cmdline"];

/// What the tree is made of. Each was opened while the account's UID could still reach it.
pub(super) struct Parts<'a> {
    pub shim: Option<OwnedFd>,
    pub host_image: Option<HostImage>,
    pub folders: Folders,
    pub certificates: Option<&'a [u8]>,
    pub sources: shares::Sources<'a>,
    pub attachable: Vec<shares::Sources<'a>>,
    pub view: Option<View<'a>>,
}

pub(super) struct Root {
    /// The supervisor measures the jail through these two.
    pub proc: OwnedFd,
    pub storage: OwnedFd,
    /// /dev/pts, in which the supervisor opens terminals.
    pub terminals: OwnedFd,
    /// The copies of parts of /proc, in a jail that observes.
    pub copies: Option<OwnedFd>,
    /// The only folders in which files can be made.
    pub writable: Vec<File>,
    /// What the supervisor needs to attach shares later.
    pub attachments: Vec<OwnedFd>,
}

/// From here on, no mount passes between the host and the jail.
pub(super) fn detach_from_host() -> Result<()> {
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
        .context("may not mount in a user namespace")
}

pub(super) fn build_and_enter(spec: &Spec, machine: &Machine, parts: Parts) -> Result<Root> {
    let Parts { shim, host_image, folders, certificates, sources, attachable, view } = parts;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let own = match view {
        // It has no size, so `df` leaves it out. Nothing in the jail can write to it.
        Some(_) => new_mount("ramfs", &[("mode", "755")])?,
        None => new_mount("tmpfs", &[("mode", "755"), ("size", "16m"), ("nr_inodes", "4096")])?,
    };
    start_root(&own)?;

    // Our own files come first, and all mount points: an image's overlay can't be written to.
    lay_out().context("can't make the jail's folders")?;
    let image = (!folders.image.is_empty())
        .then(|| files_of(&folders.image))
        .transpose()
        .context("can't mount the image")?;
    etc::write(spec, image.as_ref().map(by_descriptor).as_deref()).context("can't write /etc")?;
    drop(image);
    let mut storage = Storage::new(spec, &folders)?;
    shim::write(spec, shim.as_ref()).context("can't write the shim")?;
    certificates.map(|bundle| fs::write(&dago_wire::CERTIFICATES[1..], bundle)).transpose()?;
    sizes::write(spec).context("can't write /sys")?;
    let root = match host_image {
        Some(image) => image.show().map(|()| own).context("can't show the host's /usr")?,
        None if view.is_some() => own,
        None => {
            let (shares, upper) =
                (attachable.iter().chain([&sources]), spec.is_root.then_some(&mut storage));
            add_image(&own, &folders.image, shares, upper).context("can't mount the image")?
        }
    };

    shim::mount(shim.as_ref()).context("can't bind the shim")?;
    let terminals = add_dev(spec).context("can't make /dev")?;
    let proc = add_proc(machine).context("can't mount /proc")?;
    sizes::mount(spec, machine.cgroup.is_some()).context("can't make /sys")?;
    let (storage, mut writable) = storage.add().context("can't make the home")?;
    let empty = Path::new(STAGE).join("empty");
    let shares = sources.mount(&empty)?;
    let attachable = attachable.into_iter().map(|one| one.mount(&empty)).collect::<Result<_>>()?;

    nix::unistd::pivot_root(".", ".").context("pivot_root failed")?;
    umount2(".", MntFlags::MNT_DETACH).context("can't let go of the host's root")?;
    let copies = view.map(|view| view.enter(spec, &root));
    let copies = copies.transpose().context("can't show the machine")?;
    // Only now, so that no link on the way to a mount point can lead out.
    for (place, share) in shares {
        ensure!(
            copies.is_none() || place.exists(),
            "with --observe a share needs a place that the machine has, and {} is none",
            place.display()
        );
        add_share(&share, &place)
            .with_context(|| format!("can't put a share at {}", place.display()))?;
    }
    let attachments = attach::set_aside(attachable).context("can't prepare a share of `attach`")?;
    match spec.is_root {
        true => writable.push(File::open("/")?),
        false => dago_sys::restrict_mount(&root, READ_ONLY)?,
    }
    std::env::set_current_dir(spec.own(dago_wire::HOME))?;
    Ok(Root { proc, storage, terminals, copies, writable, attachments })
}

/// Mounts `root` over the host's, which absolute paths still lead into, and goes there.
fn start_root(root: &OwnedFd) -> Result<()> {
    attach(root, Path::new("/"))?;
    Ok(rustix::process::fchdir(root)?)
}

fn lay_out() -> Result<()> {
    let places = storage::PARTS.iter().map(|part| &part.place[1..]);
    places.chain(["etc", "proc", "dev/pts"]).try_for_each(fs::create_dir_all)?;
    for device in DEVICES {
        File::create_new(format!("dev/{device}"))?;
    }
    for (name, target) in [
        ("dev/ptmx", "pts/ptmx"),
        ("dev/fd", "/proc/self/fd"),
        ("dev/stdin", "/proc/self/fd/0"),
        ("dev/stdout", "/proc/self/fd/1"),
        ("dev/stderr", "/proc/self/fd/2"),
        ("var/run", "../run"),
    ] {
        symlink(target, name)?;
    }
    Ok(())
}

/// A new overlay of `layers`, of which the first is on top. `upper` is the folder for its changes,
/// and an empty one beside that.
pub(super) fn overlay(layers: &[&OwnedFd], upper: Option<[&Path; 2]>) -> Result<OwnedFd> {
    // An option may have 255 bytes, so each layer is named by a bare number.
    let (here, numbers) =
        (File::open(".")?, layers.iter().map(|layer| layer.as_raw_fd().to_string()));
    let (lower, upper) =
        (Vec::from_iter(numbers).join(":"), upper.map(|both| both.map(Path::to_string_lossy)));
    let mut options = vec![("lowerdir", &*lower), ("userxattr", "")];
    if let Some([upper, work]) = &upper {
        // With `xino`, all its files are on one device even where its layers are not.
        options.extend([
            ("upperdir", &**upper),
            ("workdir", work),
            ("volatile", ""),
            ("xino", "on"),
        ]);
    }
    std::env::set_current_dir("/proc/self/fd")?;
    let mounted = new_mount("overlay", &options);
    rustix::process::fchdir(here)?;
    mounted
}

/// The files of an image, to read them.
fn files_of(layers: &[OwnedFd]) -> Result<OwnedFd> {
    match layers {
        [one] => Ok(one.try_clone()?),
        _ => overlay(&Vec::from_iter(layers), None),
    }
}

/// Lays our `own` files over the image's, so that none of its links is on the way to one of ours.
/// With `upper`, the whole can be written to.
fn add_image<'a>(
    own: &OwnedFd,
    image: &[OwnedFd],
    shares: impl Iterator<Item = &'a shares::Sources<'a>>,
    upper: Option<&mut Storage>,
) -> Result<OwnedFd> {
    let layers = Vec::from_iter([own].into_iter().chain(image));
    // A share's place may lie behind links of either layer, so a trial overlay finds it.
    for (place, is_folder) in
        shares.map(shares::Sources::places).collect::<Result<Vec<_>>>()?.concat()
    {
        let trial = overlay(&layers, None)?;
        let place = dago_common::paths::resolve(&by_descriptor(&trial), place)?;
        drop(trial);
        // A failure shows when the share is put in place.
        let _ = make_mount_point(&place, is_folder);
    }
    let root =
        upper.map_or_else(|| overlay(&layers, None), |storage| storage.writable_root(&layers))?;
    // Left in place, our layer would be let go of later instead of the host's root.
    umount2(".", MntFlags::MNT_DETACH)?;
    start_root(&root).map(|()| root)
}

pub(super) fn add_share(share: &OwnedFd, place: &Path) -> Result<()> {
    // A link of the image's may lead anywhere in the jail.
    let root = Path::new("/");
    let place = root.join(dago_common::paths::resolve(root, place)?);
    Share::check_place(&place)?;
    make_mount_point(&place, rustix::fs::fstat(share)?.st_mode & libc::S_IFMT == libc::S_IFDIR)?;
    attach(share, &place)
}

/// A new file system that is not attached anywhere yet. An empty value makes its key a flag.
pub(super) fn new_mount(kind: &str, options: &[(&str, &str)]) -> Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for &(key, value) in options {
        match value {
            "" => rustix::mount::fsconfig_set_flag(&context, key)?,
            _ => rustix::mount::fsconfig_set_string(&context, key, value)?,
        }
    }
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, INERT)?)
}

pub(super) fn attach(mount: &OwnedFd, place: &Path) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(rustix::mount::move_mount(mount, "", CWD, place, flags)?)
}

fn make_mount_point(place: &Path, is_folder: bool) -> Result<()> {
    if place.exists() {
        return Ok(());
    }
    match is_folder {
        true => fs::create_dir_all(place)?,
        false => {
            place.parent().map(fs::create_dir_all).transpose()?;
            File::create_new(place)?;
        }
    }
    Ok(())
}

pub(super) fn bind(source: &Path, place: &str) -> Result<()> {
    mount(Some(source), place, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
        .with_context(|| format!("can't bind {}", source.display()))
}

pub(super) fn bind_read_only(source: impl AsRef<Path>, place: &str) -> Result<()> {
    bind(source.as_ref(), place)?;
    Ok(dago_sys::restrict_mount_at(place, READ_ONLY)?)
}

/// Makes `file` read as empty, if it is there.
pub(super) fn mask(file: &str) -> Result<()> {
    match Path::new(file).exists() {
        true => bind(Path::new("/dev/null"), file).and_then(|()| {
            Ok(dago_sys::restrict_mount_at(file, MountAttrFlags::MOUNT_ATTR_RDONLY)?)
        }),
        false => Ok(()),
    }
}

fn add_dev(spec: &Spec) -> Result<OwnedFd> {
    for device in DEVICES {
        let place = format!("dev/{device}");
        bind(&Path::new("/").join(&place), &place)?;
        // It can still be written to; but its times, which are the host's, can't be touched.
        dago_sys::restrict_mount_at(&place, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
    // A terminal that the supervisor opens would otherwise be the account's.
    let (uid, gid) = (nix::unistd::geteuid(), nix::unistd::getegid());
    let most = if spec.is_sandbox { 64 } else { 16 };
    let options = format!("ptmxmode=666,uid={uid},gid={gid},max={most}");
    mount(Some("devpts"), "dev/pts", Some("devpts"), flags, Some(options.as_str()))?;
    Ok(File::open("dev/pts")?.into())
}

fn add_proc(machine: &Machine) -> Result<OwnedFd> {
    match machine.has_own_proc() {
        true => attach(&new_mount("proc", &[])?, Path::new("proc"))?,
        // Few programs run without /proc/self. The user namespace keeps the jail out of the others'
        // memory, environment and files.
        false => bind_read_only("/proc", "proc")?,
    }
    MASKED.into_iter().try_for_each(mask)?;
    Ok(File::open("proc")?.into())
}
