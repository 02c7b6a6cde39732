//! The agent's commands as libraries for Python, Perl and Tcl.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

const FOLDER: &str = "/run/dago/lib";
const FILES: [(&str, &str); 5] = [
    ("dago.py", include_str!("../bindings/dago.py")),
    ("dago.pm", include_str!("../bindings/dago.pm")),
    ("dago.tcl", include_str!("../bindings/dago.tcl")),
    ("tclIndex", include_str!("../bindings/tclIndex")),
    ("pkgIndex.tcl", include_str!("../bindings/pkgIndex.tcl")),
];
/// Each language's search path, and what separates its folders.
const SEARCH_PATHS: [(&str, &str); 3] =
    [("PYTHONPATH", ":"), ("PERL5LIB", ":"), ("TCLLIBPATH", " ")];

/// Lets `program`, and whatever it starts, find the libraries.
pub fn provide(program: &mut Command) -> Result<()> {
    let folder = crate::layout::own(FOLDER);
    write(Path::new(&folder))
        .context("can't write the language bindings; raise `storage` by 64KiB")?;
    for (name, separator) in SEARCH_PATHS {
        let mut path = OsString::from(&folder);
        if let Some(given) = std::env::var_os(name).filter(|given| !given.is_empty()) {
            path.extend([separator.into(), given]);
        }
        program.env(name, path);
    }
    Ok(())
}

pub fn is_search_path(name: &str) -> bool {
    SEARCH_PATHS.iter().any(|(path, _)| *path == name)
}

fn write(folder: &Path) -> std::io::Result<()> {
    fs::create_dir(folder)?;
    FILES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
    // Or Python would spend the agent's storage on a cache.
    fs::set_permissions(folder, Permissions::from_mode(0o555))
}
