//! Ansible's patterns, for `--limit`.

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::{Context, Result, ensure};
use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use wildmatch::WildMatch;

use super::{Inventory, read_text};

/// The hosts of the plain terms, less those that a `&` term lacks or a `!` term has.
pub(super) fn pick(inventory: &Inventory, limit: &str) -> Result<BTreeSet<usize>> {
    let (mut picked, mut narrowing) = (None::<BTreeSet<usize>>, Vec::new());
    let terms = terms(inventory, limit);
    ensure!(!terms.is_empty(), "--limit is empty; leave it out to send to every host");
    for term in terms {
        match term.strip_prefix(['&', '!']) {
            Some(rest) => narrowing
                .push((term.starts_with('&'), BTreeSet::from_iter(hosts(inventory, rest)?))),
            None => picked.get_or_insert_default().extend(hosts(inventory, term)?),
        }
    }
    let mut picked = picked.unwrap_or_else(|| (0..inventory.hosts.len()).collect());
    picked.retain(|host| {
        narrowing.iter().all(|(is_wanted, hosts)| hosts.contains(host) == *is_wanted)
    });
    // An empty list of failures is nothing to do. Any other limit that picks nobody is a mistake.
    ensure!(!picked.is_empty() || limit.contains('@'), "--limit {limit} picks no host");
    Ok(picked)
}

/// Commas part them, or else the colons outside brackets.
fn terms<'a>(inventory: &Inventory, limit: &'a str) -> Vec<&'a str> {
    let is_one = inventory.by_name.contains_key(limit.trim_start_matches(['&', '!']));
    let (has_commas, mut is_inside) = (limit.contains(',') || is_one, false);
    let parts = limit.split(|letter| {
        is_inside = letter == '[' || is_inside && letter != ']';
        letter == ',' || !has_commas && !is_inside && (letter == ':' || letter == ' ')
    });
    parts.map(str::trim).filter(|term| !term.is_empty()).collect()
}

fn hosts(inventory: &Inventory, term: &str) -> Result<Vec<usize>> {
    if let Some(&index) =
        inventory.by_name.get(term).filter(|_| !inventory.groups.contains_key(term))
    {
        return Ok(vec![index]);
    }
    if let Some(path) = term.strip_prefix('@') {
        let text = File::open(path).map_err(Into::into).and_then(read_text);
        let text = text.with_context(|| format!("--limit: can't read {path}"))?;
        let names = text.lines().filter_map(|line| line.split_whitespace().next());
        let names = names.filter(|name| !name.starts_with(['#', '@']));
        return Ok(names.map(|name| hosts(inventory, name)).collect::<Result<Vec<_>>>()?.concat());
    }
    let subscript = term
        .strip_suffix(']')
        .and_then(|rest| rest.rsplit_once('['))
        .filter(|_| !term.starts_with('~'));
    let pattern = subscript.map_or(term, |(pattern, _)| pattern);
    let matches: Box<dyn Fn(&str) -> bool> = match pattern.strip_prefix('~') {
        Some(regex) => {
            let built = Regex::builder()
                .syntax(syntax::Config::new().unicode(false).utf8(false))
                .build(&format!("^(?:{regex})"));
            let regex = built.ok().with_context(|| {
                format!("--limit: {regex} is not a regular expression that DAGO reads")
            })?;
            Box::new(move |name| regex.is_match(name))
        }
        None => {
            let wildcards = WildMatch::new(pattern);
            Box::new(move |name| wildcards.matches(name))
        }
    };
    let groups = Vec::from_iter(inventory.order.iter().filter(|name| matches(name)));
    let mut found = Vec::from_iter(groups.iter().flat_map(|name| inventory.hosts_of(name)));
    if groups.is_empty() || pattern.starts_with('~') || pattern.contains(['.', '?', '*']) {
        found.extend((0..inventory.hosts.len()).filter(|&index| {
            let host = &inventory.hosts[index];
            matches(&host.name) || matches(&host.bare_name())
        }));
    }
    // Ansible only warns, but a mistyped `!term` would reach the very hosts that it was to spare.
    ensure!(!groups.is_empty() || !found.is_empty(), "--limit: no host or group is called {term}");
    let Some((_, subscript)) = subscript else { return Ok(found) };
    slice(&found, subscript).with_context(|| {
        format!("--limit: {term} picks no host; write GROUP[0], GROUP[-1], GROUP[0:2] or GROUP[3:]")
    })
}

/// Both ends count.
fn slice(hosts: &[usize], subscript: &str) -> Option<Vec<usize>> {
    let Some((first, last)) = subscript.split_once(':') else {
        let index = subscript.parse::<isize>().ok()?;
        return hosts
            .get(if index < 0 { hosts.len().checked_add_signed(index)? } else { index as usize })
            .map(|&one| vec![one]);
    };
    let end = if last.is_empty() {
        hosts.len()
    } else {
        last.parse::<usize>().ok()?.saturating_add(1).min(hosts.len())
    };
    hosts.get(first.parse().ok()?..end).map(<[_]>::to_vec)
}
