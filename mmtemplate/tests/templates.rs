//! Pools and regions together, on real memory files.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use quickmatch_mmtemplate::*;
use rustix::fs::{MemfdFlags, memfd_create};

const PAGE: u64 = PAGE_SIZE as u64;

/// A sparse file in which each page is filled with one of these bytes.
fn file(fills: &[u8]) -> File {
    let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(fills.len() as u64 * PAGE).unwrap();
    for (page, &fill) in (0..).zip(fills).filter(|(_, fill)| **fill != 0) {
        file.write_all_at(&[fill; PAGE_SIZE], page * PAGE).unwrap();
    }
    file
}

fn descriptors(stored: &Stored) -> Arc<[OwnedFd]> {
    stored.segments().iter().map(|segment| segment.as_fd().try_clone_to_owned().unwrap()).collect()
}

fn attach(stored: &Stored) -> Region {
    let mut region = Region::reserve(stored.layout().pages + 3).unwrap();
    region.attach(stored.layout().clone(), descriptors(stored)).unwrap();
    region
}

fn last_byte(region: &Region, page: u32) -> *mut u8 {
    assert!(page < region.pages());
    region.as_ptr().wrapping_add((page as usize + 1) * PAGE_SIZE - 1)
}

fn peek(region: &Region, page: u32) -> u8 {
    // SAFETY: the byte is in the region, which only this thread uses.
    unsafe { last_byte(region, page).read_volatile() }
}

fn poke(region: &Region, page: u32, value: u8) {
    // SAFETY: the byte is in the region, which only this thread uses.
    unsafe { last_byte(region, page).write_volatile(value) }
}

fn fills(region: &Region) -> Vec<u8> {
    (0..region.pages()).map(|page| peek(region, page)).collect()
}

fn set<const N: usize>(pages: [u32; N]) -> PageSet {
    pages.into_iter().collect()
}

/// Pages 0 to 99 are data, and 100 to 199 are zero.
fn half_zero() -> Arc<Stored> {
    let fills = Vec::from_iter((1..=100).chain([0; 100]));
    Pools::default().public().intern(&file(&fills), 8).unwrap()
}

#[test]
fn a_tight_budget_shares_the_longest_run_and_copies_the_scraps() {
    let pool = Pools::default().domain("a");
    let first = pool.intern(&file(&[1, 2, 3, 4, 5, 6, 7, 8]), 3).unwrap();
    let second = pool.intern(&file(&[1, 20, 3, 4, 5, 21, 0, 8, 0, 0]), 3).unwrap();
    let expected = Sharing { shared: 3 * PAGE, unique: 2 * PAGE, zero: 2 * PAGE, cache: 3 * PAGE };
    assert_eq!(second.sharing(), expected);
    assert_eq!(second.bytes_in_common(&first), 3 * PAGE);
    assert_eq!(pool.held_bytes(), 13 * PAGE);
}

#[test]
fn an_image_with_duplicates_and_zeros_is_one_mapping_of_one_segment_for_everyone() {
    let pools = Pools::default();
    let image = [1, 2, 0, 1, 1, 3, 0, 0, 2, 4];
    let public = pools.public().intern(&file(&image), 1).unwrap();
    for pool in [pools.public(), pools.domain("a")] {
        let again = pool.intern(&file(&image), 100).unwrap();
        assert_eq!(again.layout(), &Layout::flat(10));
        assert!(Arc::ptr_eq(&again.segments()[0], &public.segments()[0]));
    }
}

/// Lays out a region from its hashes alone.
fn resolve(pool: &Pool, like: &Stored, budget: usize) -> std::io::Result<Arc<Stored>> {
    pool.fetch(like.contents().clone(), budget, |wanted, _| {
        Err(std::io::Error::other(format!("page {} is lacking", wanted[0].0)))
    })
}

#[test]
fn domains_share_the_public_pool_and_nothing_else() {
    let pools = Pools::default();
    let public = pools.public().intern(&file(&[1, 2]), 8).unwrap();
    let [a, b] = ["a", "b"].map(|name| pools.domain(name).intern(&file(&[1, 2, 3]), 8).unwrap());
    assert_eq!((a.bytes_in_common(&b), a.bytes_in_common(&public)), (2 * PAGE, 2 * PAGE));
    for outsider in [pools.domain("c"), pools.public()] {
        assert_eq!(resolve(&outsider, &a, 8).unwrap_err().to_string(), "page 2 is lacking");
    }
}

