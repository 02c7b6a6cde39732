//! Each answer once, under the hosts that gave it.

use std::collections::BTreeMap;

use dago_client::inventory::fold;
use dago_common::text::{printable, printable_line};

use super::Line;

/// The commonest comes first, so that the odd ones stay on the screen.
pub fn show(lines: &[Line]) -> String {
    let mut groups = BTreeMap::<_, Vec<&str>>::new();
    for Line { outcome, answer } in lines {
        let message = outcome.report.as_ref().and_then(|report| report.message.clone());
        let detail = outcome
            .detail
            .as_ref()
            .map(|detail| detail.replace(&outcome.destination.to_string(), "the host"));
        // What was cut off may differ.
        let alone = answer.truncated.then_some(&outcome.host);
        let key = (
            &outcome.outcome,
            message.or(detail),
            [&answer.stdout, &answer.result, &answer.stderr],
            alone,
        );
        groups.entry(key).or_default().push(&outcome.host);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, hosts)| (std::cmp::Reverse(hosts.len()), hosts[0]));
    let mut text = String::new();
    for ((outcome, detail, streams, _), hosts) in groups {
        let detail = detail.map(|detail| format!(": {detail}")).unwrap_or_default();
        text += &printable(&format!("{} ({}): {outcome}{detail}", fold(&hosts), hosts.len()));
        text += "\n";
        for (bar, bytes) in ["|", "|", "!"].into_iter().zip(streams) {
            text.extend(
                String::from_utf8_lossy(bytes)
                    .lines()
                    .map(|line| format!("  {bar} {}\n", printable_line(line))),
            );
        }
    }
    text
}
