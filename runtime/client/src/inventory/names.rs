//! Ranges in hosts' names: Ansible's `web[01:03]` on the way in, and `web[01-03]` on the way out.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use anyhow::{Context, Result, ensure};

const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const MAX_PATTERN: usize = 512;

/// The names that `pattern` stands for, and its port.
pub(super) fn expand(pattern: &str, most: usize) -> Result<(Vec<String>, Option<u16>)> {
    ensure!(pattern.len() <= MAX_PATTERN, "{pattern:.40}… is too long for a host's name");
    let (mut rest, port) = split_port(pattern)?;
    let mut names = vec![String::new()];
    while let Some((before, after)) = rest.split_once('[') {
        let unclosed =
            || format!("{pattern} has a range that is not like [01:10], [1:9:2] or [a:f]");
        let (range, after) = after.split_once(']').with_context(unclosed)?;
        let values = values(range, most).with_context(unclosed)?;
        ensure!(names.len() * values.len() <= most, "{pattern} stands for over {most} hosts");
        names = names
            .iter()
            .flat_map(|name| values.iter().map(move |value| format!("{name}{before}{value}")))
            .collect();
        rest = after;
    }
    Ok((names.into_iter().map(|name| name + rest).collect(), port))
}

fn split_port(pattern: &str) -> Result<(&str, Option<u16>)> {
    let is_ipv6 = |text: &str| text.parse::<Ipv6Addr>().is_ok();
    let outside_ranges =
        |text: &str| text.split(['[', ']']).step_by(2).any(|part| part.contains(':'));
    let split = pattern
        .rsplit_once(':')
        .filter(|(name, port)| !port.contains(']') && !outside_ranges(name));
    let (name, port) = split.map_or((pattern, None), |(name, port)| (name, Some(port)));
    let port =
        port.map(|port| port.parse().with_context(|| format!("{pattern} does not end in a port")));
    let bare =
        name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).filter(|name| is_ipv6(name));
    Ok((bare.unwrap_or(name), port.transpose()?))
}

/// One more than `most` is enough to be refused.
fn values(range: &str, most: usize) -> Option<Vec<String>> {
    let (first, last, step) = match *Vec::from_iter(range.split(':')) {
        [first, last] => (first, last, 1),
        [first, last, step] => (first, last, step.parse().ok().filter(|&step| step > 0)?),
        _ => return None,
    };
    let letter = |text: &str| LETTERS.find(text).filter(|_| text.len() == 1);
    if let Some((first, last)) = letter(first).zip(letter(last)) {
        return (first <= last)
            .then(|| LETTERS[first..=last].chars().step_by(step).map(String::from).collect());
    }
    let width = if first.len() > 1 && first.starts_with('0') { first.len() } else { 0 };
    let numbers =
        if first.is_empty() { 0 } else { first.parse::<u64>().ok()? }..=last.parse().ok()?;
    (width == 0 || last.len() == width).then(|| {
        numbers.step_by(step).take(most + 1).map(|number| format!("{number:0width$}")).collect()
    })
}

/// `names` on one line, with those that differ only in their last number as a range.
pub fn fold(names: &[&str]) -> String {
    let mut families = BTreeMap::<_, Vec<&str>>::new();
    for name in names {
        let end = name.rfind(|letter: char| letter.is_ascii_digit()).map_or(0, |at| at + 1);
        let before = name[..end].trim_end_matches(|letter: char| letter.is_ascii_digit());
        families.entry((before, &name[end..])).or_default().push(&name[before.len()..end]);
    }
    let family = |((before, after), mut numbers): ((&str, &str), Vec<&str>)| {
        numbers.sort_by_key(|number| (number.len(), *number));
        let follows = |one: &&str, next: &&str| {
            one.parse::<u32>()
                .is_ok_and(|number| format!("{:01$}", u64::from(number) + 1, one.len()) == *next)
        };
        let runs = numbers.chunk_by(follows).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run.concat(),
        });
        match &numbers[..] {
            [one] => format!("{before}{one}{after}"),
            _ => format!("{before}[{}]{after}", Vec::from_iter(runs).join(",")),
        }
    };
    Vec::from_iter(families.into_iter().map(family)).join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_folded_by_their_last_number() {
        let names = ["web10", "db", "web08", "web09", "a1.x", "web12", "n9", "n10", "a2.y"];
        assert_eq!(super::fold(&names), "db,a1.x,a2.y,n[9-10],web[08-10,12]");
    }

    #[test]
    fn a_range_that_would_fill_the_memory_is_refused() {
        for pattern in ["a[0:99999999999]", "a[0:999][0:999]", "a[1:9:0]", "a[01:100]", "a[1"] {
            assert!(super::expand(pattern, 100_000).is_err(), "{pattern}");
        }
    }
}
