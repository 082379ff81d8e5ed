//! Showing strangers' text safely.

use std::fmt::Write as _;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

/// Lays a reply out for reading.
pub type Layout = fn(&Value) -> String;

/// The layout of a reply that says nothing that success does not.
pub fn silence(_: &Value) -> String {
    String::new()
}

/// `bytes` as text that can do nothing to a terminal but be read. Newlines and tabs stay.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text += &escape_str(chunk.valid());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Prints one line of JSON.
pub fn print_json(value: &Value) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escape_str(&value.to_string()))
}

/// Prints a server's reply: as it is, or as the `text` that is made of it.
pub fn print_reply(reply: &Value, json: bool, text: Layout) -> io::Result<()> {
    if json {
        return print_json(reply);
    }
    escape(text(reply).as_bytes()).lines().try_for_each(|line| writeln!(io::stdout(), "{line}"))
}

/// A bar on standard error, if that is a terminal. It is wiped when it is dropped.
pub fn progress(bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}");
    ProgressBar::new(bytes).with_style(style.expect("the template is sound"))
}

/// Shows the end of a function's log, on standard error.
pub fn print_log(log: &[u8]) -> io::Result<()> {
    escape(log).lines().try_for_each(|line| writeln!(io::stderr(), "{line}"))
}

/// It escapes as JSON does, so JSON keeps its meaning.
fn escape_str(text: &str) -> String {
    text.chars().fold(String::new(), |mut escaped, character| {
        if is_harmful(character) {
            _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
        escaped
    })
}

fn is_harmful(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        // These reorder the text around them.
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => character.is_control(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn controls_and_stray_bytes_are_spelt_out_and_text_is_not() {
        assert_eq!(escape(b"\x1b[2J\r\xff caf\xc3\xa9\n"), "\\u001b[2J\\u000d\\xff café\n");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_control_survives(bytes: Vec<u8>) {
            prop_assert!(escape(&bytes).chars().all(|it| !it.is_control() || "\n\t".contains(it)));
        }

        #[test]
        fn escaped_json_means_the_same(text in "[\\x00-\\xa0\u{202e}]*") {
            let escaped = escape_str(&Value::from(text.as_str()).to_string());
            prop_assert_eq!(serde_json::from_str::<String>(&escaped).unwrap(), text);
        }
    }
}
