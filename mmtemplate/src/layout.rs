//! Where each page of a region comes from.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{MAX_PAGES, PageSet};

/// The most extents that a layout may have.
pub const MAX_EXTENTS: usize = 4096;

/// Consecutive pages of a region that lie consecutively in one segment. It costs one mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// Its first page in the region.
    pub page: u32,
    /// Its length, in pages.
    pub pages: u32,
    /// An index into the segments that come with the layout.
    pub segment: u32,
    /// Its first page in that segment.
    pub offset: u32,
}

/// A region's pages, as extents. A page in no extent is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The size of the region, in pages.
    pub pages: u32,
    /// In order of address, and apart.
    pub extents: Vec<Extent>,
}

/// Why a layout cannot be attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    /// The region does not fit in the reserved addresses.
    #[error("a region of {0} pages is larger than the {1} reserved")]
    TooLarge(u32, u32),
    /// There are more than [`MAX_EXTENTS`].
    #[error("a layout of {0} extents is over the limit of {MAX_EXTENTS}")]
    TooManyExtents(usize),
    /// The extent at this index is empty, out of order or outside the region.
    #[error("extent {0} is empty, out of order or outside its region")]
    Misplaced(usize),
    /// The extent at this index names pages that its segment does not have.
    #[error("extent {0} lies outside its segment")]
    Unbacked(usize),
}

impl Layout {
    /// A region that is all of segment 0: a plain memory file.
    pub fn flat(pages: u32) -> Self {
        Self { pages, extents: vec![Extent { page: 0, pages, segment: 0, offset: 0 }] }
    }

    /// Checks the layout against the room for it and the size of each segment, all in pages.
    pub fn check(&self, room: u32, segments: &[u64]) -> Result<(), LayoutError> {
        if self.pages > room.min(MAX_PAGES) {
            return Err(LayoutError::TooLarge(self.pages, room));
        }
        if self.extents.len() > MAX_EXTENTS {
            return Err(LayoutError::TooManyExtents(self.extents.len()));
        }
        let mut floor = 0;
        for (index, extent) in self.extents.iter().enumerate() {
            floor = (extent.page.checked_add(extent.pages))
                .filter(|&end| extent.page >= floor && extent.page < end && end <= self.pages)
                .ok_or(LayoutError::Misplaced(index))?;
            let end = extent.offset.checked_add(extent.pages);
            match (end, segments.get(extent.segment as usize)) {
                (Some(end), Some(&size)) if u64::from(end) <= size => {}
                _ => return Err(LayoutError::Unbacked(index)),
            }
        }
        Ok(())
    }

    /// The pages that are in an extent.
    pub(crate) fn backed(&self) -> PageSet {
        self.extents.iter().map(|it| it.page..it.page + it.pages).collect()
    }

    /// The extents in `range`, cut to fit it.
    pub(crate) fn within(&self, range: Range<u32>) -> impl Iterator<Item = Extent> {
        self.extents.iter().filter_map(move |extent| {
            let page = extent.page.max(range.start);
            let pages = range.end.min(extent.page + extent.pages).saturating_sub(page);
            (pages > 0).then(|| Extent {
                page,
                pages,
                offset: extent.offset + (page - extent.page),
                ..*extent
            })
        })
    }

    /// The segment that holds `page`, and its page there. `None` is a zero page.
    pub fn locate(&self, page: u32) -> Option<(usize, u32)> {
        let after = self.extents.partition_point(|extent| extent.page <= page);
        let extent = self.extents.get(after.checked_sub(1)?)?;
        let into = page - extent.page;
        (into < extent.pages).then(|| (extent.segment as usize, extent.offset + into))
    }
}