#[test]
fn a_segment_is_freed_with_its_last_user_and_copies_of_its_pages_are_still_found() {
    let pool = Pools::default().domain("a");
    let first = pool.intern(&file(&[1, 2, 3]), 8).unwrap();
    let sharer = pool.intern(&file(&[1, 2]), 8).unwrap();
    let copier = pool.intern(&file(&[9, 2, 8]), 1).unwrap();
    drop(first);
    assert_eq!(pool.held_bytes(), 6 * PAGE);
    drop(sharer);
    assert_eq!(pool.held_bytes(), 3 * PAGE);
    assert_eq!(pool.intern(&file(&[2]), 8).unwrap().bytes_in_common(&copier), PAGE);
}

#[test]
fn a_region_draws_on_a_bounded_number_of_segments() {
    let pool = Pools::default().public();
    let all = Vec::from_iter(1..=40);
    let _singles = Vec::from_iter(all.iter().map(|&fill| pool.intern(&file(&[fill]), 1).unwrap()));
    let stored = pool.intern(&file(&all), 100).unwrap();
    assert_eq!(stored.segments().len(), 16);
    assert_eq!(fills(&attach(&stored)), all);
}

#[test]
fn a_segment_cannot_be_changed_through_its_descriptor() {
    let segment = File::from(descriptors(&half_zero())[0].try_clone().unwrap());
    assert!(segment.write_at(&[0], 0).is_err());
    let seals = rustix::fs::fcntl_get_seals(&segment).unwrap();
    assert!(seals.contains(rustix::fs::SealFlags::WRITE | rustix::fs::SealFlags::SHRINK));
}

#[test]
fn a_partial_last_page_is_padded_and_an_oversized_file_is_refused() {
    let (pool, file) = (Pools::default().public(), file(&[1, 2]));
    file.set_len(PAGE + 1).unwrap();
    let stored = pool.intern(&file, 8).unwrap();
    assert_eq!((fills(&attach(&stored)), stored.nonzero_bytes()), (vec![1, 0], 2 * PAGE));
    file.set_len(u64::from(MAX_PAGES) * PAGE + 1).unwrap();
    assert!(matches!(pool.intern(&file, 8), Err(PoolError::TooLarge(_))));
}

#[test]
fn an_observed_working_set_is_exact_and_an_unobserved_one_covers_it() {
    let (stored, pagemap) = (half_zero(), Pagemap::open().unwrap());
    let touch = |region: &Region| {
        assert_eq!([5, 40, 70].map(|page| peek(region, page)), [6, 41, 71]);
        [41, 150].into_iter().for_each(|page| poke(region, page, 255));
        region.working_set(&pagemap).unwrap()
    };
    let region = attach(&stored);
    let _observer = region.observe().unwrap();
    let exact = touch(&region);
    assert_eq!(exact, WorkingSet { read: set([5, 40, 70]), written: set([41, 150]) });
    let coarse = touch(&attach(&stored));
    assert_eq!(coarse.written, exact.written);
    assert!(exact.read.difference(&coarse.read).is_empty());
}

#[test]
fn prepopulating_copies_the_pages_written_maps_those_read_and_changes_no_byte() {
    let (region, pagemap) = (attach(&half_zero()), Pagemap::open().unwrap());
    let hot = WorkingSet { read: set([5, 70]), written: set([41, 150]) };
    let _observer = region.observe().unwrap();
    region.prepopulate(&hot).unwrap();
    assert_eq!(region.working_set(&pagemap).unwrap(), hot);
    assert_eq!(region.verify().unwrap(), set([]));
}

#[test]
fn a_region_with_parts_copied_onto_huge_pages_reads_as_its_template() {
    // The second shares runs with the first, so its extents straddle the edges of huge pages.
    let pool = Pools::default().domain("a");
    let first = Vec::from_iter((0..2100u32).map(|page| (page % 200) as u8));
    let second = Vec::from_iter(
        (0..).zip(&first).map(|(page, &fill)| if page % 90 < 7 { 250 } else { fill }),
    );
    let _first = pool.intern(&file(&first), 1).unwrap();
    let stored = pool.intern(&file(&second), 64).unwrap();

    let hot = WorkingSet { read: (500..1100).collect(), written: (2048..2100).collect() };
    let (mut region, huge) = (Region::reserve(4000).unwrap(), HugePages::new(3).unwrap());
    let copied =
        region.attach_hot(stored.layout().clone(), descriptors(&stored), Some((&hot, huge)));
    assert_eq!(copied.unwrap(), (512..1536).collect());
    assert_eq!(region.private_pages(&Pagemap::open().unwrap()).unwrap(), (512..1536).collect());
    assert_eq!(fills(&region), second);
    poke(&region, 600, 251);
    assert_eq!(fills(&attach(&stored)), second);
}

/// Pages of every kind, over four huge pages and a bit.
fn motley(seed: u32) -> Vec<u8> {
    (0..2100)
        .map(|page| if (page + seed) % 700 < 150 { 0 } else { (page * seed % 200 + 1) as u8 })
        .collect()
}

