//! Ansible's INI format.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::{ALL, Inventory, UNGROUPED, Variables};

pub(super) fn read(text: &str, inventory: &mut Inventory) -> Result<()> {
    let (mut section, mut declared) = ((UNGROUPED, "hosts"), BTreeSet::from([ALL, UNGROUPED]));
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if !line.is_empty() && !line.starts_with(['#', ';']) {
            read_line(line, &mut section, inventory)
                .with_context(|| format!("line {}", index + 1))?;
            declared.extend((section.1 != "vars").then_some(section.0));
        }
    }
    match inventory.order.iter().find(|name| !declared.contains(name.as_str())) {
        Some(name) => {
            bail!("the group {name} has no section [{name}] or [{name}:children]; is it mistyped?")
        }
        None => Ok(()),
    }
}

/// `section` is the group, and what its lines are.
fn read_line<'a>(
    line: &'a str,
    section: &mut (&'a str, &'a str),
    inventory: &mut Inventory,
) -> Result<()> {
    let uncommented = line.split('#').next().unwrap_or_default().trim_end();
    let heading = uncommented.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    if let Some(heading) =
        heading.filter(|heading| !heading.contains([']', ' ']) && heading.matches(':').count() < 2)
    {
        *section = heading.split_once(':').unwrap_or((heading, "hosts"));
        inventory.group(section.0);
        return match section.1 {
            "hosts" | "vars" | "children" => Ok(()),
            _ => bail!(
                "{uncommented} is no section; write [GROUP], [GROUP:vars] or [GROUP:children]"
            ),
        };
    }
    match *section {
        (group, "children") => inventory.add_child(group, uncommented),
        (group, "vars") => inventory.group(group).variables.extend(variable(line)?),
        (group, _) => {
            let words = shlex::split(line).context("a quote is not closed")?;
            let [pattern, rest @ ..] = &words[..] else { return Ok(()) };
            let variables = rest.iter().filter_map(|word| variable(word).transpose());
            inventory.add_hosts(pattern, group, &variables.collect::<Result<Variables>>()?)?;
        }
    }
    Ok(())
}

/// Ansible reads a value as Python would, if Python can.
fn variable(text: &str) -> Result<Option<(String, String)>> {
    let (name, value) = text.split_once('=').with_context(|| {
        format!("{text:.80?} is no NAME=VALUE; write one host a line, with its variables after it")
    })?;
    let (name, value) = (name.trim(), value.trim());
    let uncommented = value.split('#').next().unwrap_or_default().trim_end();
    let quoted =
        ['"', '\''].iter().find_map(|&quote| Some(value.strip_prefix(quote)?.split_once(quote)?.0));
    let value =
        quoted.or(uncommented.parse::<i64>().is_ok().then_some(uncommented)).unwrap_or(value);
    Ok(name.starts_with("ansible_").then(|| (name.into(), value.into())))
}
