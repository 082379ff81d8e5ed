//! Bytes too large for a message, in a sealed memory file that any number of processes can read.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags};

/// Makes a file that holds `bytes` and can never change. `name` shows in `/proc`.
pub fn seal(name: &str, bytes: &[u8]) -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(rustix::fs::memfd_create(name, flags)?);
    file.write_all(bytes)?;
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
    rustix::fs::fcntl_add_seals(&file, seals)?;
    Ok(file.into())
}

/// Copies out a file of at most `limit` bytes. It leaves the file position, which is shared, alone.
pub fn read(blob: impl AsFd, limit: usize) -> io::Result<Vec<u8>> {
    let size = rustix::fs::fstat(&blob)?.st_size;
    let len = usize::try_from(size).ok().filter(|&len| len <= limit).ok_or_else(|| {
        io::Error::new(ErrorKind::InvalidData, format!("a blob of {size} bytes is over {limit}"))
    })?;
    let mut bytes = vec![0; len];
    let mut done = 0;
    while done < len {
        match rustix::io::retry_on_intr(|| {
            rustix::io::pread(&blob, &mut bytes[done..], done as u64)
        })? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_can_be_read_twice_and_never_written() {
        let blob = seal("test", b"state").unwrap();
        assert_eq!(rustix::io::pwrite(&blob, b"x", 0), Err(rustix::io::Errno::PERM));
        assert_eq!([read(&blob, 5).unwrap(), read(&blob, 5).unwrap()], [b"state"; 2]);
    }

    #[test]
    fn a_blob_over_the_limit_is_refused() {
        let error = read(seal("test", b"state").unwrap(), 4).unwrap_err();
        assert_eq!(error.to_string(), "a blob of 5 bytes is over 4");
    }
}
