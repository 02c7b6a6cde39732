//! How much of a file is shown, and as what.

use dago_common::units::Size;

/// In lines: for a file among many, and for code and results.
pub const SHORT: usize = 10;
pub const LONG: usize = 2000;
/// A line counts once more for each so many bytes.
const LINE: usize = 200;

/// The start of a file, unless that is binary, and how many bytes of it that is.
pub fn text_of(head: &[u8], lines: usize) -> Option<(String, usize)> {
    // As a shell decides it.
    let first_line = head.iter().take(80).take_while(|&&byte| byte != b'\n');
    (picture(head).is_none() && !first_line.copied().any(|byte| byte == 0)).then_some(())?;
    let end: usize = head.split_inclusive(|&byte| byte == b'\n').take(lines).map(<[u8]>::len).sum();
    let end = end.min(lines * LINE);
    Some((visible(&head[..end]), end))
}

/// With the bytes that are no UTF-8 spelled out, and the characters that show as nothing.
pub fn visible(bytes: &[u8]) -> String {
    let is_unseen = |letter| matches!(letter, '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{180b}'..='\u{180f}' | '\u{200c}'..='\u{200f}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}');
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            if is_unseen(letter) { text.extend(letter.escape_default()) } else { text.push(letter) }
        }
        text += &chunk.invalid().escape_ascii().to_string();
    }
    text
}

/// What has to be said if only `shown` of `bytes` bytes are.
pub fn rest(shown: usize, bytes: u64) -> Option<String> {
    let hidden = bytes.saturating_sub(shown as u64);
    (hidden > 0).then(|| format!("{} not shown here", Size(hidden).rounded()))
}

/// The media type of a picture that a browser can draw, by its first bytes.
pub fn picture(head: &[u8]) -> Option<&'static str> {
    match head {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}
