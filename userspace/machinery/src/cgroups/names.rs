//! A cgroup's name is any bytes. In text, one that is not UTF-8 is spelled as in `\x{ff}`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

/// A name or a path as text.
pub fn spell(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text += chunk.valid();
        text.extend(chunk.invalid().iter().map(|byte| format!("\\x{{{byte:02x}}}")));
    }
    text
}

/// The bytes that [`spell`] would give this text for.
pub fn unspell(text: &str) -> OsString {
    let mut pieces = text.split("\\x{");
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_once('}').unwrap_or_default();
        match u8::from_str_radix(digits, 16) {
            Ok(byte @ 0x80..) => bytes.extend([&[byte], rest.as_bytes()].concat()),
            _ => bytes.extend([b"\\x{", piece.as_bytes()].concat()),
        }
    }
    OsString::from_vec(bytes)
}
