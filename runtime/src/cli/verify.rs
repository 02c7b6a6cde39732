//! `dago verify`.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dago_agent::trail::Extent;
use dago_agent::verdict::{self, KnownHosts, Verdict};
use dago_common::text::say;

use super::notebook::Notebook;
use super::origin::Origin;
use super::table::{row, table};
use super::{json, options, print};

pub fn verify(
    (origin, id): (Origin, String),
    notebook: &Notebook,
    save: Option<&Path>,
    list: Option<&Path>,
    is_origin: bool,
    as_json: bool,
) -> Result<u8> {
    let usual = notebook.home.config.join("host_keys");
    let path = list.unwrap_or(&usual);
    let text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && list.is_none() => String::new(),
        text => text.with_context(|| format!("can't read {}", path.display()))?,
    };
    let known = KnownHosts::parse(&text).with_context(|| path.display().to_string())?;

    let (end, envelope) = (origin.fetch(&id)?, origin.envelope(&id)?);
    // The ID derives from the header, so this is what ties the rest to what the owner signed.
    ensure!(
        envelope.id().as_str().starts_with(&id),
        "what came back is another journey, {}",
        envelope.id()
    );
    envelope.check_header()?;
    let first = match &origin {
        Origin::There(_, host) if is_origin => Some(host.to_string()),
        _ => None,
    };
    let archive = end.archive().context("no archive came")?;
    let mut findings = verdict::judge(&envelope, archive, &known, first.as_deref())?;
    let result = Extent::of(archive)?;
    if notebook.shown(&envelope.id())?.iter().any(|shown| *shown != result) {
        let why =
            "the result that you were shown differs; this host or one on the way back changed it";
        findings.last_mut().context("the trail is empty")?.raise(Verdict::Altered, why.into());
    }
    save.iter().try_for_each(|path| options::save(archive, path))?;
    let worst = [Verdict::Altered, Verdict::Unverified].into_iter();
    let worst =
        worst.filter_map(|verdict| findings.iter().find(|one| one.verdict == verdict)).next();

    let (verdict, signer) = (worst.map_or(Verdict::Verified, |one| one.verdict), envelope.signer());
    let word = |verdict: Verdict| format!("{verdict:?}").to_lowercase();
    let rows = findings.iter().map(|one| {
        row([&one.hop, &one.host, &word(one.verdict), &one.why.as_deref().unwrap_or_default()])
    });
    print(match as_json {
        true => json(&serde_json::json!({
            "id": envelope.id(), "signer": signer, "verdict": verdict, "first": worst, "visits": findings,
        }))?,
        false => table(std::iter::once(row([&"HOP", &"HOST", &"VERDICT", &"WHY"])).chain(rows)),
    })?;
    match (worst, signer) {
        (Some(one), _) if verdict == Verdict::Altered => {
            say(format_args!("altered at {}, hop {}", one.suspect, one.hop))
        }
        (Some(one), _) => say(format_args!(
            "unverified at {}, hop {}; get that host's key from its owner, and add it to {}",
            one.host,
            one.hop,
            path.display()
        )),
        (None, Some(signer)) if envelope.id().is_child() => say(format_args!(
            "verified, with the code that its host vouches was sent by an agent of {signer}"
        )),
        (None, Some(signer)) => say(format_args!("verified, with the code that {signer} signed")),
        (None, None) => say("the trail is verified; the agent was not signed, so its code is not"),
    }
    Ok(u8::from(worst.is_some()))
}
