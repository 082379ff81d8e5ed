//! A guest's regions, in the form in which a VMM takes them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use quickmatch_mmtemplate::{Layout, Split, Stored, Wire};
use quickmatch_protocol::{self as protocol, blob};

use super::in_place::Leased;
use super::paged::Paged;
use super::tether::Tether;

/// RAM, or an image.
#[derive(Clone)]
pub enum Region {
    /// It is all in this host's memory.
    Pooled(Arc<Stored>),
    /// It is on this host's disk, and what is used of it is in memory too.
    Split(Arc<Split>),
    /// It is in memory that another host may share.
    InPlace(Arc<Leased>),
    /// Its pages come as they are touched.
    Paged(Arc<Paged>),
}

/// Regions that are encoded once, and lent to any number of VMMs.
pub struct Regions {
    regions: Arc<[Region]>,
    layouts: OwnedFd,
    /// `/dev/userfaultfd`.
    device: Option<Arc<File>>,
}

/// Regions on their way to one VMM.
pub struct Loan<'a> {
    regions: &'a Regions,
    /// With the VMM's end of its socket.
    tether: Option<(Arc<Tether>, UnixStream)>,
}

impl Region {
    /// Where its pages are in its segments.
    pub fn layout(&self) -> &Layout {
        match self {
            Self::Pooled(stored) => stored.layout(),
            Self::Split(split) => split.layout(),
            Self::InPlace(leased) => &leased.0.layout,
            Self::Paged(paged) => &paged.layout,
        }
    }

    /// How its pool holds it, if one does.
    pub fn pooled(&self) -> Option<&Arc<Stored>> {
        if let Self::Pooled(stored) = self { Some(stored) } else { None }
    }

    pub(super) fn paged(&self) -> Option<&Paged> {
        if let Self::Paged(paged) = self { Some(paged) } else { None }
    }

    pub(super) fn check_lease(&self) -> io::Result<()> {
        if let Self::InPlace(leased) = self { leased.check() } else { Ok(()) }
    }

    fn segments(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Pooled(stored) => stored.segments().iter().map(AsFd::as_fd).collect(),
            Self::Split(split) => split.segments(),
            Self::InPlace(leased) => leased.0.segments.iter().map(AsFd::as_fd).collect(),
            Self::Paged(paged) => vec![paged.segment.as_fd()],
        }
    }
}

impl Regions {
    /// Regions that are all on this host, such as the images of a VM that is to boot.
    pub fn new(local: impl IntoIterator<Item = Region>) -> io::Result<Self> {
        Self::mixed(local.into_iter().collect(), None)
    }

    pub(super) fn mixed(regions: Vec<Region>, device: Option<Arc<File>>) -> io::Result<Self> {
        // Each region's segments follow those of the region before it.
        let mut first_segment = 0;
        let layouts = Vec::from_iter(regions.iter().map(|region| {
            let mut layout = region.layout().clone();
            layout.extents.iter_mut().for_each(|extent| extent.segment += first_segment);
            first_segment += region.segments().len() as u32;
            layout
        }));
        let layouts = blob::seal("quickmatch-layout", &layouts.encode())?;
        Ok(Self { regions: regions.into(), layouts, device })
    }

    /// In the order in which a VMM takes them.
    pub fn all(&self) -> &[Region] {
        &self.regions
    }

    /// Readies them for one VMM.
    pub fn lend(&self) -> io::Result<Loan<'_>> {
        let is_local =
            self.regions.iter().all(|it| matches!(it, Region::Pooled(_) | Region::Split(_)));
        let tether = (!is_local).then(|| Tether::new(self.regions.clone())).transpose()?;
        let tether = tether.map(|(tether, theirs)| (tether.into(), theirs));
        Ok(Loan { regions: self, tether })
    }

    pub(crate) fn check_leases(&self) -> io::Result<()> {
        self.regions.iter().try_for_each(Region::check_lease)
    }
}

impl Loan<'_> {
    /// What to send.
    pub fn memory(&self) -> protocol::Memory<BorrowedFd<'_>> {
        let Regions { regions, layouts, device } = self.regions;
        let tether = self.tether.as_ref().map(|(_, socket)| {
            let paged = (0..).zip(&**regions).filter(|it| it.1.paged().is_some());
            let paged = Some(Vec::from_iter(paged.map(|it| it.0))).filter(|it| !it.is_empty());
            protocol::Tether {
                socket: socket.as_fd(),
                paged: paged.zip(device.as_ref().map(AsFd::as_fd)),
            }
        });
        let segments = regions.iter().flat_map(Region::segments).collect();
        protocol::Memory { layout: layouts.as_fd(), segments, tether }
    }

    /// What to keep for as long as the VMM is to live.
    pub fn tether(&self) -> Option<Arc<Tether>> {
        self.tether.as_ref().map(|(tether, _)| tether.clone())
    }
}
