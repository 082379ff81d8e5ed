//! Functions' code on disk, in a folder for each domain. Every call blocks.
//!
//! The zip is what lasts. An image is a temporary file, made from the zip for each template.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use quickmatch_image::{CodeError, write_code_image};
use tempfile::{NamedTempFile, TempPath};

use crate::data_dir::{create_private_dir, write_durably};
use crate::error::{ApiError, Kind};
use crate::function::{Function, code_sha256};

/// The folder of all code.
#[derive(Clone)]
pub struct CodeStore {
    dir: PathBuf,
}

/// A function's code, in files that last while a template is made of them.
pub struct Code {
    pub zip: TempPath,
    pub image: TempPath,
}

impl CodeStore {
    /// Uses `dir`, making it and `domain`'s folder if need be.
    pub fn open(dir: PathBuf, domain: &str) -> io::Result<Self> {
        create_private_dir(&dir)?;
        create_private_dir(&dir.join(domain))?;
        Ok(Self { dir })
    }

    /// Makes the image of a zip, which is also how a zip is checked.
    pub fn image(&self, domain: &str, zip: &[u8]) -> Result<TempPath, ApiError> {
        let write = || {
            let file = NamedTempFile::with_suffix_in(".erofs", self.dir.join(domain))?;
            write_code_image(zip, file.as_file()).map(|()| file.into_temp_path())
        };
        write().map_err(|error| match error {
            CodeError::Output(cause) => ApiError::host("write a code image", cause),
            CodeError::ZipTooLarge(_) => Kind::RequestEntityTooLarge.because(error),
            _ => Kind::InvalidParameterValue.because(error),
        })
    }

    /// The same, with a copy of the zip.
    pub fn unpack(&self, domain: &str, zip: &[u8]) -> Result<Code, ApiError> {
        let (image, copy) =
            (self.image(domain, zip)?, NamedTempFile::new_in(self.dir.join(domain)));
        let copy = copy.and_then(|mut file| file.write_all(zip).map(|()| file.into_temp_path()));
        Ok(Code {
            zip: copy.map_err(|cause| ApiError::host("write a function's code", cause))?,
            image,
        })
    }

    /// Stores `function`'s zip durably.
    pub fn save(&self, function: &Function, zip: &[u8]) -> io::Result<()> {
        write_durably(&self.path(function), zip)
    }

    /// Reads `function`'s zip, and checks it.
    pub fn load(&self, function: &Function) -> io::Result<Vec<u8>> {
        let zip = fs::read(self.path(function))?;
        if code_sha256(&zip) != function.code_sha256 {
            return Err(io::Error::other("it is damaged; deploy the function again"));
        }
        Ok(zip)
    }

    /// Deletes `function`'s zip.
    pub fn remove(&self, function: &Function) {
        remove(&self.path(function));
    }

    /// Deletes what a crash left in `domain`'s folder: everything but the zips of `functions`.
    pub fn sweep<'a>(
        &self,
        domain: &str,
        functions: impl Iterator<Item = &'a Function>,
    ) -> io::Result<()> {
        let wanted: HashSet<PathBuf> = functions.map(|function| self.path(function)).collect();
        for entry in fs::read_dir(self.dir.join(domain))? {
            let path = entry?.path();
            if !wanted.contains(&path) {
                remove(&path);
            }
        }
        Ok(())
    }

    fn path(&self, function: &Function) -> PathBuf {
        self.dir.join(&function.domain).join(format!("{}.zip", function.revision_id))
    }
}

/// A failure only wastes room until the next sweep.
fn remove(path: &Path) {
    if let Err(error) = fs::remove_file(path) {
        tracing::warn!("Could not delete {}: {error}", path.display());
    }
}
