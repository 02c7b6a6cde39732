//! `dago image`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dago::cli::table::{row, table};
use dago::cli::{json, print};
use dago_client::Sender;
use dago_common::grants::ImageName;
use dago_common::text::say;
use dago_common::units::Size;
use dago_host::{Host, snapshots};
use dago_image::{Draft, Limits, Origin, Recipe, Store};
use dago_jail::scratch;
use dago_registry::Reference;
use dago_sys::signals;
use serde_json::{Value, json};

use crate::sandbox::Machine;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// List the images that a jail can have
    #[command(alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        on: Snapshots,
    },
    /// Collect programs of this machine, with their libraries, into an image
    Build {
        /// minimal, python, or the path of a recipe of your own
        recipe: String,
        #[command(flatten)]
        new: New,
    },
    /// Read an OCI layout, a `docker save` archive, skopeo's dir: or a tar of a root file system
    Import {
        /// A folder or a tar (plain, gzip or zstd); - reads a tar from standard input
        source: PathBuf,
        /// Which image, if it holds several
        #[arg(long)]
        tag: Option<String>,
        #[command(flatten)]
        new: New,
    },
    /// Fetch an image from a registry
    Pull {
        /// As in registry.example.org/team/tool:1.2, or with @sha256:DIGEST
        #[arg(value_parser = reference)]
        reference: Reference,
        /// Do without TLS: the network can then read the login, and change an image named by tag
        #[arg(long)]
        plain_http: bool,
        #[command(flatten)]
        new: New,
    },
    /// Delete images that no agent is using
    #[command(alias = "rm")]
    Remove {
        /// As `dago image list` shows it
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        on: Snapshots,
    },
    /// Write an image as an OCI layout, which skopeo and podman read
    Export {
        name: ImageName,
        /// A new folder
        folder: PathBuf,
    },
    /// Delete the layers that no image has, and the copies of layers that no jail has now
    Prune,
}

#[derive(clap::Args)]
pub struct New {
    /// What to call it; an image of that name is replaced [default: after its source]
    #[arg(long)]
    name: Option<ImageName>,
    /// Refuse an image whose files are larger than this together
    #[arg(long, value_name = "SIZE", default_value = "16GiB")]
    max_size: Size,
    /// Refuse an image with more files, folders and links than this
    #[arg(long, value_name = "COUNT", default_value_t = 1_000_000)]
    max_entries: u64,
}

#[derive(clap::Args)]
#[command(mut_arg("host", |arg| arg.help("Your snapshots on this machine, in place of the images here")))]
pub struct Snapshots {
    #[command(flatten)]
    machine: Machine,
}

/// Skopeo and Podman write `docker://` before it.
fn reference(text: &str) -> Result<Reference> {
    let text = text.trim();
    text.strip_prefix("docker://").unwrap_or(text).parse().map_err(|error| {
        anyhow!(
            "{error}; write REGISTRY/NAME:TAG, with NAME in lower case and no http:// or https://"
        )
    })
}

