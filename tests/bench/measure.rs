//! Taking figures, and showing them.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dago_tests::{Host, Lab, account};

/// Fewer figures than this have no 99th percentile.
const ENOUGH: usize = 200;

/// `words` as the account, with no program in between and no output.
pub fn command<'a>(lab: &Lab, words: impl IntoIterator<Item = &'a str>) -> Command {
    let (mut words, account) = (words.into_iter(), account());
    let mut command = Command::new(words.next().unwrap());
    command.args(words).uid(account.uid.as_raw()).gid(account.gid.as_raw());
    command.current_dir(lab.path("")).env("HOME", account.dir).env("DAGO_HOME", lab.path("sender"));
    command.stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// [`command`] for words that hold no space.
pub fn line(lab: &Lab, words: &str) -> Command {
    command(lab, words.split_whitespace())
}

/// Stock ssh, through a connection that stays open.
pub fn ssh(lab: &Lab, host: &str, remote: &str) -> Command {
    let (config, path) = (lab.at("sender/ssh_config"), format!("ControlPath={}", lab.at("%n.mux")));
    let options = ["-o", "ControlMaster=auto", "-o", "ControlPersist=600", "-o", &path];
    command(lab, ["ssh", "-F", &config].into_iter().chain(options).chain([host, remote]))
}

/// An sshd that gives a shell and SFTP, for the peers.
pub fn plain_host<'a>(lab: &'a Lab, name: &str) -> Host<'a> {
    let mut host = lab.build_host(name).sshd("ForceCommand none").down();
    let file = format!("hosts/{name}.sshd");
    lab.write(&file, lab.read(&file).replace("dago-sftp", "internal-sftp"));
    host.start();
    host
}

/// From start to exit, in milliseconds.
pub fn time(command: &mut Command) -> f64 {
    let start = Instant::now();
    let status = command.status().unwrap();
    let time = start.elapsed().as_secs_f64() * 1e3;
    // A peer that fails is as quick as one that works.
    assert!(status.success(), "{command:?} failed: {status}");
    time
}

/// Waits, at next to no cost, until `hosts` have had no work for a moment.
pub fn await_rest(hosts: &[Host]) {
    let mut quiet = 0;
    while quiet < 3 {
        std::thread::sleep(Duration::from_millis(30));
        let is_idle = hosts.iter().all(|host| host.spool("tickets").is_empty());
        quiet = if is_idle { quiet + 1 } else { 0 };
    }
}

/// A line of `/proc/PID/FILE` that is in kB, as megabytes. Zero if the process is gone.
pub fn megabytes(pid: i32, file: &str, key: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    value.map_or(0.0, |value| value.parse::<f64>().unwrap() * 1024.0 / 1e6)
}

pub fn percentile(figures: &[f64], rank: usize) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() * rank / 100]
}

/// Takes a figure of each contender in turn, in random order, `runs` times after `warm_ups`.
pub fn in_turns<const N: usize>(
    (warm_ups, runs): (usize, usize),
    mut measure: impl FnMut(usize) -> f64,
) -> [Vec<f64>; N] {
    let mut figures = [const { Vec::new() }; N];
    for run in 0..warm_ups + runs {
        // The kernel finishes a teardown later, at the cost of whoever comes next.
        let mut order: [usize; N] = std::array::from_fn(|contender| contender);
        fastrand::shuffle(&mut order);
        for contender in order {
            figures[contender].extend(Some(measure(contender)).filter(|_| run >= warm_ups));
        }
    }
    figures
}

/// Prints each row with its ratio to the last one.
pub fn table(title: &str, rows: &[(&str, &[f64])]) {
    let peer = percentile(rows[rows.len() - 1].1, 50);
    println!("\n{title}\n{:34}{:>6}{:>11}{:>11}{:>8}", "", "runs", "median", "99th", "ratio");
    for (name, figures) in rows {
        let (runs, median) = (figures.len(), percentile(figures, 50));
        let slowest = (runs >= ENOUGH).then(|| format!("{:.2}", percentile(figures, 99)));
        let slowest = slowest.unwrap_or("-".into());
        println!("{name:34}{runs:6}{median:11.2}{slowest:>11}{:8.2}", median / peer);
    }
}
