use proptest::collection::vec;
use proptest::prelude::*;
use quickmatch_byway::Direction::{ToNet, ToVm};

use super::*;
use crate::samples::Sample;

/// The client's first byte. Its numbers soon wrap.
const ORIGIN: u32 = u32::MAX - 20;

fn connected(filters: bool, hears_vm: bool) -> Scanner {
    let mut scanner = Scanner::new(Patterns::new(&["EVIL"]).unwrap(), filters, hears_vm);
    assert!(send(&mut scanner, -1, Tcp::SYN, b""));
    answer(&mut scanner, 0, Tcp::SYN);
    scanner
}

fn send(scanner: &mut Scanner, at: i32, flags: u8, payload: &[u8]) -> bool {
    scanner.admits(&Sample::tcp(ToVm, ORIGIN.wrapping_add_signed(at), 1, flags, payload).packet())
}

fn data(scanner: &mut Scanner, at: i32, payload: &[u8]) -> bool {
    send(scanner, at, Tcp::ACK, payload)
}

fn answer(scanner: &mut Scanner, ack: i32, flags: u8) {
    let ack = ORIGIN.wrapping_add_signed(ack);
    assert!(scanner.admits(&Sample::tcp(ToNet, 0, ack, flags | Tcp::ACK, b"").packet()));
}

#[test]
fn a_hit_is_logged_and_ends_its_flow_alone() {
    let scanner = &mut connected(true, false);
    assert!(data(scanner, 0, b"an EV") && !data(scanner, 5, b"IL EVIL"));
    assert!(!data(scanner, 5, b"good") && !send(scanner, 9, Tcp::SYN, b""));
    let (_, line) = scanner.report.lines.split_once(' ').unwrap();
    assert_eq!(line, "tcp 192.0.2.1:5000 > 10.0.0.5:80 found \"EVIL\"\n");
    let datagrams = [&b"good"[..], b"EVIL", b"good"];
    let admitted = datagrams.map(|text| scanner.admits(&Sample::udp(ToVm, text).packet()));
    assert_eq!(admitted, [true, false, false]);
}

#[test]
fn a_decoy_does_not_hide_a_pattern() {
    let scanner = &mut connected(true, false);
    assert!(data(scanner, 0, b"EV") && data(scanner, 2, b"xx"));
    assert!(!data(scanner, 2, b"IL") && !data(scanner, 0, b"xxIL") && !data(scanner, 2, b"I"));
    assert!(!send(scanner, 4, Tcp::URG, b"x") && !send(scanner, -1, Tcp::SYN, b"x"));
    assert!(data(scanner, 3, b"\0"), "a keep-alive");
    assert!(data(scanner, 0, b"EVxx and more"));
}

#[test]
fn a_forged_opening_does_not_wipe_a_stream() {
    let scanner = &mut connected(true, false);
    assert!(data(scanner, 0, b"EV") && send(scanner, 1, Tcp::SYN, b""));
    assert!(!data(scanner, 2, b"IL"));

    let scanner = &mut connected(true, true);
    assert!(data(scanner, 0, b"EV") && send(scanner, 2, Tcp::RST, b""));
    assert!(send(scanner, 1, Tcp::SYN, b""));
    answer(scanner, 0, Tcp::SYN);
    assert!(!data(scanner, 2, b"IL"));
}

#[test]
fn a_port_can_be_used_again() {
    for hears_vm in [false, true] {
        let scanner = &mut connected(true, hears_vm);
        assert!(send(scanner, 0, Tcp::FIN, b"first"));
        answer(scanner, 6, Tcp::FIN);
        assert!(send(scanner, -1, Tcp::SYN, b""));
        answer(scanner, 0, Tcp::SYN);
        assert!(data(scanner, 0, b"EV") && !data(scanner, 2, b"IL") && scanner.report.hit);
    }
}

#[test]
fn an_unknown_connection_is_dropped_or_else_joined() {
    let new = |filters| Scanner::new(Patterns::new(&["EVIL"]).unwrap(), filters, false);
    assert!(!data(&mut new(true), 0, b"good"));
    let scanner = &mut new(false);
    for at in [100, 1 << 30] {
        assert!(data(scanner, at + 2, b"IL") && !data(scanner, at, b"EV"));
    }
}

#[test]
fn what_is_forgotten_passes_again_only_if_the_vm_has_it() {
    for hears_vm in [false, true] {
        let scanner = &mut connected(true, hears_vm);
        assert!((0..3000).all(|nth| data(scanner, nth * 1000, &[b'x'; 1000])));
        assert!(!data(scanner, 0, b"xx") && !data(scanner, 1 << 30, b"xx"));
        assert!(data(scanner, 3_000_000, b"EV"));
        answer(scanner, 3_000_002, 0);
        assert_eq!(data(scanner, 0, b"xx"), hears_vm);
        assert!(!data(scanner, 3_000_002, b"IL"));
    }
}

#[test]
fn hoarders_are_bounded_and_flush_out_nobody_else() {
    let scanner = &mut connected(true, false);
    assert!(data(scanner, 0, b"EV"));
    for port in 1..=12 {
        let mut send = |seq, flags, payload: &[u8]| {
            scanner.admits(&Sample::tcp(ToVm, seq, 0, flags, payload).client_port(port).packet())
        };
        assert!(send(0, Tcp::SYN, b""));
        assert!((1..3000).filter(|nth| send(nth * 1400, Tcp::ACK, &[0; 1400])).count() > 2000);
        let held: usize = scanner.flows.idlest_first().map(|flow| flow.stream.held()).sum();
        assert!(held <= MOST_HELD);
    }
    assert!(data(scanner, 2, b"I") && !data(scanner, 3, b"L") && scanner.report.hit);
}

/// A text, and overlapping pieces that cover it, in any order.
fn cut_up() -> impl Strategy<Value = (String, Vec<(usize, usize)>)> {
    ("[EVILx]{0,30}(EVIL)?[EVILx]{1,30}", vec((1..6usize, 0..4usize), 64)).prop_flat_map(
        |(text, steps)| {
            let (mut at, mut pieces) = (0, Vec::new());
            for (step, overlap) in steps {
                pieces.extend((at < text.len()).then(|| (at, text.len().min(at + step + overlap))));
                at += step;
            }
            (Just(text), Just(pieces).prop_shuffle())
        },
    )
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn a_pattern_is_found_in_any_split_and_order((text, pieces) in cut_up(), rights: [bool; 2]) {
        let (scanner, mut all_passed) = (&mut connected(rights[0], rights[1]), true);
        for (from, to) in pieces {
            all_passed &= data(scanner, from as i32, &text.as_bytes()[from..to]);
        }
        prop_assert_eq!(scanner.report.hit, text.contains("EVIL"));
        prop_assert_eq!(all_passed, !text.contains("EVIL"));
    }

    #[test]
    fn no_mix_of_what_passes_holds_a_pattern(
        segments in vec((-4..12i32, "E|V|I|L|x|EV|VI|IL|EVI|VIL|xE|Lx|xx", any::<bool>()), 0..60),
    ) {
        let (scanner, mut passed) = (&mut connected(true, false), Vec::new());
        for (at, text, squeezed) in segments {
            if data(scanner, at, text.as_bytes()) {
                passed.extend((at..).zip(text.bytes()));
            }
            if squeezed {
                scanner.flows.idlest_first().for_each(|flow| flow.stream.shrink(0));
            }
        }
        for at in -4..12 {
            prop_assert!(!(at..).zip(*b"EVIL").all(|byte| passed.contains(&byte)));
        }
    }
}
