//! A function's zip, turned into a code image without touching the host's file system.

use std::fs::File;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;

use tempfile::NamedTempFile;
use zip::{CompressionMethod, DateTime, ExtraField, ZipArchive};

use crate::erofs::{Attributes, PathError, Tree};

/// The largest zip, in bytes. It is Lambda's limit.
pub const MAX_ZIP_BYTES: u64 = 52_428_800;

/// The most that a zip may inflate to, in bytes. It is Lambda's limit.
pub const MAX_UNZIPPED_BYTES: u64 = 262_144_000;

type Archive<'a> = ZipArchive<Cursor<&'a [u8]>>;

/// Why a zip did not become an image. All but [`CodeError::Output`] are the zip's fault.
///
/// Entries' names are cut short and escaped, so the messages are fit to show.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CodeError {
    #[error("Zipped size must be at most {MAX_ZIP_BYTES} bytes, and this zip has {0}")]
    ZipTooLarge(u64),
    #[error("Unzipped size must be smaller than {MAX_UNZIPPED_BYTES} bytes")]
    UnzippedTooLarge,
    #[error("Could not unzip uploaded file: {0}")]
    NotAZip(String),
    #[error("Uploaded file must be a non-empty zip")]
    Empty,
    #[error("The zip has duplicate entries: two have the same name")]
    DuplicateNames,
    #[error("The zip's entries overlap, as a zip bomb's do")]
    Overlapping,
    #[error("The zip's entry {name:?} {cause}")]
    Path { name: String, cause: PathError },
    #[error("The zip's entry {name:?} is encrypted")]
    Encrypted { name: String },
    #[error("The zip's entry {name:?} uses a compression method other than deflate")]
    Compression { name: String },
    #[error("The zip's entry {name:?} is damaged: {cause}")]
    Damaged { name: String, cause: String },
    #[error("Could not write the code image: {0}")]
    Output(#[from] io::Error),
}

/// Makes `path` the image of `zip`, atomically and durably. An error leaves nothing behind.
pub fn build_code_image(zip: &[u8], path: &Path) -> Result<(), CodeError> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    let partial = NamedTempFile::new_in(folder)?;
    write_code_image(zip, partial.as_file())?;
    partial.as_file().sync_all()?;
    partial.persist(&path).map_err(io::Error::from)?;
    Ok(File::open(folder)?.sync_all()?)
}

/// Streams the image of `zip` to `out`. The same zip always gives the same bytes.
pub fn write_code_image(zip: &[u8], out: impl Write) -> Result<(), CodeError> {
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
        let entry = Entry::read(&mut archive, index)?;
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
    let mut buffer = vec![0; 64 << 10];
    tree.write(out, |entry, out| entry.inflate(&mut archive, &mut buffer, out))
}

/// What the zip's central directory claims about one entry.
#[derive(Clone)]
struct Entry {
    index: usize,
    path: String,
    size: u64,
    zipped_size: u64,
    /// Zero if the zip was not made on Unix.
    mode: u16,
    mtime: u64,
}

impl Entry {
    fn read(archive: &mut Archive, index: usize) -> Result<Self, CodeError> {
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
    fn inflate(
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
