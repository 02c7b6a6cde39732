//! The `host` image: the machine's /usr, and the parts of its packages that lie elsewhere.
//!
//! Settings that may hold a password or a token, such as those of git, pip, npm and Maven, must stay
//! off these lists.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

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
    "fonts texmf groff ghostscript libreoffice asciidoc xml sgml matplotlibrc ImageMagick*",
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

pub(super) fn show() -> Result<()> {
    SYSTEM_FOLDERS.split(' ').try_for_each(mounts::show)?;
    let entries = fs::read_dir("/etc")?.flatten();
    let present: Vec<String> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    for pattern in SETTINGS.iter().flat_map(|line| line.split_whitespace()) {
        let (first, rest) = pattern.split_at(pattern.find('/').unwrap_or(pattern.len()));
        for name in present.iter().filter(|name| matches(first, name)) {
            if first.ends_with('*') && !Path::new("/etc").join(name).is_dir() {
                continue;
            }
            mounts::show(&format!("etc/{name}{rest}"))?;
            if first == "java*" {
                mounts::mask(&format!("etc/{name}/{JAVA_SECRET}"))?;
            }
        }
    }
    GENERATED.split(' ').try_for_each(|name| mounts::show(&format!("var/{name}")))?;
    let php = fs::read_dir("/etc/php").into_iter().flatten().flatten();
    php.into_iter()
        .try_for_each(|version| configure_php(&version.file_name().to_string_lossy()))?;
    OTHER_ETCS.iter().try_for_each(|folder| hide_tool_settings(Path::new(folder)))
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, end)) = pattern.split_once('*') else { return pattern == name };
    let version = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    version.is_some_and(|version| match version.trim_start_matches('-').chars().next() {
        Some(first) => first.is_ascii_digit(),
        None => end.is_empty(),
    })
}

/// PHP's settings often hold passwords. So it gets those that its package ships, and of the host's
/// only the lines that load extensions.
fn configure_php(version: &str) -> Result<()> {
    let folder = format!("etc/php/{version}/cli");
    let Ok(entries) = fs::read_dir(format!("/{folder}/conf.d")) else { return Ok(()) };
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|ending| ending == "ini"));
    files.sort();
    let texts: Vec<_> = files.iter().filter_map(|file| fs::read_to_string(file).ok()).collect();
    let loads = |line: &&str| {
        line.split_once('=')
            .is_some_and(|(key, _)| ["extension", "zend_extension"].contains(&key.trim()))
    };
    let lines = texts.iter().flat_map(|text| text.lines()).filter(loads);
    fs::create_dir_all(format!("{folder}/conf.d"))?;
    fs::write(
        format!("{folder}/conf.d/extensions.ini"),
        lines.flat_map(|line| [line, "\n"]).collect::<String>(),
    )?;
    Ok(symlink(
        format!("/usr/lib/php/{version}/php.ini-production.cli"),
        format!("{folder}/php.ini"),
    )?)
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
