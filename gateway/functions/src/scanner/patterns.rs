//! What the scanner looks for.

use std::ops::Range;

use aho_corasick::AhoCorasick;

use crate::Failure;

/// The longest pattern. Every connection must remember this much.
const LONGEST: usize = 256;

pub struct Patterns {
    patterns: Vec<Vec<u8>>,
    searcher: AhoCorasick,
}

impl Patterns {
    pub fn new(texts: &[&str]) -> Result<Self, Failure> {
        if texts.is_empty() {
            return Err("expected at least one pattern".into());
        }
        let patterns = (texts.iter())
            .map(|text| unescape(text).map_err(|why| format!("{text}: {why}")))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(Self { searcher: AhoCorasick::new(&patterns)?, patterns })
    }

    pub fn longest(&self) -> usize {
        self.searcher.max_pattern_len()
    }

    pub fn any_has(&self, byte: u8) -> bool {
        self.patterns.iter().any(|pattern| pattern.contains(&byte))
    }

    /// Each pattern, once, that is in `run` and touches the `new` part of it.
    pub fn find(&self, run: &[u8], new: Range<usize>) -> Vec<&[u8]> {
        let mut found: Vec<_> = (self.searcher.find_overlapping_iter(run))
            .filter(|hit| hit.start() < new.end && new.start < hit.end())
            .map(|hit| hit.pattern())
            .collect();
        found.sort_unstable();
        found.dedup();
        found.into_iter().map(|id| &*self.patterns[id]).collect()
    }
}

pub fn unescape(text: &str) -> Result<Vec<u8>, String> {
    let (mut rest, mut pattern) = (text.as_bytes(), Vec::new());
    while let [first, after @ ..] = rest {
        let mut byte = [*first];
        rest = match (first, after) {
            (b'\\', [b'\\', after @ ..]) => after,
            (b'\\', [b'x', high, low, after @ ..])
                if hex::decode_to_slice([*high, *low], &mut byte).is_ok() =>
            {
                after
            }
            (b'\\', _) => return Err(r"a backslash must begin \xNN or \\".into()),
            _ => after,
        };
        pattern.extend(byte);
    }
    match pattern.len() {
        1..=LONGEST => Ok(pattern),
        _ => Err(format!("a pattern is 1 to {LONGEST} bytes")),
    }
}

#[test]
fn escapes_give_any_byte() {
    assert_eq!(unescape(r"a\x00\xFf\\x41é").unwrap(), b"a\0\xff\\x41\xc3\xa9");
    for text in ["", r"\", r"\x4", r"\x+4", r"\n", &"a".repeat(257)] {
        assert!(unescape(text).is_err(), "{text}");
    }
}
