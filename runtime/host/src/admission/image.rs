//! Which image a jail gets, and what that says about how it is to run.

use anyhow::{Result, ensure};
use dago_agent::{Envelope, Key, Requests};
use dago_image::{Image, Role};
use dago_jail::Layer;
use dago_rules::Terms;

use super::Admission;
use crate::{Host, snapshots};

/// A key's own snapshot goes before the host's image of that name. It is granted as long as the image
/// that it descends from is, so that one takes its place in `asked`.
pub(super) fn snapshot_of(host: &Host, key: Key, asked: &mut Requests) -> Result<Option<Image>> {
    let store = snapshots::store(&host.home, Some(key));
    let snapshot = asked
        .image
        .as_ref()
        .filter(|name| store.has(name))
        .map(|name| store.open(name))
        .transpose()?;
    snapshot.iter().for_each(|image| asked.image.clone_from(&image.record.base));
    Ok(snapshot)
}

pub(super) fn open(
    host: &Host,
    terms: &mut Terms,
    snapshot: Option<Image>,
) -> Result<Option<Image>> {
    let Some(snapshot) = snapshot else {
        return (!terms.image.is_host()).then(|| host.home.images().open(&terms.image)).transpose();
    };
    terms.image = snapshot.name.clone();
    Ok(Some(snapshot))
}

/// Those of the root, and those of the home.
pub(super) fn layers(image: Option<&Image>, terms: &Terms) -> Result<(Vec<Layer>, Vec<Layer>)> {
    let of = |roles: &[Role]| {
        let layers = image.into_iter().flat_map(|image| {
            let layers = image.layers().into_iter().filter(|layer| roles.contains(&layer.role));
            layers.map(|layer| Layer { path: image.path(&layer), room: layer.room(), id: layer.id })
        });
        Vec::from_iter(layers)
    };
    let root = if terms.root { of(&[Role::Files]) } else { of(&[Role::Files, Role::Closed]) };
    ensure!(
        !terms.root || !root.is_empty(),
        "--root takes a stored image, since the host's own /usr can't be written over; get one on {} \
         with `dago image pull docker.io/library/debian`, and add --image debian",
        terms.host
    );
    Ok((root, of(&[Role::Home])))
}

impl Admission {
    pub(crate) fn with_command(mut self, envelope: &Envelope) -> Result<Self> {
        ensure!(
            !envelope.command.is_empty() || self.terms.workdir.is_none(),
            "an agent runs in its home; --workdir is for commands"
        );
        self.command.clone_from(&envelope.command);
        if envelope.command == Envelope::IMAGES_OWN_COMMAND {
            let process = self.image.iter().map(|image| &image.record.origin.process);
            self.command = process
                .flat_map(|one| [&one.entrypoint, &one.command])
                .flatten()
                .cloned()
                .collect();
            ensure!(
                !self.command.is_empty(),
                "the image \"{}\" names no program to run; give one after --",
                self.terms.image
            );
        }
        Ok(self)
    }

    /// Where a command starts, if not in the home. The image's own folder holds for root, and for the
    /// image's own command.
    pub fn directory(&self, is_images_own: bool) -> Option<String> {
        let images =
            self.image.as_ref().and_then(|image| image.record.origin.process.workdir.clone());
        let images = images.filter(|_| self.terms.root || is_images_own);
        self.terms.workdir.clone().or(images)
    }
}
