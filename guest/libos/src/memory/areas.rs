//! The map of an address space: which ranges exist, and what backs them.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use super::{PAGE_SIZE, Pages};
use crate::fs::Place;
use crate::machine::Frame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protection {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
}

impl Protection {
    pub const DATA: Self = Self { read: true, write: true, execute: false };

    /// From `PROT_` bits. As on Linux for x86, any access implies reading.
    pub fn from_bits(bits: u32) -> Self {
        Self {
            read: bits & (PROT_READ | PROT_WRITE | PROT_EXEC) != 0,
            write: bits & PROT_WRITE != 0,
            execute: bits & PROT_EXEC != 0,
        }
    }
}

#[derive(Clone)]
pub enum Backing {
    Zeros,
    /// Zeros, over which the kernel writes the code that leads call sites to the gate.
    Trampolines,
    /// A file in an image, which is mapped where it lies.
    Image {
        first: Frame,
        pages: usize,
    },
    /// A file in memory, or shared anonymous memory.
    Memory(Rc<Pages>),
}

/// What is mapped at some range of addresses.
#[derive(Clone)]
pub struct Area {
    pub backing: Backing,
    /// The page of the backing at which the area starts.
    pub offset: usize,
    pub protection: Protection,
    /// Whether writes reach the backing.
    pub shared: bool,
    /// Whether it may ever be writable. A shared mapping of a read-only file may not.
    pub may_write: bool,
    /// The file, for `/proc`.
    pub name: Option<Rc<Place>>,
}

impl Area {
    pub fn anonymous(protection: Protection) -> Self {
        Self::private(Backing::Zeros, 0, protection)
    }

    pub fn private(backing: Backing, offset: usize, protection: Protection) -> Self {
        Self { backing, offset, protection, shared: false, may_write: true, name: None }
    }

    /// Whether it is private, writable zeros.
    pub fn is_plain(&self) -> bool {
        matches!(self.backing, Backing::Zeros)
            && self.protection == Protection::DATA
            && !self.shared
    }

    /// The part that starts `bytes` in.
    pub fn skip(&self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes / PAGE_SIZE, ..self.clone() }
    }

    /// Whether `next`, placed `len` bytes after this area's start, is more of the same.
    fn continues_as(&self, len: usize, next: &Self) -> bool {
        let follows = self.offset + len / PAGE_SIZE == next.offset;
        let same_backing = match (&self.backing, &next.backing) {
            (Backing::Zeros, Backing::Zeros) => true,
            (Backing::Image { first: a, .. }, Backing::Image { first: b, .. }) => a == b && follows,
            (Backing::Memory(a), Backing::Memory(b)) => Rc::ptr_eq(a, b) && follows,
            _ => false,
        };
        same_backing
            && (self.protection, self.shared, self.may_write)
                == (next.protection, next.shared, next.may_write)
    }
}

/// Disjoint areas, each under its start with its end. Neighbours that are alike are merged.
#[derive(Clone, Default)]
pub struct Areas(BTreeMap<usize, (usize, Area)>);

impl Areas {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn find(&self, address: usize) -> Option<(Range<usize>, Area)> {
        let (&start, (end, area)) = self.0.range(..=address).next_back()?;
        (address < *end).then(|| (start..*end, area.clone()))
    }

    /// The areas in `range`, cut to fit it.
    pub fn within(&self, range: Range<usize>) -> Vec<(Range<usize>, Area)> {
        let first = self.find(range.start).map_or(range.start, |(found, _)| found.start);
        let cut = |(&start, (end, area)): (&usize, &(usize, Area))| {
            let from = start.max(range.start);
            (from..range.end.min(*end), area.skip(from - start))
        };
        self.0.range(first..range.end).map(cut).filter(|(part, _)| !part.is_empty()).collect()
    }

    pub fn is_free(&self, range: Range<usize>) -> bool {
        self.0.range(..range.end).next_back().is_none_or(|(_, (end, _))| *end <= range.start)
    }

    /// The start of the highest `len` free bytes in `bounds`.
    pub fn highest_gap(&self, len: usize, bounds: Range<usize>) -> Option<usize> {
        let mut top = bounds.end;
        for (&start, &(end, _)) in self.0.range(..top).rev() {
            if top.saturating_sub(end) >= len {
                break;
            }
            top = start;
        }
        top.checked_sub(len).filter(|&start| start >= bounds.start)
    }

    pub fn remove(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        self.split(range.start);
        self.split(range.end);
        while let Some((&start, _)) = self.0.range(range.clone()).next() {
            self.0.remove(&start);
        }
    }

    /// Puts `area` in place of whatever is in `range`.
    pub fn insert(&mut self, range: Range<usize>, area: Area) {
        self.remove(range.clone());
        self.0.insert(range.start, (range.end, area));
        self.merge(range.end);
        self.merge(range.start);
    }

    fn split(&mut self, at: usize) {
        if let Some((&start, (end, area))) = self.0.range_mut(..at).next_back()
            && *end > at
        {
            let tail = (core::mem::replace(end, at), area.skip(at - start));
            self.0.insert(at, tail);
        }
    }

    fn merge(&mut self, at: usize) {
        let mut around = self.0.range_mut(..=at).rev();
        if let Some((&right_start, (right_end, right))) = around.next()
            && let Some((&start, (end, left))) = around.next()
            && (*end, right_start) == (at, at)
            && left.continues_as(at - start, right)
        {
            *end = *right_end;
            self.0.remove(&at);
        }
    }
}
