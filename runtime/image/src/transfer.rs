//! Copies an image to another store of the same user's, over a pair of streams. The copy is named by
//! its digest, and only the layers that the other store lacks are sent.

use std::io::{BufReader, BufWriter, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use dago_common::disk::lock_folder;
use dago_common::grants::ImageName;
use dago_common::sha256;
use dago_wire::stream::{self, IncomingFile};
use dago_wire::tree::{self, Problem};

use crate::record::FORMAT;
use crate::{Access, Draft, Image, Limits, Record, Role, Store, progress};

/// The layers to send, or why the store can't take them.
type Answer = Result<Vec<String>, String>;

/// A layer never changes, so its ID stands for its files.
fn name_of(Record { layers, origin, .. }: &Record) -> Result<ImageName> {
    format!(
        "copy-{}",
        &sha256::of(serde_json::to_vec(&(layers, &origin.env, &origin.process))?)[..24]
    )
    .parse()
}

/// What the other store has to be told first.
pub fn offer(image: &Image) -> Record {
    Record { format: FORMAT, layers: image.layers(), ..image.record.clone() }
}

/// Follows the [`offer`]. `on_copy` hears how many bytes are about to go. Returns the image's name there.
pub fn send(
    image: &Image,
    mut input: impl Read,
    mut output: impl Write,
    on_copy: impl FnOnce(u64),
) -> Result<ImageName> {
    let mut answer = || stream::receive::<Answer>(&mut input)?.map_err(anyhow::Error::msg);
    let wanted = answer()?;
    let layers =
        Vec::from_iter(image.layers().into_iter().filter(|layer| wanted.contains(&layer.id)));
    let bytes = layers.iter().map(|layer| layer.size_bytes).sum();
    let bar = (!layers.is_empty()).then(|| on_copy(bytes)).map(|()| progress::bar(Some(bytes)));
    for (layer, bar) in layers.iter().zip(bar.iter().cycle()) {
        let (reader, writer) = std::io::pipe()?;
        let sent = std::thread::scope(|scope| {
            scope.spawn(|| tree::send_layer(&image.path(layer), &mut BufWriter::new(writer)));
            stream::send_file(&mut output, bar.wrap_read(reader))
        });
        // A store that fails stops reading, and says why.
        sent.or_else(|error| answer().and(Err(error.into())))?;
    }
    bar.map(|_| answer()).transpose()?;
    name_of(&offer(image))
}

/// Answers an [`offer`]. It fails only after it has told the sender why.
pub fn receive(
    store: &Store,
    record: Record,
    input: impl Read,
    mut output: impl Write,
) -> Result<()> {
    let taken = take(store, record, input, &mut output);
    taken.or_else(|why| {
        stream::send(output, &Answer::Err(format!("{why:#}"))).map_err(Into::into).and(Err(why))
    })
}

fn take(store: &Store, record: Record, mut input: impl Read, mut output: impl Write) -> Result<()> {
    let name = name_of(&record)?;
    // Of many jobs that start at once, one copies it.
    let _lock =
        (!store.has(&name)).then(|| lock_folder(&store.path.join(".receiving"))).transpose()?;
    if store.has(&name) {
        return Ok(stream::send(output, &Answer::Ok(Vec::new()))?);
    }
    let (mut draft, mut wanted) = (store.draft(&name, Limits::NONE)?, Vec::new());
    for layer in &record.layers {
        ensure!(
            !layer.id.is_empty() && layer.id.bytes().all(|digit| digit.is_ascii_hexdigit()),
            "a layer's ID is malformed"
        );
        if !store.layers().path(&layer.id).is_dir() {
            wanted.push(layer.clone());
        }
    }
    if !wanted.is_empty() {
        stream::send(
            &mut output,
            &Answer::Ok(wanted.iter().map(|layer| layer.id.clone()).collect()),
        )?;
    }
    for layer in wanted {
        read_layer(&mut draft, layer.role, IncomingFile::new(&mut input))
            .context("can't store the image")?;
        let folder = draft.new_folder();
        draft.tree.set_aside(&folder)?;
        draft.layers.push((layer, Some(folder)));
    }
    draft.store_as(record)?;
    Ok(stream::send(output, &Answer::Ok(Vec::new()))?)
}

fn read_layer(draft: &mut Draft, role: Role, input: impl Read) -> Result<()> {
    let mut input = BufReader::with_capacity(1 << 16, input);
    loop {
        match tree::Record::read(&mut input)? {
            tree::Record::Entry(entry) if !entry.path.as_os_str().is_empty() => {
                let mode = entry.mode & 0o7777;
                let access = if role == Role::Closed {
                    Access::Kept(mode)
                } else {
                    Access::Opened { mode, uid: 0, gid: 0 }
                };
                draft
                    .add(&entry, access, &mut input)
                    .with_context(|| format!("{:.200}", entry.path.to_string_lossy()))?;
            }
            tree::Record::Problem(Problem { path, error: Some(error) }) => {
                bail!("{} {}", path.display(), tree::cause(error))
            }
            tree::Record::End => {
                return Ok(std::io::copy(&mut input, &mut std::io::sink()).map(drop)?);
            }
            _ => {}
        }
    }
}
