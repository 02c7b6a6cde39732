//! `dago review`, `dago release`, `dago reject` and `dago evidence`.

mod page;
mod preview;
mod text;

use std::fs::File;
use std::path::{Component, PathBuf};

use anyhow::{Result, bail, ensure};
use dago::cli::options::{Copying, Results};
use dago::cli::table::{brief, row, table};
use dago::cli::{json, print};
use dago_agent::{Report, sealed};
use dago_archive::returned::Run;
use dago_common::text::say;
use dago_host::Host;
use dago_host::evidence::contents::{self, Shown};
use dago_host::evidence::{Evidence, Facts};
use dago_host::journey::review::{self, Decision, Held};
use dago_host::spool::Part;
use serde_json::json;

#[derive(clap::Args)]
pub struct Review {
    /// The journey's ID, or the start of it [default: list them]
    id: Option<String>,
    /// Copy the files that are listed into this folder
    #[arg(long, value_name = "DIR", requires = "id")]
    out: Option<PathBuf>,
    #[command(flatten)]
    copying: Copying,
    /// Copy all that the sender sent into this folder
    #[arg(long, value_name = "DIR", requires = "id")]
    code: Option<PathBuf>,
    /// Write it as one web page, with tables and pictures; - is standard output
    #[arg(long, value_name = "FILE", requires = "id", conflicts_with = "json")]
    html: Option<PathBuf>,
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

/// One visit, as a steward is shown it: before the decision all that it made, and afterwards what left.
struct Case {
    facts: Facts,
    report: Option<Report>,
    code: Vec<Shown>,
    /// The names of the other files that came.
    others: Vec<String>,
    files: Vec<Shown>,
    streams: [Vec<u8>; 2],
    is_held: bool,
}

impl Case {
    /// Each with its label.
    fn summary(&self) -> Vec<(&'static str, String)> {
        let Facts { id, name, signer, arrived, command, env, workdir, code, .. } = &self.facts;
        let ending = self.report.as_ref().map(|report| {
            let message = report.message.as_ref().map(|message| format!(": {message}"));
            report.outcome() + &message.unwrap_or_default()
        });
        let command = shlex::try_join(command.iter().map(String::as_str)).ok();
        let quoted = |(name, value): (&String, &String)| {
            format!("{name}={}", shlex::try_quote(value).unwrap_or_default())
        };
        let env = env.iter().map(quoted).reduce(|all, next| format!("{all} {next}"));
        let lines = [
            ("Journey", Some(id.to_string())),
            ("Name", Some(name.clone())),
            ("Sender", Some(sender(&self.facts))),
            ("Signed by", Some(signer.clone().unwrap_or("nobody".into()))),
            ("Arrived", Some(arrived.to_string())),
            ("Command", command.filter(|command| !command.is_empty())),
            ("Variables", env),
            ("Folder", workdir.clone()),
            ("Archive", Some(format!("{} bytes, SHA-256 {}", code.bytes, code.sha256))),
            ("Ending", ending),
            ("Decision", (!self.is_held).then(|| decision(&self.facts))),
        ];
        lines.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
    }

    fn heading_of_files(&self) -> &'static str {
        if self.is_held { "Made or changed" } else { "Released" }
    }

    fn named_streams(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let named = ["Output", "Errors"].into_iter().zip(self.streams.iter().map(Vec::as_slice));
        named.filter(|(_, bytes)| !bytes.is_empty())
    }

    fn note_on_others(&self) -> Option<String> {
        let (count, first) =
            (self.others.len(), self.others[..self.others.len().min(10)].join(", "));
        let rest = if count > 10 { ", …" } else { "" };
        (count > 0).then(|| {
            format!("{count} more files came with it, which --code DIR copies: {first}{rest}")
        })
    }

    /// DAGO seals only after a release, so this is the agent's own doing, or another host's.
    fn warning(&self) -> Option<String> {
        let files = self.files.iter().filter(|file| file.has_armour).map(|file| &*file.path);
        let streams = self.named_streams().filter(|(_, bytes)| sealed::has_armour(bytes));
        let names = Vec::from_iter(files.chain(streams.map(|(name, _)| name))).join(", ");
        (!names.is_empty()).then(|| {
            format!("Encrypted text that can't be shown is in: {names}. It may hold anything.")
        })
    }

    fn json(&self) -> serde_json::Value {
        let text = String::from_utf8_lossy;
        let with_text = |file: &Shown| {
            let mut value = json!(file);
            value["preview"] =
                json!(preview::text_of(&file.head, preview::LONG).map(|(text, _)| text));
            value
        };
        let result = self.files.iter().find(|file| file.path == dago_wire::RESULT);
        let mut all = json!(self.facts);
        for (key, value) in [
            ("report", json!(self.report)),
            ("code_files", self.code.iter().map(with_text).collect()),
            ("files", self.files.iter().map(with_text).collect()),
            ("result", json!(result.map(|file| text(&file.head)).unwrap_or_default())),
            ("output", json!(text(&self.streams[0]))),
            ("errors", json!(text(&self.streams[1]))),
            ("warning", json!(self.warning())),
        ] {
            all[key] = value;
        }
        all
    }
}

