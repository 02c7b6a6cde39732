//! The files of /etc that every jail has of its own.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;

use crate::{AGENT_ID, Spec, net};

const MAX_TABLE: u64 = 1 << 20;

/// `image` is the root of the image, whose users and groups keep their entries. Root gets the image's
/// tables as they are.
pub(super) fn write(spec: &Spec, image: Option<&Path>) -> Result<()> {
    let (id, home) = (AGENT_ID, dago_wire::HOME);
    let table = |file: &str, agent: String, others: [&str; 2]| {
        let theirs = image.and_then(|root| read(root, file));
        if spec.is_root && theirs.is_some() {
            return Ok(());
        }
        let theirs = theirs.unwrap_or_default();
        fs::write(file, merge([&*agent].into_iter().chain(theirs.lines()).chain(others)))
    };
    if spec.is_root
        && image.is_some_and(|root| {
            root.join("etc/apt").symlink_metadata().is_ok_and(|apt| apt.is_dir())
        })
    {
        // It would check that it has become another user before it downloads.
        fs::create_dir_all("etc/apt/apt.conf.d")?;
        fs::write("etc/apt/apt.conf.d/00dago", "APT::Sandbox::User \"root\";\n")?;
    }
    let users = ["root:x:0:0::/:/bin/false", "nobody:x:65534:65534::/:/bin/false"];
    table("etc/passwd", format!("agent:x:{id}:{id}::{home}:/bin/sh"), users)?;
    table("etc/group", format!("agent:x:{id}:"), ["root:x:0:", "nogroup:x:65534:"])?;
    fs::write("etc/hostname", format!("{}\n", spec.hostname))?;
    fs::write("etc/hosts", net::hosts_file(&spec.hostname, &spec.reach.ports))?;
    let (resolver, hosts) = match spec.reach.has_resolver {
        // With no `search`, the C library would try each name in the host's own domain too.
        true => (format!("nameserver {}\nsearch .\n", dago_wire::dns::SERVER), "files dns"),
        false => ("# There is no DNS here. Allowed names are in /etc/hosts.\n".into(), "files"),
    };
    fs::write("etc/resolv.conf", resolver)?;
    fs::write("etc/nsswitch.conf", format!("passwd: files\ngroup: files\nhosts: {hosts}\n"))?;
    Ok(symlink("../proc/self/mounts", "etc/mtab")?)
}

fn read(root: &Path, file: &str) -> Option<String> {
    let (place, mut text) =
        (root.join(dago_common::paths::resolve(root, Path::new(file)).ok()?), String::new());
    File::open(place).ok()?.take(MAX_TABLE).read_to_string(&mut text).ok()?;
    Some(text)
}

/// The first entry for each name and for each ID, in the order of the IDs.
fn merge<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    let (mut names, mut entries) = (HashSet::new(), BTreeMap::new());
    for line in lines {
        let mut fields = line.split(':');
        if let (Some(name), Some(Ok(id))) = (fields.next(), fields.nth(1).map(str::parse::<u32>))
            && names.insert(name)
        {
            entries.entry(id).or_insert(line);
        }
    }
    entries.values().flat_map(|line| [line, "\n"]).collect()
}
