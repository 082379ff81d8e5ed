//! A segment, as this host has mapped it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, ZERO_PAGE, hash_pages};

use super::catalog::Listed;
use super::damaged;
use super::space::Space;
use super::window::Window;
use crate::BATCH;

pub struct Segment {
    pub listed: Listed,
    /// The hash of each page.
    pub hashes: Vec<Hash>,
    window: Arc<Window>,
    start: usize,
    was_sound: AtomicBool,
}

impl Segment {
    pub fn open(space: &Space, listed: &Listed) -> io::Result<Self> {
        let ((window, start), pages) = (space.window(listed)?, listed.pages as usize);
        let table = window.fetch(start + pages * PAGE_SIZE, pages * size_of::<Hash>());
        if blake3::hash(&table) != listed.table {
            return Err(damaged(format!("the table of the segment {} is damaged", listed.id)));
        }
        let hashes = table.as_chunks().0.iter().copied().map(Hash::from_bytes).collect();
        Ok(Self { listed: listed.clone(), hashes, window, start, was_sound: false.into() })
    }

    /// Copies out pages, from the one numbered `first` on.
    pub fn read(&self, first: u32, pages: &mut [Page]) {
        let at = self.start + first as usize * PAGE_SIZE;
        // This host may have cached what was there before the segment was.
        if !self.was_sound.load(Relaxed) {
            self.window.evict(at..at + size_of_val(pages));
        }
        self.window.read(at, pages.as_flattened_mut());
    }

    /// Compares every page with its hash.
    pub fn check(&self) -> io::Result<()> {
        let mut pages = vec![ZERO_PAGE; BATCH.min(self.hashes.len())];
        let is_sound =
            (0..).step_by(BATCH).zip(self.hashes.chunks(BATCH)).all(|(first, hashes)| {
                let pages = &mut pages[..hashes.len()];
                self.read(first, pages);
                hash_pages(pages) == hashes
            });
        self.was_sound.store(is_sound, Relaxed);
        let why = || damaged(format!("the segment {} has a damaged page", self.listed.id));
        is_sound.then_some(()).ok_or_else(why)
    }

    /// The same, unless it has passed before.
    pub fn check_once(&self) -> io::Result<()> {
        if self.was_sound.load(Relaxed) { Ok(()) } else { self.check() }
    }
}

impl AsRef<[Hash]> for Segment {
    fn as_ref(&self) -> &[Hash] {
        &self.hashes
    }
}
