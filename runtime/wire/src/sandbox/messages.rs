//! The messages of the sandbox protocol. A reader ignores keys that it does not know.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Stream;

/// A client's first message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub version: u32,
    #[serde(flatten)]
    pub purpose: Purpose,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Purpose {
    /// Make a sandbox, which ends with this connection unless [`Ask::Keep`] follows.
    Create(Creation),
    /// Work with one that is there.
    Attach {
        name: String,
    },
    Remove {
        name: String,
    },
    List,
    /// List the key's snapshots, after removing those that are named.
    Snapshots {
        #[serde(default)]
        remove: Vec<String>,
    },
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Creation {
    pub name: String,
    /// After how long with no command it ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_ms: Option<u64>,
    /// Its limits and grants, by the keys that a tier has.
    #[serde(default)]
    pub requests: serde_json::Map<String, Value>,
    /// For the account's own sandboxes. A host picks the tier by the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tier: Option<String>,
    /// For the account's own too: the values of the `secrets` that it asks for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secret_values: BTreeMap<String, String>,
    /// For the account's own too: make it on a node that Slurm picks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm: Option<Slurm>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Slurm {
    /// More arguments for `srun`, such as `--partition=short`.
    pub options: Vec<String>,
}

/// What a client sends after its opening.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Ask {
    /// Let the sandbox outlast the connection that made it. Answered by [`Tell::Kept`].
    Keep,
    /// End the sandbox. Answered by [`Tell::Ended`].
    Remove,
    /// Start a command on a channel that is not in use. Answered by [`Tell::Finished`].
    Start(Start),
    /// Send a signal to the command's process group.
    Signal {
        number: i32,
    },
    /// Kill the command and all its descendants.
    Kill,
    Resize(Size),
    /// There is no more input, or nobody reads this output any longer.
    Close {
        stream: Stream,
    },
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// In place of a program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copy: Option<Copy>,
    /// In place of a program: store the sandbox's files as the image of this name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    /// In place of a program: a connection to this port inside. An empty frame of output ends that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connect: Option<u16>,
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
    /// Whether input follows. Otherwise standard input is empty.
    pub input: bool,
    /// Run it on a terminal of this size, whose output is standard output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminal: Option<Size>,
    /// Whether standard error is to be the same pipe as standard output, which keeps their order.
    pub one_output: bool,
    /// Whether an empty frame is to say that standard output has ended. That holds only where no
    /// mechanism judges the output.
    pub end_of_output: bool,
    /// How many bytes of output may be sent before the client grants more.
    pub window: u32,
}

/// A copy, as a command whose input and output are [tree streams](crate::tree).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "direction", rename_all = "snake_case")]
pub enum Copy {
    /// Write the input to `path`, or to `name` in it if it is a folder. The output tells of problems.
    In {
        path: Bytes,
        #[serde(default)]
        name: Option<Bytes>,
    },
    /// Read `path`.
    Out {
        path: Bytes,
        /// Whether to add up the sizes first.
        #[serde(default)]
        total: bool,
    },
    /// The output is the bytes of one regular file. This and `Write` start a relative path where commands
    /// start, follow links, and exit with the number of their error.
    Read { path: Bytes },
    /// The input becomes the bytes of one regular file, which is made with its folders if need be.
    Write { path: Bytes },
}

impl Copy {
    pub fn is_outward(&self) -> bool {
        matches!(self, Self::Out { .. } | Self::Read { .. })
    }
}

/// A path: a string, or a list of bytes if it is not UTF-8.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Bytes {
    Text(String),
    Raw(Vec<u8>),
}

impl From<&OsStr> for Bytes {
    fn from(path: &OsStr) -> Self {
        path.to_str()
            .map_or_else(|| Self::Raw(path.as_bytes().into()), |text| Self::Text(text.into()))
    }
}

impl From<Bytes> for OsString {
    fn from(bytes: Bytes) -> Self {
        match bytes {
            Bytes::Text(text) => text.into(),
            Bytes::Raw(bytes) => Self::from_vec(bytes),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

/// What a sandbox or its host sends.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Tell {
    /// The answer to `create` and `attach`.
    Ready {
        version: u32,
        /// The protections that its machine lacks, each with what that means.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        missing: BTreeMap<String, String>,
    },
    Kept,
    /// The answer to `list`.
    Listing {
        sandboxes: Vec<Listed>,
        /// The names of those whose records can't be read.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        damaged: Vec<String>,
    },
    /// The answer to `snapshots`: each as `dago image list --json` shows it.
    Images {
        images: Vec<Value>,
    },
    /// The opening was not carried out. The connection closes.
    Refused {
        cause: Cause,
        message: String,
    },
    /// The sandbox is gone. The connection closes.
    Ended(End),
    /// A warning from DAGO for the user to read.
    Note {
        text: String,
    },
    /// The command is over, and its channel is free.
    Finished {
        report: Value,
    },
    /// A message of a later release, which a client passes over.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The host does not speak the client's version.
    Version,
    /// No sandbox has that name.
    Missing,
    /// Another has the name.
    Taken,
    /// The host's rules don't allow it.
    Denied,
    /// The host is full or is draining. It may work later.
    Busy,
    #[serde(other)]
    Failed,
}

/// Why and when a sandbox ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct End {
    /// `removed`, `idle`, `supervisor_killed`, or a reason that reports have.
    pub reason: String,
    pub message: String,
    /// In RFC 3339.
    pub time: String,
}

/// A sandbox that is there.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    /// What `dago ps` and the audit log call it.
    pub id: String,
    /// In RFC 3339.
    pub created: String,
    pub idle_ms: u64,
    /// Whether it waits for its Slurm job.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pending: bool,
}
