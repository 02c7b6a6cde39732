//! A case as one web page. Whatever the agent wrote goes through [`escape`], or into an `<img>`.

use std::fmt::Write;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dago_common::units::Size;
use dago_host::evidence::contents::Shown;

use super::Case;
use super::preview::{self, LONG};
use crate::html::{self, escape};

/// Of a file that is no code and no result.
const LINES: usize = 200;
const MAX_COLUMNS: usize = 100;

pub fn of(case: &Case) -> Result<String> {
    let verb = if case.is_held { "Review" } else { "Evidence" };
    let title = format!("{verb}: {}", escape(&case.facts.name));
    let mut page = html::head(include_str!("page.css"));
    writeln!(page, "<title>{title}</title>\n<h1>{title}</h1>\n<dl>")?;
    for (label, value) in case.summary() {
        writeln!(page, "<dt>{label}</dt><dd>{}</dd>", escape(&value))?;
    }
    page += "</dl>\n";
    page.extend(
        case.warning().map(|warning| format!("<p class=\"warning\">{}</p>\n", escape(&warning))),
    );
    page += "<h2>Code</h2>\n";
    case.code.iter().try_for_each(|one| file(&mut page, one, LONG))?;
    page.extend(
        case.note_on_others().map(|note| format!("<p class=\"small\">{}</p>\n", escape(&note))),
    );
    writeln!(page, "<h2>{}</h2>", case.heading_of_files())?;
    page.extend(case.files.is_empty().then_some("<p>No file.</p>\n"));
    for one in &case.files {
        file(&mut page, one, if one.path == dago_wire::RESULT { LONG } else { LINES })?;
    }
    for (title, bytes) in case.named_streams() {
        writeln!(page, "<h2>{title}</h2>\n{}", lines(&preview::visible(bytes)))?;
    }
    Ok(page)
}

fn file(
    page: &mut String,
    Shown { path, digest, existed, head, .. }: &Shown,
    most: usize,
) -> Result<()> {
    let (size, remark) = (Size(digest.bytes).rounded(), if *existed { ", changed" } else { "" });
    writeln!(
        page,
        "<section>\n<h3>{} <span class=\"small\">{size}{remark}</span></h3>",
        escape(&preview::visible(path.as_bytes()))
    )?;
    let extension = path.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase());
    // In an `<img>`, a browser runs no script of an SVG's and fetches nothing for it.
    let kind =
        preview::picture(head).or((extension.as_deref() == Some("svg")).then_some("image/svg+xml"));
    let kind = kind.filter(|_| head.len() as u64 == digest.bytes);
    if let Some(kind) = kind {
        writeln!(
            page,
            "<img alt=\"\" src=\"data:{kind};base64,{}\">",
            BASE64_STANDARD.encode(head)
        )?;
    }
    let note = match preview::text_of(head, most) {
        Some((ref text, length)) => {
            *page += &match extension.as_deref() {
                // Where the comma is the decimal mark, spreadsheets write semicolons.
                Some("csv")
                    if text
                        .lines()
                        .next()
                        .is_some_and(|head| head.contains(';') && !head.contains(',')) =>
                {
                    cells(text, b';')
                }
                Some("csv") => cells(text, b','),
                Some("tsv") => cells(text, b'\t'),
                _ => lines(text),
            };
            preview::rest(length, digest.bytes)
        }
        None if kind.is_some() => Some("A picture's file can hold more than it shows".into()),
        None => Some("It is not text, and is not shown here".into()),
    };
    page.extend(note.map(|note| format!("<p class=\"rest\">{note}.</p>\n")));
    Ok(writeln!(page, "<p class=\"small\">SHA-256 {}</p>\n</section>", digest.sha256)?)
}

fn lines(text: &str) -> String {
    format!("<pre>\n{}</pre>\n", String::from_iter(text.lines().map(|line| escape(line) + "\n")))
}

/// A table, unless it is too wide to be one.
fn cells(text: &str, delimiter: u8) -> String {
    let mut reader = csv::ReaderBuilder::new();
    let reader =
        reader.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let rows: Result<Vec<_>, _> = reader.into_records().collect();
    let Some(rows) = rows.ok().filter(|rows| rows.iter().all(|row| row.len() <= MAX_COLUMNS))
    else {
        return lines(text);
    };
    let rows = rows.iter().enumerate().map(|(index, row)| {
        format!("<tr>{}</tr>\n", html::cells(if index == 0 { "th" } else { "td" }, row))
    });
    format!("<div class=\"scroll\"><table>\n{}</table></div>\n", String::from_iter(rows))
}
