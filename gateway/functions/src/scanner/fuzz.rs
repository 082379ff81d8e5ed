use std::collections::BTreeSet;

use quickmatch_byway::Direction::{ToNet, ToVm};
use quickmatch_byway::Tcp;

use super::Scanner;
use super::patterns::{Patterns, unescape};
use crate::samples::Sample;

const PATTERN: &str = "EVIL";

/// The client's first byte. Its numbers soon wrap.
const ORIGIN: u32 = u32::MAX - 20;

/// Patterns between spaces, a newline, and a datagram. That is dropped just if it holds one of them.
pub fn scanner_patterns(bytes: &[u8]) -> Option<()> {
    let mut parts = bytes[..bytes.len().min(1400)].splitn(2, |&byte| byte == b'\n');
    let (line, payload) = (str::from_utf8(parts.next()?).ok()?, parts.next()?);
    let texts = Vec::from_iter(line.split(' '));
    let patterns = Patterns::new(&texts).ok()?;
    let mut is_there = false;
    for pattern in texts.iter().map(|text| unescape(text).unwrap()) {
        let escaped = String::from_iter(pattern.iter().map(|byte| format!(r"\x{byte:02x}")));
        assert_eq!(unescape(&escaped).as_ref(), Ok(&pattern));
        is_there |= payload.windows(pattern.len()).any(|it| it == pattern);
    }
    let mut scanner = Scanner::new(patterns, true, false);
    assert_eq!(scanner.admits(&Sample::udp(ToVm, payload).packet()), !is_there);
    Some(())
}

/// A hit and a miss.
pub fn scanner_patterns_samples() -> Vec<Vec<u8>> {
    vec![b"/etc/passwd \\x90\\x90\nGET /etc/passwd".into(), b"a\\\\b aab\naaa\\".into()]
}

/// A byte that says whether the VM is heard, and then segments of four bytes: flags, a place, a text
/// and what follows. No mix of the bytes that pass holds the pattern.
pub fn scanner_stream(bytes: &[u8]) -> Option<()> {
    let (hears_vm, steps) = bytes.split_first().map(|(it, rest)| (it & 1 != 0, rest))?;
    let mut scanner = Scanner::new(Patterns::new(&[PATTERN]).unwrap(), true, hears_vm);
    scanner.admits(&Sample::tcp(ToVm, ORIGIN - 1, 0, Tcp::SYN, b"").packet());
    scanner.admits(&Sample::tcp(ToNet, 0, ORIGIN, Tcp::SYN | Tcp::ACK, b"").packet());
    let (mut passed, mut taken) = (BTreeSet::new(), None);
    for &[flags, at, text, then] in steps.as_chunks().0 {
        // One that does not hear the VM is known to believe a false reset and a new SYN.
        let flags = if hears_vm { flags } else { flags & !Tcp::SYN };
        let (at, text) = (i32::from(at % 32) - 4, [0, 2, 4, 6].map(|it| text >> it & 3));
        let text = text.map(|it| PATTERN.as_bytes()[usize::from(it)]);
        let text = &text[..usize::from(then % 8).min(4)];
        let seq = ORIGIN.wrapping_add_signed(at);
        if scanner.admits(&Sample::tcp(ToVm, seq, 1, flags, text).packet()) {
            // A VM takes no other version of what it has acknowledged.
            passed.extend((at..).zip(text.iter().copied()).filter(|it| Some(it.0) >= taken));
        }
        if then & 8 != 0 {
            scanner.flows.idlest_first().for_each(|flow| flow.stream.shrink(0));
        }
        if then & 16 != 0 {
            taken = (0..).find(|&at| passed.range((at, 0)..(at + 1, 0)).next().is_none());
            let ack = ORIGIN.wrapping_add_signed(taken.unwrap());
            scanner.admits(&Sample::tcp(ToNet, 1, ack, Tcp::ACK, b"").packet());
        }
    }
    for &(at, _) in &passed {
        assert!(!(at..).zip(PATTERN.bytes()).all(|byte| passed.contains(&byte)));
    }
    (!passed.is_empty()).then_some(())
}

/// The pattern in halves that come in either order, after a decoy.
pub fn scanner_stream_samples() -> Vec<Vec<u8>> {
    let (decoy, ev, il) =
        ([Tcp::ACK, 4, 0, 2 | 16], [Tcp::ACK, 6, 0b0100, 2 | 8], [Tcp::ACK, 8, 0b1110, 2]);
    vec![[&[0], &decoy[..], &ev, &il].concat(), [&[1], &decoy[..], &il, &ev].concat()]
}
