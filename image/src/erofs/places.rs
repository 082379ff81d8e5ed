//! Where each file's data lies. Some must meet the edge of a huge page, so that the guest can map
//! them with huge pages, and the rest fill the room between those.

use super::format::BLOCK_SIZE;

pub const HUGE_PAGE: u64 = 2 << 20;
const BLOCK: u64 = BLOCK_SIZE as u64;

/// The offset of each of `files`, from `start` on. A file is its size, and the offset in it at which
/// a huge page is to begin, if there is one. Files of each kind stay in their order.
pub fn places(files: &[(u64, Option<u64>)], start: u64) -> Vec<u64> {
    let (mut places, mut end) = (vec![0; files.len()], start.next_multiple_of(BLOCK));
    let of_kind = |anchored| (0..files.len()).filter(move |&at| files[at].1.is_some() == anchored);
    let blocks = |index: usize| files[index].0.next_multiple_of(BLOCK);
    let mut free = of_kind(false).peekable();
    for anchored in of_kind(true).map(Some).chain([None]) {
        let anchor = anchored.and_then(|index| files[index].1).map(|anchor| anchor % HUGE_PAGE);
        let limit = anchor.map_or(u64::MAX, |it| (end + it).next_multiple_of(HUGE_PAGE) - it);
        while let Some(index) = free.next_if(|&index| end + blocks(index) <= limit) {
            (places[index], end) = (end, end + blocks(index));
        }
        if let Some(index) = anchored {
            (places[index], end) = (limit, limit + blocks(index));
        }
    }
    places
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn small_files_fill_the_room_before_a_library() {
        let files = [(1 << 20, Some(HUGE_PAGE / 4)), (1 << 20, None), (1 << 20, None)];
        assert_eq!(places(&files, 1), [3 << 19, BLOCK, 5 << 19]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn anchors_are_met_and_no_files_overlap(
            files in prop::collection::vec(
                (1..3 * HUGE_PAGE, prop::option::of((0..999_u64).prop_map(|it| it * BLOCK))),
                0..12,
            ),
        ) {
            let mut placed = Vec::from_iter(places(&files, 5000).into_iter().zip(files));
            placed.sort();
            let mut end = 5000;
            for (place, (size, anchor)) in placed {
                prop_assert!(place >= end && place % BLOCK == 0);
                prop_assert!(anchor.is_none_or(|anchor| (place + anchor) % HUGE_PAGE == 0));
                end = place + size;
            }
        }
    }
}