fn attach_hot(region: &mut Region, stored: &Stored, hot: PageSet, huge: HugePages) -> PageSet {
    let hot = WorkingSet { read: hot, written: set([]) };
    region.attach_hot(stored.layout().clone(), descriptors(stored), Some((&hot, huge))).unwrap()
}

#[test]
fn a_region_that_is_used_again_shows_nothing_of_its_last_template_or_guest() {
    let pool = Pools::default().domain("a");
    let (mut region, mut huge) = (Region::reserve(2100).unwrap(), HugePages::new(1).unwrap());
    for seed in [3, 311, 577] {
        let stored = pool.intern(&file(&motley(seed)), 8).unwrap();
        let copied = attach_hot(&mut region, &stored, (seed..1600).collect(), huge);
        assert!(fills(&region) == motley(seed) && copied.len() >= 3 * 512);
        (0..2100).for_each(|page| poke(&region, page, 255));
        huge = region.reclaim(&copied).unwrap();
        region.detach().unwrap();
        assert_eq!(fills(&region), [0; 2100]);
    }
}

#[test]
fn packing_leaves_what_does_not_shrink_and_stops_once_the_region_is_wanted() {
    let region = attach(&Pools::default().public().intern(&file(&motley(1)), 8).unwrap());
    let mut noise = blake3::Hasher::new().finalize_xof();
    // SAFETY: the page is in the region, which only this thread uses.
    noise.fill(unsafe { std::slice::from_raw_parts_mut(region.as_ptr(), PAGE_SIZE) });
    [600, 1100].into_iter().for_each(|page| poke(&region, page, 255));
    let (pagemap, none, mut asked) = (Pagemap::open().unwrap(), set([]), 0..);
    let own =
        Own { private: &region.private_pages(&pagemap).unwrap(), copied: &none, spare: &none };
    let deltas = region.pack(own, || asked.next() == Some(2)).unwrap();
    assert_eq!(deltas.left, PageSet::from_iter([0..512, 1024..1536]));
    assert_eq!(region.private_pages(&pagemap).unwrap(), set([0, 1100]));
}

#[test]
fn a_page_that_was_cleared_stays_so_through_a_sleep_after_the_host_has_split_its_huge_page() {
    let stored = Pools::default().public().intern(&file(&[7; 512]), 8).unwrap();
    let mut region = Region::reserve(512).unwrap();
    let copied = attach_hot(&mut region, &stored, (0..100).collect(), HugePages::default());
    // SAFETY: the pages are in the region, which only this thread uses. The advice changes no byte.
    unsafe {
        region.as_ptr().add(5 * PAGE_SIZE).write_bytes(0, PAGE_SIZE);
        // Advice for a part of a huge page splits it, as the host does when memory is short.
        assert_eq!(libc::madvise(region.as_ptr().cast(), PAGE_SIZE, libc::MADV_COLD), 0);
    }
    let private = region.private_pages(&Pagemap::open().unwrap()).unwrap();
    let own = Own { private: &private, copied: &copied, spare: &set([]) };
    region.unpack(&region.pack(own, || false).unwrap()).unwrap();
    assert_eq!([4, 5].map(|page| peek(&region, page)), [7, 0]);
}

#[test]
fn a_split_image_reads_as_its_file_and_pools_only_the_huge_pages_that_are_used() {
    let pool = Pools::default().domain("a");
    let split = Split::new(file(&motley(7)).into(), &set([600, 1600, 2099]), &pool).unwrap();
    assert_eq!(*split.hot(), PageSet::from_iter([512..1024, 1536..2048]));
    assert!(
        pool.held_bytes() <= 1536 * PAGE
            && split.suits(&set([1023, 1536]))
            && !split.suits(&set([0]))
    );
    let segments = split.segments().into_iter().map(|it| it.try_clone_to_owned().unwrap());
    let mut region = Region::reserve(2100).unwrap();
    region.attach(split.layout().clone(), segments.collect()).unwrap();
    assert_eq!(fills(&region), motley(7));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 6,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_packed_region_holds_nothing_and_unpacks_to_all_that_was_needed(
        writes in prop::collection::vec((0..2100u32, any::<u8>(), prop::bool::weighted(0.2)), 1..80),
        hot in 0..1500u32,
    ) {
        let (template, pagemap) = (motley(5), Pagemap::open().unwrap());
        let stored = Pools::default().public().intern(&file(&template), 8).unwrap();
        let (mut region, mut expected) = (Region::reserve(2100).unwrap(), template.clone());
        let copied = attach_hot(&mut region, &stored, (hot..hot + 100).collect(), HugePages::default());
        for &(page, value, _) in &writes {
            poke(&region, page, value);
            expected[page as usize] = value;
        }
        let private = region.private_pages(&pagemap).unwrap();
        let changed = (0..2100).filter(|&page| expected[page as usize] != template[page as usize]);
        prop_assert_eq!(region.changed(&private).unwrap(), changed.collect());

        let spare = PageSet::from_iter(writes.iter().filter(|it| it.2).map(|it| it.0));
        spare.pages().for_each(|page| expected[page as usize] = template[page as usize]);
        let deltas = region.pack(Own { private: &private, copied: &copied, spare: &spare }, || false).unwrap();
        prop_assert_eq!(region.private_pages(&pagemap).unwrap(), set([]));
        region.unpack(&deltas).unwrap();
        prop_assert_eq!(fills(&region), expected);
    }
}

