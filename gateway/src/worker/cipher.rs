//! One direction of an encrypted tunnel. Each record is a length, ciphertext and a tag.
//!
//! A guest could read or change what lay in shared memory meanwhile, so each end makes one copy.

use std::io;
use std::ops::Range;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};

use super::frame::nonsense;
use super::stream::Stream;
use crate::span::Spans;

const MAX_RECORD: usize = 128 << 10;
const LENGTH: usize = size_of::<u32>();
const TAG: usize = 16;

/// After this many records, the key is replaced by its hash. That is well within GCM's limit.
const KEY_LIFE: u64 = 1 << 20;

pub struct Cipher {
    secret: [u8; 32],
    key: LessSafeKey,
    records: u64,
    buffer: Vec<u8>,
    /// What has been decrypted and not yet taken.
    unread: Range<usize>,
}

impl Cipher {
    pub fn new(secret: [u8; 32]) -> Self {
        Self { secret, key: key(&secret), records: 0, buffer: Vec::new(), unread: 0..0 }
    }

    pub async fn write(&mut self, stream: &Stream, spans: &mut Spans<'_>) -> io::Result<()> {
        while let len @ 1.. = spans.len().min(MAX_RECORD) {
            let nonce = self.next_nonce(LENGTH + len + TAG);
            let (length, rest) = self.buffer.split_at_mut(LENGTH);
            length.copy_from_slice(&(len as u32).to_le_bytes());
            Spans::from(&mut rest[..len]).copy_from(spans);
            let tag = self.key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut rest[..len]);
            rest[len..][..TAG].copy_from_slice(tag.map_err(|_| nonsense())?.as_ref());
            stream.write(&mut self.buffer[..LENGTH + len + TAG].as_mut().into(), false).await?;
        }
        Ok(())
    }

    pub async fn read(&mut self, stream: &Stream, spans: &mut Spans<'_>) -> io::Result<()> {
        while !spans.is_empty() {
            if self.unread.is_empty() {
                let mut length = [0; LENGTH];
                stream.read(&mut length.as_mut_slice().into()).await?;
                let len @ 1..=MAX_RECORD = u32::from_le_bytes(length) as usize else {
                    return Err(nonsense());
                };
                let nonce = self.next_nonce(len + TAG);
                let record = &mut self.buffer[..len + TAG];
                stream.read(&mut Spans::from(&mut *record)).await?;
                self.key.open_in_place(nonce, Aad::empty(), record).map_err(|_| nonsense())?;
                self.unread = 0..len;
            }
            let mut plain = Spans::from(&mut self.buffer[self.unread.clone()]);
            spans.copy_from(&mut plain);
            self.unread.start = self.unread.end - plain.len();
        }
        Ok(())
    }

    /// Also makes `room` for its record.
    fn next_nonce(&mut self, room: usize) -> Nonce {
        self.buffer.resize(self.buffer.len().max(room), 0);
        self.records += 1;
        if self.records.is_multiple_of(KEY_LIFE) {
            let next = digest(&SHA256, &self.secret);
            self.secret.copy_from_slice(next.as_ref());
            self.key = key(&self.secret);
        }
        let mut nonce = [0; NONCE_LEN];
        nonce[..8].copy_from_slice(&self.records.to_le_bytes());
        Nonce::assume_unique_for_key(nonce)
    }
}

fn key(secret: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, secret).expect("it has the key's size"))
}
