//! An idle region's own pages, held as their compressed differences from the template.
//!
//! Most are copies that have not changed, or have changed in a few counters, or that the guest
//! has freed. What is left of them is a small part of their size.

use std::io;
use std::ops::Range;

use lz4_flex::block;
use rustix::mm::Advice;

use super::Region;
use super::mapping::Mapping;
use crate::{HUGE_PAGES, PAGE_SIZE, Page, PageSet, WorkingSet, ZERO_PAGE, bytes};

/// The most pages that are packed. It bounds the time to unpack them, to some 20 ms.
const MAX_PACKED: usize = 8192;

/// What [`Region::pack`] took out of a region.
#[derive(Debug, Default)]
pub struct Deltas {
    /// For each 2 MiB, the pages that differed, and how.
    packed: Vec<(PageSet, Box<[u8]>)>,
    /// The pieces of 2 MiB that were left as they were.
    pub left: PageSet,
}

/// A region's own pages.
#[derive(Clone, Copy, Debug)]
pub struct Own<'a> {
    /// All of them.
    pub private: &'a PageSet,
    /// Those that were copied onto huge pages.
    pub copied: &'a PageSet,
    /// Any pages whose contents do not matter.
    pub spare: &'a PageSet,
}

impl Deltas {
    fn pages(&self) -> PageSet {
        self.packed.iter().flat_map(|(pages, _)| pages.runs().iter().cloned()).collect()
    }
}

impl Region {
    /// Frees its `own` pages, 2 MiB at a time, wherever that saves half of them. They read as the
    /// template until [`Self::unpack`]. Once it is `wanted` back, it leaves the rest.
    pub fn pack(&self, own: Own<'_>, mut wanted: impl FnMut() -> bool) -> io::Result<Deltas> {
        self.check(own.private)?;
        // What it takes from now on, it takes by small pages. This fails only where all are.
        _ = self.memory.advise(
            &self.all().difference(&self.layout.backed()).difference(own.copied),
            Advice::LinuxNoHugepage,
        );
        // Mappings, since the allocator would keep what it was given back.
        let (mut plain, mut packed) =
            (Mapping::zeros(HUGE_PAGES)?, Mapping::zeros(2 * HUGE_PAGES)?);
        let (mut deltas, mut count) = (Deltas::default(), 0);
        for piece in self.pieces(own.private) {
            let whole = PageSet::from(piece.clone());
            if wanted() || count >= MAX_PACKED {
                deltas.left.push(piece);
                continue;
            }
            let private = own.private.intersection(&whole);
            let pages = self.differences(&private.difference(own.spare), &mut plain)?;
            let plain = &plain.as_mut_slice()[..pages.len() * PAGE_SIZE];
            let len =
                block::compress_into(plain, packed.as_mut_slice()).map_err(io::Error::other)?;
            if len > private.len() * PAGE_SIZE / 2 {
                deltas.left.push(piece);
                continue;
            }
            if own.copied.overlaps(piece.clone()) {
                self.remap(piece)
            } else {
                self.discard(&whole)
            }?;
            count += pages.len();
            deltas.packed.push((pages, packed.as_mut_slice()[..len].into()));
        }
        Ok(deltas)
    }

    /// Puts back what [`Self::pack`] took out. Nothing may have written to the region between.
    pub fn unpack(&self, deltas: &Deltas) -> io::Result<()> {
        self.prepopulate(&WorkingSet { written: deltas.pages(), read: PageSet::default() })?;
        let mut plain = Mapping::zeros(HUGE_PAGES)?;
        for (pages, packed) in &deltas.packed {
            block::decompress_into(packed, plain.as_mut_slice()).map_err(io::Error::other)?;
            for (number, delta) in pages.pages().zip(plain.as_mut_slice().as_chunks_mut().0) {
                self.xor(number, delta);
                // SAFETY: the page is whole and writable, and nothing holds a reference into it.
                unsafe { self.memory.page(number).cast::<Page>().write(*delta) };
            }
        }
        Ok(())
    }

    /// Those of its `private` pages that differ from the template.
    pub fn changed(&self, private: &PageSet) -> io::Result<PageSet> {
        self.check(private)?;
        let (mut scratch, mut changed) = (Mapping::zeros(HUGE_PAGES)?, PageSet::default());
        for piece in self.pieces(private) {
            let pages = self.differences(&private.intersection(&piece.into()), &mut scratch)?;
            pages.runs().iter().for_each(|run| changed.push(run.clone()));
        }
        Ok(changed)
    }

    /// Each 2 MiB that has any of `pages`.
    fn pieces(&self, pages: &PageSet) -> impl Iterator<Item = Range<u32>> {
        let starts = (0..pages.end()).step_by(HUGE_PAGES as usize);
        let pieces = starts.map(|start| start..self.pages().min(start + HUGE_PAGES));
        pieces.filter(|piece| pages.overlaps(piece.clone()))
    }

    /// Of at most 2 MiB of `pages`, gives those that differ from the template, and writes each
    /// one's exclusive or with it to the start of `out`.
    fn differences(&self, pages: &PageSet, out: &mut Mapping) -> io::Result<PageSet> {
        let (mut changed, mut count) = (PageSet::default(), 0);
        for run in pages.runs() {
            let first = count;
            out.as_mut_slice()[bytes(first)..][..bytes(run.end - run.start)].fill(0);
            for extent in self.layout.within(run.clone()) {
                out.read(
                    first + extent.page - run.start,
                    &extent,
                    &self.segments[extent.segment as usize],
                )?;
            }
            let deltas: &mut [Page] = out.as_mut_slice().as_chunks_mut().0;
            for (number, place) in run.clone().zip(first as usize..) {
                self.xor(number, &mut deltas[place]);
                if deltas[place] != ZERO_PAGE {
                    deltas.copy_within(place..=place, count as usize);
                    changed.push(number..number + 1);
                    count += 1;
                }
            }
        }
        Ok(changed)
    }

    fn xor(&self, number: u32, into: &mut Page) {
        let page = self.memory.page(number);
        for (offset, byte) in into.iter_mut().enumerate() {
            // SAFETY: `Mapping::page` gives whole pages, which stay mapped while `self` lives.
            *byte ^= unsafe { page.add(offset).read() };
        }
    }
}
