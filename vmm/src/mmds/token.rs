//! Session tokens. Each is its own record, so a guest can ask for any number: a time of expiry,
//! and a keyed hash of that. None outlives its VMM, so none works in a clone.

use std::time::Instant;

use crate::host::{self, HostError};

pub struct Tokens {
    key: [u8; blake3::KEY_LEN],
    epoch: Instant,
}

impl Tokens {
    pub fn new() -> Result<Self, HostError> {
        let mut key = [0; _];
        host::random(&mut key).map(|()| Self { key, epoch: Instant::now() })
    }

    pub fn issue(&self, expiry: Instant) -> String {
        let expiry = self.milliseconds(expiry);
        format!("{expiry:x}-{}", self.seal(expiry))
    }

    pub fn honours(&self, token: &str, now: Instant) -> bool {
        let parts = token.split_once('-').and_then(|(expiry, seal)| {
            u64::from_str_radix(expiry, 16).ok().zip(blake3::Hash::from_hex(seal).ok())
        });
        // Hashes compare in constant time.
        parts.is_some_and(|(expiry, seal)| {
            seal == self.seal(expiry) && self.milliseconds(now) < expiry
        })
    }

    fn seal(&self, expiry: u64) -> blake3::Hash {
        blake3::keyed_hash(&self.key, &expiry.to_le_bytes())
    }

    fn milliseconds(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.epoch).as_millis() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_token_works_until_it_expires_and_only_where_it_was_issued() {
        let (tokens, now) = (Tokens::new().unwrap(), Instant::now());
        let later = now + Duration::from_secs(5);
        let token = tokens.issue(later);
        assert!(tokens.honours(&token, now));
        assert!(!tokens.honours(&token, later));
        assert!(!tokens.honours(&format!("f{token}"), now));
        assert!(!Tokens::new().unwrap().honours(&token, now));
    }
}
