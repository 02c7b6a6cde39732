//! Today's programs against those of the last release, whose commit is in the file `release`.

mod commands;
mod fleets;
mod probe;
mod stored;

use std::path::PathBuf;

use dago_tests::{Host, Lab, Ran, Run, project};
use serde_json::Value;

#[derive(Clone, Copy)]
enum Programs {
    Old,
    New,
}

use Programs::{New, Old};

impl Programs {
    fn folder(self) -> PathBuf {
        project(match self {
            Old => "release",
            New => "bin",
        })
    }

    #[track_caller]
    fn run(self, lab: &Lab, program: &str, words: &[&str]) -> Ran {
        lab.command(self.folder().join(program)).args(words).run()
    }

    /// `dago WORDS` by the sender.
    #[track_caller]
    fn dago(self, lab: &Lab, words: &[&str]) -> Ran {
        self.run(lab, "dago", words)
    }

    fn host<'a>(self, lab: &'a Lab, name: &str, settings: &str, tier: &str) -> Host<'a> {
        lab.build_host(name).programs(self.folder()).settings(settings).tier(tier).start()
    }
}

/// Cuts the power, and comes back with today's programs.
fn upgrade(host: &mut Host) {
    host.crash();
    host.restart_with(New.folder());
    host.recover();
}

/// Lists these hosts' keys for the sender's `dago verify`.
fn trust(lab: &Lab, hosts: &[&Host]) {
    let keys = hosts.iter().map(|host| host.dago(&["host", "key"]).ok().stdout);
    lab.write("sender/host_keys", keys.collect::<String>());
}

/// `new` has all that `old` has. Its objects may have more keys.
#[track_caller]
fn assert_keeps(old: &Value, new: &Value, place: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, old) in old {
                assert!(new.contains_key(key), "{place} has lost {key}");
                assert_keeps(old, &new[key], &format!("{place}.{key}"));
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                assert_keeps(old, new, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(old, new, "{place}"),
    }
}