fn sender(facts: &Facts) -> String {
    facts.sender.as_ref().map_or(facts.owner.clone(), |name| format!("{name} ({})", facts.owner))
}

fn decision(facts: &Facts) -> String {
    let Some(decided) = &facts.decision else { return "none, so nothing has left".into() };
    let (verb, rest) = match (decided.is_release, decided.status, &decided.reason) {
        (true, true, _) => ("released", ", with the status".into()),
        (true, false, _) => ("released", ", without the status".into()),
        (false, _, why) => {
            ("rejected", why.as_ref().map(|why| format!(": {why}")).unwrap_or_default())
        }
    };
    format!("{verb} by {} at {}{rest}", decided.steward, decided.at)
}

impl Review {
    fn show(&self, case: &Case, code: &File, after: Option<Run>) -> Result<u8> {
        let came = Run { returned: code, original: None, is_command: false, has_moved: false };
        for (out, copying, run) in
            [(&self.out, self.copying, after), (&self.code, Copying::default(), Some(came))]
        {
            let mut warnings = Vec::new();
            let results = Results { out: out.clone(), copying, ..Results::default() };
            results.prepare()?;
            let written = run.map_or(Ok(()), |run| results.write_files(run, &mut warnings));
            warnings.iter().for_each(say);
            written?;
        }
        match &self.html {
            Some(file) => crate::html::write(file, &page::of(case)?, 0o600)?,
            None => print(if self.json { json(&case.json())? } else { text::of(case) })?,
        }
        Ok(0)
    }
}

pub fn review(arguments: Review, host: &Host) -> Result<u8> {
    let Some(id) = &arguments.id else { return list_held(host, arguments.json) };
    let held = Held::find(host, id)?;
    let (before, after) = (held.open(Part::Arrival)?, held.open(Part::Departure)?);
    let facts = held.evidence(host)?.facts;
    let ((code, others), is_command) =
        (contents::code(&before, &facts.command)?, !facts.command.is_empty());
    let (files, streams) = (contents::changes(Some(&before), &after)?, held.output()?);
    let case =
        Case { facts, report: Some(held.report), code, others, files, streams, is_held: true };
    let run = Run { returned: &after, original: Some(&before), is_command, has_moved: false };
    arguments.show(&case, &before, Some(run))
}

fn list_held(host: &Host, as_json: bool) -> Result<u8> {
    let mut rows = vec![row([&"ID", &"NAME", &"AGE", &"OUTCOME", &"SENDER"])];
    let mut objects = Vec::new();
    for Held { record, report, .. } in Held::all(host)? {
        let (id, owner, name) = (record.envelope.id(), &record.envelope.owner, record.name());
        let sender =
            owner.parse().ok().and_then(|key| host.config.party(key)).map(|(name, _)| name);
        let age = brief(record.arrived.age());
        rows.push(row([&id, &name, &age, &report.outcome(), &sender.unwrap_or(owner)]));
        objects.push(json!({
            "id": id, "name": name, "owner": owner, "sender": sender, "arrived": record.arrived, "report": report,
        }));
    }
    Ok(print(if as_json { json(&objects)? } else { table(rows) }).map(|()| 0)?)
}

pub fn evidence(arguments: Review, host: &Host) -> Result<u8> {
    let found = Evidence::find(host, arguments.id.as_deref().unwrap_or_default())?;
    let Some(id) = &arguments.id else {
        let (count, mut all) = (found.len(), Vec::new());
        found.into_iter().for_each(|one| one.map_or_else(say, |one| all.push(one.facts)));
        let line = |one: &Facts| {
            row([
                &one.id,
                &one.name,
                &one.sender.as_ref().unwrap_or(&one.owner),
                &one.arrived,
                &decision(one),
            ])
        };
        let heading = row([&"ID", &"NAME", &"SENDER", &"ARRIVED", &"DECISION"]);
        print(if arguments.json {
            json(&all)?
        } else {
            table([heading].into_iter().chain(all.iter().map(line)))
        })?;
        return Ok(u8::from(all.len() < count));
    };
    let found = found.into_iter().collect::<Result<Vec<_>>>()?;
    let evidence = match &found[..] {
        [one] => one,
        [] => bail!("no evidence of {id} is kept here; `dago evidence` lists what is"),
        many => {
            let names = Vec::from_iter(many.iter().map(Evidence::name)).join(", ");
            bail!("{id} could be any of {names}; give more of it")
        }
    };
    let (came, facts) = (evidence.code()?, evidence.facts.clone());
    let (archive, streams) = evidence.released()?.unzip();
    ensure!(
        archive.is_some() || arguments.out.is_none(),
        "nothing of {id} was released; --code DIR copies what ran"
    );
    let (code, others) = contents::code(&came, &facts.command)?;
    let files = archive
        .as_ref()
        .map(|archive| contents::changes(None, archive))
        .transpose()?
        .unwrap_or_default();
    let report = facts.decision.as_ref().map(|decided| decided.report.clone());
    let case = Case {
        facts,
        report,
        code,
        others,
        files,
        streams: streams.unwrap_or_default(),
        is_held: false,
    };
    let run = archive.as_ref().map(|returned| Run {
        returned,
        original: None,
        is_command: false,
        has_moved: false,
    });
    arguments.show(&case, &came, run)
}
