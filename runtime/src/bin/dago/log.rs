//! `dago log` and `dago usage`.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use dago::cli::table::{row, table};
use dago::cli::{json, print};
use dago_agent::Key;
use dago_common::text::{printable, say};
use dago_common::units::{Size, Span, Time};
use dago_host::Home;
use dago_host::audit::{Kind, Line, Period, Reader, Sums};
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(clap::Args)]
pub struct Filter {
    /// Only the journeys whose ID starts with this
    id: Option<String>,
    /// Only the agents that the key with this fingerprint signed
    #[arg(long, value_name = "FINGERPRINT")]
    signer: Option<Key>,
    /// Only the agents that the key with this fingerprint delivered
    #[arg(long, value_name = "FINGERPRINT")]
    key: Option<Key>,
    /// Only the visits that ran under this UID of the host's
    #[arg(long)]
    uid: Option<u32>,
    /// Only from then on: a date or time in UTC, or how long ago, as in 2h
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<Time>,
    /// Only before then
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<Time>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Log {
    #[command(flatten)]
    filter: Filter,
    /// Only lines of these kinds
    #[arg(long, value_delimiter = ',', value_name = "KIND", value_parser = one_of::<Kind>(&Kind::NAMES))]
    event: Vec<Kind>,
    /// Go on to show lines as they are written
    #[arg(long, short)]
    follow: bool,
}

#[derive(clap::Args)]
pub struct Usage {
    #[command(flatten)]
    filter: Filter,
    /// What each row covers, in UTC
    #[arg(long, default_value = "day", value_parser = one_of::<Period>(&Period::NAMES))]
    period: Period,
}

/// For an enum that serde knows by `names`.
fn one_of<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    names: &'static [&str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value(name.into()))
}

fn moment(text: &str) -> Result<Time> {
    let date = |text: &str| humantime::parse_rfc3339_weak(text).ok();
    let ago =
        || Some(Time::now().0.checked_sub(text.parse::<Span>().ok()?.0).unwrap_or(UNIX_EPOCH));
    let found = date(text).or_else(|| date(&format!("{text} 00:00:00"))).or_else(ago);
    found.map(Time).context("write it like 2030-01-31, 2030-01-31T09:00:00 or 2h")
}

impl Filter {
    fn passes(&self, Line { subject, time, .. }: &Line) -> bool {
        let journey = subject.journey.as_deref().unwrap_or_default();
        self.id.as_ref().is_none_or(|id| journey.starts_with(&id.to_ascii_lowercase()))
            && self.signer.is_none_or(|key| Some(key.to_string()) == subject.signer)
            && self.key.is_none_or(|key| Some(key.to_string()) == subject.key)
            && (self.uid.is_none() || self.uid == subject.uid)
            && self.since.is_none_or(|since| *time >= since)
            && self.until.is_none_or(|until| *time < until)
    }

    /// Gives each line that passes, up to the log's present end.
    fn read(&self, log: &mut Reader, mut each: impl FnMut(Line) -> Result<()>) -> Result<()> {
        while let Some(line) = log.next_line()? {
            if self.passes(&line) {
                each(line)?;
            }
        }
        match std::mem::take(&mut log.damaged) {
            0 => {}
            count => say(format_args!("damaged lines that are left out: {count}")),
        }
        Ok(())
    }
}

pub fn log(Log { filter, event, follow }: Log, home: &Home) -> Result<u8> {
    let mut log = Reader::new(home.audit());
    loop {
        filter.read(&mut log, |line| {
            if event.is_empty() || event.contains(&line.event) {
                print(if filter.json { line.to_json()? } else { in_words(&line) } + "\n")?;
            }
            Ok(())
        })?;
        if !follow {
            return Ok(0);
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

fn in_words(Line { time, event, subject, detail, .. }: &Line) -> String {
    let event = format!("{event:?}").to_lowercase();
    let (journey, uid) = (subject.journey.as_deref(), subject.uid.map(|uid| uid.to_string()));
    let [journey, uid, signer] =
        [journey, uid.as_deref(), subject.signer.as_deref()].map(|known| known.unwrap_or("-"));
    let mut words = format!("{time} {journey:20} {event:10} uid={uid} signer={signer}");
    for (key, value) in detail {
        words += &match value {
            Value::String(text) if dago_common::text::is_plain_name(text) => {
                format!(" {key}={text}")
            }
            value => format!(" {key}={value}"),
        };
    }
    printable(&words)
}

pub fn usage(Usage { filter, period }: Usage, home: &Home) -> Result<u8> {
    #[derive(serde::Serialize)]
    struct Row<'a> {
        period: &'a str,
        signer: &'a Option<String>,
        #[serde(flatten)]
        sums: &'a Sums,
    }
    let mut all: BTreeMap<(String, Option<String>), Sums> = BTreeMap::new();
    filter.read(&mut Reader::new(home.audit()), |line| {
        if line.event == Kind::End {
            all.entry((period.of(&line), line.subject.signer.clone())).or_default().add(&line);
        }
        Ok(())
    })?;
    let rows = all.iter().map(|((period, signer), sums)| Row { period, signer, sums });
    if filter.json {
        print(json(&rows.collect::<Vec<_>>())?)?;
        return Ok(0);
    }
    let head =
        ["PERIOD", "SIGNER", "VISITS", "CPU", "WALL", "PEAK MEMORY", "OUTPUT", "SENT", "RECEIVED"];
    let cells = |Row { period, signer, sums }| {
        let [cpu, wall] = [sums.cpu_seconds, sums.wall_seconds].map(|time| format!("{time:.2}s"));
        let [memory, output, sent, received] =
            [sums.peak_memory_bytes, sums.output_bytes, sums.sent_bytes, sums.received_bytes]
                .map(|bytes| Size(bytes).rounded());
        let signer = signer.as_deref().unwrap_or("(unsigned)");
        row([&period, &signer, &sums.visits, &cpu, &wall, &memory, &output, &sent, &received])
    };
    print(table(std::iter::once(head.map(str::to_owned).to_vec()).chain(rows.map(cells))))?;
    Ok(0)
}
