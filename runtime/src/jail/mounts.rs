//! The jail's file tree, built in the working directory and then made the root.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::fs::{CWD, Mode};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags};

use super::{INSIDE_ID, Spec, net, shares};
use crate::sys;

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/dago-shim"));

const INERT: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub(super) const READ_ONLY: MountAttrFlags = INERT.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// Beside /usr, where the host has them. On most they are links into it.
const SYSTEM_FOLDERS: [&str; 6] = ["bin", "sbin", "lib", "lib32", "lib64", "libx32"];
/// What the programs in /usr need from /etc to find each other and their libraries.
const FROM_HOSTS_ETC: [&str; 2] = ["etc/alternatives", "etc/ld.so.cache"];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// Files of /proc that tell the host's secrets, not the jail's.
const MASKED: [&str; 2] = ["proc/keys", "proc/cmdline"];
/// Where the storage sits while its parts are bound. It leaves with the host's root.
const STAGE: &str = "/dev";

/// What the supervisor measures the jail through.
pub(super) struct Root {
    pub proc: OwnedFd,
    pub storage: OwnedFd,
}

/// From here on, no mount passes between the host and the jail.
pub(super) fn detach_from_host() -> Result<()> {
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
        .context("may not mount in a user namespace; see \"User namespaces\" in docs/host.md")
}

pub(super) fn build_and_enter(spec: &Spec, sources: shares::Sources) -> Result<Root> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // Mounted over the host's root, which absolute paths still lead into.
    let root = new_mount("tmpfs", &[("mode", "755"), ("size", "16m"), ("nr_inodes", "4096")])?;
    attach(&root, Path::new("/"))?;
    rustix::process::fchdir(&root)?;

    add_host_image().context("can't show the host's /usr")?;
    add_etc(spec).context("can't write /etc")?;
    add_shim().context("can't write the shim")?;
    add_dev().context("can't make /dev")?;
    let proc =
        add_proc().context("can't mount /proc; a container must not mask parts of its own")?;
    let storage = add_storage(spec).context("can't make the home")?;
    let shares = sources.mount(&Path::new(STAGE).join("empty"))?;

    nix::unistd::pivot_root(".", ".").context("pivot_root failed")?;
    umount2(".", MntFlags::MNT_DETACH).context("can't let go of the host's root")?;
    // Only now, so that no link on the way to a mount point can lead out.
    for (place, share) in shares {
        make_mount_point(
            &place,
            rustix::fs::fstat(&share)?.st_mode & libc::S_IFMT == libc::S_IFDIR,
        )
        .and_then(|()| attach(&share, &place))
        .with_context(|| format!("can't put a share at {}", place.display()))?;
    }
    sys::restrict_mount(&root, READ_ONLY)?;
    std::env::set_current_dir(dago_wire::HOME)?;
    Ok(Root { proc, storage })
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

fn attach(mount: &OwnedFd, place: &Path) -> Result<()> {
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

fn bind(source: &Path, place: &str) -> Result<()> {
    make_mount_point(Path::new(place), source.is_dir())?;
    mount(Some(source), place, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
        .with_context(|| format!("can't bind {}", source.display()))
}

/// Shows the host's `/name` at the same place, read-only, if the host has it.
fn show(name: &str) -> Result<()> {
    let source = Path::new("/").join(name);
    match fs::symlink_metadata(&source) {
        Ok(found) if found.is_symlink() => symlink(fs::read_link(source)?, name)?,
        Ok(_) => {
            bind(&source, name)?;
            sys::restrict_mount_at(name, READ_ONLY)?;
        }
        Err(_) => {}
    }
    Ok(())
}

fn add_host_image() -> Result<()> {
    fs::create_dir("etc")?;
    ["usr"].iter().chain(&SYSTEM_FOLDERS).chain(&FROM_HOSTS_ETC).try_for_each(|name| show(name))
}

fn add_etc(spec: &Spec) -> Result<()> {
    let (id, home) = (INSIDE_ID, dago_wire::HOME);
    let passwd = format!(
        "root:x:0:0::/:/bin/false\nagent:x:{id}:{id}::{home}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
    );
    fs::write("etc/passwd", passwd)?;
    fs::write("etc/group", format!("root:x:0:\nagent:x:{id}:\nnogroup:x:65534:\n"))?;
    fs::write("etc/hostname", format!("{}\n", spec.hostname))?;
    fs::write("etc/hosts", net::hosts_file(&spec.hostname, &spec.ports))?;
    fs::write("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")?;
    Ok(())
}

fn add_shim() -> Result<()> {
    let inside = |path: &str| Path::new(".").join(&path[1..]);
    fs::create_dir_all(inside(dago_wire::BIN))?;
    let mut options = File::options();
    options
        .write(true)
        .create_new(true)
        .mode(0o555)
        .open(inside(dago_wire::SHIM))?
        .write_all(SHIM)?;
    for command in dago_wire::COMMANDS {
        symlink(dago_wire::SHIM, inside(dago_wire::BIN).join(command))?;
    }
    Ok(())
}

fn add_dev() -> Result<()> {
    fs::create_dir_all("dev/pts")?;
    for device in DEVICES {
        let place = format!("dev/{device}");
        bind(&Path::new("/").join(&place), &place)?;
        // It can still be written to; but its times, which are the host's, can't be touched.
        sys::restrict_mount_at(&place, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
    mount(Some("devpts"), "dev/pts", Some("devpts"), flags, Some("ptmxmode=666,max=16"))?;
    for (name, target) in [
        ("dev/ptmx", "pts/ptmx"),
        ("dev/fd", "/proc/self/fd"),
        ("dev/stdin", "/proc/self/fd/0"),
        ("dev/stdout", "/proc/self/fd/1"),
        ("dev/stderr", "/proc/self/fd/2"),
    ] {
        symlink(target, name)?;
    }
    Ok(())
}

fn add_proc() -> Result<OwnedFd> {
    fs::create_dir("proc")?;
    attach(&new_mount("proc", &[])?, Path::new("proc"))?;
    for file in MASKED.iter().filter(|file| Path::new(file).exists()) {
        bind(Path::new("dev/null"), file)?;
    }
    Ok(File::open("proc")?.into())
}

/// One tmpfs serves all that is writable, so one limit covers it.
fn add_storage(spec: &Spec) -> Result<OwnedFd> {
    let (size, inodes) = (spec.storage.0.to_string(), (spec.storage.0 / 4096 + 16).to_string());
    let storage = new_mount("tmpfs", &[("size", &size), ("nr_inodes", &inodes)])?;
    attach(&storage, Path::new(STAGE))?;
    fs::create_dir(Path::new(STAGE).join("empty"))?;
    for (part, place, mode) in [
        ("home", dago_wire::HOME, 0o755),
        ("tmp", "/tmp", 0o1777),
        ("shm", "/dev/shm", 0o1777),
        ("run", dago_wire::RUN, 0o700),
    ] {
        let part = Path::new(STAGE).join(part);
        fs::create_dir(&part)?;
        fs::set_permissions(&part, Permissions::from_mode(mode))?;
        bind(&part, &place[1..])?;
    }
    Ok(storage)
}
