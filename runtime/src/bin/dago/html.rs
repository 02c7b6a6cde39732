//! What DAGO's web pages have in common. Each needs no other file and runs no script.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use dago::cli::{print, stdout};
use dago_common::text::printable_line;

pub fn head(style: &str) -> String {
    let start = concat!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n",
        "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n",
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n",
        "<style>\n",
        include_str!("html.css"),
    );
    [start, style, "</style>\n"].concat()
}

/// One line of somebody else's, for an element or an attribute.
pub fn escape(text: &str) -> String {
    let text = printable_line(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace('"', "&quot;").replace('\'', "&#39;")
}

pub fn cells(tag: &str, row: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    row.into_iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell.as_ref()))).collect()
}

/// `-` is standard output. A new file gets `mode`.
pub fn write(file: &Path, page: &str, mode: u32) -> Result<()> {
    let written = if stdout::is_meant(file) {
        print(page)
    } else {
        File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(mode)
            .open(file)
            .and_then(|mut file| file.write_all(page.as_bytes()))
    };
    written.with_context(|| format!("can't write {}", file.display()))
}
