//! Tests of admission and of the mechanisms. Each starts from the text of a `host.toml`.

mod config;
mod mechanisms;
mod terms;
mod trust;

use anyhow::Result;

use crate::Config;

fn parse(text: &str) -> Result<Config> {
    Config::parse("host.toml", Some(text.as_bytes()), "penne")
}

#[track_caller]
fn refused<T>(outcome: Result<T>, words: &str) {
    let Err(error) = outcome else { panic!("it was not refused with {words:?}") };
    assert!(format!("{error:#}").contains(words), "{words:?} is not in: {error:#}");
}
