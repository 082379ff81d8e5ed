//! Serving one VM, from its greeting until its VMM exits.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quickmatch_mmtemplate::{Event, PAGE_SIZE, Page, PageSet, Userfaults, WorkingSet, ZERO_PAGE};
use quickmatch_protocol::greeting;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Signal, pidfd_send_signal};

use super::areas::Areas;
use crate::blob::Cursor;
use crate::sources::{Reader, Sources};
use crate::store::Teacher;
use crate::{BATCH, Manifest, Part, Template};

const GREETING_LIMIT: Duration = Duration::from_secs(5);

/// The pages that a first VM touches in this time after its first are the working set.
const LESSON: Duration = Duration::from_secs(5);

/// The pages that one fault brings, except during a lesson.
const CLUSTER: u32 = 16;

/// How often a VMM that has no pidfd is looked for. Its socket tells nothing, since some hang up
/// once they have greeted.
const PROBE: Duration = Duration::from_secs(1);

/// More faults than a VMM has threads.
const MAX_WAITING: usize = 4096;

/// What a VM has of one page.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Missing,
    Supplied,
    /// Its balloon has taken it, so from now on it is zeros.
    Removed,
}

struct Session {
    faults: Userfaults,
    areas: Areas,
    cursor: Cursor,
    reader: Reader,
    pages: Vec<Standing>,
    /// The first pages of the units that the VM waits for.
    waiting: VecDeque<u32>,
    /// Those of the hot units that have yet to be looked at.
    hot: VecDeque<u32>,
    lesson: Option<Lesson>,
}

#[derive(Default)]
struct Lesson {
    began: Option<Instant>,
    touched: Vec<u32>,
}

/// `process` is the VMM's pidfd, if Linux gives one.
pub fn serve(
    socket: &UnixStream,
    process: Option<OwnedFd>,
    template: &Arc<Template>,
    sources: &Arc<Sources>,
    teacher: &Teacher,
) -> io::Result<()> {
    socket.set_read_timeout(Some(GREETING_LIMIT))?;
    let (areas, faults) = greeting::receive(socket)?;
    let (faults, manifest) = (Userfaults::adopt(faults)?, template.manifest());
    let run = || {
        let ram = manifest.part(Part::Ram)?;
        let areas = Areas::new(areas, ram.blob.pages())?;
        let mut hot = Vec::from_iter(ram.hot.pages().pages().map(|page| page - page % areas.unit));
        hot.dedup();
        if let Some(Ok(lender)) = template.lender.as_ref().map(|it| sources.named(&it.tier)) {
            _ = lender.tier.expect(template.domain(), &manifest);
        }
        let mut session = Session {
            faults,
            areas,
            cursor: Cursor::new(ram.blob),
            reader: sources.reader(template.domain()),
            pages: vec![Standing::Missing; ram.blob.pages() as usize],
            waiting: VecDeque::new(),
            lesson: hot.is_empty().then(Lesson::default),
            hot: hot.into(),
        };
        let teach =
            |read| _ = teacher.teach(template, vec![WorkingSet { read, ..WorkingSet::default() }]);
        let outcome = session.run(process.as_ref(), teach);
        session.lesson.into_iter().for_each(|lesson| teach(lesson.pages()));
        outcome
    };
    match run() {
        // Its memory has gone before it.
        Err(error) if error.raw_os_error() == Some(Errno::SRCH.raw_os_error()) => Ok(()),
        // Otherwise its guest would wait for ever.
        outcome => outcome
            .inspect_err(|_| process.iter().for_each(|it| _ = pidfd_send_signal(it, Signal::KILL))),
    }
}

