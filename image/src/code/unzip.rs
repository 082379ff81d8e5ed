//! Reads one zip, which is hostile.

use std::io::{Cursor, Read, Write};

use zip::{CompressionMethod, DateTime, ExtraField, ZipArchive};

use super::{CodeError, MAX_UNZIPPED_BYTES, MAX_ZIP_BYTES};
use crate::erofs::{Attributes, PathError, Tree};

pub type Archive<'a> = ZipArchive<Cursor<&'a [u8]>>;

/// A zip whose directory has been checked. Its files have yet to be inflated.
pub struct Listing<'a> {
    pub archive: Archive<'a>,
    pub tree: Tree<Entry>,
    pub unzipped: u64,
}

/// Lists `zip`, and marks its entries with `number`.
pub fn list(zip: &[u8], number: usize) -> Result<Listing<'_>, CodeError> {
    let zip_size = zip.len() as u64;
    if zip_size > MAX_ZIP_BYTES {
        return Err(CodeError::ZipTooLarge(zip_size));
    }
    let mut archive = ZipArchive::new(Cursor::new(zip)).map_err(not_a_zip)?;
    if archive.is_empty() {
        return Err(CodeError::Empty);
    }
    if archive.has_duplicate_names() {
        return Err(CodeError::DuplicateNames);
    }

    // These sums are of claims, but `inflate` holds each entry to its claim. Together they bound
    // both the bytes written and the bytes read.
    let (mut unzipped, mut zipped) = (0u64, 0u64);
    let mut tree = Tree::new();
    for index in 0..archive.len() {
        let entry = Entry::read(&mut archive, number, index)?;
        unzipped = unzipped.saturating_add(entry.size);
        zipped = zipped.saturating_add(entry.zipped_size);
        if unzipped > MAX_UNZIPPED_BYTES {
            return Err(CodeError::UnzippedTooLarge);
        }
        if zipped > zip_size {
            return Err(CodeError::Overlapping);
        }
        entry.add_to(&mut tree, &mut archive)?;
    }
    Ok(Listing { archive, tree, unzipped })
}

/// What the zip's central directory claims about one entry.
#[derive(Clone)]
pub struct Entry {
    /// Which of a function's zips it is in: 0 for its code, and then its layers.
    pub zip: usize,
    index: usize,
    path: String,
    size: u64,
    zipped_size: u64,
    /// Zero if the zip was not made on Unix.
    mode: u16,
    mtime: u64,
}

impl Entry {
    fn read(archive: &mut Archive, zip: usize, index: usize) -> Result<Self, CodeError> {
        let file = archive.by_index_raw(index).map_err(not_a_zip)?;
        // Many tools write UTF-8 without setting the flag that says so.
        let path = match str::from_utf8(file.name_raw()) {
            Ok(path) => path.into(),
            Err(_) => file.name().map_err(not_a_zip)?,
        };
        let exact_mtime = file.extra_data_fields().find_map(|field| match field {
            ExtraField::ExtendedTimestamp(times) => times.mod_time().map(u64::from),
            _ => None,
        });
        let entry = Self {
            zip,
            index,
            path: path.replace('\\', "/"),
            size: file.size(),
            zipped_size: file.compressed_size(),
            mode: (file.external_attributes() >> 16) as u16,
            mtime: exact_mtime.or(file.last_modified().map(unix_time)).unwrap_or(0),
        };
        match file.compression() {
            _ if file.encrypted() => Err(CodeError::Encrypted { name: entry.name() }),
            CompressionMethod::Stored | CompressionMethod::Deflated => Ok(entry),
            _ => Err(CodeError::Compression { name: entry.name() }),
        }
    }

    fn add_to(&self, tree: &mut Tree<Self>, archive: &mut Archive) -> Result<(), CodeError> {
        const DIRECTORY: u16 = 0o04;
        const SYMLINK: u16 = 0o12;
        let Self { path, size, mode, mtime, .. } = self;
        let attributes = |base| Attributes { mtime: *mtime, ..base };

        let added = if matches!(path.as_bytes(), [drive, b':', b'/', ..] if drive.is_ascii_alphabetic())
        {
            Err(PathError::Absolute)
        } else if path.ends_with('/') || mode >> 12 == DIRECTORY {
            tree.add_directory(path, attributes(Attributes::EXECUTABLE))
        } else if mode >> 12 == SYMLINK {
            // Only the guest follows it, so it may point anywhere.
            let mut target = Vec::new();
            if *size <= 4096 {
                self.inflate(archive, &mut [0; 512], &mut target)?;
            }
            tree.add_symlink(path, &target, *mtime)
        } else {
            // The function does not own its files, so the owner's rights go to everyone. With no
            // rights recorded, any file may be a program.
            let executable = mode & 0o111 != 0 || mode & 0o777 == 0;
            let base = if executable { Attributes::EXECUTABLE } else { Attributes::READABLE };
            tree.add_file(path, attributes(base), *size, self.clone())
        };
        added.map_err(|cause| CodeError::Path { name: self.name(), cause })
    }

    /// Writes exactly the bytes that the entry claims, and checks their CRC.
    pub fn inflate(
        &self,
        archive: &mut Archive,
        buffer: &mut [u8],
        out: &mut dyn Write,
    ) -> Result<(), CodeError> {
        let damaged = |cause: String| CodeError::Damaged { name: self.name(), cause };
        let wrong_size =
            || damaged(format!("it does not inflate to its stated {} bytes", self.size));
        let mut file = archive.by_index(self.index).map_err(|error| damaged(error.to_string()))?;
        let mut left = self.size;
        loop {
            match file.read(buffer).map_err(|error| damaged(error.to_string()))? {
                0 if left == 0 => return Ok(()),
                0 => return Err(wrong_size()),
                count => {
                    left = left.checked_sub(count as u64).ok_or_else(wrong_size)?;
                    out.write_all(&buffer[..count])?;
                }
            }
        }
    }

    /// As much of the path as a message should quote.
    fn name(&self) -> String {
        self.path.chars().take(200).collect()
    }
}

fn not_a_zip(error: zip::result::ZipError) -> CodeError {
    CodeError::NotAZip(error.to_string())
}

/// Reads an MS-DOS time, which has no zone, as UTC.
fn unix_time(time: DateTime) -> u64 {
    const DAYS_BEFORE_1970: u64 = 719_469;
    // Years start in March here, which puts the leap day last.
    let months = u64::from(time.year()) * 12 + u64::from(time.month()) - 3;
    let (year, month) = (months / 12, months % 12);
    let leap_days = year / 4 - year / 100 + year / 400;
    let days = year * 365 + leap_days + (153 * month + 2) / 5 + u64::from(time.day());
    let hours = (days - DAYS_BEFORE_1970) * 24 + u64::from(time.hour());
    (hours * 60 + u64::from(time.minute())) * 60 + u64::from(time.second())
}
