//! Writes an image as an OCI layout. Its layers are plain tars.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dago_common::wait::until_interrupted;
use dago_wire::archive::{self, Timestamp};
use dago_wire::tree::{self, Entry, Kind, OPAQUE, Problem, Record};
use oci_spec::image::{ANNOTATION_REF_NAME, Arch, MediaType};
use serde_json::{Value, json};
use tar::EntryType;

use crate::digest::{self, Hashing};
use crate::documents::HOME_LABEL;
use crate::{Image, Process, Role, progress};

/// `to` must not be there, or be an empty folder. It is whole or absent afterwards.
pub fn export(image: &Image, to: &Path) -> Result<()> {
    ensure!(
        !image.record.base.as_ref().is_some_and(|base| base.is_host()),
        "\"{}\" is a snapshot on this machine's own /usr, which is in no layer; start from a stored image",
        image.name
    );
    ensure!(
        to.extension().is_none_or(|ending| ending != "tar"),
        "an export writes a folder; name one, and make a file of it with `tar -C FOLDER -cf {} .`",
        to.display()
    );
    let is_free = fs::read_dir(to).map_or(!to.exists(), |mut entries| entries.next().is_none());
    ensure!(is_free, "{} is there already; name a new folder", to.display());
    ensure!(
        to.canonicalize().ok() != std::env::current_dir().ok(),
        "an export can't replace the working folder; name a new one"
    );
    let beside = std::path::absolute(to)?.with_file_name("");
    let layout = tempfile::tempdir_in(&beside)
        .with_context(|| format!("can't write in {}", beside.display()))?;
    let blobs = Blobs(layout.path().join("blobs/sha256"));
    fs::create_dir_all(&blobs.0)?;

    let mut layers = Vec::new();
    for layer in image.layers().iter().filter(|layer| layer.role != Role::Closed) {
        let _bar = progress::step(format_args!("writing layer {}", layers.len() + 1), None);
        let place = if layer.role == Role::Home { &dago_wire::HOME[1..] } else { "" };
        layers.push(blobs.add(MediaType::ImageLayer, |file| {
            write_tar(&image.path(layer), Path::new(place), file)
        })?);
    }
    let (origin, ids) =
        (&image.record.origin, Vec::from_iter(layers.iter().map(|layer| &layer["digest"])));
    let Process { entrypoint, command, workdir, user } = &origin.process;
    let env = Vec::from_iter(origin.env.iter().map(|(name, value)| format!("{name}={value}")));
    let has_home = image.layers().iter().any(|layer| layer.role == Role::Home);
    let labels = if has_home { json!({HOME_LABEL: "true"}) } else { json!({}) };
    let config = json!({
        "created": image.record.added,
        "architecture": Arch::default(),
        "os": "linux",
        "config": {
            "Env": env, "Entrypoint": entrypoint, "Cmd": command, "Labels": labels,
            "WorkingDir": workdir.as_deref().unwrap_or_default(), "User": user.as_deref().unwrap_or_default(),
        },
        "rootfs": {"type": "layers", "diff_ids": ids},
    });
    let config =
        blobs.add(MediaType::ImageConfig, |file| Ok(serde_json::to_writer(file, &config)?))?;
    let manifest = json!({"schemaVersion": 2, "mediaType": MediaType::ImageManifest, "config": config, "layers": layers});
    let mut manifest =
        blobs.add(MediaType::ImageManifest, |file| Ok(serde_json::to_writer(file, &manifest)?))?;
    let tag = image.name.as_str().split_once(':').map_or("latest", |(_, tag)| tag);
    manifest["annotations"] = json!({ANNOTATION_REF_NAME: tag});
    let index =
        json!({"schemaVersion": 2, "mediaType": MediaType::ImageIndex, "manifests": [manifest]});
    fs::write(layout.path().join("index.json"), index.to_string())?;
    fs::write(
        layout.path().join("oci-layout"),
        json!({"imageLayoutVersion": "1.0.0"}).to_string(),
    )?;
    fs::rename(layout.path(), to).with_context(|| format!("can't make {}", to.display()))
}

struct Blobs(PathBuf);

impl Blobs {
    /// Returns its descriptor.
    fn add(
        &self,
        kind: MediaType,
        write: impl FnOnce(&mut BufWriter<File>) -> Result<()>,
    ) -> Result<Value> {
        let new = self.0.join("new");
        let mut file = BufWriter::with_capacity(1 << 18, File::create(&new)?);
        write(&mut file).and_then(|()| Ok(file.flush()?)).context("can't write the layout")?;
        let (digest, size) = (Hashing::new(File::open(&new)?).finish()?, new.metadata()?.len());
        fs::rename(&new, self.0.join(digest.trim_start_matches(digest::PREFIX)))?;
        Ok(json!({"mediaType": kind, "digest": digest, "size": size}))
    }
}

/// The layer in `folder`, with its paths below `place`.
fn write_tar(folder: &Path, place: &Path, output: impl Write) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    std::thread::scope(|scope| {
        scope.spawn(|| tree::send_layer(folder, &mut BufWriter::new(writer)));
        let (mut input, mut tar) =
            (BufReader::with_capacity(1 << 16, reader), tar::Builder::new(output));
        loop {
            until_interrupted()?;
            match Record::read(&mut input)? {
                Record::Entry(entry) => append(&mut tar, (folder, place), entry, &mut input)?,
                Record::Problem(Problem { path, error: Some(error) }) => {
                    bail!("{} {}", folder.join(path).display(), tree::cause(error))
                }
                Record::Problem(_) | Record::Total(_) => {}
                Record::End => return Ok(tar.finish()?),
            }
        }
    })
}

fn append(
    tar: &mut tar::Builder<impl Write>,
    (folder, place): (&Path, &Path),
    entry: Entry,
    input: impl Read,
) -> Result<()> {
    let Entry { path, kind, mode, time } = entry;
    let file = matches!(kind, Kind::File(_) | Kind::Folder).then(|| File::open(folder.join(&path)));
    let [_, uid, gid] =
        file.transpose()?.and_then(|file| tree::original_mode(&file)).unwrap_or_default();
    let (path, time) =
        (PathBuf::from_iter(place.iter().chain(&path)), Timestamp::new(time.0, time.1.into()));
    let Some(name) = path.file_name() else { return Ok(()) };
    ensure!(
        !name.as_bytes().starts_with(b".wh."),
        "{} would be taken for a whiteout",
        path.display()
    );
    let mut add = |kind, path: &Path, target: Option<&Path>, size, body: &mut dyn Read| {
        let mut header = archive::header(kind, mode);
        header.set_mode(mode & 0o1777);
        header.set_size(size);
        header.set_uid(uid.into());
        header.set_gid(gid.into());
        archive::append(tar, (header, time), path, target, body)
    };
    let nothing = &mut io::empty();
    match kind {
        Kind::File(size) => add(EntryType::Regular, &path, None, size, &mut input.take(size))?,
        Kind::Link(target) => add(EntryType::Symlink, &path, Some(&target), 0, nothing)?,
        Kind::HardLink(first) => add(EntryType::Link, &path, Some(&place.join(first)), 0, nothing)?,
        Kind::Whiteout => {
            let mark = std::ffi::OsString::from_iter([".wh.".as_ref(), name]);
            add(EntryType::Regular, &path.with_file_name(mark), None, 0, nothing)?;
        }
        Kind::Folder => {
            add(EntryType::Directory, &path, None, 0, nothing)?;
            if mode & OPAQUE != 0 {
                add(EntryType::Regular, &path.join(".wh..wh..opq"), None, 0, nothing)?;
            }
        }
    }
    Ok(())
}