impl Session {
    fn run(&mut self, process: Option<&OwnedFd>, teach: impl Fn(PageSet)) -> io::Result<()> {
        loop {
            let left = self.lesson.as_ref().and_then(Lesson::time_left);
            if let Some(lesson) = self.lesson.take_if(|_| left == Some(Duration::ZERO)) {
                teach(lesson.pages());
            }
            let is_idle = self.waiting.is_empty() && self.hot.is_empty();
            let patience = match process {
                _ if !is_idle => Some(Duration::ZERO),
                Some(_) => left,
                None => Some(left.map_or(PROBE, |left| left.min(PROBE))),
            };
            let patience = patience.and_then(|it| it.try_into().ok());
            let watched = [self.faults.as_fd(), process.map_or(self.faults.as_fd(), AsFd::as_fd)];
            let mut fds = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let ready = retry_on_intr(|| poll(&mut fds, patience.as_ref()))?;
            match fds.map(|fd| fd.revents()) {
                [_, end] if process.is_some() && !end.is_empty() => return Ok(()),
                [faults, _] if faults.contains(PollFlags::ERR) => {
                    return Err(io::Error::other("its userfaultfd is broken"));
                }
                // To supply a page fails with `ESRCH` once the VMM has gone.
                _ if process.is_none() && is_idle && ready == 0 => {
                    self.waiting.push_back(self.areas.first_page());
                }
                _ => self.listen()?,
            }
            match self.work() {
                // A removal is under way, and must be heard of first. Linux tells of faults before it.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    if self.waiting.len() >= MAX_WAITING {
                        return Err(io::Error::other(format!(
                            "it has {MAX_WAITING} faults at once"
                        )));
                    }
                    std::thread::yield_now();
                }
                outcome => outcome?,
            }
        }
    }

    fn listen(&mut self) -> io::Result<()> {
        for _ in self.waiting.len()..MAX_WAITING {
            match self.faults.event()? {
                None => break,
                Some(Event::Remove(addresses)) => {
                    for pages in self.areas.pages_at(addresses) {
                        self.pages[pages.start as usize..pages.end as usize]
                            .fill(Standing::Removed);
                    }
                }
                Some(Event::Fault(address)) => {
                    let pages = self.areas.pages_at(address..address.saturating_add(1)).next();
                    let page = pages
                        .ok_or_else(|| io::Error::other("a fault is outside its memory"))?
                        .start;
                    let first = page - page % self.areas.unit;
                    self.waiting.push_back(first);
                    self.lesson.iter_mut().for_each(|lesson| lesson.note(first));
                }
            }
        }
        Ok(())
    }

    /// Answers one fault, or else supplies some of the working set.
    fn work(&mut self) -> io::Result<()> {
        let unit = self.areas.unit;
        let is_missing = |&page: &u32| self.pages.get(page as usize) == Some(&Standing::Missing);
        if let Some(&page) = self.waiting.front() {
            let span = if self.lesson.is_some() { unit } else { unit.max(CLUSTER) };
            let around = (page - page % span..).take(span as usize).step_by(unit as usize);
            self.supply(&Vec::from_iter(around.filter(|it| *it == page || is_missing(it))))?;
            // It may have been there all along.
            let address = self.areas.address_of(page).unwrap_or_default();
            self.faults.wake(address..address + u64::from(unit) * PAGE_SIZE as u64)?;
            self.waiting.pop_front();
        } else {
            let count = self.hot.len().min(BATCH.div_ceil(unit as usize));
            self.supply(&Vec::from_iter(self.hot.iter().copied().take(count).filter(is_missing)))?;
            self.hot.drain(..count);
        }
        Ok(())
    }

    /// `units` are first pages, in order.
    fn supply(&mut self, units: &[u32]) -> io::Result<()> {
        let unit = self.areas.unit;
        let placed = units.iter().flat_map(|&first| first..first + unit);
        let placed =
            Vec::from_iter(placed.filter_map(|page| Some((page, self.areas.address_of(page)?))));
        // Past the end of the file, a cursor reads zeros.
        let source = |page: u32| {
            if self.pages[page as usize] == Standing::Removed { u32::MAX } else { page }
        };
        let mut bytes = vec![ZERO_PAGE; placed.len()];
        for (batch, bytes) in placed.chunks(BATCH).zip(bytes.chunks_mut(BATCH)) {
            self.cursor.read(
                &Vec::from_iter(batch.iter().map(|it| source(it.0))),
                bytes,
                &self.reader,
            )?;
        }
        let is_hole = |at: usize| unit == 1 && bytes[at] == ZERO_PAGE;
        let follows = |&a: &usize, &b: &usize| {
            placed[a].1 + PAGE_SIZE as u64 == placed[b].1 && is_hole(a) == is_hole(b)
        };
        for run in Vec::from_iter(0..placed.len()).chunk_by(follows) {
            self.put(placed[run[0]].1, &bytes[run[0]..][..run.len()], is_hole(run[0]))?;
            for &at in run {
                let standing = &mut self.pages[placed[at].0 as usize];
                if *standing == Standing::Missing {
                    *standing = Standing::Supplied;
                }
            }
        }
        Ok(())
    }

    fn put(&self, address: u64, pages: &[Page], is_hole: bool) -> io::Result<()> {
        let (bytes, unit) = (pages.as_flattened(), self.areas.unit as usize * PAGE_SIZE);
        let (mut done, mut most) = (0, bytes.len());
        while done < bytes.len() {
            let (at, rest) = (address + done as u64, &bytes[done..bytes.len().min(done + most)]);
            match if is_hole {
                self.faults.supply_zeros(at, rest.len())
            } else {
                self.faults.supply(at, rest)
            } {
                Ok(len) => done += len,
                // The run spans two of the VMM's mappings.
                Err(error) if error.kind() == ErrorKind::NotFound && most > unit => most = unit,
                // It is there, or the VMM has unmapped it.
                Err(error)
                    if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) =>
                {
                    done += unit
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Lesson {
    fn note(&mut self, page: u32) {
        self.began.get_or_insert_with(Instant::now);
        self.touched.push(page);
    }

    fn time_left(&self) -> Option<Duration> {
        let is_full = self.touched.len() >= Manifest::MAX_HOT_PAGES;
        self.began.map(|began| {
            if is_full { Duration::ZERO } else { LESSON.saturating_sub(began.elapsed()) }
        })
    }

    fn pages(&self) -> PageSet {
        self.touched.iter().copied().take(Manifest::MAX_HOT_PAGES).collect()
    }
}