pub fn main(verb: Verb, sender: Sender) -> Result<u8> {
    let (home, store) = (sender.home.clone(), sender.home.images());
    let snapshots = |machine: Machine, remove| machine.sandboxes(sender)?.snapshots(remove);
    let prune_copies = |all| {
        let host = Host::load(home.clone())?;
        scratch::prune(&host.scratch(), host.config.uids, all)
    };
    match verb {
        Verb::List { json, on: Snapshots { machine } } if machine.host.is_some() => {
            show(snapshots(machine, Vec::new())?, json).map(|()| 0)
        }
        Verb::List { json, .. } => list(&store, json),
        Verb::Remove { names, on: Snapshots { machine } } if machine.host.is_some() => {
            snapshots(machine, names).map(|_| 0)
        }
        Verb::Export { name, folder } => {
            ensure!(!name.is_host(), "\"host\" is this machine's own /usr; export a stored image");
            signals::catch_interrupts();
            dago_image::export(&store.open(&name)?, &folder).map(|()| 0)
        }
        Verb::Prune => {
            let (layers, copies) = (Size(store.prune()?).rounded(), prune_copies(true)?);
            say(format_args!(
                "deleted {layers} of unused layers, and {copies} idle copies of layers"
            ));
            Ok(0)
        }
        Verb::Build { recipe, new } => {
            let (name, recipe) = (bare_name(Path::new(&recipe)), Recipe::load(&recipe)?);
            new.add(&store, &name, |draft| recipe.build(draft))
        }
        Verb::Import { source, tag, new } => new.add(&store, &bare_name(&source), |draft| {
            dago_image::import(&source, tag.as_deref(), draft)
        }),
        Verb::Pull { reference, plain_http, new } => {
            let last = reference.repository().rsplit('/').next().unwrap_or_default();
            let tag = reference.tag().filter(|tag| *tag != "latest");
            let name = tag.map_or(last.into(), |tag| format!("{last}:{tag}"));
            if new.name.is_none() {
                check_same_source(&store, &name, &reference.whole())?;
            }
            new.add(&store, &name, |draft| dago_registry::pull(&reference, plain_http, draft))
        }
        Verb::Remove { names, .. } => {
            names.iter().try_for_each(|name| match name.split_once('/') {
                Some((key, name)) => snapshots::remove_of_sender(&home, key, &name.parse()?),
                None => store.remove(&name.parse()?),
            })?;
            // If this fails, the next jail to start deletes them.
            let _ = prune_copies(false);
            Ok(0)
        }
    }
}

/// A default name leaves out the registry and the team, so unrelated images can share one.
fn check_same_source(store: &Store, name: &str, source: &str) -> Result<()> {
    let old = name.parse().ok().and_then(|name| store.open(&name).ok());
    let old = old.filter(|image| image.name.as_str() == name);
    match old.map(|image| image.record.origin.source) {
        Some(old) if old != source => bail!(
            "the image \"{name}\" here is from {old}; give this one another --name, or replace \
             that one with --name {name}"
        ),
        _ => Ok(()),
    }
}

fn bare_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let endings = [".gz", ".zst", ".tgz", ".tar", ".toml"];
    endings.iter().fold(&*name, |name, ending| name.trim_end_matches(ending)).into()
}

impl New {
    fn add(
        self,
        store: &Store,
        default_name: &str,
        fill: impl FnOnce(&mut Draft) -> Result<Origin>,
    ) -> Result<u8> {
        let name = self.name.or(default_name.parse().ok());
        let name = name.context("the image needs a name; give it one with --name")?;
        signals::catch_interrupts();
        let mut draft = store
            .draft(&name, Limits { max_size: self.max_size, max_entries: self.max_entries })?;
        let origin = fill(&mut draft)?;
        let size = Size(draft.publish(origin)?.size_bytes).rounded();
        say(format_args!("stored {name} ({size}); use it with --image {name}"));
        Ok(0)
    }
}

/// An image that can't be read is named on standard error, and makes the status 1.
fn list(store: &Store, as_json: bool) -> Result<u8> {
    let mut images = vec![json!({"name": ImageName::host(), "source": "this machine's /usr"})];
    let mut status = 0;
    for image in snapshots::describe(store)? {
        images.extend(image.inspect_err(|_| status = 1).map_err(say));
    }
    for key in store.keys()? {
        for mut image in snapshots::describe(&store.of_key(&key))?.into_iter().flatten() {
            image["name"] = format!("{key}/{}", image["name"].as_str().unwrap_or_default()).into();
            images.push(image);
        }
    }
    show(images, as_json).map(|()| status)
}

/// `OWN` is what it shares with no other image.
fn show(images: Vec<Value>, as_json: bool) -> Result<()> {
    let line = |image: &Value| {
        let text = |key| image[key].as_str().unwrap_or("-");
        let size =
            |key| image[key].as_u64().map_or("-".into(), |bytes| Size(bytes).rounded().to_string());
        row([
            &text("name"),
            &size("size_bytes"),
            &size("own_bytes"),
            &text("added"),
            &text("source"),
        ])
    };
    let rows = [row([&"NAME", &"SIZE", &"OWN", &"ADDED", &"SOURCE"])]
        .into_iter()
        .chain(images.iter().map(line));
    Ok(print(if as_json { json(&images)? } else { table(rows) })?)
}
