//! What the targets share.

use std::fmt::{Debug, Display};
use std::str::FromStr;

/// If `text` is a `T`, checks that the way it is shown reads as the same, and returns that.
pub fn survives_showing<T>(text: &str) -> Option<String>
where
    T: FromStr<Err = anyhow::Error> + Display + Debug + PartialEq,
{
    let value: T = text.parse().ok()?;
    let shown = value.to_string();
    assert_eq!(shown.parse::<T>().unwrap(), value);
    Some(shown)
}
