//! The JSON documents of an image, read as leniently as the Go programs that write them do.
//!
//! Only what DAGO uses is looked at, so no other field can get an image refused.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use oci_spec::image::{Arch, Digest};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// An image with this label has a snapshot's home at the place of the jail's.
pub(crate) const HOME_LABEL: &str = "dago.home";

/// Reads JSON in which a field that is `null` counts as absent, and the case of a key does not
/// count. `T` gets all keys in lower case.
pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    serde_json::from_value(normalised(serde_json::from_str(&String::from_utf8_lossy(bytes))?))
}

fn normalised(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(normalised).collect(),
        Value::Object(fields) => {
            let present = fields.into_iter().filter(|(_, value)| !value.is_null());
            present.map(|(key, value)| (key.to_ascii_lowercase(), normalised(value))).collect()
        }
        other => other,
    }
}

/// [`from_json`] for a document that messages call `what`.
pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    from_json(bytes).with_context(|| format!("the image's {what} is not valid, so make it anew"))
}

/// An index or a manifest.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Document {
    #[serde(rename = "schemaversion")]
    pub schema_version: u32,
    /// Only an index has these.
    pub manifests: Vec<Descriptor>,
    /// Only a manifest has these.
    pub config: Option<Descriptor>,
    pub layers: Vec<Descriptor>,
}

/// What one document says of another, or of a layer.
#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    #[serde(default)]
    pub size: u64,
    #[serde(default)]
    pub(crate) annotations: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) platform: Platform,
    /// Set for a signature, a bill of materials and the like.
    #[serde(default, rename = "artifacttype")]
    pub(crate) artifact_type: String,
}

/// A part that is empty fits any machine.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    pub architecture: String,
    pub variant: String,
}

impl Platform {
    pub fn is_ours(&self) -> bool {
        // Some tools write the kernel's name for it.
        let ours = ["", &Arch::default().to_string(), std::env::consts::ARCH];
        ["", "linux"].contains(&&*self.os) && ours.contains(&&*self.architecture)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.30}/{:.30}", self.os, self.architecture)
    }
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(default)]
    pub config: Process,
    /// An artifact has none.
    pub rootfs: Option<RootFs>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Process {
    pub env: Vec<String>,
    /// These are read with [`words`], so that no form of them gets an image refused.
    pub entrypoint: Value,
    pub cmd: Value,
    pub workingdir: Value,
    pub user: Value,
    pub labels: Value,
}

#[derive(Deserialize)]
pub struct RootFs {
    /// The digests of the layers without their compression.
    #[serde(default)]
    pub diff_ids: Vec<String>,
}

/// Docker takes one string for a list of one.
pub fn words(value: &Value) -> Vec<String> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter().filter_map(Value::as_str).map(|word| word.replace('\0', "")).collect()
}
