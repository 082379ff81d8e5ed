//! AES-256-CTR at any place in a stream, and nonces for it.

use std::io;

use aes::Aes256;
use aes::cipher::{BlockCipherEncrypt, InnerIvInit, KeyInit, StreamCipher};
use ctr::{Ctr128BE, CtrCore};
use rustix::rand::{GetRandomFlags, getrandom};

/// A nonce's length, which is also a block's.
pub const NONCE: usize = 16;

pub struct Keystream(Aes256);

/// A counter under a random key: it never repeats, and takes no system call.
pub struct Nonces(Aes256, u128);

impl Keystream {
    pub fn new(key: [u8; 32]) -> Self {
        Self(Aes256::new(&key.into()))
    }

    /// Encrypts or decrypts the bytes that are `at` bytes after their nonce.
    pub fn apply(&self, nonce: [u8; NONCE], at: u64, bytes: &mut [u8]) {
        let (blocks, odd) = (at / NONCE as u64, at as usize % NONCE);
        let counter = u128::from_be_bytes(nonce).wrapping_add(blocks.into()).to_be_bytes();
        let mut stream = Ctr128BE::from_core(CtrCore::inner_iv_init(&self.0, &counter.into()));
        stream.apply_keystream(&mut [0; NONCE][..odd]);
        stream.apply_keystream(bytes);
    }
}

impl Nonces {
    pub fn new() -> io::Result<Self> {
        let mut key = [0; 32];
        // The kernel never cuts short a request as small as this.
        getrandom(&mut key, GetRandomFlags::empty())?;
        Ok(Self(Aes256::new(&key.into()), 0))
    }

    pub fn draw(&mut self) -> [u8; NONCE] {
        self.1 += 1;
        let mut block = self.1.to_be_bytes().into();
        self.0.encrypt_block(&mut block);
        block.into()
    }
}

/// From NIST SP 800-38A, F.5.5.
#[test]
fn any_part_of_a_stream_is_as_the_standard_has_it() {
    let bytes = |text| hex::decode(text).unwrap();
    let key = bytes("603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4");
    let plain = bytes("6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e51");
    let secret = bytes("601ec313775789a5b7a7f504bbf3d228f443e3ca4d62b59aca84e990cacaf5c5");
    let (keystream, nonce) =
        (Keystream::new(key.try_into().unwrap()), std::array::from_fn(|at| 0xf0 + at as u8));
    for at in 0..plain.len() {
        let mut part = plain[at..].to_vec();
        keystream.apply(nonce, at as u64, &mut part);
        assert_eq!(part, secret[at..]);
    }
}
