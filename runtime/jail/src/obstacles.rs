//! Why no jail, or no whole one, can be built here. It is found by trying the first steps one by one,
//! and only once there is a sign of trouble, so a run that succeeds pays nothing for it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::diagnosis::{Cause, Diagnosis};
use crate::mounts::new_mount;
use crate::{Killed, NoFreeUid};

const KINDS: [&str; 7] = ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup"];
const APPARMOR_SWITCH: &str = "kernel.apparmor_restrict_unprivileged_userns";

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Namespaces,
    Mount,
    Proc,
}

/// The machine's fault, if `error` came of one that is known; or else `error`.
pub(super) fn explain(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Killed>() || error.is::<NoFreeUid>() || error.is::<Diagnosis>() {
        return error;
    }
    first_failure().and_then(|(step, errno)| diagnose(step, errno)).map_or(error, Into::into)
}

/// DAGO asks for no version, since distributions bring features back to old kernels.
pub(super) fn old_kernel() -> Option<Diagnosis> {
    let (feature, version) = dago_sys::lacking_call()?;
    Some(Cause::OldKernel.told(
        format!("this kernel lacks {feature}, or a filter around DAGO hides it"),
        format!("Linux {version} has it, and so do RHEL 9 and Ubuntu 22.04"),
    ))
}

fn first_failure() -> Option<(Step, Errno)> {
    let (from, to) = pipe_with(PipeFlags::CLOEXEC).ok()?;
    let namespaces = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWPID;
    let child = dago_sys::clone(namespaces.bits(), None, from.as_fd(), || {
        if let Err((step, errno)) = take_steps() {
            let _ = rustix::io::write(&to, &[step as u8, errno as u8]);
        }
    });
    drop(to);
    if let Err(error) = &child {
        return Some((Step::Namespaces, Errno::from_io_error(error)?));
    }
    let mut answer = [0; 2];
    File::from(from).read_exact(&mut answer).ok()?;
    let step = *[Step::Namespaces, Step::Mount, Step::Proc].get(usize::from(answer[0]))?;
    Some((step, Errno::from_raw_os_error(answer[1].into())))
}

fn take_steps() -> Result<(), (Step, i32)> {
    unshare(super::init::NAMESPACES).map_err(|errno| (Step::Namespaces, errno as i32))?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
        .map_err(|errno| (Step::Mount, errno as i32))?;
    let number = |error: anyhow::Error| error.downcast().map_or(libc::EIO, Errno::raw_os_error);
    new_mount("proc", &[]).map(drop).map_err(|error| (Step::Proc, number(error)))
}

fn diagnose(step: Step, errno: Errno) -> Option<Diagnosis> {
    match (step, errno) {
        (Step::Namespaces, Errno::NOSPC) => Some(no_room()),
        (Step::Namespaces, Errno::INVAL) => Some(Cause::NamespacesOff.told(
            "this kernel lacks a kind of namespace",
            "boot one with CONFIG_USER_NS, CONFIG_PID_NS and CONFIG_NET_NS",
        )),
        // A jail can do without, so it has failed for another cause.
        (Step::Proc, Errno::PERM) if masked_proc().is_some() => None,
        (Step::Namespaces, Errno::PERM)
            if sysctl("kernel.unprivileged_userns_clone") == Some(0) =>
        {
            Some(switched_off("kernel.unprivileged_userns_clone", 1))
        }
        // A profile refuses a mount with EACCES, and a filter most often says EPERM or ENOSYS.
        (_, Errno::ACCESS) => apparmor().or_else(|| filtered(errno)),
        (Step::Namespaces | Step::Mount, Errno::PERM) if is_restricted() => apparmor(),
        (_, Errno::PERM | Errno::NOSYS) => filtered(errno).or_else(apparmor),
        _ => None,
    }
}

