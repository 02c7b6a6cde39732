//! Ansible's YAML format, and the files of `group_vars` and `host_vars`.

use anyhow::{Context, Result, bail, ensure};
use serde_norway::Value;

use super::{CONVERT, Inventory, Variables};

/// For a file whose name does not say. In a plain list too, a line may end in a colon.
pub(super) fn looks_like(text: &str) -> bool {
    let mut lines =
        text.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#'));
    let first = lines.next().unwrap_or_default().split(" #").next().unwrap_or_default().trim();
    let is_key = first.ends_with(':') && lines.any(|line| line.starts_with(' '));
    first.starts_with("---")
        || first.starts_with("%YAML")
        || first.starts_with('{')
        || is_key
        || first.split(' ').next().is_some_and(|word| word != first && word.ends_with(':'))
}

fn parse(text: &str) -> Result<Value> {
    let mut value: Value = serde_norway::from_str(text)?;
    value.apply_merge()?;
    Ok(value)
}

pub(super) fn read(text: &str, inventory: &mut Inventory) -> Result<()> {
    let top = parse(text)?;
    ensure!(
        top.get("plugin").is_none_or(|name| !name.is_string()),
        "DAGO runs no inventory plugin; {CONVERT}"
    );
    ensure!(top.get("_meta").is_none(), "this is the JSON of an inventory script; {CONVERT}");
    entries(&top)?.into_iter().try_for_each(|(name, body)| read_group(&name, body, inventory))
}

/// The parser has bounded the depth.
fn read_group(name: &str, body: &Value, inventory: &mut Inventory) -> Result<()> {
    inventory.group(name);
    for (key, value) in entries(body).with_context(|| format!("the group {name}"))? {
        let entries = || entries(value).with_context(|| format!("`{key}` of the group {name}"));
        match &*key {
            "vars" => inventory.group(name).variables.extend(variables(value)?),
            "hosts" => entries()?.into_iter().try_for_each(|(pattern, its)| {
                inventory.add_hosts(&pattern, name, &variables(its)?)
            })?,
            "children" => {
                for (child, body) in entries()? {
                    inventory.add_child(name, &child);
                    read_group(&child, body, inventory)?;
                }
            }
            _ => bail!("the group {name} has `{key}`; put it under `hosts`, `children` or `vars`"),
        }
    }
    Ok(())
}

/// One name may stand for a mapping with only that key.
fn entries(value: &Value) -> Result<Vec<(String, &Value)>> {
    match value {
        Value::Null => Ok(Vec::new()),
        Value::String(name) => Ok(vec![(name.clone(), &Value::Null)]),
        Value::Mapping(all) => all
            .iter()
            .map(|(key, value)| Ok((scalar(key).context("a key is no name")?, value)))
            .collect(),
        _ => bail!("it must be a mapping; write `NAME:` on each line, with no dash"),
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(truth) => Some(truth.to_string()),
        Value::Null => Some(String::new()),
        Value::Tagged(tagged) if tagged.tag == "vault" => Some("$ANSIBLE_VAULT".into()),
        Value::Tagged(tagged) => scalar(&tagged.value),
        Value::Sequence(_) | Value::Mapping(_) => None,
    }
}

fn variables(value: &Value) -> Result<Variables> {
    let ours = entries(value)?.into_iter().filter(|(name, _)| name.starts_with("ansible_"));
    Ok(ours.map(|(name, value)| (name, scalar(value).unwrap_or("[…]".into()))).collect())
}

pub(super) fn read_variables(text: &str) -> Result<Variables> {
    variables(&parse(text)?)
}
