//! A template to and from two files.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempPath};
use ureq::http::{HeaderValue, Method};

use super::{Files, TEMPLATE};
use crate::client::Client;
use crate::terminal;

/// How much is written at a time.
const BATCH: u64 = 1 << 20;

/// This many zeros in a row become a hole.
static HOLE: [u8; 64 * 1024] = [0; _];

pub fn import(client: &Client, name: &str, Files { mem, state }: &Files) -> Result<Value> {
    let open = |path: &Path| {
        let file = File::open(path).and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = file.with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(!metadata.is_dir(), "{} is a folder", path.display());
        Ok((file, metadata.is_file().then_some(metadata.len())))
    };
    let files = [open(state)?, open(mem)?];
    let state_bytes =
        files[0].1.with_context(|| format!("{} is not a regular file", state.display()))?;
    client.put_files(&format!("{TEMPLATE}?state_bytes={state_bytes}"), name, &files)
}

/// Neither file takes its name until both are whole.
pub fn export(client: &Client, name: &str, Files { mem, state }: &Files) -> Result<Value> {
    let template = client.call(Method::GET, TEMPLATE, name, None)?;
    let (mut mem, mut state) = (Target::open(mem)?, Target::open(state)?);
    ensure!(mem.draft.is_none() || mem.path != state.path, "--mem and --state name one file");
    let (state_bytes, first) = state.download(client, "/v1/templates/{name}/state", name)?;
    let (mem_bytes, second) = mem.download(client, "/v1/templates/{name}/mem", name)?;
    ensure!(first == second, "{name} was replaced during its export");
    mem.keep().and_then(|()| state.keep())?;
    Ok(json!({"template": template, "mem_bytes": mem_bytes, "state_bytes": state_bytes}))
}

struct Target {
    path: PathBuf,
    file: File,
    /// Its name until it is kept. A pipe or a device is written directly.
    draft: Option<TempPath>,
}

impl Target {
    fn open(path: &Path) -> Result<Self> {
        let open = || {
            if path.metadata().is_ok_and(|it| !it.is_file()) {
                return Ok(Self {
                    path: path.into(),
                    file: File::options().write(true).open(path)?,
                    draft: None,
                });
            }
            // A link stays a link.
            let path = path.canonicalize().or_else(|_| {
                let path = std::path::absolute(path)?;
                let folder = path.parent().unwrap_or(&path).canonicalize()?;
                io::Result::Ok(folder.join(path.file_name().unwrap_or_default()))
            })?;
            let (file, draft) = NamedTempFile::new_in(path.parent().unwrap_or(&path))?.into_parts();
            io::Result::Ok(Self { path, file, draft: Some(draft) })
        };
        open().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Gives the file's length, and its tag.
    fn download(
        &mut self,
        client: &Client,
        route: &str,
        name: &str,
    ) -> Result<(u64, Option<HeaderValue>)> {
        let (head, body) =
            client.stream(client.request(Method::GET, route, name), ())?.into_parts();
        let progress = terminal::progress(body.content_length().unwrap_or(0));
        let (mut body, mut batch, mut len) = (body.into_reader(), Vec::new(), 0);
        loop {
            batch.clear();
            let read = body.by_ref().take(BATCH).read_to_end(&mut batch);
            read.with_context(|| {
                format!("the export was cut short; try `quickmatch snapshot verify {name}`")
            })?;
            self.write(len, &batch)
                .with_context(|| format!("cannot write {}", self.path.display()))?;
            len += batch.len() as u64;
            progress.set_position(len);
            if batch.is_empty() {
                return Ok((len, head.headers.get("etag").cloned()));
            }
        }
    }

    /// No bytes end the file.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if self.draft.is_none() {
            return self.file.write_all(bytes);
        }
        if bytes.is_empty() {
            return self.file.set_len(offset).and_then(|()| self.file.sync_all());
        }
        let pieces = (offset..).step_by(HOLE.len()).zip(bytes.chunks(HOLE.len()));
        pieces
            .filter(|it| it.1 != HOLE)
            .try_for_each(|(at, piece)| self.file.write_all_at(piece, at))
    }

    fn keep(self) -> Result<()> {
        let kept = self.draft.map_or(Ok(()), |draft| draft.persist(&self.path));
        kept.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
