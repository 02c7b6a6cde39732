//! What a sandbox's commands, life and copies cost.

use dago_tests::{Lab, jail_of};

use crate::measure::{
    command, in_turns, line, megabytes, percentile, plain_host, ssh, table, time,
};
use crate::start::BUBBLEWRAP;

pub fn main(lab: &Lab) {
    commands(lab);
    remote(lab);
    copies(lab);
}

fn commands(lab: &Lab) {
    let w = lab.sandbox("--name w");
    let mut exec = line(lab, "dago sandbox exec w -- true");
    let mut bubblewrap = line(lab, &BUBBLEWRAP.replace("sh -c :", "true"));
    let mut life = ["create --name x", "exec x -- true", "rm x"]
        .map(|words| line(lab, &format!("dago sandbox {words}")));
    life[0].stderr(std::process::Stdio::null());
    let [once, whole, peer] = in_turns((20, 500), |turn| match turn {
        0 => time(&mut exec),
        1 => life.iter_mut().map(time).sum(),
        _ => time(&mut bubblewrap),
    });
    let rows =
        [("sandbox exec", &once[..]), ("create, exec and rm", &whole), ("bubblewrap", &peer)];
    table("`true`, start to exit, in ms", &rows);
    w.remove().ok();

    let w = lab.sandbox("--name w");
    let supervisor = lab.sandbox_supervisors()[0].pid;
    let pids = [supervisor, jail_of(supervisor)[0].pid];
    println!(
        "\nOne sandbox's commands: the median of the last 500 in ms, and its private memory in MB"
    );
    for round in 1..=20 {
        let times: Vec<f64> = (0..500).map(|_| time(&mut exec)).collect();
        let memory: f64 = pids.iter().map(|&pid| megabytes(pid, "status", "RssAnon:")).sum();
        if [1, 20].contains(&round) {
            println!("after {:<28}{:>8.2}{memory:>8.2}", round * 500, percentile(&times, 50));
        }
    }
    w.remove().ok();
}

fn remote(lab: &Lab) {
    let _hosts = (lab.host("a", "sandboxes = 1"), plain_host(lab, "plain"));
    let w = lab.sandbox("--host a --name far");
    let mut contenders = [line(lab, "dago sandbox exec far -- true"), ssh(lab, "plain", "true")];
    let [dago, peer] = in_turns((20, 300), |turn| time(&mut contenders[turn]));
    table(
        "`true` on a host, with the connection warm, in ms",
        &[("sandbox exec", &dago), ("ssh", &peer)],
    );
    w.remove().ok();
}

/// All on a tmpfs, as a sandbox's files are.
fn copies(lab: &Lab) {
    let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
    std::os::unix::fs::chown(&scratch, Some(dago_tests::account().uid.as_raw()), None).unwrap();
    let (w, at) =
        (lab.sandbox("--name w --memory 2G --storage 1500M --cpu 2"), scratch.path().display());
    let small =
        "for i in {1..200}; do mkdir $i; head -c 200000 /dev/urandom | split -b 2000 - $i/; done";
    for (title, make) in
        [("1 GB", "head -c 1000000000 /dev/urandom >large"), ("20,000 files of 2 kB", small)]
    {
        lab.bash(&format!("cd {at}; rm -rf *; mkdir from; cd from; {make}")).ok();
        w.exec("", "rm -rf *").ok();
        w.cp(&format!("{at}/from :from")).ok();
        let scripts = [
            "dago sandbox cp from w:from",
            "dago sandbox cp w:from to",
            "tar c from | tar x -C to",
        ];
        let [inward, outward, tar] = in_turns((1, 7), |turn| {
            lab.bash(&format!("cd {at}; rm -rf to; mkdir to")).ok();
            (turn == 0).then(|| w.exec("", "rm -r from").ok());
            time(command(lab, ["sh", "-c", scripts[turn]]).current_dir(&scratch))
        });
        table(
            &format!("A copy of {title}, in ms"),
            &[("cp in", &inward), ("cp out", &outward), ("tar c | tar x", &tar)],
        );
    }
    w.remove().ok();
}

/// It sets `uids`, so that the count may be raised past the usual 4,096.
pub fn many(lab: &Lab) {
    const COUNT: usize = 5000;
    let ranges = std::fs::read_to_string("/etc/subuid").unwrap();
    let own =
        ranges.lines().find_map(|line| line.strip_prefix(&format!("{}:", dago_tests::ACCOUNT)));
    let first: usize = own.unwrap().split(':').next().unwrap().parse().unwrap();
    let uids = format!("uids = '{first}-{}'", first + 2 * COUNT);
    lab.write(
        "sender/host.toml",
        format!("{uids}\nwaive = {:?}\naudit.syslog = ''", dago_tests::missing()),
    );
    let available = || {
        let text = std::fs::read_to_string("/proc/meminfo").unwrap();
        let line = text.lines().find(|line| line.starts_with("MemAvailable:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
    };
    let before = available();
    let create = |number| time(&mut line(lab, &format!("dago sandbox create --name w{number}")));
    let created = Vec::from_iter((0..COUNT).map(create));
    let exec = |number| time(&mut line(lab, &format!("dago sandbox exec w{number} -- true")));
    let answered = Vec::from_iter((0..COUNT).map(exec));
    table(
        &format!("{COUNT} sandboxes that stay alive, in ms"),
        &[
            ("an exec in each, with all alive", &answered),
            ("making the last 100", &created[COUNT - 100..]),
            ("making the first 100", &created[..100]),
        ],
    );
    std::thread::sleep(std::time::Duration::from_secs(5));
    let whole = (before - available()) / COUNT as f64;
    let mut pids = Vec::from_iter(lab.sandbox_supervisors().iter().map(|one| one.pid));
    pids.extend(dago_tests::processes("dago-shim").iter().map(|one| one.pid));
    let own: f64 = pids.iter().map(|&pid| megabytes(pid, "smaps_rollup", "Pss:")).sum();
    println!("\nMemory for each of {COUNT} idle sandboxes, in MB");
    println!(
        "{:34}{:.2}\n{:34}{whole:.2}",
        "supervisor and shim (PSS)",
        own / COUNT as f64,
        "with the kernel's (MemAvailable)"
    );
    (0..COUNT).for_each(|number| _ = time(&mut line(lab, &format!("dago sandbox rm w{number}"))));
}
