//! Which UID a jail gets, on machines whose subordinate ranges are not the usual one line.

use dago_tests::{ACCOUNT, Lab, Ran, account};

use crate::Machine;

const MAP: &str = "dago-run -q -- awk '{ print $2 }' /proc/self/uid_map /proc/self/gid_map";

/// IDs that no other test leases, since all of them share the account's leases.
fn unused() -> u32 {
    3_000_000 + 100 * fastrand::u32(..10_000)
}

fn with_ranges<'a>(lab: &'a Lab, ranges: &str, more: &str) -> Machine<'a> {
    lab.write("ranges", ranges);
    let bind = "chmod 644 ranges; mount --bind ranges /etc/subuid; mount --bind ranges /etc/subgid";
    Machine::with(lab, &format!("{bind}; {more}"))
}

fn ids(ran: Ran) -> Vec<u32> {
    ran.ok().stdout.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn the_accounts_own_uid_in_a_range_before_the_real_one_is_passed_over() {
    let (lab, first) = (Lab::new(), unused());
    let ranges = format!("{ACCOUNT}:{}:1\n{ACCOUNT}:{first}:1\n", account().uid);
    let machine = with_ranges(&lab, &ranges, "true");
    assert_eq!(ids(machine.bash(MAP)), [first, first]);
    machine.bash("dago doctor --json").findings().get("subuid", "ok");
}

#[test]
fn a_range_that_newuidmap_reads_otherwise_is_refused_with_the_form_that_it_takes() {
    let lab = Lab::new();
    let machine = with_ranges(&lab, &format!("{ACCOUNT}:{}:1\r\n", unused()), "true");
    machine.bash(MAP).refuses("NAME:FIRST:COUNT");
}

#[test]
fn a_second_range_is_used_when_the_first_is_taken() {
    let (lab, first) = (Lab::new(), unused());
    let ranges = format!("{ACCOUNT}:{first}:1\n{}:{}:1\n", account().uid, first + 50);
    let both = format!(
        "{} | {{ read one; echo $one; {MAP}; touch done; }}",
        "dago-run -q -- sh -c \"awk '{ print \\$2 }' /proc/self/uid_map; cat\" < <(until [ -e done ]; do sleep 0.1; done)"
    );
    let mut found = ids(with_ranges(&lab, &ranges, "true").bash(&both));
    found.sort();
    found.dedup();
    assert_eq!(found, [first, first + 50]);
}

#[test]
fn no_jail_gets_the_uid_of_an_account_not_even_one_of_roots() {
    let (lab, first) = (Lab::new(), unused());
    let add = format!(
        "{{ cat /etc/passwd; echo ada:x:{first}:{first}::/:/bin/sh; }} >passwd
         chmod 644 passwd; mount --bind passwd /etc/passwd"
    );
    let machine = with_ranges(&lab, &format!("root:{first}:1\n{ACCOUNT}:{first}:1\n"), &add);
    let roots = ids(machine.as_root(&format!("HOME=$PWD DAGO_HOME=$PWD/root {MAP}")));
    assert!(!roots.contains(&first) && !roots.contains(&0), "{roots:?}");

    lab.write("sender/host.toml", "waive = ['cgroup']");
    machine.bash(MAP).refuses("has only UIDs of accounts").says("usermod --add-subuids");
    lab.write("sender/host.toml", format!("waive = ['cgroup']\nuids = '{first}-{first}'"));
    machine.bash(MAP).refuses("has only UIDs of accounts");
}

#[test]
fn a_range_from_a_module_that_nsswitch_names_is_found() {
    let (lab, first) = (Lab::new(), unused());
    lab.write("subid.c", include_str!("subid.c"));
    let module = format!(
        "mkdir top; mount -t tmpfs -o mode=755 none top
         cc -shared -fPIC -DFIRST={first} -o top/libsubid_test.so subid.c
         mount -t overlay -o lowerdir=top:/usr/lib none /usr/lib
         {{ echo 'subid: test'; grep -v ^subid /etc/nsswitch.conf; }} >nsswitch.conf
         chmod 644 nsswitch.conf; mount --bind nsswitch.conf /etc/nsswitch.conf"
    );
    assert_eq!(ids(with_ranges(&lab, "", &module).bash(MAP)), [first, first]);
}

#[test]
fn after_newgrp_the_doctor_and_a_run_name_the_same_cause() {
    let lab = Lab::new();
    lab.write("sender/host.toml", "waive = ['cgroup']");
    let add = format!(
        "{{ cat /etc/group; echo pasta:x:{}:{ACCOUNT}; }} >group
         chmod 644 group; mount --bind group /etc/group",
        unused()
    );
    let machine = Machine::with(&lab, &add);
    let found = machine.bash("sg pasta -c 'dago doctor --json'").findings();
    let words = found.only_failure("subuid", "other_group", "newgrp");
    machine.bash("sg pasta -c 'dago-run -- true'").refuses(&words);

    let fix = "echo GRANT_AUX_GROUP_SUBIDS yes | cat /etc/login.defs - >defs; chmod 644 defs
               mount --bind defs /etc/login.defs";
    machine.as_root(fix).ok();
    machine.bash("sg pasta -c 'dago-run -- id -un'").ok().prints("agent\n");
}
