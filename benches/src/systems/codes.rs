//! Each workload's code, as a server has unpacked it.
//!
//! To upload and unpack the large ones for every system would take longer than to measure them. So
//! only the first deployment has the real zip, and the others are given what was made of it.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Cursor, Write};
use std::path::Path;

use parking_lot::Mutex;
use quickmatch_api_server::backend::Spec;
use tempfile::TempDir;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::workload::Workload;

pub struct Codes {
    /// By workload.
    specs: Mutex<HashMap<String, Spec>>,
    /// It outlives the servers, on their file system.
    folder: TempDir,
}

impl Codes {
    pub fn new(cache: &Path) -> io::Result<Self> {
        Ok(Self { specs: Mutex::default(), folder: TempDir::new_in(cache)? })
    }

    /// The zip to deploy.
    pub fn zip(&self, workload: &Workload) -> anyhow::Result<Vec<u8>> {
        if !self.specs.lock().contains_key(&workload.name) {
            return Ok(fs::read(&workload.zip)?);
        }
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        zip.start_file("bootstrap", SimpleFileOptions::default().unix_permissions(0o755))?;
        zip.write_all(b"#!/bin/false\n")?;
        Ok(zip.finish()?.into_inner())
    }

    /// Drops every code image from the page cache.
    pub fn uncache(&self) -> io::Result<()> {
        self.specs
            .lock()
            .values()
            .try_for_each(|it| super::uncache(&fs::File::open(&it.code_image)?))
    }

    /// `spec`, with the workload's real code.
    pub fn complete(&self, workload: &Workload, spec: &Spec) -> io::Result<Spec> {
        let mut specs = self.specs.lock();
        if let Some(first) = specs.get(&workload.name) {
            return Ok(Spec { fresh: spec.fresh, ..first.clone() });
        }
        let keep = |file: &Path, kind| {
            let link = self.folder.path().join(format!("{}.{kind}", specs.len()));
            fs::hard_link(file, &link).and(Ok(link))
        };
        let first = Spec {
            runtime_image: spec.runtime_image.canonicalize()?,
            code_image: keep(&spec.code_image, "image")?,
            code_zip: keep(&spec.code_zip, "zip")?,
            ..spec.clone()
        };
        Ok(specs.entry(workload.name.clone()).or_insert(first).clone())
    }
}
