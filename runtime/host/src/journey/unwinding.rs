//! `unwind_agent`. The host opens what is wound, so the host's key stays outside the jail.

use std::io::{Read, Seek};

use anyhow::{Context, Result, ensure};
use dago_agent::inventory::Inventory;
use dago_agent::{Metadata, wound};
use dago_archive::{scan, stored};
use dago_common::disk::in_memory;
use dago_wire::request::Unwind;

use super::requests::Session;
use crate::services::keys;

impl Session<'_, '_> {
    pub fn unwind(&self, request: &Unwind) -> Result<Vec<u8>> {
        let Unwind { language, authmethod, authkey, cryptmethod, cryptkey, armour } = *request;
        check_method("authmethod", authmethod, "sshsig")?;
        check_method("cryptmethod", cryptmethod, "age")?;
        let signer = authkey.parse().context("the authkey must be the key that wound it")?;
        let owner = self.trust.owner.with_context(|| self.unverified("unwind"))?;
        let identity = keys::host_identity(&self.host.home)?;
        let own = identity.to_public().to_string();
        ensure!(
            ["", &own].contains(&cryptkey.trim()),
            "the cryptkey is not this host's, which is {own}"
        );

        let (clear, mut archive) = (wound::unwind(armour, &identity, owner, signer)?, in_memory()?);
        scan::scan(&clear[..], &archive, self.terms.storage)?;
        let manifest = Metadata::of(&archive)?.manifest;
        let is_alone = Inventory::of(&archive)?
            .paths()
            .all(|path| [dago_wire::CODE, dago_wire::MANIFEST].contains(&path));
        let mut code = Vec::new();
        stored::file(&archive, dago_wire::CODE)?
            .map(|mut body| body.read_to_end(&mut code))
            .transpose()?;
        let shebang =
            code.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next());
        let named = manifest.interpreter.unwrap_or_default();
        let interpreter = shebang.map_or(named.as_str().into(), String::from_utf8_lossy);
        if is_alone && !language.is_empty() && interpreter.contains(language) {
            return Ok([&b"script\0"[..], &dago_wire::unix_text(&code)].concat());
        }
        let mut answer = format!("archive\0{}\0", named.replace('\0', "")).into_bytes();
        archive.rewind()?;
        archive.read_to_end(&mut answer)?;
        Ok(answer)
    }
}

/// An empty method is the one that there is.
pub(super) fn check_method(option: &str, given: &str, ours: &str) -> Result<()> {
    let is_obsolete = ["PEM", "RC4"].iter().any(|old| given.eq_ignore_ascii_case(old));
    ensure!(
        !is_obsolete,
        "the {option} {given} is refused, since it is no longer safe; use {ours}"
    );
    ensure!(
        given.is_empty() || given.eq_ignore_ascii_case(ours),
        "there is no {option} {given:.64}; use {ours}"
    );
    Ok(())
}
