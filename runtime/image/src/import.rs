//! Images from files: an OCI layout, what `docker save` or skopeo's `dir:` writes, or a tar of a
//! root file system.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dago_common::paths::resolve;
use dago_common::text::say;
use dago_common::wait::{Timed, until_interrupted};
use oci_spec::image::{ANNOTATION_REF_NAME, Digest};
use serde::Deserialize;

use crate::digest::{self, Hashing};
use crate::documents::{Descriptor, Document, parse};
use crate::oci::{self, Blobs};
use crate::{Draft, Origin, layer, progress};

const LAYOUT_MARK: &str = "oci-layout";
const DOCKER_LIST: &str = "manifest.json";
/// Where Docker and containerd keep an image's whole name.
const ANNOTATION_FULL_NAME: &str = "io.containerd.image.name";

/// Fills `draft` from a folder, a tar, or (`-`) standard input. `tag` picks one image of several.
pub fn import(path: &Path, tag: Option<&str>, draft: &mut Draft) -> Result<Origin> {
    let is_piped = path == Path::new("-");
    let source = match is_piped {
        true => "standard input".into(),
        false => std::path::absolute(path)?.display().to_string(),
    };
    let origin = match is_piped {
        true => from_tar(io::stdin().as_fd().try_clone_to_owned()?.into(), tag, draft),
        false if path.is_dir() => Folder(path.into()).unpack(tag, draft),
        false => File::open(path).map_err(Into::into).and_then(|file| from_tar(file, tag, draft)),
    };
    let origin = origin.with_context(|| format!("can't import {source}"))?;
    Ok(Origin { source, ..origin })
}

/// Only its files tell what a tar is, so it is unpacked as a root file system first.
fn from_tar(file: File, tag: Option<&str>, draft: &mut Draft) -> Result<Origin> {
    let found = file.metadata()?;
    let bar = progress::step("reading the archive", found.is_file().then_some(found.len()));
    let input = Timed { file: &file, patience: Duration::MAX, watch: &mut until_interrupted };
    let mut input = Hashing::new(bar.wrap_read(input));
    let unpacked = layer::unpack(&mut input, &mut draft.tree)?;
    let digest = input.finish()?;
    drop(bar);

    let folder = Folder(draft.tree.root().into());
    let has_programs = folder.has("bin") || folder.has("usr");
    if has_programs || !(folder.has(LAYOUT_MARK) || folder.has(DOCKER_LIST)) {
        // In any other form, the digests show that nothing is missing.
        ensure!(unpacked.has_end_marker, layer::CUT_SHORT);
        ensure!(tag.is_none(), "it is a root file system, which has no tags; leave out --tag");
        ensure!(draft.tree.size()? > 0, "it holds no files");
        if !has_programs {
            say("it has no /bin or /usr; if a folder wraps it, make the tar with `tar -C FOLDER`");
        }
        draft.seal(&oci::layer_id("", &unpacked.digest))?;
        return Ok(Origin { digest: Some(digest), ..Origin::default() });
    }
    let folder = Folder(draft.scratch().join("archive"));
    draft.tree.set_aside(&folder.0)?;
    folder.unpack(tag, draft)
}

/// One image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
struct Saved {
    config: PathBuf,
    #[serde(default, rename = "repotags")]
    repo_tags: Vec<String>,
    #[serde(default)]
    layers: Vec<PathBuf>,
}

/// A layout, or an unpacked `docker save`. Its links can't lead out of it.
struct Folder(PathBuf);

impl Folder {
    fn has(&self, name: &str) -> bool {
        self.0.join(name).symlink_metadata().is_ok()
    }

    fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        let place = self.0.join(resolve(&self.0, path.as_ref())?);
        ensure!(
            place.is_file(),
            "the file {} is missing; save the image anew",
            path.as_ref().display()
        );
        File::open(&place).with_context(|| format!("can't read {}", place.display()))
    }

    fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        oci::read_document(self.open(&path)?).context(path.as_ref().display().to_string())
    }

    /// `docker save` writes a layout too, but its index may lack an image that has no name.
    fn index(&self) -> Result<Option<Vec<Descriptor>>> {
        if !self.has(LAYOUT_MARK) {
            return Ok(None);
        }
        let Document { manifests, .. } = parse(&self.read("index.json")?, "index")?;
        Ok((!manifests.is_empty() || !self.has(DOCKER_LIST)).then_some(manifests))
    }

    fn unpack(&self, tag: Option<&str>, draft: &mut Draft) -> Result<Origin> {
        if let Some(index) = self.index()? {
            let named = choose(index, tag, |one| {
                let note = |key| one.annotations.get(key).cloned();
                [ANNOTATION_FULL_NAME, ANNOTATION_REF_NAME].into_iter().filter_map(note).collect()
            })?;
            return oci::unpack(self, oci::choose_manifest(self, &named)?, draft);
        }
        ensure!(
            self.has(DOCKER_LIST),
            "it is not an OCI layout; for a root file system, run `tar -C FOLDER -c . | dago image \
             import - --name NAME`"
        );
        let list = self.read(DOCKER_LIST)?;
        // Under the same name, skopeo's `dir:` has a manifest or an index.
        if list.trim_ascii_start().starts_with(b"{") {
            ensure!(tag.is_none(), "it holds one image, which has no tag; leave out --tag");
            return oci::unpack(self, list, draft);
        }
        let all: Vec<Saved> = parse(&list, DOCKER_LIST)?;
        let chosen = choose(all, tag, |one| one.repo_tags.clone())?;
        let [saved] = &chosen[..] else {
            bail!("it holds {} images without names; save just one", chosen.len());
        };
        // The configuration holds the digests of the layers. Docker names it by its own.
        let config = self.read(&saved.config)?;
        let (name, digest) = (saved.config.file_stem().unwrap_or_default(), digest::of(&config));
        let hash = name.to_string_lossy();
        if let Ok(stated) =
            format!("sha256:{}", hash.trim_start_matches(digest::PREFIX)).parse::<Digest>()
        {
            digest::verify(&digest, stated.as_ref()).context("the configuration")?;
        }
        let open = |index: usize, _: &str| Ok((self.open(&saved.layers[index])?, None));
        let origin = oci::unpack_layers(&config, saved.layers.len(), draft, open)?;
        Ok(Origin { digest: Some(digest), ..origin })
    }
}

impl Blobs for Folder {
    fn manifest(&self, wanted: &Descriptor) -> Result<Vec<u8>> {
        match self.has(LAYOUT_MARK) {
            true => oci::read_document(self.blob(wanted, "")?),
            false => self.read(format!("{}.manifest.json", wanted.digest.digest())),
        }
    }

    fn blob(&self, wanted: &Descriptor, _: &str) -> Result<File> {
        let (algorithm, hash) = (wanted.digest.algorithm(), wanted.digest.digest());
        self.open(if self.has(LAYOUT_MARK) {
            format!("blobs/{algorithm}/{hash}")
        } else {
            hash.into()
        })
    }
}

/// Those of `all` that are called `tag`. Without one, all must have the same name.
fn choose<T>(
    mut all: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let offered = |all: &[T]| -> Vec<String> {
        let first_names = all.iter().filter_map(|one| names(one).into_iter().next());
        first_names.collect::<BTreeSet<_>>().into_iter().collect()
    };
    if let Some(tag) = tag {
        let known = offered(&all).join(", ");
        let fits = |name: &String| {
            name.strip_suffix(tag).is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '/']))
        };
        all.retain(|one| names(one).iter().any(fits));
        ensure!(!all.is_empty(), "it holds no image called {tag}; it has [{known}]");
    }
    let left = offered(&all);
    ensure!(left.len() <= 1, "it holds several images; pick one with --tag: {}", left.join(", "));
    Ok(all)
}
