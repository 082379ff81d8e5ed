//! Entry points for fuzzing. Each panics if what is accepted breaks a promise.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crate::segment::memory_file;
use crate::{
    Contents, Extent, Layout, PAGE_SIZE, Page, PageSet, Pools, Region, Wire, WorkingSet, ZERO_PAGE,
    hash_pages,
};

/// The pages that are reserved for a region.
const ROOM: u32 = 24;

/// The byte that fills each page of each segment.
const SEGMENTS: [&[u8]; 2] = [&[1, 2, 3, 4, 5, 6, 7, 8], &[9, 10, 11]];

/// A list of layouts. A region that takes one holds what its extents name, and zeros elsewhere.
pub fn layouts(bytes: &[u8]) -> Option<()> {
    let layouts = decode::<Vec<Layout>>(bytes)?;
    let segments = Arc::from(SEGMENTS.map(|fills| OwnedFd::from(file(fills))));
    let mut has_attached = false;
    for layout in layouts.into_iter().take(4) {
        let mut region = Region::reserve(ROOM).unwrap();
        if region.attach(layout.clone(), Arc::clone(&segments)).is_err() {
            continue;
        }
        assert!(layout.pages <= ROOM);
        let mut expected = vec![0; layout.pages as usize];
        for Extent { page, pages, segment, offset } in layout.extents {
            let place = &mut expected[page as usize..][..pages as usize];
            assert!(place.iter().all(|&fill| fill == 0), "extents overlap");
            place.copy_from_slice(&SEGMENTS[segment as usize][offset as usize..][..pages as usize]);
        }
        assert_holds(&region, &expected);
        has_attached |= layout.pages > 0;
    }
    has_attached.then_some(())
}

/// Inputs for [`layouts`].
pub fn layouts_samples() -> Vec<Vec<u8>> {
    let extents = vec![
        Extent { page: 1, pages: 3, segment: 1, offset: 0 },
        Extent { page: 6, pages: 5, segment: 0, offset: 2 },
    ];
    vec![
        vec![Layout::flat(8)].encode(),
        vec![Layout { pages: ROOM, extents }, Layout::default()].encode(),
    ]
}

/// A list of working sets. Their runs are in order, and a region takes only those that lie in it.
pub fn working_sets(bytes: &[u8]) -> Option<()> {
    let sets = decode::<Vec<WorkingSet>>(bytes)?;
    for set in sets.iter().take(4) {
        let (read, written, all) = (&set.read, &set.written, set.pages());
        for runs in [read, written, &all, &all.huge_pages()].map(PageSet::runs) {
            assert!(runs.iter().all(|run| !run.is_empty()));
            assert!(runs.is_sorted_by(|a, b| a.end < b.start));
        }
        assert_eq!(all.len() + read.intersection(written).len(), read.len() + written.len());
        assert!(set.without(&all).is_empty() && all.difference(&all.huge_pages()).is_empty());
        assert_eq!(Region::reserve(ROOM).unwrap().prepopulate(set).is_ok(), all.end() <= ROOM);
    }
    (!sets.is_empty()).then_some(())
}

/// Inputs for [`working_sets`].
pub fn working_sets_samples() -> Vec<Vec<u8>> {
    let small = WorkingSet { read: [0..3, 9..12].into_iter().collect(), written: (2..5).into() };
    let large = WorkingSet { read: (500..70_000).into(), written: PageSet::default() };
    vec![vec![small.clone()].encode(), vec![large, small].encode()]
}

/// Regions as a stored template lists them, parted by 255: a budget, a size, and then a number and
/// a filling for each page. However they share a pool, each reads back whole and within its budget.
pub fn contents(bytes: &[u8]) -> Option<()> {
    let (pool, mut kept) = (Pools::default().public(), Vec::new());
    for region in bytes.split(|&byte| byte == u8::MAX).take(4) {
        let [budget, size, listed @ ..] = region else { continue };
        let listed = &listed.as_chunks().0[..ROOM.min(listed.len() as u32 / 2) as usize];
        let name = |&[page, fill]: &[u8; 2]| (page.into(), hash_pages(&[[fill; PAGE_SIZE]])[0]);
        let Some(contents) = Contents::new((*size).into(), listed.iter().map(name).collect())
        else {
            continue;
        };
        let mut expected = vec![0; usize::from(*size)];
        listed.iter().for_each(|&[page, fill]| expected[usize::from(page)] = fill);
        let read = |wanted: &[(u32, _)], pages: &mut [Page]| {
            pages.iter_mut().zip(wanted).for_each(|(page, it)| page.fill(expected[it.0 as usize]));
            io::Result::Ok(())
        };
        let stored = pool.fetch(contents, (*budget).into(), read).unwrap();
        assert!(stored.layout().extents.len() <= usize::from(*budget).max(1));

        let segments = stored.segments().iter().map(|it| it.as_fd().try_clone_to_owned().unwrap());
        let mut region = Region::reserve((*size).into()).unwrap();
        region.attach(stored.layout().clone(), segments.collect()).unwrap();
        assert_holds(&region, &expected);
        kept.push(stored);
    }
    (!kept.is_empty()).then_some(())
}

/// Inputs for [`contents`].
pub fn contents_samples() -> Vec<Vec<u8>> {
    vec![
        vec![1, 4, 0, 7, 3, 8],
        vec![8, 9, 0, 1, 1, 2, 2, 3, 7, 4, 255, 3, 12, 2, 1, 3, 2, 4, 3, 9, 5],
    ]
}

fn decode<T: Wire + PartialEq>(bytes: &[u8]) -> Option<T> {
    let value = T::decode(bytes).ok()?;
    assert!(T::decode(&value.encode()).unwrap() == value);
    Some(value)
}

/// A file in which each page is filled with one of these bytes.
fn file(fills: &[u8]) -> File {
    let mut file = memory_file(0).unwrap();
    fills.iter().for_each(|&fill| file.write_all(&[fill; PAGE_SIZE]).unwrap());
    file
}

fn assert_holds(region: &Region, fills: &[u8]) {
    let (copy, mut page) = (file(&[]), ZERO_PAGE);
    region.store(&region.all(), &copy).unwrap();
    assert_eq!(region.pages() as usize, fills.len());
    for (number, &fill) in (0..).zip(fills) {
        crate::contents::read_pages(&copy, number, &mut page).unwrap();
        assert!(page == [fill; PAGE_SIZE], "page {number} differs");
    }
}
