//! Why a program does not start, in words that name what it lacks and the image.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::program;

/// As many as Linux follows.
const MAX_INTERPRETERS: usize = 4;

fn image() -> String {
    format!("the image {:?}", std::env::var("DAGO_IMAGE").unwrap_or("host".into()))
}

/// What is wrong with a file that `execvp` would hand to the shell as a script.
pub fn wrong_kind(name: &OsStr) -> Option<String> {
    let head = program::head(&program::locate(name)?).ok()?;
    let (ours, image) = (std::env::consts::ARCH, image());
    if let Some(theirs) = program::foreign_architecture(&head) {
        return Some(format!(
            "it is built for {theirs}, and {image} runs on {ours}; build it for {ours}"
        ));
    }
    let kind = match head[..] {
        [0xcf, 0xfa, 0xed, 0xfe, ..] | [0xca, 0xfe, 0xba, 0xbe, 0, 0, 0, ..16, ..] => "macOS",
        [b'M', b'Z', ..] if program::first_line(&head).contains(&0) => "Windows",
        _ => return None,
    };
    Some(format!("it is built for {kind}, and {image} is Linux on {ours}; build it for that"))
}

/// The program, interpreter or loader that the image lacks to run `name`, which is the `role`.
pub fn missing_file(name: &OsStr, mut role: &str) -> Option<String> {
    let mut name = name.to_owned();
    for _ in 0..=MAX_INTERPRETERS {
        let Some(path) = program::locate(&name) else { return Some(lacks(role, &name)) };
        let head = program::head(&path).ok()?;
        (name, role) = match program::first_line(&head).strip_prefix(b"#!") {
            Some([.., b'\r']) => {
                return Some("its #! line ends in CRLF; save it with Unix line ends".into());
            }
            Some(line) => (program::words(line).first()?.into(), "interpreter"),
            None => (program::loader(&path)?, "loader"),
        };
    }
    None
}

fn lacks(role: &str, name: &OsStr) -> String {
    let elsewhere = Path::new(name).file_name().and_then(program::locate);
    let fix = match elsewhere {
        _ if role == "loader" => "link the program statically, or choose another image".into(),
        _ if Path::new(name).is_file() => format!("for the file here, write ./{}", name.display()),
        Some(path) => format!("it has {}", path.display()),
        None => "bring it along, or choose an image that has it".into(),
    };
    format!("{} has no {role} {}; {fix}", image(), name.display())
}

pub fn lacks_execute_bit(name: &OsStr) -> bool {
    Path::new(name).metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 == 0)
}

/// Whether `name` is no program of the image's.
pub fn is_brought(name: &OsStr) -> bool {
    program::locate(name).is_some_and(|path| !path.starts_with("/"))
        || Path::new(name).starts_with(crate::layout::own(dago_wire::HOME))
}

/// Whether a program may have ended with this `wait` status before its own code ran.
///
/// A loader gives 127 for a library that is missing and 1 for one that is too old. The image's own
/// programs fit its libraries, so their 1 is not looked into.
pub fn is_suspect(status: i32, is_brought: bool) -> bool {
    status == 127 << 8 || status == 1 << 8 && is_brought
}

/// Says what a program that has failed lacks, if anything.
pub fn explain(name: &OsStr) {
    // A program that is gone has removed itself, and so it ran.
    if program::locate(name).is_some()
        && let Some(why) = missing_file(name, "program").or_else(|| missing_library(name))
    {
        eprintln!("dago: can't run {}: {why}", name.display());
    }
}

/// Asks the loader, which alone knows where it looks. Those of glibc and musl both take `--list`.
fn missing_library(name: &OsStr) -> Option<String> {
    let path = program::locate(name)?.canonicalize().ok()?;
    let loader = program::loader(&path)?;
    Path::new(&loader).file_name().filter(|name| name.as_encoded_bytes().starts_with(b"ld"))?;
    let listed =
        Command::new(loader).arg("--list").arg(&path).stdin(Stdio::null()).output().ok()?;
    let words = String::from_utf8_lossy(&listed.stderr);
    let line =
        words.lines().find(|line| line.contains("not found") || line.contains("No such file"))?;
    let own = path.to_string_lossy();
    let library = (line.split([' ', ':']))
        .find(|word| word.contains(".so") && *word != own)
        .map(|library| library.rsplit('/').next().unwrap_or(library))?;
    let version = line.split_once("version `").and_then(|(_, rest)| rest.split_once('\''));
    let version = version.map(|(version, _)| format!(" with {version}")).unwrap_or_default();
    Some(format!(
        "{} has no library {library}{version}; bring it along, link the program statically, or choose another image",
        image()
    ))
}
