//! What a long import shows: a line for each step, and on a terminal a bar below it.

use std::fmt::Display;

use dago_common::text::say;
use dago_common::units::Size;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Announces a step that handles `bytes`, if their number is known.
pub fn step(words: impl Display, bytes: Option<u64>) -> ProgressBar {
    let size = bytes.map(|bytes| format!(" ({})", Size(bytes).rounded()));
    say(format_args!("{words}{}", size.unwrap_or_default()));
    bar(bytes)
}

pub(crate) fn bar(bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match bytes {
        Some(bytes) => (ProgressBar::new(bytes), "{wide_bar} {bytes}, {bytes_per_sec}, {eta} left"),
        None => (ProgressBar::no_length(), "{bytes}, {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
