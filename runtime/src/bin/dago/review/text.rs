//! A case for the terminal. Each line of the agent's starts with a bar, so none can pass for DAGO's.

use dago::cli::table::{row, table};
use dago_common::text::{printable, printable_line};
use dago_common::units::Size;
use dago_host::evidence::contents::Shown;

use super::Case;
use super::preview::{self, LONG, SHORT};

pub fn of(case: &Case) -> String {
    let mut text = table(case.summary().iter().map(|(label, value)| row([label, value])));
    text.extend(case.warning().map(|warning| format!("\n{}\n", printable(&warning))));
    if !case.code.is_empty() || !case.others.is_empty() {
        text += "\nCode\n";
    }
    text.extend(case.code.iter().map(|one| file(one, "", LONG)));
    text.extend(case.note_on_others().map(|note| format!("  {}\n", printable(&note))));
    text += &format!("\n{}\n", case.heading_of_files());
    text.extend(case.files.is_empty().then_some("  No file.\n"));
    for one in &case.files {
        let lines = if one.path == dago_wire::RESULT { LONG } else { SHORT };
        text += &file(one, if one.existed { ", changed" } else { "" }, lines);
    }
    for (title, bytes) in case.named_streams() {
        text += &format!("\n{title}\n{}", quoted(&preview::visible(bytes)));
    }
    text
}

fn file(Shown { path, digest, head, .. }: &Shown, remark: &str, lines: usize) -> String {
    let title = format!(
        "  {} ({}{remark})\n",
        printable(&preview::visible(path.as_bytes())),
        Size(digest.bytes).rounded()
    );
    let Some((shown, length)) = preview::text_of(head, lines) else {
        let kind = preview::picture(head).map_or("not text", |_| "a picture, which --html shows");
        return format!("{title}  … {kind}\n");
    };
    let rest = preview::rest(length, digest.bytes).map(|rest| format!("  … {rest}\n"));
    title + &quoted(&shown) + &rest.unwrap_or_default()
}

fn quoted(text: &str) -> String {
    text.lines().map(|line| format!("  | {}\n", printable_line(line))).collect()
}
