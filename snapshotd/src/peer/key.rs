//! The secret that two peers share.

use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

const LENGTHS: RangeInclusive<usize> = 32..=4096;
const PURPOSE: &str = "Quickmatch peer protocol 1: pre-shared key";

/// A pre-shared key. It has no `Debug`, so that it reaches no log.
#[derive(PartialEq, Eq)]
pub struct Key(pub(super) [u8; 32]);

impl Key {
    /// The key that a file stands for. Space around text does not count.
    pub fn read(path: &Path) -> io::Result<Self> {
        Self::derive(path, PURPOSE).map(Self)
    }

    /// A key from the same file for another `purpose`. Neither tells anything of the other.
    pub fn derive(path: &Path, purpose: &str) -> io::Result<[u8; 32]> {
        Self::from_file(path, purpose).map_err(|error| {
            io::Error::new(error.kind(), format!("the key file {}: {error}", path.display()))
        })
    }

    fn from_file(path: &Path, purpose: &str) -> io::Result<[u8; 32]> {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        (&file).take(*LENGTHS.end() as u64 + 1).read_to_end(&mut bytes)?;
        let secret = if bytes.is_ascii() { bytes.trim_ascii() } else { &bytes };
        if !LENGTHS.contains(&secret.len()) || !LENGTHS.contains(&bytes.len()) {
            let (least, most) = LENGTHS.into_inner();
            let why =
                format!("a key has {least} to {most} bytes. `openssl rand -hex 32` makes one");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        if file.metadata()?.permissions().mode() & 0o004 != 0 {
            tracing::warn!("every user of this host can read the key file {}", path.display());
        }
        Ok(blake3::derive_key(purpose, secret))
    }
}
