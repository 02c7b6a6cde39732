//! Other people's text, made safe to show.

use std::fmt::Display;
use std::io::Write;

/// Whether a terminal would act on `character`, reorder the text around it, or show nothing for it.
fn steers(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{200b}' | '\u{e0000}'..='\u{e01ef}')
}

/// `text` on one line, with whatever could steer a terminal spelled out.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match steers(character) {
            true => safe.extend(character.escape_default()),
            false => safe.push(character),
        }
    }
    safe
}

/// [`printable`], but tabs stay.
pub fn printable_line(line: &str) -> String {
    line.split('\t').map(printable).collect::<Vec<_>>().join("\t")
}

/// The same JSON, with whatever could steer a terminal escaped. The line ends of its layout stay.
pub fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        match character != '\n' && steers(character) {
            true => safe.extend(
                character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")),
            ),
            false => safe.push(character),
        }
    }
    safe
}

/// DAGO's own words, on standard error. Nobody may be listening, and that is no error.
pub fn say(words: impl Display) {
    let line = format!("dago: {}\n", printable(&format!("{words:#}")));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Whether `text` is a host or user name that no program can take for an option or a pattern.
pub fn is_plain_name(text: &str) -> bool {
    text.len() <= 253
        && text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

#[cfg(test)]
mod tests {
    #[test]
    fn controls_are_spelled_out_and_letters_kept() {
        assert_eq!(super::printable("é\x1b[2J\r\n\u{202e}"), r"é\u{1b}[2J\r\n\u{202e}");
    }
}
