//! How much of a file is shown, and as what.

use dago_common::units::Size;

/// In lines: for a file among many, and for code and results.
pub const SHORT: usize = 10;
pub const LONG: usize = 2000;
/// A line counts once more for each so many bytes.
const LINE: usize = 200;

/// `None` unless it is text. `head` may end in the middle of a character.
pub fn text_of(head: &[u8]) -> Option<&str> {
    let text = match str::from_utf8(head) {
        Err(error) if error.error_len().is_none() => str::from_utf8(&head[..error.valid_up_to()]),
        whole => whole,
    };
    text.ok().filter(|text| !text.contains('\0'))
}

pub fn start(text: &str, lines: usize) -> &str {
    let end: usize = text.split_inclusive('\n').take(lines).map(str::len).sum();
    &text[..text.floor_char_boundary(end.min(lines * LINE))]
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
