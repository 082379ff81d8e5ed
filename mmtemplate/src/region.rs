//! A VMM's half: a template attached copy-on-write to a range of addresses.

#![allow(unsafe_code)]

mod delta;
mod huge;
mod mapping;
mod observer;
mod pagemap;
mod sparse;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use rustix::mm::Advice;

pub use self::delta::{Deltas, Own};
pub use self::huge::HugePages;
use self::mapping::Mapping;
pub use self::observer::Observer;
use self::pagemap::Found;
pub use self::pagemap::Pagemap;
pub use self::sparse::SparseSegment;
use crate::{
    Extent, Layout, LayoutError, MAX_PAGES, PAGE_SIZE, PageSet, WorkingSet, ZERO_PAGE, bytes,
};

/// One region of guest memory: RAM, or an image.
///
/// All of it is private and writable, and stays at one address until it is dropped.
///
/// No method makes a reference to its bytes. Those that compare or copy want the guest stopped:
/// otherwise they are safe, and their results are stale.
#[derive(Debug)]
pub struct Region {
    memory: Mapping,
    layout: Layout,
    segments: Arc<[OwnedFd]>,
    /// A read-only view of each segment, made at the first rewind to keep it off a cold start.
    pristine: OnceLock<Vec<Mapping>>,
    /// The pages of its extents, which are as seldom needed.
    backed: OnceLock<PageSet>,
}

/// Why a template could not be attached.
#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    /// The layout is wrong.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// The region already holds a template.
    #[error("a template is already attached")]
    Attached,
    /// The host refused.
    #[error("cannot map a segment: {0}")]
    Map(#[from] io::Error),
}

impl Region {
    /// Reserves addresses for up to `pages` pages. They read as zero, and cost nothing until they
    /// are written, so a sandbox can do this before it knows its function.
    pub fn reserve(pages: u32) -> io::Result<Self> {
        if pages > MAX_PAGES {
            return Err(io::Error::other(LayoutError::TooLarge(pages, MAX_PAGES)));
        }
        Ok(Self {
            memory: Mapping::zeros(pages)?,
            layout: Layout { pages, extents: Vec::new() },
            segments: Arc::default(),
            pristine: OnceLock::new(),
            backed: OnceLock::new(),
        })
    }

    /// Maps `layout` over the start of the reservation, which then is [`Layout::pages`] long.
    /// Several regions may share one list of `segments`. After an error, drop the region.
    pub fn attach(&mut self, layout: Layout, segments: Arc<[OwnedFd]>) -> Result<(), AttachError> {
        self.attach_hot(layout, segments, None).map(drop)
    }

    /// As [`Self::attach`], but where a working set is dense it copies the template onto huge
    /// pages. Returns the pages copied, all of which [`Self::private_pages`] will count.
    pub fn attach_hot(
        &mut self,
        layout: Layout,
        segments: Arc<[OwnedFd]>,
        hot: Option<(&WorkingSet, HugePages)>,
    ) -> Result<PageSet, AttachError> {
        if !self.layout.extents.is_empty() {
            return Err(AttachError::Attached);
        }
        let sizes = segments.iter().map(mapping::file_pages).collect::<io::Result<Vec<_>>>()?;
        layout.check(self.memory.pages(), &sizes)?;
        let mut copied = PageSet::default();
        if let Some((hot, huge)) = hot {
            copied = huge::dense(hot, layout.pages);
            huge.spend(&self.memory, (&layout, &segments), &copied)?;
        }
        let mapped = PageSet::from(0..layout.pages).difference(&copied);
        for extent in mapped.runs().iter().flat_map(|run| layout.within(run.clone())) {
            self.memory.overlay(&extent, &segments[extent.segment as usize])?;
        }
        (self.layout, self.segments, self.pristine) = (layout, segments, OnceLock::new());
        self.backed.take();
        Ok(copied)
    }

    /// Takes back the huge pages onto which pages were `copied`. Only [`Self::detach`] may follow.
    pub fn reclaim(&self, copied: &PageSet) -> io::Result<HugePages> {
        self.check(copied).and_then(|()| HugePages::reclaim(&self.memory, copied))
    }

