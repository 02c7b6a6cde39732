//! The first words to a copy of `dago-run` that a bootstrap or a Slurm job has started: which home it is
//! to use, and the image that it will need.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dago_common::grants::ImageName;
use dago_common::units::Size;
use dago_image::{Record, transfer};
use dago_wire::stream;
use serde::{Deserialize, Serialize};

use crate::Home;

#[derive(Serialize, Deserialize)]
struct Prelude {
    /// The folder of the sender's `host.toml`, for a node.
    settings: Option<PathBuf>,
    image: Option<Record>,
}

/// Where a stream leads.
pub struct Place<'a> {
    pub name: &'a str,
    pub is_node: bool,
}

/// If `home` has `image`, it is copied there, and gets the name that it has there. If not, it is taken for
/// one of that machine's own. `note` hears of a copy.
pub fn send(
    home: &Home,
    to: Place,
    image: &mut Option<ImageName>,
    (input, mut output): (impl Read, impl Write),
    note: &dyn Fn(&str),
) -> Result<()> {
    let store = home.images();
    let own = image
        .as_ref()
        .filter(|name| !name.is_host() && store.has(name))
        .map(|name| store.open(name))
        .transpose()?;
    let settings = (to.is_node && home.host_toml().exists()).then(|| home.config.clone());
    stream::send(&mut output, &Prelude { settings, image: own.as_ref().map(transfer::offer) })?;
    let Some(own) = own else { return Ok(()) };
    let on_copy = |bytes| {
        note(&format!("copying the image {} ({}) to {}", own.name, Size(bytes).rounded(), to.name))
    };
    let sent = transfer::send(&own, input, output, on_copy);
    *image =
        Some(sent.with_context(|| format!("can't copy the image {} to {}", own.name, to.name))?);
    Ok(())
}

/// `node` is the folder on a node's own disk. The inner error is for the sender to hear.
pub fn receive(
    node: Option<&Path>,
    mut input: impl Read,
    output: impl Write,
) -> Result<Result<Home>> {
    let Prelude { settings, image } = stream::receive(&mut input)?;
    let home = match node {
        Some(folder) => {
            Home { config: settings.clone().unwrap_or(folder.into()), state: folder.into() }
        }
        None => Home::find(
            std::env::var_os("DAGO_HOME").filter(|home| !home.is_empty()).as_deref().map(Path::new),
        )?,
    };
    image.map(|record| transfer::receive(&home.images(), record, input, output)).transpose()?;
    if settings.is_some() && !home.host_toml().exists() {
        return Ok(Err(anyhow::anyhow!(
            "the node can't see {}, whose rules would not hold there; put it where the nodes have it too, or pass a --home with none",
            home.host_toml().display()
        )));
    }
    Ok(Ok(home))
}
