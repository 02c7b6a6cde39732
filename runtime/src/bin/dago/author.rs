//! `dago new`, `pack` and `inspect`.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dago::cli::table::{row, table};
use dago::cli::{json, options, print, stdout};
use dago_agent::signed::Signed;
use dago_agent::{Envelope, Header, Metadata};
use dago_archive::source::Source;
use dago_archive::{Kind, check_stays_inside, stored};
use dago_client::signing::Signing;
use dago_client::{MAX_ARCHIVE, Sender, temporary_file};
use dago_common::text::say;
use dago_common::units::Size;
use dago_wire::data::Value;
use serde_json::json;

const CODE: &str = r#"#!/bin/bash
# This runs from the top on every host, with the variables of agent.data already set.
# shellcheck disable=SC2154

echo "hello from $DAGO_HOST"
result "$DAGO_HOST runs $(uname -sr)"

# On to the next host of the route. `go` returns only if that host can't be reached or says no.
read -ra hosts <<<"$route"
while ((${#hosts[@]})); do
  next=${hosts[0]}
  hosts=("${hosts[@]:1}")
  setdata route "${hosts[*]}"
  go "$next" || result "$next was skipped"
done
"#;

const DATA: &str =
    "# The hosts to visit after the first, as in route='penne maccheroni'\nroute=''\n";

/// How much of the result, or of a variable, `inspect` shows.
const PREVIEW: usize = 2000;

pub fn new(folder: &Path) -> Result<u8> {
    let shown = folder.display();
    let name = folder.file_name().context("give the agent a name")?.to_string_lossy();
    let is_free =
        fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
    ensure!(is_free, "{shown} is there already; choose another name");
    let manifest = format!(
        "name = {}\n\n# Limits to ask for, as in:\n# memory = \"128MiB\"\n",
        toml::Value::from(&*name)
    );
    fs::create_dir_all(folder).with_context(|| format!("can't make {shown}"))?;
    for (file, text) in
        [(dago_wire::CODE, CODE), (dago_wire::DATA, DATA), (dago_wire::MANIFEST, &manifest)]
    {
        fs::write(folder.join(file), text)?;
    }
    fs::set_permissions(folder.join(dago_wire::CODE), fs::Permissions::from_mode(0o755))?;
    let quoted = shlex::try_quote(&folder.to_string_lossy())?.into_owned();
    say(format_args!(
        "wrote {shown}; try it here with `dago-run {quoted}`, then `dago send HOST {quoted}`"
    ));
    Ok(0)
}

fn packed(source: &Source) -> Result<File> {
    let archive = temporary_file()?;
    source.pack(&archive, MAX_ARCHIVE).map(|_| archive)
}

pub fn pack(
    source: &Source,
    output: Option<PathBuf>,
    signing: Option<(Signing, &Sender)>,
) -> Result<u8> {
    let archive = packed(source)?;
    stored::entries(&archive, |entry, _| check_stays_inside(entry))?;
    let state = Metadata::of(&archive)?.manifest.state;
    signing.map(|(signing, sender)| signing.sign_archive(sender, &archive, &state)).transpose()?;
    let is_named = output.is_some();
    let output = output.unwrap_or_else(|| Path::new(&source.name()).with_extension("tar"));
    if stdout::is_meant(&output) {
        return stdout::write_archive(&archive).map(|()| 0);
    }
    let is_source = source.agent.and_then(|agent| agent.canonicalize().ok())
        == Some(std::path::absolute(&output)?);
    ensure!(
        is_named || !is_source,
        "{} is the agent itself; name the new archive with -o",
        output.display()
    );
    options::save(&archive, &output)?;
    say(format_args!("wrote {} ({})", output.display(), Size(archive.metadata()?.len()).rounded()));
    Ok(0)
}

#[derive(serde::Serialize)]
struct Item {
    path: String,
    kind: &'static str,
    mode: String,
    bytes: u64,
    target: Option<String>,
}

fn items(archive: &File) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    stored::entries(archive, |entry, _| {
        let (kind, bytes, target) = match &entry.kind {
            Kind::File { size } => ("file", *size, None),
            Kind::Folder => ("folder", 0, None),
            Kind::Symlink(target) => ("symlink", 0, Some(target.display().to_string())),
            Kind::HardLink(target) => ("hardlink", 0, Some(target.display().to_string())),
        };
        items.push(Item {
            path: entry.path.display().to_string(),
            kind,
            mode: format!("{:03o}", entry.mode),
            bytes,
            target,
        });
        Ok(())
    })?;
    Ok(items)
}

pub fn inspect(agent: &Path, as_json: bool) -> Result<u8> {
    let source = Source { agent: Some(agent), ..Source::default() };
    let archive = packed(&source)?;
    let header = Signed::<Header>::detach(&archive)?;
    if let Some(header) = header.clone() {
        let mut envelope = Envelope::new("", "");
        envelope.adopt(header);
        envelope.check_header().and_then(|()| envelope.check_archive(&archive))?;
    }
    let (signer, expires) = header.map(|header| (header.signer, header.expires)).unzip();
    let (metadata, files) = (Metadata::of(&archive)?, items(&archive)?);
    let name = metadata.manifest.name.unwrap_or_else(|| source.name());
    let text = |bytes: &Vec<u8>| json!(String::from_utf8_lossy(bytes));
    let variable = |(name, value): (&String, &Value)| match value {
        Value::Text(bytes) => (name.clone(), text(bytes)),
        Value::Array(items) => (name.clone(), items.iter().map(text).collect()),
    };
    let data: serde_json::Map<_, _> =
        stored::Index::of(&archive)?.data()?.iter().map(variable).collect();
    let mut result = Vec::new();
    stored::result(&archive)?
        .take(if as_json { u64::MAX } else { PREVIEW as u64 })
        .read_to_end(&mut result)?;
    let (result, requests) = (String::from_utf8_lossy(&result), json!(metadata.manifest.requests));
    if as_json {
        let contact = metadata.contact;
        let all = json!({"name": name, "contact": contact, "signer": signer, "expires": expires, "requests": requests, "data": data, "result": result, "files": files});
        return Ok(print(json(&all)?).map(|()| 0)?);
    }

    let short = |(key, value): (&String, &serde_json::Value)| {
        format!("{key} = {:.PREVIEW$}", value.to_string())
    };
    let mut rows = vec![row([&"name", &name])];
    rows.extend(
        signer.zip(expires).map(|(key, end)| row([&"signed by", &format!("{key}, until {end}")])),
    );
    rows.extend(metadata.contact.iter().map(|contact| row([&"contact", contact])));
    rows.extend(
        requests
            .as_object()
            .into_iter()
            .flatten()
            .map(|request| row([&"asks for", &short(request)])),
    );
    rows.extend(data.iter().map(|variable| row([&"state", &short(variable)])));
    rows.extend(result.lines().map(|line| row([&"result", &line])));
    let files = files.iter().map(|item| {
        let path = item
            .target
            .iter()
            .fold(item.path.clone(), |path, target| format!("{path} -> {target}"));
        row([
            &item.mode,
            &if item.kind == "file" { Size(item.bytes).rounded() } else { item.kind.to_owned() },
            &path,
        ])
    });
    Ok(print(format!("{}\n{}", table(rows), table(files))).map(|()| 0)?)
}
