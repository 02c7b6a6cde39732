//! Whatever an image's documents say, it is taken only with the layer that has the stated digest,
//! and with variables that a process can have.
//!
//! The input is a configuration, a manifest, an `index.json` and Docker's `manifest.json`, parted by
//! NULs. `@C` and `@M` stand for the hashes of the first two and `@L` for the layer's. `@F` is a hash
//! under which other bytes are stored, and `@A` is this machine's architecture.
#![no_main]

use std::fs;

use dago_common::sha256;
use dago_common::units::Size;
use dago_image::{Limits, Store, import};

const ARCHITECTURE: &str = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };

libfuzzer_sys::fuzz_target!(|text: &str| {
    let scratch = tempfile::tempdir().unwrap();
    let layout = scratch.path().join("layout");
    fs::create_dir_all(layout.join("blobs/sha256")).unwrap();
    let store = |hash: String, bytes: &[u8]| {
        fs::write(layout.join("blobs/sha256").join(&hash), bytes).unwrap();
        hash
    };
    let mut text = text
        .replace("@A", ARCHITECTURE)
        .replace("@L", &store(sha256::of(layer("good")), &layer("good")))
        .replace("@F", &store(sha256::of(layer("other")), &layer("forged")));
    for (at, mark) in ["@C", "@M"].into_iter().enumerate() {
        let document = text.split('\0').nth(at).unwrap_or_default();
        text = text.replace(mark, &store(sha256::of(document), document.as_bytes()));
    }
    for (name, document) in ["index.json", "manifest.json"].iter().zip(text.split('\0').skip(2)) {
        fs::write(layout.join(name), document).unwrap();
    }
    if text.split('\0').nth(2).is_some_and(|index| !index.is_empty()) {
        fs::write(layout.join("oci-layout"), "").unwrap();
    }

    let (store, limits) = (
        Store::new(scratch.path().join("store"), Box::new(|_| Ok(()))),
        Limits { max_size: Size(1 << 20), max_entries: 50 },
    );
    let mut draft = store.draft(&"image".parse().unwrap(), limits).unwrap();
    let Ok(origin) = import(&layout, None, &mut draft) else { return };
    assert!(!draft.tree.root().join("forged").exists());
    for (name, value) in origin.env {
        assert!(!name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0'));
    }
});

fn layer(name: &str) -> Vec<u8> {
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_mode(0o644);
    header.set_size(0);
    tar.append_data(&mut header, name, &b""[..]).and_then(|()| tar.into_inner()).unwrap()
}
