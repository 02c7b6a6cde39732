//! `dago image`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use dago::cli::table::{row, table};
use dago::cli::{json, print};
use dago_common::grants::ImageName;
use dago_common::text::say;
use dago_common::units::Size;
use dago_host::Home;
use dago_image::{Draft, Limits, Origin, Recipe, Store};
use dago_registry::Reference;
use dago_sys::signals;
use serde_json::json;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List the images that a jail can have
    #[command(alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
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
        #[arg(required = true, value_name = "NAME")]
        names: Vec<ImageName>,
    },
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

pub fn main(verb: Verb, home: &Home) -> Result<u8> {
    let store = home.images();
    match verb {
        Verb::List { json } => list(&store, json),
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
        Verb::Remove { names } => names.iter().try_for_each(|name| store.remove(name)).map(|()| 0),
    }
}

/// A default name leaves out the registry and the team, so unrelated images can share one.
fn check_same_source(store: &Store, name: &str, source: &str) -> Result<()> {
    let old = name.parse().ok().and_then(|name| store.open(&name).ok());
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
    const HOST: &str = "this machine's /usr";
    let mut rows = vec![row([&"NAME", &"SIZE", &"ADDED", &"SOURCE"])];
    rows.push(row([&ImageName::host(), &"-", &"-", &HOST]));
    let mut objects = vec![json!({"name": ImageName::host(), "source": HOST})];
    let mut status = 0;
    for name in store.names()? {
        match store.open(&name).map(|image| image.record) {
            Ok(record) => {
                let size = Size(record.size_bytes).rounded();
                rows.push(row([&name, &size, &record.added, &record.origin.source]));
                let mut object = json!(record);
                object["name"] = json!(name);
                objects.push(object);
            }
            Err(error) => {
                say(error);
                status = 1;
            }
        }
    }
    print(if as_json { json(&objects)? } else { table(rows) })?;
    Ok(status)
}
