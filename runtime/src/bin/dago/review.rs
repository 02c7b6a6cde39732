//! `dago review`, `dago release` and `dago reject`.

use std::io::Read;
use std::path::{Component, PathBuf};

use anyhow::Result;
use dago::cli::options::{Copying, Results};
use dago::cli::table::{brief, row, table};
use dago::cli::{json, print};
use dago_archive::returned::Run;
use dago_archive::stored;
use dago_common::text::{printable, say};
use dago_common::units::Size;
use dago_host::Host;
use dago_host::journey::review::{self, Decision, Held};
use dago_host::spool::Part;
use serde_json::json;

/// How much of the result is shown. `--out` gives all of it.
const SHOWN: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct Review {
    /// The journey's ID, or the start of it [default: list those that are held]
    id: Option<String>,
    /// Copy the files that the agent made or changed into this folder
    #[arg(long, value_name = "DIR", requires = "id")]
    out: Option<PathBuf>,
    #[command(flatten)]
    copying: Copying,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Release {
    id: String,
    /// Files of the agent's home, such as agent.result
    #[arg(value_name = "FILE", required_unless_present_any = ["output", "status"])]
    files: Vec<PathBuf>,
    /// Release all that it printed
    #[arg(long)]
    output: bool,
    /// Release how it ended, and what it used
    #[arg(long)]
    status: bool,
}

#[derive(clap::Args)]
pub struct Reject {
    id: String,
    /// Words for the sender
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub fn release(Release { id, files, output, status }: Release, host: &Host) -> Result<u8> {
    let plain =
        |file: &PathBuf| file.components().filter(|part| *part != Component::CurDir).collect();
    let files = files.iter().map(plain).collect();
    review::decide(host, &id, Decision::Release { files, output, status }).map(|()| 0)
}

pub fn reject(Reject { id, reason }: Reject, host: &Host) -> Result<u8> {
    review::decide(host, &id, Decision::Reject { reason }).map(|()| 0)
}

fn summary(Held { record, report, .. }: &Held) -> serde_json::Value {
    let envelope = &record.envelope;
    json!({"id": envelope.id(), "name": record.name(), "owner": envelope.owner, "arrived": record.arrived, "report": report})
}

fn rows(all: &[Held]) -> String {
    let cells = |Held { record, report, .. }: &Held| {
        let (envelope, age) = (&record.envelope, brief(record.arrived.age()));
        row([&envelope.id(), &record.name(), &age, &report.outcome(), &envelope.owner])
    };
    table(
        [row([&"ID", &"NAME", &"AGE", &"OUTCOME", &"OWNER"])]
            .into_iter()
            .chain(all.iter().map(cells)),
    )
}

pub fn review(Review { id, out, copying, json: as_json }: Review, host: &Host) -> Result<u8> {
    let Some(id) = id else {
        let all = Held::all(host)?;
        print(if as_json {
            json(&all.iter().map(summary).collect::<Vec<_>>())?
        } else {
            rows(&all)
        })?;
        return Ok(0);
    };
    let held = Held::find(host, &id)?;
    let (archive, files) = (held.open(Part::Departure)?, held.files()?);
    let (arrival, is_command) =
        (held.open(Part::Arrival)?, !held.record.envelope.command.is_empty());
    let run = Run { returned: &archive, original: Some(&arrival), is_command, has_moved: false };
    let results = Results { out, copying, ..Results::default() };
    results.show_files(Some(run), &mut held.report.clone(), false)?;
    let (mut result, [output, errors]) = (Vec::new(), held.output()?);
    let whole = stored::result(&archive)?;
    if whole.limit() > SHOWN {
        say(format_args!("this shows the first {} of the result; --out gives all", Size(SHOWN)));
    }
    whole.take(SHOWN).read_to_end(&mut result)?;
    let [result, output, errors] =
        [&result, &output, &errors].map(|bytes| String::from_utf8_lossy(bytes));
    if as_json {
        let mut all = summary(&held);
        let files = files
            .iter()
            .map(|file| json!({"path": file.path.to_string_lossy(), "bytes": file.size()}));
        (all["files"], all["result"], all["output"], all["errors"]) =
            (files.collect(), json!(result), json!(output), json!(errors));
        print(json(&all)?)?;
        return Ok(0);
    }
    let mut text = rows(std::slice::from_ref(&held));
    let files = table(
        files
            .iter()
            .map(|file| row([&Size(file.size().unwrap_or(0)).rounded(), &file.path.display()])),
    );
    let message = held.report.message.as_deref().unwrap_or_default();
    for (title, body) in [
        ("Ending", message),
        ("Files", &files),
        ("Result", &result),
        ("Output", &output),
        ("Errors", &errors),
    ] {
        if !body.is_empty() {
            text += &format!("\n{title}\n");
            text.extend(
                body.split_terminator('\n').map(|line| format!("  | {}\n", printable(line))),
            );
        }
    }
    print(text)?;
    Ok(0)
}
