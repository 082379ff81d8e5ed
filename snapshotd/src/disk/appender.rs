//! Adding packs to a pool: all of them, or none.
//!
//! Pages go straight to the disk, from a second thread. That is several times as fast as to fill
//! the page cache and then sync it, and leaves the cache to others.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use memmap2::MmapMut;
use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page};
use rustix::fs::OFlags;
use tempfile::{NamedTempFile, TempPath};

use super::files;
use super::pack::{HASHES, MAX_PAGES, PAGES, Pack, Pin};
use super::pool::Pool;

const BUFFER_BYTES: usize = 2 << 20;
const BUFFERS: usize = 3;

pub struct Appender<'a> {
    pub pool: Arc<Pool>,
    scratch: &'a Path,
    owner: u64,
    packs: Vec<Unnamed>,
    /// That of the last pack, until it is full.
    writer: Option<Writer>,
}

struct Unnamed {
    number: u16,
    pin: Pin,
    pages: TempPath,
    hashes: TempPath,
}

impl<'a> Appender<'a> {
    pub fn new(pool: Arc<Pool>, scratch: &'a Path, owner: u64) -> Self {
        Self { pool, scratch, owner, packs: Vec::new(), writer: None }
    }

    /// Each page must be the one that its hash names.
    pub fn append(&mut self, mut pages: &[(Hash, &Page)]) -> io::Result<()> {
        while !pages.is_empty() {
            if self.writer.is_none() {
                self.begin()?;
            }
            let (Some(writer), Some(last)) = (&mut self.writer, self.packs.last()) else { break };
            let first = last.pin.0.len();
            let (now, later) = pages.split_at(pages.len().min((MAX_PAGES - first) as usize));
            now.iter().try_for_each(|(_, page)| writer.write(page))?;
            let hashes = Vec::from_iter(now.iter().map(|page| page.0));
            last.pin.0.list(first, &hashes)?;
            self.pool.state.write().enter(last.number, first, &hashes)?;
            if last.pin.0.len() == MAX_PAGES {
                self.sync()?;
            }
            pages = later;
        }
        Ok(())
    }

    /// Ends the last pack. Nothing after this takes room on the disk.
    pub fn sync(&mut self) -> io::Result<()> {
        let Some((writer, last)) = self.writer.take().zip(self.packs.last()) else { return Ok(()) };
        writer.finish().and_then(|()| last.pin.0.seal())
    }

    /// Gives the packs to the pool. They are not collected while the result lives.
    pub fn commit(mut self) -> io::Result<Vec<Pin>> {
        self.sync()?;
        for Unnamed { pin, pages, hashes, .. } in &self.packs {
            std::fs::rename(hashes, pin.0.path.with_extension(HASHES))?;
            std::fs::rename(pages, pin.0.path.with_extension(PAGES))?;
        }
        if !self.packs.is_empty() {
            files::sync_folder(&self.pool.folder)?;
        }
        let pins = Vec::from_iter(self.packs.drain(..).map(|pack| pack.pin));
        pins.iter().for_each(|pin| pin.0.owner.store(0, SeqCst));
        Ok(pins)
    }

    fn begin(&mut self) -> io::Result<()> {
        let create = || NamedTempFile::new_in(self.scratch).map(NamedTempFile::into_parts);
        let ((pages_file, pages), (hashes_file, hashes)) = (create()?, create()?);
        let id = getrandom::u64().map_err(io::Error::other)?;
        let path = self.pool.folder.join(format!("{id:016x}"));
        let pack = Pack::begin(path, files::reopen(&pages_file)?, hashes_file, self.owner)?;
        let (writer, pin) = (Writer::start(pages_file)?, Pin::new(&Arc::new(pack)));
        let number = self.pool.state.write().add(pin.0.clone())?;
        self.packs.push(Unnamed { number, pin, pages, hashes });
        self.writer = Some(writer);
        Ok(())
    }
}

impl Drop for Appender<'_> {
    fn drop(&mut self) {
        // Some may have their names, if the commit failed half-way.
        self.packs.iter().for_each(|pack| _ = pack.pin.0.delete());
        self.pool.state.write().remove(&Vec::from_iter(self.packs.iter().map(|it| it.number)));
    }
}

/// Bytes at an address that direct I/O accepts, and how many are in use.
type Buffer = (MmapMut, usize);

struct Writer {
    buffer: Buffer,
    full: Sender<Buffer>,
    empty: Receiver<MmapMut>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Writer {
    fn start(mut file: File) -> io::Result<Self> {
        // Not every file system has it.
        _ = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT);
        let ((full, to_write), (written, empty)) = (channel::<Buffer>(), channel());
        for _ in 1..BUFFERS {
            _ = written.send(MmapMut::map_anon(BUFFER_BYTES)?);
        }
        let thread = thread::Builder::new().name("pack".into()).spawn(move || {
            for (bytes, len) in to_write {
                file.write_all(&bytes[..len])?;
                _ = written.send(bytes);
            }
            file.sync_all()
        })?;
        Ok(Self {
            buffer: (MmapMut::map_anon(BUFFER_BYTES)?, 0),
            full,
            empty,
            thread: Some(thread),
        })
    }

    fn write(&mut self, page: &Page) -> io::Result<()> {
        if self.buffer.1 == BUFFER_BYTES {
            let Ok(next) = self.empty.recv() else { return join(self.thread.take()) };
            _ = self.full.send(std::mem::replace(&mut self.buffer, (next, 0)));
        }
        let (bytes, len) = &mut self.buffer;
        bytes[*len..][..PAGE_SIZE].copy_from_slice(page);
        *len += PAGE_SIZE;
        Ok(())
    }

    fn finish(self) -> io::Result<()> {
        let Self { buffer, full, thread, .. } = self;
        _ = full.send(buffer);
        drop(full);
        join(thread)
    }
}

/// While it can still be sent buffers, the thread ends only with an error.
fn join(thread: Option<JoinHandle<io::Result<()>>>) -> io::Result<()> {
    let outcome = thread.and_then(|thread| thread.join().ok());
    outcome.unwrap_or_else(|| Err(io::Error::other("a pack could not be written")))
}
