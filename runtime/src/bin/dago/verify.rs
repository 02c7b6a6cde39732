//! What `dago verify` prints.

use std::path::Path;

use anyhow::Result;
use dago::cli::table::{row, table};
use dago::cli::{json, options, print};
use dago_agent::verdict::Verdict;
use dago_archive::stored;
use dago_client::verify::Verification;
use dago_common::text::say;

pub fn show(verification: &Verification, save: Option<&Path>, as_json: bool) -> Result<u8> {
    let Verification { finished, envelope, findings, key_list } = verification;
    if let Some((archive, path)) = finished.archive().zip(save) {
        // This drops the notes, which no signature covers.
        stored::rewrite(archive, |_| true, &[])?;
        options::save(archive, path)?;
    }
    let worst = verification.worst();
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
            key_list.display()
        )),
        (None, Some(signer)) if envelope.id().is_child() => say(format_args!(
            "verified, with the code that its host vouches was sent by an agent of {signer}"
        )),
        (None, Some(signer)) => say(format_args!("verified, with the code that {signer} signed")),
        (None, None) => say("the trail is verified; the agent was not signed, so its code is not"),
    }
    Ok(u8::from(worst.is_some()))
}
