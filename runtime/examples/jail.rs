use std::time::Duration;

fn main() -> Result<(), dago::Error> {
    let mut jail = dago::Jail::new();
    jail.memory(64 << 20).wall_time(Duration::from_secs(2));

    let sorted = jail.stdin("pear\napple\n").run(["sort"])?;
    print!("{}", String::from_utf8_lossy(&sorted.stdout));

    let stuck = jail.run(["sleep", "600"])?;
    println!("{:?}, status {}", stuck.report.reason, stuck.report.exit_status);
    Ok(())
}
