//! Diagnosing and watching a host. The diagnoses that take a changed machine are in `root` and `cgroup`.

mod check;
mod doctor;
mod drain;
mod ps;
