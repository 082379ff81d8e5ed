//! A runtime whose root is a container image's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::manifest::{ImageName, write_image};
use super::{Runtime, RuntimeError, at};
use crate::container::Flattened;
use crate::{Container, Source};

/// Raise it when the record changes. Any other version is refused, since it cannot be rebuilt.
const FORMAT: u32 = 1;
const RECORD: &str = "container.json";

/// What the entry point of Amazon's images runs. Their `provided` images lack it.
const BOOTSTRAP: &str = "var/runtime/bootstrap";

#[derive(Debug, Serialize, Deserialize)]
pub struct Imported {
    format: u32,
    /// The EROFS file's name.
    pub image: ImageName,
    /// The reference or path that the operator gave.
    pub origin: String,
    pub container: Container,
    /// If not, the function's `bootstrap` is run in place of the image's entry point.
    has_client: bool,
}

impl Imported {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(RECORD).exists()
    }

    pub fn read(folder: &Path) -> Result<Option<Self>, RuntimeError> {
        let path = folder.join(RECORD);
        let record = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => Self::parse(&read.map_err(at(&path))?),
        };
        let is_whole = |it: &Self| folder.join(&it.image).is_file();
        record.filter(is_whole).map(Some).ok_or(RuntimeError::Unreadable { path })
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|it: &Self| it.format == FORMAT)
    }

    /// Fills the new `folder`, durably.
    pub fn build(
        runtime: Runtime,
        source: Source,
        origin: &str,
        folder: &Path,
    ) -> Result<Self, RuntimeError> {
        fs::create_dir_all(folder).map_err(at(folder))?;
        let root = Flattened::of(source, folder)?;
        let has_client = !runtime.is_provided() || root.has(BOOTSTRAP);
        if has_client && root.container.entrypoint.is_empty() {
            return Err(RuntimeError::NoEntrypoint);
        }
        let (image, container) = write_image(folder, |file| Ok(root.write(file)?))?;
        let imported = Self { format: FORMAT, image, origin: origin.into(), container, has_client };
        let mut record = File::create(folder.join(RECORD))?;
        record.write_all(&serde_json::to_vec(&imported).map_err(io::Error::from)?)?;
        record.sync_all()?;
        File::open(folder)?.sync_all()?;
        Ok(imported)
    }

    /// What to run, with the handler as its argument.
    pub fn entrypoint(&self) -> Option<&[String]> {
        self.has_client.then_some(&self.container.entrypoint)
    }
}
