use quickmatch_byway::Direction::{ToNet, ToVm};
use quickmatch_byway::{Tcp, Verdict};

use super::Cipher;
use super::keystream::{Keystream, NONCE};
use crate::samples::Sample;

const KEY: [u8; 32] = [7; 32];

/// The client's first byte of data. Its numbers soon wrap.
const ORIGIN: u32 = u32::MAX - 20;

/// The options of a SYN in 40 bytes, and then segments of three bytes: flags, a place and a length.
/// However the client cuts its stream, the VM gets each byte of it in the clear and in its place.
pub fn cipher_stream(bytes: &[u8]) -> Option<()> {
    let (options, steps) = bytes.split_first_chunk::<40>()?;
    let mut cipher = Cipher::new(KEY).unwrap();
    let start = ORIGIN - NONCE as u32;
    let rest = [0, 0, 0, 0, 0xf0, Tcp::SYN, 1, 0, 0, 0, 0, 0];
    let mut syn = Sample::new(ToVm, 6, &[&(start - 1).to_be_bytes(), &rest, options]);
    let mut syn = syn.packet();
    assert_eq!(cipher.convert(&mut syn).unwrap(), Verdict::Pass);
    assert_eq!((syn.tcp().unwrap().seq, syn.bytes().len()), (ORIGIN - 1, 80));
    cipher.convert(&mut Sample::tcp(ToNet, 0, ORIGIN, Tcp::SYN | Tcp::ACK, b"").packet()).unwrap();

    let (nonce, plain) = ([9; NONCE], Vec::from_iter((0..512).map(|at: u32| at as u8)));
    let mut stream = [&nonce[..], &plain].concat();
    Keystream::new(KEY).apply(nonce, 0, &mut stream[NONCE..]);
    let mut has_delivered = false;
    for &[flags, at, len] in steps.as_chunks().0 {
        let payload = &stream[at.into()..][..len.into()];
        let mut segment = Sample::tcp(ToVm, start.wrapping_add(at.into()), 1, flags, payload);
        let mut packet = segment.packet();
        if cipher.convert(&mut packet).unwrap() == Verdict::Pass && !packet.payload().is_empty() {
            match packet.tcp().unwrap().seq.wrapping_sub(ORIGIN) {
                // The VM discards a byte in the SYN's place.
                u32::MAX => assert_eq!(packet.payload(), [0]),
                at => {
                    assert!(plain[at as usize..].starts_with(packet.payload()));
                    has_delivered = true;
                }
            }
        }
    }
    has_delivered.then_some(())
}

/// A nonce in two pieces, after options that must be changed.
pub fn cipher_stream_samples() -> Vec<Vec<u8>> {
    let mut options = vec![2, 4, 5, 0xb4, 1, 34, 2, 3, 3, 7];
    options.resize(40, 0);
    vec![[options, vec![Tcp::ACK, 0, 10, Tcp::ACK, 8, 40, Tcp::ACK | Tcp::FIN, 48, 100]].concat()]
}
