//! From an index or a manifest to a root file system, with every digest checked on the way.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use oci_spec::image::{Arch, Descriptor, ImageConfiguration, ImageIndex, ImageManifest, Os};
use serde::de::DeserializeOwned;

use crate::digest::{self, Hashing};
use crate::tree::Tree;
use crate::{Origin, layer, progress};

const MAX_DOCUMENT: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
const MAX_NESTING: usize = 4;

/// A layout or a registry. Nothing that it gives is trusted.
pub trait Blobs {
    /// An index or a manifest.
    fn manifest(&self, wanted: &Descriptor) -> Result<Vec<u8>>;
    /// A configuration or a layer, which progress calls `label`.
    fn blob(&self, wanted: &Descriptor, label: &str) -> Result<File>;
}

pub fn read_document(file: File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_DOCUMENT, "it is over {} MiB long", MAX_DOCUMENT >> 20);
    Ok(bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).with_context(|| format!("the image's {what} is not valid"))
}

/// Unpacks the image that `document`, an index or a manifest, leads to.
pub fn unpack(blobs: &dyn Blobs, document: Vec<u8>, tree: &mut Tree) -> Result<Origin> {
    let document = descend(blobs, document)?;
    let manifest: ImageManifest = parse(&document, "manifest")?;
    let (config, most) = (manifest.config(), tree.limits.max_size);
    let size = manifest.layers().iter().map(Descriptor::size).fold(0, u64::saturating_add);
    ensure!(size <= most.0, "the image is larger than {most}; raise --max-size");
    ensure!(config.size() <= MAX_DOCUMENT, "the image's configuration is too long");

    let config = blobs
        .blob(config, "the configuration")
        .and_then(read_document)
        .and_then(|bytes| verified(bytes, config))
        .context("the configuration")?;
    let layers = manifest.layers();
    let env = unpack_layers(&config, layers.len(), tree, |index, label| {
        Ok((blobs.blob(&layers[index], label)?, Some(layers[index].digest().to_string())))
    })?;
    Ok(Origin { digest: Some(digest::of(&document)), env, ..Origin::default() })
}

fn verified(bytes: Vec<u8>, stated: &Descriptor) -> Result<Vec<u8>> {
    digest::verify(&digest::of(&bytes), stated.digest().as_ref()).map(|()| bytes)
}

/// Follows indexes to the manifest for this machine.
fn descend(blobs: &dyn Blobs, mut document: Vec<u8>) -> Result<Vec<u8>> {
    for _ in 0..=MAX_NESTING {
        if parse::<serde_json::Value>(&document, "manifest")?.get("manifests").is_none() {
            return Ok(document);
        }
        let index: ImageIndex = parse(&document, "index")?;
        let chosen = for_this_machine(index.manifests())?;
        let next = blobs.manifest(chosen).and_then(|bytes| verified(bytes, chosen));
        document = next.context("the manifest")?;
    }
    bail!("the image's indexes are nested over {MAX_NESTING} deep")
}

fn for_this_machine(offered: &[Descriptor]) -> Result<&Descriptor> {
    let fitting = offered.iter().filter(|one| {
        one.platform().as_ref().is_none_or(|platform| runs(platform.os(), platform.architecture()))
    });
    // The lowest variant asks least of the processor.
    let rank = |one: &&Descriptor| {
        one.platform().as_ref().map_or((1, None), |platform| (0, platform.variant().clone()))
    };
    fitting.min_by_key(rank).ok_or_else(|| {
        let platforms = offered.iter().filter_map(|one| one.platform().as_ref());
        wrong_platform(platforms.map(|platform| (platform.os(), platform.architecture())))
    })
}

fn runs(os: &Os, architecture: &Arch) -> bool {
    *os == Os::Linux && *architecture == Arch::default()
}

fn wrong_platform<'a>(offered: impl Iterator<Item = (&'a Os, &'a Arch)>) -> anyhow::Error {
    let offered: Vec<_> =
        offered.map(|(os, architecture)| format!("{os}/{architecture}")).collect();
    let offered = if offered.is_empty() { "no platform".into() } else { offered.join(", ") };
    anyhow::anyhow!("the image is for {offered}, and this machine is linux/{}", Arch::default())
}

/// Unpacks `count` layers, and returns the environment. `open` gives a layer and its digest, if it
/// has one beside that in the configuration.
pub fn unpack_layers(
    config: &[u8],
    count: usize,
    tree: &mut Tree,
    open: impl Fn(usize, &str) -> Result<(File, Option<String>)>,
) -> Result<BTreeMap<String, String>> {
    let config: ImageConfiguration = parse(config, "configuration")?;
    if !runs(config.os(), config.architecture()) {
        return Err(wrong_platform([(config.os(), config.architecture())].into_iter()));
    }
    let contents = config.rootfs().diff_ids();
    ensure!(count <= MAX_LAYERS, "the image has over {MAX_LAYERS} layers");
    ensure!(count == contents.len(), "the image has {count} layers, and lists {}", contents.len());
    for (index, content) in contents.iter().enumerate() {
        let label = format!("layer {} of {count}", index + 1);
        open(index, &label)
            .and_then(|(file, stated)| unpack_layer(file, stated, content, &label, tree))
            .context(label)?;
    }
    let variables = config.config().iter().flat_map(|config| config.env().iter().flatten());
    let pairs =
        variables.filter(|text| !text.contains('\0')).filter_map(|text| text.split_once('='));
    Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
}

fn unpack_layer(
    file: File,
    stated: Option<String>,
    content: &str,
    label: &str,
    tree: &mut Tree,
) -> Result<()> {
    let bar = progress::step(format_args!("unpacking {label}"), Some(file.metadata()?.len()));
    let mut input = Hashing::new(bar.wrap_read(file));
    let unpacked = layer::unpack(&mut input, tree);
    // Damage comes first: it explains any other failure.
    if let Some(stated) = stated {
        digest::verify(&input.finish()?, &stated)?;
    }
    digest::verify(&unpacked?.digest, content)
}