    /// Makes it a reservation again, with nothing of its template or of what was written.
    pub fn detach(&mut self) -> io::Result<()> {
        self.memory.clear(0..self.pages())?;
        self.layout = Layout { pages: self.memory.pages(), extents: Vec::new() };
        (self.segments, self.pristine, self.backed) = Default::default();
        Ok(())
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.start()
    }

    /// The addresses of each extent.
    pub fn extents(&self) -> impl Iterator<Item = Range<u64>> {
        self.layout.extents.iter().map(|it| self.memory.addresses(it.page, it.pages))
    }

    /// The size, in pages.
    pub fn pages(&self) -> u32 {
        self.layout.pages
    }

    /// Has the host back untouched zeros with huge pages, if it has any. One write then makes all
    /// 512 pages private, so this is no use to a region that learns or rewinds.
    pub fn prefer_huge_pages(&self) {
        let _ = self.memory.advise(&self.all(), Advice::LinuxHugepage);
    }

    /// Replaces a region of zeros with huge pages from the host's reserve, which are taken as
    /// they are touched.
    pub fn use_reserved_huge_pages(&mut self) -> io::Result<()> {
        self.memory.use_hugetlb()
    }

    /// The pages that may be other than zero: the template's, and those that have been written.
    pub fn occupied(&self, pagemap: &Pagemap) -> io::Result<PageSet> {
        Ok(self.private_pages(pagemap)?.union(&self.layout.backed()))
    }

    /// Those of `pages` that are other than zero.
    pub fn nonzero(&self, pages: &PageSet) -> io::Result<PageSet> {
        self.check(pages)?;
        let mut found = PageSet::default();
        for number in pages.pages() {
            let (page, zeros) = (self.memory.page(number), ZERO_PAGE.as_ptr());
            // SAFETY: `Mapping::page` gives whole pages, which stay mapped while `self` lives.
            if unsafe { libc::memcmp(page.cast(), zeros.cast(), PAGE_SIZE) } != 0 {
                found.push(number..number + 1);
            }
        }
        Ok(found)
    }

    /// Writes `pages` to the same places in `file`.
    pub fn store(&self, pages: &PageSet, file: &File) -> io::Result<()> {
        self.check(pages)?;
        pages.runs().iter().try_for_each(|run| self.memory.write(run, file))
    }

    /// Faults in `hot` ahead of the guest: it copies the pages written, and maps the pages read.
    pub fn prepopulate(&self, hot: &WorkingSet) -> io::Result<()> {
        self.check(&hot.read)?;
        self.check(&hot.written)?;
        self.memory.advise(&hot.written, Advice::LinuxPopulateWrite)?;
        self.memory.advise(&hot.read, Advice::LinuxPopulateRead)
    }

    /// Makes [`Self::working_set`] exact for as long as the result lives, by stopping the host
    /// from mapping the neighbours of each page that is read. Call it after attaching, in place
    /// of prepopulating. If the host refuses, the pages read are learnt in clusters of 16, or of
    /// 512 where the template is on huge pages.
    pub fn observe(&self) -> io::Result<Observer> {
        let observer = self.observe_small_pages()?;
        // This fails only where there are no huge pages.
        _ = self.memory.advise(&self.all(), Advice::LinuxNoHugepage);
        Ok(observer)
    }

    /// The same, but a huge page is still mapped whole. So it slows nothing that is prepopulated.
    pub fn observe_small_pages(&self) -> io::Result<Observer> {
        Observer::new(&self.memory)
    }

    /// Maps the template afresh, and writable. What was written to its extents is lost. After
    /// [`Self::observe`], this lets the host map huge pages whole again.
    pub fn reattach(&self) -> io::Result<()> {
        let mut extents = self.layout.extents.iter();
        extents.try_for_each(|it| self.memory.overlay(it, &self.segments[it.segment as usize]))
    }

    /// The pages that have been touched since attaching, by the guest or by this process.
    pub fn working_set(&self, pagemap: &Pagemap) -> io::Result<WorkingSet> {
        let written = self.private_pages(pagemap)?;
        let read = pagemap.mapped(self.as_ptr().addr(), self.pages())?.difference(&written);
        Ok(WorkingSet { read, written })
    }

