//! From an index or a manifest to a root file system, with every digest checked on the way.

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use oci_spec::image::Arch;

use crate::digest::{self, Hashing};
use crate::documents::{Configuration, Document, HOME_LABEL, Platform, parse, words};
pub use crate::documents::{Descriptor, from_json};
use crate::tree::Tree;
use crate::{Draft, Origin, Process, layer, progress};

const MAX_DOCUMENT: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
/// Those above are stored as one, so that snapshots still have room in a mount's options.
const MAX_STORED: usize = 32;
const MAX_NESTING: usize = 4;
const NO_IMAGE: &str = "it is an artifact, such as a chart or a signature; name a container image";

/// A layout or a registry. Nothing that it gives is trusted.
pub trait Blobs {
    /// An index or a manifest.
    fn manifest(&self, wanted: &Descriptor) -> Result<Vec<u8>>;
    /// A configuration or a layer, which progress calls `label`.
    fn blob(&self, wanted: &Descriptor, label: &str) -> Result<File>;
}

/// For any JSON that is read whole.
pub fn check_length(length: u64) -> Result<()> {
    let most = MAX_DOCUMENT >> 20;
    ensure!(length <= MAX_DOCUMENT, "it is over {most} MiB long; its maker has to shorten it");
    Ok(())
}

pub fn read_document(file: File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)?;
    check_length(bytes.len() as u64).map(|()| bytes)
}

/// Refuses an index or a manifest that is in no format that DAGO reads.
pub fn check_schema(document: &[u8]) -> Result<()> {
    ensure!(
        document.trim_ascii_start().starts_with(b"{"),
        "it is not JSON; check that the source is a registry or an image"
    );
    ensure!(
        parse::<Document>(document, "manifest")?.schema_version != 1,
        "it is in Docker's old schema 1; convert it with `skopeo copy` to oci:FOLDER, and import that"
    );
    Ok(())
}

/// Unpacks the image that `document`, an index or a manifest, leads to.
pub fn unpack(blobs: &dyn Blobs, mut document: Vec<u8>, draft: &mut Draft) -> Result<Origin> {
    for _ in 0..=MAX_NESTING {
        check_schema(&document)?;
        let Document { manifests, config, layers, .. } = parse(&document, "manifest")?;
        if let Some(config) = config {
            let origin = unpack_manifest(blobs, &config, &layers, draft)?;
            return Ok(Origin { digest: Some(digest::of(&document)), ..origin });
        }
        document = choose_manifest(blobs, &manifests)?;
    }
    bail!("the image's indexes are nested over {MAX_NESTING} deep; name an inner one by its digest")
}

fn unpack_manifest(
    blobs: &dyn Blobs,
    config: &Descriptor,
    layers: &[Descriptor],
    draft: &mut Draft,
) -> Result<Origin> {
    let size = layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add);
    let most = draft.tree.limits.max_size;
    ensure!(size <= most.0, "the image is larger than {most}; raise --max-size");
    let config = check_length(config.size)
        .and_then(|()| blobs.blob(config, "the configuration"))
        .and_then(read_document)
        .and_then(|bytes| verified(bytes, config))
        .context("the configuration")?;
    unpack_layers(&config, layers.len(), draft, |index, label| {
        Ok((blobs.blob(&layers[index], label)?, Some(layers[index].digest.to_string())))
    })
}

fn verified(bytes: Vec<u8>, stated: &Descriptor) -> Result<Vec<u8>> {
    digest::verify(&digest::of(&bytes), stated.digest.as_ref()).map(|()| bytes)
}

/// The document for this machine, of those that an index has `offered`.
pub(crate) fn choose_manifest(blobs: &dyn Blobs, offered: &[Descriptor]) -> Result<Vec<u8>> {
    ensure!(!offered.is_empty(), "its index lists no image; make it anew");
    // The lowest variant asks least of the processor.
    let chosen = offered.iter().filter(|one| one.platform.is_ours()).min_by_key(|one| {
        (!one.artifact_type.is_empty(), one.platform.architecture.is_empty(), &one.platform.variant)
    });
    let chosen = chosen.ok_or_else(|| wrong_platform(offered.iter().map(|one| &one.platform)))?;
    blobs.manifest(chosen).and_then(|bytes| verified(bytes, chosen)).context("the manifest")
}

fn wrong_platform<'a>(offered: impl Iterator<Item = &'a Platform>) -> anyhow::Error {
    let offered: Vec<_> = offered.take(30).map(Platform::to_string).collect();
    anyhow::anyhow!(
        "the image is for {}, and this machine is linux/{}; get one that is built for that",
        offered.join(", "),
        Arch::default()
    )
}

/// Unpacks `count` layers, and returns what the configuration says. `open` gives a layer and its digest, if it
/// has one beside that in the configuration.
pub fn unpack_layers(
    config: &[u8],
    count: usize,
    draft: &mut Draft,
    open: impl Fn(usize, &str) -> Result<(File, Option<String>)>,
) -> Result<Origin> {
    let Configuration { platform, config, rootfs } = parse(config, "configuration")?;
    let contents = rootfs.context(NO_IMAGE)?.diff_ids;
    ensure!(platform.is_ours(), wrong_platform([&platform].into_iter()));
    ensure!(count <= MAX_LAYERS, "the image has over {MAX_LAYERS} layers; squash some into one");
    let listed = contents.len();
    ensure!(count == listed, "the image has {count} layers, and lists {listed}; make it anew");
    // What a layer does depends on those below it, so its name does too.
    let ids = contents.iter().scan(String::new(), |below, content| {
        *below = layer_id(below, content);
        Some(below.clone())
    });
    let ids: Vec<String> = ids.collect();
    let apart = if draft.can_hide { MAX_STORED - 1 } else { 0 };
    let mut first = 0;
    for last in (0..count).filter(|&index| index < apart || index + 1 == count) {
        if !draft.reuse(&ids[last])? {
            for (index, content) in contents.iter().enumerate().take(last + 1).skip(first) {
                let label = format!("layer {} of {count}", index + 1);
                open(index, &label)
                    .and_then(|(file, stated)| {
                        unpack_layer(file, stated, content, &label, &mut draft.tree)
                    })
                    .context(label)?;
            }
            draft.seal(&ids[last])?;
        }
        first = last + 1;
    }
    let variables = config.env.iter().filter(|text| !text.contains('\0') && !text.starts_with('='));
    let pairs = variables.filter_map(|text| text.split_once('='));
    let env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let text = |value| words(value).pop().filter(|text| !text.is_empty());
    let process = Process {
        entrypoint: Some(words(&config.entrypoint))
            .filter(|words| words != &[""])
            .unwrap_or_default(),
        command: words(&config.cmd),
        workdir: text(&config.workingdir)
            .map(|folder| format!("/{}", folder.trim_start_matches('/'))),
        user: text(&config.user),
    };
    if let Some(top) = ids.last() {
        process.workdir.iter().try_for_each(|folder| draft.add_missing_folder(top, folder))?;
        (config.labels[HOME_LABEL] == "true").then(|| draft.add_home(top)).transpose()?;
    }
    Ok(Origin { env, process, ..Origin::default() })
}

/// `below` is the ID of the layer under it, or empty. `content` is its diff ID.
pub(crate) fn layer_id(below: &str, content: &str) -> String {
    dago_common::sha256::of(format!("{below} {content}"))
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
