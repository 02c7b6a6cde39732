//! The `host` image: the machine's /usr, and the parts of its packages that lie elsewhere.
//!
//! Settings that may hold a password or a token, such as those of git, pip, npm and Maven, must stay
//! off these lists.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::mounts;

/// Beside /usr, where the host has them. On most they are links into it.
const SYSTEM_FOLDERS: &str = "usr bin sbin lib lib32 lib64 libx32";
/// Under /etc. A `*` stands for a version.
const SETTINGS: [&str; 5] = [
    // Finding programs and libraries.
    "alternatives ld.so.cache ld.so.conf ld.so.conf.d",
    // The time zone, the paper's size, and tables of names.
    "localtime timezone papersize paperspecs locale.alias mime.types os-release protocols services",
    // TLS roots and defaults, in each family of distributions. Keys lie beside them.
    "ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates/extracted crypto-policies pki/ca-trust \
     pki/java pki/tls/cert.pem pki/tls/certs/ca-bundle.crt pki/tls/openssl.cnf",
    // Compilers and interpreters.
    "java* python3.* pypy3 jython R/Renviron R/ldpaths R/Makeconf R/repositories mono/config \
     mono/4.5/machine.config fpc.cfg fpc*.cfg ocamlfind.conf ocamlfind.conf.d ldc2.conf gnucobol sbclrc \
     common-lisp clisp racket/config.rktd octave.conf julia nim gprc groovy emacs/site-start.d maven/m2.conf \
     maven/logging luarocks openmpi",
    // Typesetters, and what draws.
    "fonts texmf groff ghostscript libreoffice asciidoc xml sgml matplotlibrc ImageMagick* \
     manpath.config man_db.conf",
];
/// What packages have built under /var when they were installed.
const GENERATED: &str =
    "lib/texmf lib/ghostscript lib/ghc lib/gems lib/aspell lib/libreoffice cache/fontconfig";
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

/// Up to this size, a copy of a file costs less than a mount.
const MAX_COPY: u64 = 32 << 10;

/// What is to stand at a place.
enum Part {
    Link(PathBuf),
    Copy(Vec<u8>),
    Bind { is_folder: bool },
}

/// The parts that this machine has, each with its path from the root.
#[derive(Default)]
pub(super) struct HostImage(Vec<(String, Part)>);

impl HostImage {
    /// Only reads, so it can be done before the jail has its UID.
    pub fn find() -> Result<Self> {
        let mut image = Self::default();
        SYSTEM_FOLDERS.split(' ').try_for_each(|name| image.add(name.to_owned()))?;
        let present = names_in("/etc");
        for pattern in SETTINGS.iter().flat_map(|line| line.split_whitespace()) {
            let (first, rest) = pattern.split_at(pattern.find('/').unwrap_or(pattern.len()));
            for name in present.iter().filter(|name| matches(first, name)) {
                if !first.ends_with('*') || Path::new("/etc").join(name).is_dir() {
                    image.add(format!("etc/{name}{rest}"))?;
                }
            }
        }
        GENERATED.split(' ').try_for_each(|name| image.add(format!("var/{name}")))?;
        names_in("/etc/php").iter().for_each(|version| image.add_php(version));
        Ok(image)
    }

    fn add(&mut self, name: String) -> Result<()> {
        let source = Path::new("/").join(&name);
        let Some(found) = source.symlink_metadata().ok().filter(|_| all_may_reach(&source)) else {
            return Ok(());
        };
        let part = match found.file_type() {
            kind if kind.is_symlink() => Part::Link(fs::read_link(&source)?),
            kind if kind.is_file() && found.len() <= MAX_COPY && found.mode() & 0o7 == 0o4 => {
                Part::Copy(fs::read(&source)?)
            }
            kind => Part::Bind { is_folder: kind.is_dir() },
        };
        self.0.push((name, part));
        Ok(())
    }

    /// PHP's settings often hold passwords. So it gets those that its package ships, and of the
    /// host's only the lines that load extensions.
    fn add_php(&mut self, version: &str) {
        let folder = format!("etc/php/{version}/cli");
        let mut names = names_in(&format!("/{folder}/conf.d"));
        names.retain(|name| name.ends_with(".ini"));
        names.sort();
        let read = |name| fs::read_to_string(format!("/{folder}/conf.d/{name}")).ok();
        let texts: Vec<_> = names.iter().filter_map(read).collect();
        let loads = |line: &&str| {
            let key = line.split_once('=').map(|(key, _)| key.trim());
            matches!(key, Some("extension" | "zend_extension"))
        };
        let lines = texts.iter().flat_map(|text| text.lines()).filter(loads);
        let extensions = String::from_iter(lines.flat_map(|line| [line, "\n"]));
        let shipped = format!("/usr/lib/php/{version}/php.ini-production.cli");
        self.0.push((format!("{folder}/conf.d/extensions.ini"), Part::Copy(extensions.into())));
        self.0.push((format!("{folder}/php.ini"), Part::Link(shipped.into())));
    }

    /// Puts the parts into the working directory, read-only.
    pub fn show(&self) -> Result<()> {
        for (name, part) in &self.0 {
            let make = || match part {
                Part::Link(target) => symlink(target, name),
                Part::Copy(bytes) => fs::write(name, bytes),
                Part::Bind { is_folder: true } => fs::create_dir(name),
                Part::Bind { is_folder: false } => fs::write(name, ""),
            };
            // Most have their folder already.
            let parent = Path::new(name).parent().unwrap_or(Path::new("."));
            make().or_else(|_| fs::create_dir_all(parent).and_then(|()| make()))?;
            if matches!(part, Part::Bind { .. }) {
                mounts::bind_read_only(Path::new("/").join(name), name)?;
            }
            if name.starts_with("etc/java") {
                mounts::mask(&format!("{name}/{JAVA_SECRET}"))?;
            }
        }
        OTHER_ETCS.iter().try_for_each(|folder| hide_tool_settings(Path::new(folder)))
    }
}

fn names_in(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Whether every user may enter the folders between /etc or /var and `path`. The account may be let
/// into more.
fn all_may_reach(path: &Path) -> bool {
    let mut folders = path.ancestors().skip(1).take_while(|folder| folder.iter().count() > 2);
    folders.all(|folder| folder.metadata().is_ok_and(|found| found.mode() & 0o1 != 0))
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, end)) = pattern.split_once('*') else { return pattern == name };
    let version = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    version.is_some_and(|version| match version.trim_start_matches('-').chars().next() {
        Some(first) => first.is_ascii_digit(),
        None => end.is_empty(),
    })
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
