//! Text files, as people really save them.

use anyhow::{Context, Result};

/// UTF-8, from what Windows' editors and shells write.
pub fn without_mark(bytes: Vec<u8>) -> Result<Vec<u8>> {
    let (rest, unit): (_, fn([u8; 2]) -> u16) = match &bytes[..] {
        [0xef, 0xbb, 0xbf, rest @ ..] => return Ok(rest.to_vec()),
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        _ => return Ok(bytes),
    };
    let (pairs, odd) = rest.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    let text = String::from_utf16(&units).ok().filter(|_| odd.is_empty());
    Ok(text.context("the text is marked as UTF-16, but is not")?.into_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_event_is_the_same_under_any_byte_order_mark(text: String) {
            let event = Value::from(text).to_string();
            let marked = format!("\u{feff}{event}");
            let little = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [event.clone().into_bytes(), marked.into_bytes(), little, big] {
                prop_assert_eq!(without_mark(bytes).unwrap(), event.as_bytes());
            }
        }
    }
}
