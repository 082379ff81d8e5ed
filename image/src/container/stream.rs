//! The readers that an image's bytes pass through, and the spool where its files wait.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

use flate2::bufread::MultiGzDecoder;

use super::{ContainerError, MAX_CONTAINER_BYTES, PATIENCE};

const BUFFER: usize = 64 << 10;

/// Undoes gzip or zstd. Their first bytes tell, since media types are often wrong.
pub fn decompressed<'a>(mut reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = BufReader::with_capacity(BUFFER, Cursor::new(magic.clone()).chain(reader));
    Ok(match magic[..] {
        [0x1f, 0x8b, 8, _] => Box::new(MultiGzDecoder::new(whole)),
        // A frame, or one to skip. The decoder refuses a window over 128 MiB.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        _ => Box::new(whole),
    })
}

/// How many more bytes may be read, and until when.
pub struct Allowance {
    left: Cell<u64>,
    deadline: Instant,
    exceeded: fn() -> ContainerError,
}

impl Allowance {
    pub fn new(bytes: u64, deadline: Instant, exceeded: fn() -> ContainerError) -> Self {
        Self { left: bytes.into(), deadline, exceeded }
    }

    pub fn of_image(deadline: Instant) -> Self {
        Self::new(MAX_CONTAINER_BYTES, deadline, ContainerError::too_large)
    }

    pub fn reset(&self, bytes: u64) {
        self.left.set(bytes);
    }

    pub fn spend(&self, bytes: u64) -> Result<(), ContainerError> {
        if Instant::now() >= self.deadline {
            return Err(ContainerError::Limit(format!("{} s to fetch", PATIENCE.as_secs())));
        }
        self.left.set(self.left.get().checked_sub(bytes).ok_or_else(self.exceeded)?);
        Ok(())
    }

    /// A reader that spends what it reads.
    pub fn meter<R: Read>(&self, reader: R) -> Metered<'_, R> {
        Metered { reader, allowance: self }
    }
}

pub struct Metered<'a, R> {
    reader: R,
    allowance: &'a Allowance,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.allowance.spend(count as u64).map_err(io::Error::other)?;
        Ok(count)
    }
}

/// Reads a file from an offset of its own. A failure is the host's.
pub struct At<'a>(pub &'a File, pub u64);

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64);
        read.map_err(|error| io::Error::other(ContainerError::Output(error)))
    }
}

/// Where a file's bytes are in a [`Spool`].
#[derive(Clone, Copy)]
pub struct Span {
    offset: u64,
    pub size: u64,
}

/// A nameless file of other files' contents.
pub struct Spool {
    file: File,
    end: u64,
    buffer: Vec<u8>,
}

impl Spool {
    pub fn new(scratch: &Path) -> Result<Self, ContainerError> {
        let file = tempfile::tempfile_in(scratch).map_err(ContainerError::Output)?;
        Ok(Self { file, end: 0, buffer: vec![0; BUFFER] })
    }

    /// Keeps `size` bytes of `reader`, which is in `part` of the image.
    pub fn keep(
        &mut self,
        mut reader: impl Read,
        size: u64,
        part: &str,
    ) -> Result<Span, ContainerError> {
        let (offset, mut left) = (self.end, size);
        while left > 0 {
            let chunk = &mut self.buffer[..left.min(BUFFER as u64) as usize];
            reader.read_exact(chunk).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => ContainerError::unreadable(part, "it is cut short"),
                _ => ContainerError::reading(part)(error),
            })?;
            self.file.write_all_at(chunk, self.end).map_err(ContainerError::Output)?;
            self.end += chunk.len() as u64;
            left -= chunk.len() as u64;
        }
        Ok(Span { offset, size })
    }

    pub fn read(&self, span: Span) -> impl Read + use<'_> {
        At(&self.file, span.offset).take(span.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(allowance: Allowance) -> String {
        let endless = io::copy(&mut allowance.meter(io::repeat(0)), &mut io::sink());
        ContainerError::reading("layer")(endless.unwrap_err()).to_string()
    }

    #[test]
    fn an_endless_stream_ends_with_its_bytes_or_its_time() {
        let now = Instant::now();
        assert!(refusal(Allowance::of_image(now + PATIENCE)).ends_with("2147483648 bytes"));
        assert!(refusal(Allowance::of_image(now)).ends_with("900 s to fetch"));
    }
}
