//! The Python package, as its wheel installs it. The tests themselves are for pytest, and lie beside this
//! file. No `dago` is on their PATH.

use dago_tests::{Lab, PYTHON_TOOLS, Run, project};

/// With `host`, the sandboxes are on the host `a`. `b` is a second one.
fn pytest(file: &str, host: Option<&str>) {
    let lab = Lab::new();
    let tier = "sandboxes = 16\nmemory = '1G'";
    let _hosts =
        ["a", "b"].map(|name| lab.build_host(name).settings("max_agents = 16").tier(tier).start());
    let mut pytest = lab.command(format!("{PYTHON_TOOLS}/bin/pytest"));
    pytest.args(["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", &lab.at("tmp")]);
    pytest
        .arg(project("source/tests/python").join(file))
        .envs(host.map(|host| ("TEST_HOST", host)));
    let ran = pytest.env("PATH", "/usr/bin:/bin").env("HOME", lab.folder("home")).run().ok();
    println!("{file}: {}", ran.stdout.lines().last().unwrap());
}

macro_rules! here_and_on_a_host {
    ($($name:ident),*) => {$(
        mod $name {
            const FILE: &str = concat!("test_", stringify!($name), ".py");

            #[test]
            fn here() {
                super::pytest(FILE, None);
            }

            #[test]
            fn on_a_host() {
                super::pytest(FILE, Some("a"));
            }
        }
    )*};
}

here_and_on_a_host!(sandbox, asyncio, inspect_checks, langchain_suite, mcp);

#[test]
fn evaluations() {
    pytest("test_evaluations.py", None);
}

#[test]
fn manual() {
    pytest("test_manual.py", None);
}
