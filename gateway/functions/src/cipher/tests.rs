mod stacks;

use proptest::collection::vec;
use proptest::prelude::*;
use quickmatch_byway::Direction::{ToNet, ToVm};

use super::*;
use crate::samples::Sample;

const KEY: [u8; 32] = [7; 32];

/// The numbers and the payload that go on, if any do.
fn convert(cipher: &mut Cipher, mut sample: Sample) -> Option<(u32, u32, Vec<u8>)> {
    let mut packet = sample.packet();
    let passed = cipher.convert(&mut packet).unwrap() == Verdict::Pass;
    passed.then(|| packet.tcp().map(|tcp| (tcp.seq, tcp.ack, packet.payload().to_vec())).unwrap())
}

/// Afterwards the client's data starts at 100, and the VM's at 200.
fn accept(cipher: &mut Cipher) {
    let syn_ack = Sample::tcp(ToNet, 199, 100, Tcp::SYN | Tcp::ACK, b"early");
    assert_eq!(convert(cipher, syn_ack), Some((183, 84, vec![])));
}

#[test]
fn nothing_leaves_for_udp_or_an_unknown_connection() {
    let cipher = &mut Cipher::new(KEY).unwrap();
    for way in [ToNet, ToVm] {
        assert_eq!(convert(cipher, Sample::udp(way, b"secret")), None);
        assert_eq!(convert(cipher, Sample::tcp(way, 1, 1, Tcp::ACK, b"secret")), None);
    }
    assert_eq!(convert(cipher, Sample::tcp(ToNet, 1, 0, Tcp::SYN, b"secret")), None);
}

#[test]
fn a_closed_port_still_refuses() {
    let cipher = &mut Cipher::new(KEY).unwrap();
    assert_eq!(convert(cipher, Sample::tcp(ToVm, 83, 0, Tcp::SYN, b"x")), Some((99, 0, vec![])));
    let reset = Sample::tcp(ToNet, 0, 100, Tcp::RST | Tcp::ACK, b"secret");
    assert_eq!(convert(cipher, reset), Some((0, 84, vec![])));
}

#[test]
fn the_same_numbers_again_get_another_keystream() {
    let cipher = &mut Cipher::new(KEY).unwrap();
    let [first, second] = [(); 2].map(|()| {
        accept(cipher);
        let mut send = || convert(cipher, Sample::tcp(ToNet, 200, 100, Tcp::ACK, &[0; 16]));
        let (sent, again) = (send(), send());
        assert_eq!(sent, again);
        sent.unwrap().2
    });
    assert!(first[..NONCE] != second[..NONCE] && first[NONCE..] != second[NONCE..]);
}

#[test]
fn a_keep_alive_shows_no_keystream() {
    let cipher = &mut Cipher::new(KEY).unwrap();
    accept(cipher);
    let probe = |seq| Sample::tcp(ToNet, seq, 100, Tcp::ACK, &[0]);
    assert_eq!(convert(cipher, probe(199)), Some((183, 84, vec![])));
    convert(cipher, Sample::tcp(ToNet, 200, 100, Tcp::ACK, b"ab")).unwrap();
    convert(cipher, Sample::tcp(ToVm, 84, 202, Tcp::ACK, b"")).unwrap();
    assert_eq!(convert(cipher, probe(201)), Some((201, 84, vec![])));
}

#[test]
fn a_client_can_close_before_its_nonce_ends() {
    let cipher = &mut Cipher::new(KEY).unwrap();
    accept(cipher);
    let fin = Sample::tcp(ToVm, 84, 184, Tcp::ACK | Tcp::FIN, b"abc");
    assert_eq!(convert(cipher, fin), Some((100, 200, vec![])));
    assert_eq!(
        convert(cipher, Sample::tcp(ToNet, 200, 101, Tcp::ACK, b"")),
        Some((184, 88, vec![]))
    );
}

#[test]
fn a_syn_loses_some_segment_size_and_fast_open() {
    let mut options = [1, 2, 4, 0x23, 0, 34, 2, 4, 2, 2, 9];
    edit_options(&mut options, 1460);
    assert_eq!(options, [1, 2, 4, 5, 0xa4, 1, 1, 4, 2, 2, 9]);
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn no_order_of_segments_lets_plaintext_out(
        segments in vec((any::<bool>(), 60..240u32, 60..240u32, 0..64u8, 0..40usize), 0..40),
        options in vec(0..6u8, 8),
    ) {
        let cipher = &mut Cipher::new(KEY).unwrap();
        let syn = [&[0; 8][..], &[0x70, Tcp::SYN, 0, 0, 0, 0, 0, 0], &options];
        prop_assert!(convert(cipher, Sample::new(ToVm, 6, &syn)).is_some());
        accept(cipher);
        for (out, seq, ack, flags, len) in segments {
            let sample = Sample::tcp(if out { ToNet } else { ToVm }, seq, ack, flags, &[9; 40][..len]);
            let (.., payload) = convert(cipher, sample).unwrap_or_default();
            prop_assert!(!payload.windows(8).any(|bytes| bytes == [9; 8]));
        }
    }
}
