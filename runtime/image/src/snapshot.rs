//! An image from a running jail: the layers of its own image, and what it has changed on top.

use std::io::{BufRead, Read};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use dago_common::grants::ImageName;
use dago_common::random::random_hex;
use dago_wire::tree::{self, Entry, Kind, OPAQUE, Problem, Record};
use rustix::io::Errno;

use crate::{Access, Draft, Image, Layer, Role};

/// With the jail's own, they have to fit into one option of a mount.
const MAX_LAYERS: usize = 58;

impl Draft<'_> {
    /// Starts a snapshot of a jail that has `image`, or else the host's own programs.
    pub fn start_from(&mut self, image: Option<&Image>) -> Result<()> {
        ensure!(
            self.can_hide,
            "a snapshot needs DAGO's state on a file system with extended attributes"
        );
        for (image, layer) in image
            .into_iter()
            .flat_map(|image| image.layers().into_iter().map(move |one| (image, one)))
        {
            if self.store.layers().path(&layer.id).is_dir() {
                self.layers.push((layer, None));
                continue;
            }
            // An image in format 1 keeps its files, and the layer has second names for them.
            let limits = std::mem::replace(&mut self.tree.limits, crate::Limits::NONE);
            let folder = self.new_folder();
            self.tree.apply(&image.path(&layer)).and_then(|()| self.tree.set_aside(&folder))?;
            self.tree.limits = limits;
            self.layers.push((layer, Some(folder)));
        }
        let name = image.map(|image| image.record.base.as_ref().unwrap_or(&image.name).clone());
        self.base = Some(name.unwrap_or_else(ImageName::host));
        Ok(())
    }

    /// Adds a layer from its records, unless they hold nothing. Returns it.
    pub fn add_changes(&mut self, role: Role, input: &mut impl BufRead) -> Result<Option<&Layer>> {
        let mut is_empty = true;
        loop {
            match Record::read(input)? {
                Record::Entry(entry) if entry.path.as_os_str().is_empty() => {}
                Record::Entry(entry) => {
                    is_empty = false;
                    self.add(
                        &entry,
                        Access::Opened { mode: entry.mode & 0o7777, uid: 0, gid: 0 },
                        input,
                    )
                    .with_context(|| format!("{:.200}", entry.path.to_string_lossy()))?;
                }
                // The jail runs on meanwhile, and so its files come, go and shrink.
                Record::Problem(Problem {
                    error: None | Some(Errno::NOENT | Errno::NODATA),
                    ..
                }) => {}
                Record::Problem(Problem { path, error: Some(error) }) => {
                    bail!("{:.200} {}", path.to_string_lossy(), tree::cause(error))
                }
                Record::Total(_) => {}
                Record::End if is_empty => return Ok(None),
                Record::End => break,
            }
        }
        let is_alike =
            |(layer, _): &&(Layer, _)| (layer.role == Role::Home) == (role == Role::Home);
        ensure!(
            self.layers.iter().filter(is_alike).count() < MAX_LAYERS,
            "the image has {MAX_LAYERS} layers, which is the most; start from an earlier snapshot"
        );
        let folder = self.new_folder();
        self.tree.set_aside(&folder)?;
        self.push(&random_hex(), role, Some(folder))?;
        Ok(self.layers.last().map(|(layer, _)| layer))
    }

    pub(crate) fn add(
        &mut self,
        Entry { path, kind, mode, time }: &Entry,
        access: Access,
        input: &mut impl BufRead,
    ) -> Result<()> {
        match kind {
            Kind::Folder => {
                self.tree.add_folder(path, access)?;
                if mode & OPAQUE != 0 { self.tree.add_opaque_mark(path) } else { Ok(()) }
            }
            Kind::File(size) => {
                let time =
                    UNIX_EPOCH + Duration::new(time.0.clamp(0, u32::MAX.into()) as u64, time.1);
                let written = self.tree.add_file(path, access, time, input.take(*size))?;
                ensure!(written == *size, "its sender has ended");
                Ok(())
            }
            Kind::Link(target) => self.tree.add_symlink(path, target),
            Kind::HardLink(first) => self.tree.add_hard_link(path, first),
            Kind::Whiteout => self.tree.add_whiteout(path),
        }
    }
}
