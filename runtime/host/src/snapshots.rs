//! Images that are made from sandboxes. The account's own lie among its images. Those of a key lie in
//! a store of that key's, and count against its room in the spool.

use std::collections::BTreeMap;
use std::io::BufReader;

use anyhow::{Context, Result, ensure};
use dago_agent::Key;
use dago_common::grants::ImageName;
use dago_common::units::Size;
use dago_image::{Image, Limits, Origin, Role, Store};
use dago_jail::scratch::{self, Changes};
use serde_json::{Value, json};

use crate::journey::arrival::check_size;
use crate::spool::Sender;
use crate::{Home, Host};

fn sender(key: Key) -> Sender {
    Sender::of(&key.to_string())
}

pub fn store(home: &Home, key: Option<Key>) -> Store {
    key.map_or_else(|| home.images(), |key| home.images().of_key(&sender(key).to_string()))
}

/// One that is to be made.
pub(crate) struct Snapshot {
    pub host: Host,
    pub key: Option<Key>,
    pub name: ImageName,
    /// The sandbox's.
    pub image: Option<Image>,
    pub is_root: bool,
    /// What the sandbox may hold. Sparse files could make far more of it.
    pub room: Size,
}

impl Snapshot {
    /// Returns how much it has added to the store.
    pub fn make(&self, changes: &Changes) -> Result<Size> {
        let Self { host, key, name, image, .. } = self;
        let store = store(&host.home, *key);
        ensure!(
            !image.as_ref().is_some_and(|image| image.name == *name && store.has(name)),
            "the image \"{name}\" is in use by this very sandbox; give the snapshot another name"
        );
        let limits = Limits {
            max_size: Size(self.room.0.saturating_mul(2)),
            max_entries: self.room.0 / 2048,
        };
        let limits = key.map_or(Ok(limits), |key| self.within_room(key, limits))?;
        let mut draft = store.draft(name, limits)?;
        let spare = Size(scratch::room_in(draft.scratch())?);
        let is_disk_short = spare < limits.max_size;
        draft.tree.limits.max_size = Size(limits.max_size.0.min(spare.0));
        draft.start_from(image.as_ref())?;
        let (mut bytes, mut room) = (0, 4096);
        for role in
            [Role::Files, Role::Home].into_iter().filter(|role| self.is_root || *role == Role::Home)
        {
            let added = changes.read(role == Role::Home, |records| {
                Ok(draft
                    .add_changes(role, &mut BufReader::with_capacity(1 << 18, records))?
                    .cloned())
            });
            let added = added.map_err(|error| self.explain(error, is_disk_short))?;
            added
                .iter()
                .for_each(|layer| (bytes, room) = (bytes + layer.size_bytes, room + layer.room()));
        }
        let origin = image.as_ref().map(|image| image.record.origin.clone()).unwrap_or_default();
        let source =
            format!("a snapshot of {}", image.as_ref().map_or("host", |image| image.name.as_str()));
        let origin = Origin { source, digest: None, ..origin };
        let Some(key) = *key else { return draft.publish(origin).map(|_| Size(bytes)) };

        // The room is taken first, so that two at once can't both have it.
        let lock = host.spool.lock()?;
        check_size(host, &lock, &host.spool.tickets(&lock)?, &sender(key), room)
            .map_err(|_| self.no_room())?;
        host.spool.set_snapshots(&lock, &sender(key), host.spool.snapshots(&sender(key)) + room)?;
        drop(lock);
        let published = draft.publish(origin);
        recount(host, &sender(key)).and(published).map(|_| Size(bytes))
    }

    fn within_room(&self, key: Key, limits: Limits) -> Result<Limits> {
        let (spool, most) = (&self.host.spool, self.host.config.spool.max_size_per_sender);
        let left = most.0.saturating_sub(spool.usage(&spool.lock()?)?.of(&sender(key)));
        Ok(Limits {
            max_size: Size(limits.max_size.0.min(left)),
            max_entries: limits.max_entries.min(left / 4096),
        })
    }

    fn no_room(&self) -> anyhow::Error {
        let (host, most) = (self.host.name(), self.host.config.spool.max_size_per_sender);
        anyhow::anyhow!(
            "the snapshot does not fit in this key's room on {host} (max_size_per_sender = {most}); \
             remove files, or a snapshot with `dago image rm --host`"
        )
    }

    /// The store names options of `dago image`, which this has not.
    fn explain(&self, error: anyhow::Error, is_disk_short: bool) -> anyhow::Error {
        match (error.root_cause().to_string().contains("raise --max-"), self.key) {
            (true, _) if is_disk_short => anyhow::anyhow!(
                "the disk of {} has no room for the snapshot; remove files, or images",
                self.host.name()
            ),
            (true, Some(_)) => self.no_room(),
            (true, None) => {
                anyhow::anyhow!("its sparse files would fill more than twice its room; remove them")
            }
            (false, _) => error,
        }
    }
}

/// Each layer counts once, however many of the key's snapshots have it.
fn recount(host: &Host, sender: &Sender) -> Result<()> {
    let (lock, store) = (host.spool.lock()?, host.home.images().of_key(&sender.to_string()));
    let images = Vec::from_iter(store.names()?.iter().filter_map(|name| store.open(name).ok()));
    let own =
        images.iter().flat_map(|image| &image.record.layers).filter(|layer| layer.is_snapshot);
    let layers: BTreeMap<_, _> = own.map(|layer| (&layer.id, layer.room())).collect();
    host.spool.set_snapshots(
        &lock,
        sender,
        layers.values().sum::<u64>() + 4096 * images.len() as u64,
    )
}

/// For the host's own account. `id` is one of [`Store::keys`].
pub fn remove_of_sender(home: &Home, id: &str, name: &ImageName) -> Result<()> {
    let images = home.images();
    ensure!(
        images.keys()?.iter().any(|known| known == id),
        "there is no image \"{id}/{name}\" here; see `dago image list`"
    );
    images.of_key(id).remove(name)?;
    recount(&Host::load(home.clone())?, &Sender(id.into()))
}

/// With no key, it is about all of the account's images.
pub fn remove_and_list(home: &Home, key: Option<Key>, names: &[String]) -> Result<Vec<Value>> {
    let (host, store) = (Host::load(home.clone())?, store(home, key));
    for name in names {
        let name: ImageName = name.parse()?;
        ensure!(
            key.is_none() || store.has(&name),
            "this key has no snapshot \"{name}\" on {}",
            host.name()
        );
        store.remove(&name)?;
        key.map(|key| recount(&host, &sender(key))).transpose()?;
    }
    if !names.is_empty() {
        scratch::prune(&host.scratch(), host.config.uids, false).context("its copies stay")?;
    }
    Ok(describe(&store)?.into_iter().filter_map(Result::ok).collect())
}

/// Each image of a store, as `dago image list --json` shows it.
pub fn describe(store: &Store) -> Result<Vec<Result<Value>>> {
    let images = Vec::from_iter(store.names()?.iter().map(|name| store.open(name)));
    let mut users = BTreeMap::<String, u32>::new();
    images
        .iter()
        .flatten()
        .flat_map(Image::layers)
        .for_each(|layer| *users.entry(layer.id).or_default() += 1);
    let describe = |image: Image| {
        let own = image.layers().into_iter().filter(|layer| users[&layer.id] == 1);
        let mut object = json!(image.record);
        object["name"] = json!(image.name);
        object["own_bytes"] = own.map(|layer| layer.size_bytes).sum::<u64>().into();
        object
    };
    Ok(images.into_iter().map(|image| image.map(describe)).collect())
}
