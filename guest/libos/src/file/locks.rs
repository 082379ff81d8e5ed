//! Advisory locks: those of `fcntl` on ranges, and those of `flock` on whole files.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::RefCell;
use core::ops::Range;

use super::OpenFile;
use crate::wait::{Tid, Waiters};
use crate::{Errno, Result};

/// The most locks that are held at once.
const MAX_LOCKS: usize = 4096;

#[derive(Clone)]
pub enum Owner {
    Process(Tid),
    /// The lock goes when the last descriptor of this file does.
    File(Weak<OpenFile>),
    /// The same, for `flock`, whose locks meet no others.
    WholeFile(Weak<OpenFile>),
}

impl Owner {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Process(a), Self::Process(b)) => a == b,
            (Self::File(a), Self::File(b)) | (Self::WholeFile(a), Self::WholeFile(b)) => {
                a.ptr_eq(b)
            }
            _ => false,
        }
    }

    fn open(&self) -> Option<&Weak<OpenFile>> {
        match self {
            Self::Process(_) => None,
            Self::File(open) | Self::WholeFile(open) => Some(open),
        }
    }
}

#[derive(Clone)]
pub struct Lock {
    file: (u32, u64),
    pub owner: Owner,
    pub range: Range<u64>,
    pub exclusive: bool,
}

impl Lock {
    pub fn new(open: &OpenFile, owner: Owner, range: Range<u64>, exclusive: bool) -> Self {
        Self { file: identity(open), owner, range, exclusive }
    }

    fn overlaps(&self, other: &Self) -> bool {
        let is_whole = |lock: &Self| matches!(lock.owner, Owner::WholeFile(_));
        (self.file, is_whole(self)) == (other.file, is_whole(other))
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

fn identity(open: &OpenFile) -> (u32, u64) {
    let metadata = open.file.metadata();
    (metadata.volume, metadata.number)
}

#[derive(Default)]
pub struct Locks {
    held: RefCell<Vec<Lock>>,
    waiters: Waiters,
}

impl Locks {
    /// A lock that stands in the way of `wanted`.
    pub fn conflict(&self, wanted: &Lock) -> Option<Lock> {
        let mut held = self.held.borrow_mut();
        held.retain(|lock| lock.owner.open().is_none_or(|open| open.strong_count() > 0));
        let mut rivals =
            held.iter().filter(|lock| lock.overlaps(wanted) && !lock.owner.is(&wanted.owner));
        rivals.find(|lock| lock.exclusive || wanted.exclusive).cloned()
    }

    /// Takes `wanted`, or subscribes `waker` to its rival's release and gives `EAGAIN`.
    pub fn acquire(&self, wanted: Lock, waker: &Rc<crate::wait::Waker>) -> Result<()> {
        if let Some(rival) = self.conflict(&wanted) {
            self.waiters.subscribe(waker);
            rival
                .owner
                .open()
                .and_then(Weak::upgrade)
                .inspect(|open| open.closing.subscribe(waker));
            return Err(Errno::EAGAIN);
        }
        self.cut(&wanted, 1)?;
        self.held.borrow_mut().push(wanted);
        Ok(())
    }

    /// Cuts the range of `part` out of its owner's locks.
    pub fn release(&self, part: &Lock) -> Result<()> {
        self.cut(part, 0)
    }

    /// The same, if that leaves room for `wanted` more. A cut may make two locks of one.
    fn cut(&self, part: &Lock, wanted: usize) -> Result<()> {
        let mut held = self.held.borrow_mut();
        let is_cut = |lock: &Lock| lock.overlaps(part) && lock.owner.is(&part.owner);
        let sides = |lock: &Lock| {
            let sides = [lock.range.start..part.range.start, part.range.end..lock.range.end];
            sides.into_iter().filter(|range| !range.is_empty())
        };
        let left = held.iter().map(|lock| if is_cut(lock) { sides(lock).count() } else { 1 });
        if left.sum::<usize>() + wanted > MAX_LOCKS {
            return Err(Errno::ENOLCK);
        }
        for lock in Vec::from_iter(held.extract_if(.., |lock| is_cut(lock))) {
            held.extend(sides(&lock).map(|range| Lock { range, ..lock.clone() }));
            self.waiters.notify();
        }
        Ok(())
    }

    /// Closing any descriptor of a file drops all of its process's locks on that file.
    pub fn release_records(&self, pid: Tid, open: &OpenFile) {
        if !self.held.borrow().is_empty() {
            self.remove(|lock| lock.owner.is(&Owner::Process(pid)) && lock.file == identity(open));
        }
    }

    pub fn release_process(&self, pid: Tid) {
        self.remove(|lock| lock.owner.is(&Owner::Process(pid)));
    }

    fn remove(&self, matches: impl Fn(&Lock) -> bool) {
        self.held.borrow_mut().retain(|lock| !matches(lock));
        self.waiters.notify();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locks_cannot_be_split_beyond_the_limit_and_can_still_be_released_at_it() {
        let lock = |range| Lock { file: (1, 1), owner: Owner::Process(2), range, exclusive: true };
        let all = (0..MAX_LOCKS as u64).map(|index| lock(4 * index..4 * index + 3));
        let locks = Locks { held: RefCell::new(all.collect()), ..Locks::default() };
        let results = [1..2, 3..4, 4..7, 1..2].map(|range| locks.release(&lock(range)));
        assert_eq!(results, [Err(Errno::ENOLCK), Ok(()), Ok(()), Ok(())]);
        assert_eq!(locks.held.borrow().len(), MAX_LOCKS);
    }
}
