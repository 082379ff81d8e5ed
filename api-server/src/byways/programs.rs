//! The programs that byways have taken from uploads, each named by its byway's id and its position.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;

use uuid::Uuid;

use super::Stored;
use crate::data_dir::{create_private_dir, sync_parent};
use crate::error::ApiError;
use crate::vms::{Uploads, within};

/// The server keeps each running one in its memory.
const MAX_BYTES: u64 = 64 << 20;

pub struct Programs(PathBuf);

impl Programs {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        create_private_dir(&folder).and(Ok(Self(folder)))
    }

    pub fn path(&self, id: Uuid, position: usize) -> PathBuf {
        self.0.join(format!("{id}.{position}"))
    }

    /// Links to a byway's uploads, which are never changed in place.
    pub fn keep(&self, domain: &str, stored: &Stored, uploads: &Uploads) -> Result<(), ApiError> {
        for (position, function) in stored.byway.functions.iter().enumerate() {
            let (Some(name), own) = (&function.upload, self.path(stored.id, position)) else {
                continue;
            };
            let (mut magic, bytes) = (
                Vec::new(),
                uploads.with(domain, name, |path| {
                    fs::hard_link(path, &own).and_then(|()| sync_parent(&own))?;
                    Ok(own.metadata()?.len())
                })?,
            );
            within(&format!("The bytes of the program {name}"), bytes, 1..=MAX_BYTES)?;
            let read = File::open(&own).and_then(|file| file.take(4).read_to_end(&mut magic));
            read.map_err(|error| ApiError::host("read a program", error))?;
            if magic != b"\x7fELF" {
                return Err(ApiError::invalid(format!("The upload {name} is not an ELF program")));
            }
        }
        Ok(())
    }

    pub fn remove(&self, stored: &Stored) {
        (0..stored.byway.functions.len())
            .for_each(|at| _ = fs::remove_file(self.path(stored.id, at)));
    }

    /// Removes what a crash has left.
    pub fn sweep(&self, live: &HashSet<Uuid>) -> io::Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let path = entry?.path();
            let id = path.file_stem().and_then(|it| it.to_str()?.parse().ok());
            if id.is_some_and(|id| !live.contains(&id)) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
