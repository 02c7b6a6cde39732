//! Whether the home's disk takes writes, and all that is stored there is whole.

use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use dago_common::disk::{self, Damaged};
use dago_common::units::Size;
use dago_jail::diagnosis::{Cause, Diagnosis};
use rustix::fs::Access;
use rustix::io::Errno;

use super::findings::Findings;
use crate::journey::arrival::DISK_RESERVE;
use crate::services::keys;
use crate::services::mechanism_state::StateFile;
use crate::{Home, Host};

pub(super) fn examine(host: &Host, findings: &mut Findings) {
    let before = findings.0.len();
    let mut faults = folders(host).into_iter().filter_map(|one| Some((writable(&one).err()?, one)));
    if let Some((why, folder)) = faults.next() {
        findings.on("storage").of(folder.display()).fail(why);
    }
    for error in damage(host).unwrap_or_else(|error| vec![error]) {
        let check = findings.on("storage");
        match error.downcast::<Damaged>() {
            Ok(Damaged { path, why, fix }) => {
                check.of(path.display()).fail(Cause::Damaged.told(format!("damaged: {why}"), fix))
            }
            Err(other) => check.fail(other),
        }
    }
    if findings.0.len() == before {
        findings.on("storage").pass("the home can be written to, and its files are whole");
    }
}

/// Those that are written to while agents run. A local run needs none.
fn folders(host: &Host) -> Vec<PathBuf> {
    let home = &host.home;
    let in_spool = ["", "journeys", "tickets", "incoming"].map(|name| home.spool().join(name));
    let beside = [home.audit(), home.mechanisms(), home.credits(), home.variables(), home.sent()];
    let top = home.state.ancestors().find(|one| one.exists()).filter(|_| host.config.exists);
    let needs_top = !home.spool().exists() || !home.audit().exists();
    let all = in_spool.into_iter().chain(beside).filter(|folder| folder.exists());
    all.chain(top.filter(|_| needs_top).map(Path::to_owned)).collect()
}

fn writable(folder: &Path) -> Result<(), Diagnosis> {
    match rustix::fs::access(folder, Access::WRITE_OK).and_then(|()| rustix::fs::statvfs(folder)) {
        Err(Errno::ROFS) => Err(Cause::ReadOnly.told(
            "its file system is read-only",
            "look for disk errors in `dmesg`, and mount it writable again",
        )),
        Err(errno) => Err(Cause::ReadOnly.told(
            format!("the account can't write there: {errno}"),
            "give it back to the account with chown and chmod",
        )),
        Ok(disk)
            if disk.f_bavail.saturating_mul(disk.f_frsize) < DISK_RESERVE
                || disk.f_files > 0 && disk.f_favail == 0 =>
        {
            Err(Cause::DiskFull.told(
                format!("its disk has less than {} free, or no free inode", Size(DISK_RESERVE)),
                "make room, as by `dago rm ID` of finished journeys",
            ))
        }
        Ok(_) => Ok(()),
    }
}

fn damage(host: &Host) -> Result<Vec<Error>> {
    let (home, spool) = (&host.home, &host.spool);
    let mut checks = vec![spool.check_identity()];
    for id in spool.ids()? {
        let journey = spool.journey(&id);
        for hop in journey.hops()? {
            let record = journey.load(hop);
            checks.push(record.and_then(|one| one.iter().try_for_each(|one| journey.check(one))));
            checks.push(journey.check_replies(hop));
        }
        let promises = files(&home.spool().join("journeys").join(id.as_str()), ".never")?;
        checks.extend(promises.iter().map(|file| check_json(file)));
    }
    for folder in json_folders(home) {
        checks.extend(files(&folder, ".json")?.iter().map(|file| check_json(file)));
    }
    checks.push(check_json(&home.spool().join("drain.json")));
    checks.extend(files(&home.keys(), "")?.iter().map(|file| keys::check(file)));
    checks.extend(files(&home.certificates(), "")?.iter().map(|file| check_certificate(file)));
    checks.extend(files(&home.mechanisms(), "")?.iter().map(|file| StateFile::check(file)));
    checks.extend(crate::sandbox::damaged(home).into_iter().map(|found| Err(found.into())));
    let notes = files(&home.remote_sandboxes(), ".json")?;
    let forget = Damaged::mended_by("`dago sandbox rm --force` forgets it");
    checks.extend(notes.iter().map(|file| check_json(file).map_err(&forget)));
    let images = home.images();
    checks.extend(images.names()?.iter().map(|name| images.open(name).map(drop)));
    Ok(checks.into_iter().filter_map(Result::err).collect())
}

fn json_folders(home: &Home) -> [PathBuf; 4] {
    [home.spool().join("refusals"), home.credits(), home.variables(), home.sent()]
}

fn files(folder: &Path, ending: &str) -> Result<Vec<PathBuf>> {
    let names = disk::names(folder).map_err(|error| disk::unreadable(folder, error))?;
    let wanted = names.iter().filter(|name| name.ends_with(ending) && !name.ends_with(".new"));
    Ok(wanted.map(|name| folder.join(name)).collect())
}

fn check_json(file: &Path) -> Result<()> {
    disk::load::<serde::de::IgnoredAny>(file).map(drop)
}

fn check_certificate(file: &Path) -> Result<()> {
    let fix = "remove it, and the key's next login stores it anew";
    let read = ssh_key::Certificate::read_file(file).map(drop);
    Ok(read.map_err(|why| Damaged { path: file.to_owned(), why: why.to_string(), fix })?)
}
