//! `dago-run` linked dynamically, so that crashes.rs can give it a library. It is built as an example of
//! the package `dago`.

fn main() -> std::process::ExitCode {
    dago::cli::dago_run()
}