fn sysctl(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

fn switched_off(name: &str, wanted: u32) -> Diagnosis {
    Cause::NamespacesOff.told(
        format!("namespaces are switched off ({name} is 0)"),
        format!("as root, run `sysctl -w {name}={wanted}`, and put that setting in /etc/sysctl.d"),
    )
}

fn no_room() -> Diagnosis {
    let mut limits = KINDS.iter().map(|kind| format!("user.max_{kind}_namespaces"));
    match limits.find(|limit| sysctl(limit) == Some(0)) {
        Some(limit) => switched_off(&limit, 16_384),
        None => Cause::NamespacesOff.told(
            "the account may have no more namespaces",
            "as root, raise user.max_user_namespaces and its kin with sysctl; for a container, do \
             so outside it",
        ),
    }
}

/// Our AppArmor profile and its mode, or `unconfined`.
fn label() -> String {
    fs::read_to_string("/proc/self/attr/apparmor/current").unwrap_or_default().trim_end().into()
}

/// Ubuntu takes the capabilities of a new user namespace from programs that have no profile.
fn is_restricted() -> bool {
    sysctl(APPARMOR_SWITCH) == Some(1) && label() == "unconfined"
}

fn apparmor() -> Option<Diagnosis> {
    if let Some(profile) = label().strip_suffix(" (enforce)") {
        return Some(Cause::Apparmor.told(
            format!("the AppArmor profile {profile} forbids namespaces or mounts"),
            for_pod_or("run DAGO outside that profile; a container takes --security-opt apparmor=unconfined"),
        ));
    }
    let program = std::env::current_exe().ok().filter(|_| is_restricted())?;
    Some(Cause::Apparmor.told(
        format!("AppArmor restricts user namespaces ({APPARMOR_SWITCH} is 1)"),
        format!("install DAGO's .deb, or allow this copy with `{}`", command_to_allow(&program)),
    ))
}

/// It loads a profile for `program` and its twin, now and at each boot.
fn command_to_allow(program: &Path) -> String {
    // The folder of a bootstrap's copy is named by a hash, which each release changes.
    let is_hash =
        |part: &str| part.len() == 64 && part.bytes().all(|digit| digit.is_ascii_hexdigit());
    let plain = |letter: char| {
        if letter.is_alphanumeric() || " ._-+".contains(letter) { letter } else { '?' }
    };
    let part = |part: &str| {
        if is_hash(part) { "*".into() } else { String::from_iter(part.chars().map(plain)) }
    };
    let folder = program.parent().unwrap_or(program).to_string_lossy();
    let folder = Vec::from_iter(folder.split('/').map(part)).join("/");
    let name = format!("dago-{}", &dago_common::sha256::of(&folder)[..8]);
    format!(
        "echo 'abi <abi/4.0>, profile {name} \"{folder}/dago{{,-run}}\" flags=(unconfined) {{ userns, }}' \
         | sudo tee /etc/apparmor.d/{name} | sudo apparmor_parser --replace"
    )
}

/// In Kubernetes one change mends all three of a container's obstacles.
fn for_pod_or(elsewhere: &str) -> &str {
    let is_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
        || Path::new("/var/run/secrets/kubernetes.io").exists();
    match is_pod {
        true => {
            "give the pod `hostUsers: false`, and its container `securityContext: {procMount: Unmasked, \
                 seccompProfile: {type: Unconfined}, appArmorProfile: {type: Unconfined}}`"
        }
        false => elsewhere,
    }
}

fn filtered(errno: Errno) -> Option<Diagnosis> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    status.contains("\nSeccomp:\t2").then(|| {
        Cause::NamespacesFiltered.told(
            format!("a seccomp filter forbids namespaces or mounts ({})", io::Error::from(errno)),
            for_pod_or(
                "start the container with --security-opt seccomp=unconfined, or the unit without \
             RestrictNamespaces= and SystemCallFilter=",
            ),
        )
    })
}

/// The kernel gives a new /proc only to those who can see all of the old one.
pub(super) fn masked_proc() -> Option<Diagnosis> {
    let mut points = crate::mount_table::read().ok()?.into_iter().map(|mount| mount.point);
    let is_harmless =
        |point: &Path| point == "/proc" || point.starts_with("/proc/sys/fs/binfmt_misc");
    let covered = points.find(|point| point.starts_with("/proc") && !is_harmless(point))?;
    (first_failure()? == (Step::Proc, Errno::PERM)).then(|| {
        Cause::MaskedProc.told(
            format!("{} is masked, so the kernel gives a jail no /proc of its own", covered.display()),
            for_pod_or("start the container with --security-opt systempaths=unconfined (Podman: unmask=ALL), or \
             the unit without ProtectKernelTunables= and ProtectKernelLogs="),
        )
    })
}
