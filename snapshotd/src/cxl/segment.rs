//! A segment, as this host has mapped it.

use std::io;
use std::sync::{Arc, Once};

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
    /// Until then, this host's caches may hold what was in the memory before the segment.
    refreshed: Once,
}

impl Segment {
    pub fn open(space: &Space, listed: &Listed) -> io::Result<Self> {
        let ((window, start), pages) = (space.window(listed)?, listed.pages as usize);
        let table = window.fetch(start + pages * PAGE_SIZE, pages * size_of::<Hash>());
        if blake3::hash(&table) != listed.table {
            return Err(damaged(format!("the table of the segment {} is damaged", listed.id)));
        }
        let hashes = table.as_chunks().0.iter().copied().map(Hash::from_bytes).collect();
        Ok(Self { listed: listed.clone(), hashes, window, start, refreshed: Once::new() })
    }

    /// Copies out pages, from the one numbered `first` on.
    pub fn read(&self, first: u32, pages: &mut [Page]) {
        let at = self.start + first as usize * PAGE_SIZE;
        if !self.refreshed.is_completed() {
            self.window.evict(at..at + size_of_val(pages));
        }
        self.window.read(at, pages.as_flattened_mut());
    }

    /// Readies every page for those who read it by other means than [`Self::read`].
    pub fn refresh(&self) {
        let end = self.start + self.hashes.len() * PAGE_SIZE;
        self.refreshed.call_once(|| self.window.evict(self.start..end));
    }

    /// Whether every page has its hash.
    pub fn is_sound(&self) -> bool {
        let mut pages = vec![ZERO_PAGE; BATCH.min(self.hashes.len())];
        (0..).step_by(BATCH).zip(self.hashes.chunks(BATCH)).all(|(first, hashes)| {
            let pages = &mut pages[..hashes.len()];
            self.read(first, pages);
            hash_pages(pages) == hashes
        })
    }
}

impl AsRef<[Hash]> for Segment {
    fn as_ref(&self) -> &[Hash] {
        &self.hashes
    }
}