#[test]
fn pages_outside_a_region_are_refused() {
    let (region, outside) = (attach(&half_zero()), set([200]));
    assert!(region.rewind(&outside).is_err() && region.discard(&outside).is_err());
    let hot = WorkingSet { read: outside, ..WorkingSet::default() };
    assert!(region.prepopulate(&hot).is_err());
}

/// Runs of consecutive fills and of zeros, so that regions overlap in part.
fn region_fills() -> impl Strategy<Value = Vec<u8>> {
    let run = (0..12u8, 1..6u8).prop_map(|(first, len)| {
        Vec::from_iter((0..len).map(|step| if first < 3 { 0 } else { first + step }))
    });
    prop::collection::vec(run, 1..10).prop_map(|runs| runs.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn regions_read_back_within_budget_and_every_byte_is_accounted_for(
        regions in prop::collection::vec((region_fills(), 1..12usize), 1..4),
    ) {
        let pool = Pools::default().domain("a");
        let mut held: Vec<Arc<Stored>> = Vec::new();
        for (expected, budget) in regions {
            let interned = pool.intern(&file(&expected), budget).unwrap();
            let resolved = resolve(&pool, &interned, budget + 1).unwrap();
            for (stored, budget) in [(interned, budget), (resolved, budget + 1)] {
                prop_assert!(stored.layout().extents.len() <= budget);
                prop_assert_eq!(&fills(&attach(&stored)), &expected);
                let Sharing { shared, unique, zero, cache } = stored.sharing();
                prop_assert_eq!(shared + unique + zero + cache, expected.len() as u64 * PAGE);
                if !held.iter().any(|known| Arc::ptr_eq(known, &stored)) {
                    held.push(stored);
                }
            }
        }
        let added = held.iter().map(|stored| stored.sharing().unique + stored.sharing().cache);
        prop_assert_eq!(pool.held_bytes(), added.sum::<u64>());
    }

    #[test]
    fn rewinding_or_discarding_private_pages_undoes_any_writes(
        expected in region_fills(),
        writes in prop::collection::vec(0..64u32, 1..12),
        discard: bool,
    ) {
        let stored = Pools::default().public().intern(&file(&expected), 4).unwrap();
        let (region, sibling) = (attach(&stored), attach(&stored));
        let written: PageSet = writes.iter().map(|page| page % region.pages()).collect();
        written.pages().for_each(|page| poke(&region, page, 255));
        prop_assert_eq!(&region.verify().unwrap(), &written);
        prop_assert_eq!(&fills(&sibling), &expected);

        let private = region.private_pages(&Pagemap::open().unwrap()).unwrap();
        if discard {
            region.discard(&private).unwrap();
        } else {
            prop_assert_eq!(region.rewind(&private).unwrap(), written);
        }
        prop_assert_eq!(region.verify().unwrap(), set([]));
        prop_assert_eq!(fills(&region), expected);
    }

    #[test]
    fn a_layout_attaches_only_if_every_page_of_it_can_be_read(
        pages in 1..14u32,
        extents in prop::collection::vec(
            prop::array::uniform4(prop_oneof![8 => 0..2u32, 6 => 2..9u32, 1 => Just(u32::MAX)]),
            0..3,
        ),
    ) {
        let extents = Vec::from_iter(extents.into_iter().map(|[page, pages, segment, offset]| {
            Extent { page, pages, segment, offset }
        }));
        let end = |start: u32, extent: &Extent| u64::from(start) + u64::from(extent.pages);
        let sound = pages <= 12
            && extents.windows(2).all(|pair| end(pair[0].page, &pair[0]) <= pair[1].page.into())
            && extents.iter().all(|extent| {
                extent.pages > 0 && extent.segment == 0
                    && end(extent.page, extent) <= pages.into() && end(extent.offset, extent) <= 6
            });
        let mut region = Region::reserve(12).unwrap();
        let attached = region.attach(Layout { pages, extents }, [file(&[1; 6]).into()].into());
        prop_assert_eq!(attached.is_ok(), sound);
        prop_assert_eq!(region.verify().unwrap(), set([]));
    }
}
