//! The SHA-256 digests by which an image names its parts.

use std::fmt;
use std::io::{self, Read};

use ring::digest::{Context, SHA256};
use serde::Deserialize;

use super::ContainerError;

/// A digest that is well formed, and so safe in a URL, a path or a message.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest {
    hex: String,
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        ring::digest::digest(&SHA256, bytes).into()
    }

    pub fn hex(&self) -> &str {
        &self.hex
    }

    /// Fails unless `part` of the image, whose digest is `actual`, is what this names.
    pub fn check(&self, actual: &Self, part: &str) -> Result<(), ContainerError> {
        if self == actual {
            return Ok(());
        }
        Err(ContainerError::Digest { part: part.into(), digest: self.to_string() })
    }
}

impl From<ring::digest::Digest> for Digest {
    fn from(digest: ring::digest::Digest) -> Self {
        Self { hex: digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect() }
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let is_hex = |hex: &&str| {
            hex.len() == 64 && hex.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
        };
        let hex = text.strip_prefix("sha256:").filter(is_hex);
        Ok(Self { hex: hex.ok_or("a digest is sha256: and 64 hexadecimal digits")?.into() })
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex)
    }
}

/// Hashes what is read through it.
pub struct Hashed<R> {
    reader: R,
    context: Context,
}

impl<R: Read> Hashed<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, context: Context::new(&SHA256) }
    }

    /// Reads the rest, which must be bounded, and gives the digest of it all.
    pub fn finish(mut self) -> io::Result<Digest> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(self.context.finish().into())
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer).inspect(|&count| self.context.update(&buffer[..count]))
    }
}
