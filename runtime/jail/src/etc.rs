//! The jail's /etc: a few files of its own, and a short list of the host's.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;

use crate::{INSIDE_ID, Spec, mounts, net};

/// What the programs in /usr can't do without. Settings that may hold a password or a token, such
/// as those of git, pip, npm and Maven, must stay off this list.
const FROM_HOST: [&str; 26] = [
    // Finding programs and libraries.
    "alternatives",
    "ld.so.cache",
    // The time zone, and tables of names.
    "localtime",
    "timezone",
    "locale.alias",
    "mime.types",
    "os-release",
    "protocols",
    "services",
    // TLS roots and defaults, in each family of distributions. Keys lie beside them.
    "ssl/certs",
    "ssl/cert.pem",
    "ssl/openssl.cnf",
    "ca-certificates/extracted",
    "crypto-policies",
    "pki/ca-trust",
    "pki/java",
    "pki/tls/cert.pem",
    "pki/tls/certs/ca-bundle.crt",
    "pki/tls/openssl.cnf",
    // Parts of packages that distributions keep in /etc.
    "fonts",
    "groff",
    "matplotlibrc",
    "R/Renviron",
    "R/ldpaths",
    "R/Makeconf",
    "R/repositories",
];
/// The same, for folders whose names go on with a version.
const VERSIONED: [&str; 3] = ["java", "python3.", "ImageMagick-"];
/// The one secret that Java keeps among its settings.
const JAVA_SECRET: &str = "management/jmxremote.password";
/// Where tools that are installed under /usr or /usr/local look instead of /etc.
const OTHER_ETCS: [&str; 2] = ["usr/etc", "usr/local/etc"];
/// The settings there that may hold a password or a token.
const TOOL_SETTINGS: [&str; 12] = [
    "condarc",
    "curlrc",
    "gemrc",
    "gitconfig",
    "my.cnf",
    "netrc",
    "npmrc",
    "odbc.ini",
    "pg_service.conf",
    "pip.conf",
    "wgetrc",
    "yarnrc",
];
const MAX_TABLE: u64 = 1 << 20;

/// `image` is the root of the image, whose users and groups keep their entries.
pub(super) fn write(spec: &Spec, image: Option<&Path>) -> Result<()> {
    let (id, home) = (INSIDE_ID, dago_wire::HOME);
    let table = |file: &str, agent: String, others: [&str; 2]| {
        let theirs = image.and_then(|root| read(root, file)).unwrap_or_default();
        fs::write(file, merge([&*agent].into_iter().chain(theirs.lines()).chain(others)))
    };
    let users = ["root:x:0:0::/:/bin/false", "nobody:x:65534:65534::/:/bin/false"];
    table("etc/passwd", format!("agent:x:{id}:{id}::{home}:/bin/sh"), users)?;
    table("etc/group", format!("agent:x:{id}:"), ["root:x:0:", "nogroup:x:65534:"])?;
    fs::write("etc/hostname", format!("{}\n", spec.hostname))?;
    fs::write("etc/hosts", net::hosts_file(&spec.hostname, &spec.ports))?;
    fs::write("etc/resolv.conf", "# There is no DNS here. Allowed names are in /etc/hosts.\n")?;
    fs::write("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")?;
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

pub(super) fn show_hosts() -> Result<()> {
    FROM_HOST.iter().try_for_each(|name| mounts::show(&format!("etc/{name}")))?;
    for entry in fs::read_dir("/etc")?.flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        let is_versioned = |stem: &&str| {
            let version = name.strip_prefix(stem).map(|rest| rest.trim_start_matches('-'));
            version.is_some_and(|rest| rest.chars().next().is_none_or(|c| c.is_ascii_digit()))
        };
        if VERSIONED.iter().any(is_versioned) && entry.file_type()?.is_dir() {
            mounts::show(&format!("etc/{name}"))?;
            mounts::mask(&format!("etc/{name}/{JAVA_SECRET}"))?;
        }
    }
    OTHER_ETCS.iter().try_for_each(|folder| hide_tool_settings(Path::new(folder)))
}

fn hide_tool_settings(folder: &Path) -> Result<()> {
    // Links must lead where they will in the jail, whose root is the working directory.
    let resolve = |path: &Path| dago_common::paths::resolve(Path::new("."), path).ok();
    let Some(folder) = resolve(folder).filter(|folder| folder.is_dir()) else { return Ok(()) };
    let places = TOOL_SETTINGS.iter().map(|name| folder.join(name));
    let files =
        places.filter(|place| place.symlink_metadata().is_ok()).filter_map(|place| resolve(&place));
    files.filter(|file| file.is_file()).try_for_each(|file| mounts::mask(&file.to_string_lossy()))
}
