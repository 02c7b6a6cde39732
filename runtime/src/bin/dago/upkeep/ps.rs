//! How `dago ps` shows the agents that are on this host now.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use dago::cli::options::Format;
use dago::cli::table::{brief, row, table};
use dago::cli::{json, print};
use dago_common::text::{printable, say};
use dago_common::units::{Size, Time};
use dago_host::upkeep::agents::{Agent, Sample};
use dago_host::upkeep::{drain_notice, require_host};
use dago_host::{Home, Host};

const INTERVAL: Duration = Duration::from_secs(1);
/// The time over which the first share of the CPU is taken.
const FIRST_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    /// Show it anew each second, until Ctrl-C
    #[arg(long, short)]
    watch: bool,

    #[command(flatten)]
    format: Format,
}

pub fn main(Arguments { watch, format }: Arguments, home: Home) -> Result<u8> {
    require_host(&home)?;
    let host = Host::open(home)?;
    let mut earlier = Sample::take(&host)?;
    let mut pause = if earlier.has_jails() { FIRST_INTERVAL } else { Duration::ZERO };
    loop {
        std::thread::sleep(pause);
        let sample = Sample::take(&host)?;
        let (agents, notice) = (sample.agents(&host, &earlier), drain_notice(&host.home));
        match (format.json, watch) {
            (true, false) => print(json(&agents)?)?,
            // JSON has no line ends but those of its layout.
            (true, true) => {
                print(json(&agents)?.lines().map(str::trim).collect::<String>() + "\n")?
            }
            (false, false) => print(listing(&agents))?,
            (false, true) => print(frame(&host, &agents, notice.as_deref()))?,
        }
        if !watch {
            notice.iter().for_each(say);
            return Ok(0);
        }
        (earlier, pause) = (sample, INTERVAL);
    }
}

fn agent_row(agent: &Agent) -> Vec<String> {
    let key = agent.key.as_ref().map(|key| format!("{key:.15}"));
    let memory = agent.memory_bytes.map(|bytes| match agent.memory_limit_bytes {
        Some(limit) => format!("{}/{}", Size(bytes).rounded(), Size(limit)),
        None => Size(bytes).rounded(),
    });
    let cells = [
        Some(brief(agent.since.age())),
        agent.cpu.map(|cores| format!("{:.0}%", cores * 100.0)),
        memory,
        agent.pids.map(|count| count.to_string()),
        agent.cpu_seconds.map(|seconds| brief(Duration::from_secs_f64(seconds))),
        agent.sender.clone().or(key),
        agent.tier.clone(),
    ];
    let mut row = row([&agent.id, &format!("{:.24}", agent.name), &agent.state]);
    row.extend(cells.map(|cell| cell.unwrap_or("-".into())));
    row.extend(agent.detail.clone());
    row
}

fn listing(agents: &[Agent]) -> String {
    let heading = [
        "ID", "NAME", "STATE", "FOR", "CPU", "MEMORY", "PIDS", "CPU TIME", "SENDER", "TIER",
        "DETAIL",
    ];
    table(std::iter::once(heading.map(String::from).to_vec()).chain(agents.iter().map(agent_row)))
}

/// On a terminal it replaces the last, and is cut to fit.
fn frame(host: &Host, agents: &[Agent], notice: Option<&str>) -> String {
    let count = |state| agents.iter().filter(|one| one.state == state).count();
    let text = format!(
        "{} at {}: {} of {} running, {} queued\n{}\n{}",
        host.name(),
        Time::now(),
        count("running"),
        host.config.max_agents,
        count("queued"),
        printable(notice.unwrap_or_default()),
        listing(agents)
    );
    if !io::stdout().is_terminal() {
        return text + "\n";
    }
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok();
    let size = size.filter(|size| size.ws_row > 1 && size.ws_col > 0);
    let (rows, columns) = size.map_or((24, 80), |size| (size.ws_row.into(), size.ws_col.into()));
    let lines = text.lines().take(rows - 1).map(|line| format!("\x1b[K{line:.columns$}\n"));
    format!("\x1b[H{}\x1b[J", lines.collect::<String>())
}
