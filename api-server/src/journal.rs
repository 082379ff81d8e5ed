//! Functions' stored logs, in a folder for each.
//!
//! A log is one stream of lines, `UNIX_MS REQUEST_ID TEXT`. It lies in a few files, each named by
//! the offset at which it begins, and the oldest is deleted when they are full. Calls only add to a
//! buffer: the disk is written a few times a second, and before a read.

mod files;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::fs;
use std::io::{self, Write};
use std::mem::take;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use self::files::Files;
use crate::data_dir::{create_private_dir, remove_dir, write_durably};
use crate::versioned::Versioned;

/// A longer line is split.
const MAX_LINE: usize = 16 * 1024;

/// The most that waits for the disk. Lines beyond it are counted, and lost.
const MAX_PENDING: usize = 1 << 20;

/// The most that one read takes.
const MAX_READ: u64 = 512 * 1024;

/// The folder of all logs.
#[derive(Clone)]
pub struct Journals {
    dir: PathBuf,
    /// The most that each may take on disk.
    limit: u64,
}

/// The file that holds the number of the folder's format.
#[derive(Serialize, Deserialize)]
struct Marker {}

impl Versioned for Marker {
    const FORMAT: u32 = 1;
}

/// One function's log.
pub struct Journal {
    pending: Mutex<Pending>,
    /// Absent once the function is deleted.
    files: Mutex<Option<Files>>,
}

#[derive(Default)]
struct Pending {
    bytes: Vec<u8>,
    lost_lines: u64,
}

/// Adds one request's output to a journal, as whole lines.
pub struct Pen {
    journal: Arc<Journal>,
    request_id: String,
    unfinished: Vec<u8>,
}

/// Part of a log.
#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub lines: Vec<Line>,
    /// The `after` with which to go on.
    pub next: u64,
    /// Whether more is there already.
    pub more: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = LogLine)]
pub struct Line {
    #[schema(format = DateTime)]
    pub time: String,
    /// Absent for what no request caused, such as initialisation.
    request_id: Option<String>,
    /// What was not UTF-8 is U+FFFD. It may hold control characters.
    pub text: String,
}

impl Journals {
    pub fn open(dir: PathBuf, limit: u64) -> io::Result<Self> {
        create_private_dir(&dir)?;
        let marker = dir.join("format.json");
        match fs::read(&marker) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                write_durably(&marker, &Marker {}.encode()?)?;
            }
            found => _ = Marker::decode(&found?, &marker.display().to_string())?,
        }
        Ok(Self { dir, limit })
    }

    /// The log of the family `id`. Nothing is written until it is flushed.
    pub fn journal(&self, id: Uuid) -> Arc<Journal> {
        let files = Files::new(self.dir.join(id.to_string()), self.limit);
        Arc::new(Journal { pending: Mutex::default(), files: Mutex::new(Some(files)) })
    }

    /// Deletes the logs of all families but those that are `wanted`.
    pub fn sweep(&self, wanted: &HashSet<Uuid>) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let id = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if id.is_some_and(|id| !wanted.contains(&id)) {
                remove_dir(&entry.path())?;
            }
        }
        Ok(())
    }
}

impl Journal {
    /// `request_id` has no spaces.
    pub fn pen(self: &Arc<Self>, request_id: Option<&str>) -> Pen {
        let request_id = request_id.unwrap_or("-").into();
        Pen { journal: self.clone(), request_id, unfinished: Vec::new() }
    }

    /// Adds a line of the platform's own.
    pub fn note(self: &Arc<Self>, request_id: Option<&str>, line: &str) {
        self.pen(request_id).line(&format!("quickmatch: {line}"));
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.lock().bytes.is_empty()
    }

    /// Writes what is pending. If that fails, it is lost. It blocks.
    pub fn flush(&self) -> io::Result<()> {
        let mut files = self.files.lock();
        let Pending { mut bytes, lost_lines } = take(&mut *self.pending.lock());
        if lost_lines > 0 {
            let note = format!("quickmatch: {lost_lines} lines came too fast, and were not kept");
            record(&mut bytes, "-", note.as_bytes());
        }
        files.iter_mut().try_for_each(|files| files.append(&bytes))
    }

    /// The lines from the offset `after`, or from the oldest that is kept. With `last`, from no
    /// further back than that many. It blocks.
    pub fn read(&self, after: u64, last: Option<usize>) -> io::Result<Page> {
        self.flush()?;
        let (bytes, mut next, end) = match &mut *self.files.lock() {
            Some(files) => {
                let span = files.span()?;
                let from = last.map_or(Ok(0), |count| files.start_of_last(count))?;
                let from = from.max(after).clamp(span.start, span.end);
                (files.read(from, MAX_READ)?, from, span.end)
            }
            None => (Vec::new(), after, after),
        };
        let whole = &bytes[..bytes.iter().rposition(is_end).map_or(bytes.len(), |at| at + 1)];
        next += whole.len() as u64;
        let lines = whole.split(is_end).filter_map(Line::parse).collect();
        Ok(Page { lines, next, more: next < end })
    }

    /// A failure only wastes room until the next sweep. It blocks.
    pub fn delete(&self) {
        if let Some(Err(error)) = self.files.lock().take().map(Files::delete) {
            tracing::warn!("Could not delete a log: {error}");
        }
    }
}

impl Pen {
    /// One for the same request.
    pub fn another(&self) -> Self {
        self.journal.pen(Some(&self.request_id))
    }

    /// Adds `output`, which need not be whole lines, or UTF-8.
    pub fn write(&mut self, output: &[u8]) {
        for piece in output.split_inclusive(is_end).flat_map(|line| line.chunks(MAX_LINE)) {
            let text = piece.strip_suffix(b"\n");
            if self.unfinished.len() + piece.len() > MAX_LINE + 1 {
                self.end_line();
            }
            self.unfinished.extend_from_slice(text.unwrap_or(piece));
            if text.is_some() {
                self.end_line();
            }
        }
    }

    /// Adds `line` as a line of its own.
    pub fn line(&mut self, line: &str) {
        self.finish();
        self.write(line.as_bytes());
        self.finish();
    }

    fn finish(&mut self) {
        if !self.unfinished.is_empty() {
            self.end_line();
        }
    }

    fn end_line(&mut self) {
        let mut pending = self.journal.pending.lock();
        if pending.bytes.len() < MAX_PENDING {
            record(&mut pending.bytes, &self.request_id, &self.unfinished);
        } else {
            pending.lost_lines += 1;
        }
        self.unfinished.clear();
    }
}

impl Drop for Pen {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Line {
    fn parse(line: &[u8]) -> Option<Self> {
        let line = String::from_utf8_lossy(line);
        let (time, rest) = line.split_once(' ')?;
        let (request_id, text) = rest.split_once(' ')?;
        Some(Self {
            time: format!("{:.3}", Timestamp::from_millisecond(time.parse().ok()?).ok()?),
            request_id: (request_id != "-").then(|| request_id.into()),
            text: text.strip_suffix('\r').unwrap_or(text).into(),
        })
    }
}

fn record(out: &mut Vec<u8>, request_id: &str, text: &[u8]) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    _ = write!(out, "{now} {request_id} ");
    out.extend_from_slice(text);
    out.push(b'\n');
}

fn is_end(byte: &u8) -> bool {
    *byte == b'\n'
}
