//! Node loads an ES module only by a name that ends in `.js` or `.mjs`.
//!
//! So it gets a link to `agent.code`. That lies in the home, where imports are looked up, and does
//! not travel.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use dago_wire::CODE;

/// Node tells the kind of this one by `package.json`, or by its syntax.
const EITHER: &str = ".agent.js";
const MODULE: &str = ".agent.mjs";
/// Node takes this only for code that has no file, so here it picks the link's name.
const AS_MODULE: &str = "--input-type=module";

pub fn is_node(word: &OsStr) -> bool {
    ["node", "nodejs"].iter().any(|name| Path::new(word).ends_with(name))
}

/// `options`, and what makes Node run the code. `named` is the interpreter in `agent.toml`.
pub fn arguments(options: &[OsString], named: Option<&str>) -> Vec<OsString> {
    let mut arguments: Vec<_> = options.iter().filter(|word| *word != AS_MODULE).cloned().collect();
    let is_module =
        arguments.len() < options.len() || named.is_some_and(|line| line.contains(AS_MODULE));
    let link = Path::new(".").join(if is_module { MODULE } else { EITHER });
    match symlink(CODE, &link).is_ok() || is_link(&link) {
        true => arguments.extend(["--preserve-symlinks-main".into(), link.into()]),
        // A file of the agent's has the name. CommonJS runs without the link.
        false => arguments.push(Path::new(".").join(CODE).into()),
    }
    arguments
}

/// Whether `path`, from the home, is a link that [`arguments`] makes.
pub fn is_link(path: &Path) -> bool {
    let name = path.strip_prefix(".").unwrap_or(path);
    (name == Path::new(EITHER) || name == Path::new(MODULE))
        && fs::read_link(path).is_ok_and(|target| target == Path::new(CODE))
}
