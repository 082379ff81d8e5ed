//! The files of one log. None is kept open, since a node may have very many functions.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use super::{MAX_READ, is_end};
use crate::data_dir::{create_private_dir, remove_dir};

/// How many files share a log's limit.
const FILES: u64 = 4;

pub struct Files {
    folder: PathBuf,
    limit: u64,
    /// The offsets in each, oldest first. They are looked for at the first use, and after an error.
    spans: Option<VecDeque<Range<u64>>>,
}

impl Files {
    pub fn new(folder: PathBuf, limit: u64) -> Self {
        Self { folder, limit, spans: None }
    }

    /// The offsets that are kept.
    pub fn span(&mut self) -> io::Result<Range<u64>> {
        let spans = self.spans()?;
        Ok(spans.front().map_or(0, |it| it.start)..spans.back().map_or(0, |it| it.end))
    }

    /// Adds whole lines.
    pub fn append(&mut self, mut lines: &[u8]) -> io::Result<()> {
        while !lines.is_empty() {
            let most = lines.len().min((self.limit / FILES) as usize);
            let len = lines[..most].iter().rposition(is_end).or(lines.iter().position(is_end));
            let (now, later) = lines.split_at(len.map_or(lines.len(), |at| at + 1));
            self.append_to_one(now)?;
            lines = later;
        }
        Ok(())
    }

    /// Up to `count` bytes from the offset `from`.
    pub fn read(&mut self, from: u64, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for span in self.spans()?.clone().into_iter().filter(|span| span.end > from) {
            let mut file = File::open(self.path(span.start))?;
            file.seek(SeekFrom::Start(from.saturating_sub(span.start)))?;
            file.take(count - bytes.len() as u64).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// The offset of the first of the newest `count` lines.
    pub fn start_of_last(&mut self, mut count: usize) -> io::Result<u64> {
        let Range { start, mut end } = self.span()?;
        while end > start {
            let from = end.saturating_sub(MAX_READ).max(start);
            let bytes = self.read(from, end - from)?;
            for at in (0..bytes.len()).rev().filter(|&at| is_end(&bytes[at])) {
                let Some(fewer) = count.checked_sub(1) else { return Ok(from + at as u64 + 1) };
                count = fewer;
            }
            end = from;
        }
        Ok(start)
    }

    pub fn delete(self) -> io::Result<()> {
        remove_dir(&self.folder)
    }

    fn append_to_one(&mut self, lines: &[u8]) -> io::Result<()> {
        let (end, len) = (self.span()?.end, lines.len() as u64);
        let mut spans = self.spans.take().unwrap_or_default();
        let start = match spans.pop_back_if(|last| end + len - last.start <= self.limit / FILES) {
            Some(last) => last.start,
            None => create_private_dir(&self.folder).and(Ok(end))?,
        };
        while let Some(oldest) = spans.pop_front_if(|first| end + len - first.start > self.limit) {
            fs::remove_file(self.path(oldest.start))?;
        }
        File::options().create(true).append(true).open(self.path(start))?.write_all(lines)?;
        spans.push_back(start..end + len);
        self.spans = Some(spans);
        Ok(())
    }

    fn spans(&mut self) -> io::Result<&VecDeque<Range<u64>>> {
        let spans = self.spans.take().map_or_else(|| self.survey(), Ok)?;
        Ok(self.spans.insert(spans))
    }

    /// It cuts off a line that a crash or a full disk left unfinished.
    fn survey(&self) -> io::Result<VecDeque<Range<u64>>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(VecDeque::new()),
            entries => entries?,
        };
        let mut spans = Vec::new();
        for entry in entries {
            let entry = entry?;
            let start = entry.file_name().to_str().and_then(|name| name.parse::<u64>().ok());
            spans.extend(start.zip(Some(entry.metadata()?.len())).map(|(at, len)| at..at + len));
        }
        spans.sort_by_key(|span| span.start);
        if let Some(last) = spans.last_mut() {
            let path = self.path(last.start);
            let len = fs::read(&path)?.iter().rposition(is_end).map_or(0, |at| at as u64 + 1);
            File::options().write(true).open(path)?.set_len(len)?;
            last.end = last.start + len;
        }
        Ok(spans.into())
    }

    fn path(&self, start: u64) -> PathBuf {
        self.folder.join(format!("{start:020}"))
    }
}
