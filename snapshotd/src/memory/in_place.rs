//! A region that guests map where it lies.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use quickmatch_mmtemplate::{Contents, PAGE_SIZE, ZERO, ZERO_PAGE, hash_pages};

use crate::{BATCH, InPlace};

/// The most segments that a tier may offer for one region.
const MAX_SEGMENTS: usize = 16;

/// A tier's offer, whose every page has been checked.
pub struct Leased(pub(super) InPlace);

impl Leased {
    pub(super) fn new(offer: InPlace, contents: &Contents) -> io::Result<Self> {
        let wrong =
            |why: &dyn std::fmt::Display| io::Error::new(ErrorKind::InvalidData, why.to_string());
        let InPlace { layout, segments, .. } = &offer;
        let sizes = segments
            .iter()
            .take(MAX_SEGMENTS)
            .map(|it| Ok(it.metadata()?.len() / PAGE_SIZE as u64));
        let sizes = sizes.collect::<io::Result<Vec<_>>>()?;
        layout.check(contents.pages(), &sizes).map_err(|error| wrong(&error))?;

        let (mut expected, mut pages) =
            (contents.nonzero().iter().copied(), vec![ZERO_PAGE; BATCH]);
        for extent in &layout.extents {
            for done in (0..extent.pages).step_by(BATCH) {
                let pages = &mut pages[..BATCH.min((extent.pages - done) as usize)];
                let offset = u64::from(extent.offset + done) * PAGE_SIZE as u64;
                segments[extent.segment as usize]
                    .read_exact_at(pages.as_flattened_mut(), offset)?;
                let mut found =
                    (extent.page + done..).zip(hash_pages(pages)).filter(|it| it.1 != ZERO);
                if !found.all(|node| expected.next() == Some(node)) {
                    return Err(wrong(&"a page does not match its hash"));
                }
            }
        }
        if expected.next().is_some()
            || layout.pages != contents.pages()
            || sizes.len() < segments.len()
        {
            return Err(wrong(&"its layout is not the region's"));
        }
        let leased = Self(offer);
        leased.check().and(Ok(leased))
    }

    /// Fails once the tier wants the memory back.
    pub(super) fn check(&self) -> io::Result<()> {
        if (self.0.is_leased)() {
            return Ok(());
        }
        Err(io::Error::other("the tier that lent its memory has taken it back"))
    }
}