    /// The pages of which this process has its own copy. Whoever wrote, guest or host, no other
    /// page can differ from the template, so a rewind needs no dirty log.
    pub fn private_pages(&self, pagemap: &Pagemap) -> io::Result<PageSet> {
        let Found { pages, zeros } = pagemap.anonymous(self.as_ptr().addr(), self.pages())?;
        if zeros.is_empty() {
            return Ok(pages);
        }
        // Linux puts its page of zeros in place of a copy that holds nothing else, as when it splits
        // a huge page. Over a page of the template, that is still a change.
        Ok(pages.union(&zeros.intersection(self.backed.get_or_init(|| self.layout.backed()))))
    }

    /// Copies the template back over `pages`, which stay mapped. Returns those that differed.
    pub fn rewind(&self, pages: &PageSet) -> io::Result<PageSet> {
        self.compare(pages, |page, pristine| {
            // SAFETY: `compare` passes two whole pages, in different mappings. The first is
            // writable, and nothing holds a reference into it.
            unsafe { page.copy_from_nonoverlapping(pristine, PAGE_SIZE) }
        })
    }

    /// Frees this process's copies of `pages`. They read as the template again, after a fault.
    pub fn discard(&self, pages: &PageSet) -> io::Result<()> {
        self.check(pages)?;
        self.memory.advise(pages, Advice::LinuxDontNeed)
    }

    /// Compares every byte with the template, relying on no record of what was written, and
    /// returns the pages that differ. It touches all pages, so learn the working set first.
    pub fn verify(&self) -> io::Result<PageSet> {
        self.compare(&self.all(), |_, _| {})
    }

    /// Every page.
    pub fn all(&self) -> PageSet {
        (0..self.pages()).into()
    }

    /// Maps the template afresh over `pages`.
    fn remap(&self, pages: Range<u32>) -> io::Result<()> {
        self.memory.clear(pages.clone())?;
        let mut extents = self.layout.within(pages);
        extents.try_for_each(|it| self.memory.overlay(&it, &self.segments[it.segment as usize]))
    }

    fn compare(&self, pages: &PageSet, fix: impl Fn(*mut u8, *const u8)) -> io::Result<PageSet> {
        self.check(pages)?;
        let views = self.pristine()?;
        let mut changed = PageSet::default();
        for number in pages.pages() {
            let page = self.memory.page(number);
            // A sparse segment is filled only when the region is touched, and never for a view.
            // SAFETY: the page stays mapped while `self` lives.
            unsafe { page.read_volatile() };
            let pristine = match self.layout.locate(number) {
                Some((segment, offset)) => views[segment].page(offset).cast_const(),
                None => ZERO_PAGE.as_ptr(),
            };
            // SAFETY: `Mapping::page` gives whole pages, which stay mapped while `self` lives.
            if unsafe { libc::memcmp(page.cast(), pristine.cast(), PAGE_SIZE) } != 0 {
                fix(page, pristine);
                changed.push(number..number + 1);
            }
        }
        Ok(changed)
    }

    fn pristine(&self) -> io::Result<&[Mapping]> {
        if let Some(views) = self.pristine.get() {
            return Ok(views);
        }
        let mut used = vec![0; self.segments.len()];
        for extent in &self.layout.extents {
            let end = &mut used[extent.segment as usize];
            *end = (extent.offset + extent.pages).max(*end);
        }
        let views = self.segments.iter().zip(used).map(|(file, pages)| Mapping::view(file, pages));
        let views = views.collect::<io::Result<_>>()?;
        Ok(self.pristine.get_or_init(|| views))
    }

    fn check(&self, pages: &PageSet) -> io::Result<()> {
        if pages.end() <= self.pages() {
            return Ok(());
        }
        let (last, size) = (pages.end() - 1, bytes(self.pages()));
        let why = format!("page {last} is outside a region of {size} bytes");
        Err(io::Error::new(io::ErrorKind::InvalidInput, why))
    }
}

/// Moves the first `pages` of `file` onto huge pages.
pub(crate) fn collapse(file: &OwnedFd, pages: u32) -> io::Result<()> {
    let view = Mapping::zeros(pages)?;
    view.overlay(&Extent { page: 0, pages, segment: 0, offset: 0 }, file)?;
    view.collapse()
}
