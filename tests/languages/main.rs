//! Agents in any language, and files as people make them.

mod archives;
mod bindings;
mod examples;
mod interpreters;
mod missing;
mod properties;
mod protocol;
mod windows;

use dago_tests::{Lab, Ran};

/// A language with bindings: its extension, and the lines that open an agent in it.
#[derive(Clone, Copy)]
struct Language(&'static str, &'static str);

const SHELL: Language = Language("sh", "#!/bin/bash\nset -e\n");
const PYTHON: Language = Language("py", "#!/usr/bin/env python3\nimport dago\n");
const PERL: Language = Language("pl", "#!/usr/bin/perl\nuse strict; use warnings; use dago;\n");
const TCL: Language =
    Language("tcl", "#!/usr/bin/env tclsh\npackage require dago\nnamespace import dago::*\n");

impl Language {
    fn code(self, body: &str) -> String {
        format!("{}{body}\n", self.1)
    }

    #[track_caller]
    fn run(self, lab: &Lab, options: &[&str], body: &str) -> Ran {
        let name = format!("script.{}", self.0);
        lab.write(&name, self.code(body));
        lab.dago_run(&[options, &["--quiet", &name]].concat())
    }
}

/// Lines for bash, outside any jail, none of which may fail.
#[track_caller]
fn sh(lab: &Lab, script: &str) -> Ran {
    lab.bash(&format!("set -eo pipefail\n{script}")).ok()
}
