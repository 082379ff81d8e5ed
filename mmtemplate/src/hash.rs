//! Naming pages by their content.

use blake3::platform::Platform;
use blake3::{BLOCK_LEN, CHUNK_LEN, IncrementCounter, OUT_LEN};

use crate::{PAGE_SIZE, Page, ZERO_PAGE};

/// The name of a page: its BLAKE3 hash, or [`ZERO`].
pub type Hash = blake3::Hash;

/// Stands for a zero page, which is never hashed or held.
pub const ZERO: Hash = Hash::from_bytes([0; OUT_LEN]);

/// The most inputs that any processor hashes side by side.
const LANES: usize = 16;

/// BLAKE3's key for plain hashing, and its flags.
const IV: [u32; 8] = [
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
];
const CHUNK_START: u8 = 1;
const CHUNK_END: u8 = 2;
const PARENT: u8 = 4;
const ROOT: u8 = 8;

/// The name of each page.
///
/// A page is only four chunks, so by itself it leaves most of a vector unit idle. Here each lane
/// takes a page of its own, which gives the same hashes about three times as fast.
pub fn hash_pages(pages: &[Page]) -> Vec<Hash> {
    let mut hashes = vec![ZERO; pages.len()];
    let nonzero = Vec::from_iter((0..pages.len()).filter(|&index| pages[index] != ZERO_PAGE));
    for group in nonzero.chunks(LANES) {
        let chunks: [_; PAGE_SIZE / CHUNK_LEN] = std::array::from_fn(|chunk| {
            let lanes = group.iter().map(|&at| &pages[at].as_chunks::<CHUNK_LEN>().0[chunk]);
            compress(&Vec::from_iter(lanes), chunk as u64, [0, CHUNK_START, CHUNK_END])
        });
        let halves = [join(&chunks[0], &chunks[1], PARENT), join(&chunks[2], &chunks[3], PARENT)];
        for (&index, root) in group.iter().zip(join(&halves[0], &halves[1], PARENT | ROOT)) {
            hashes[index] = Hash::from_bytes(root);
        }
    }
    hashes
}

type Lanes = [[u8; OUT_LEN]; LANES];

fn join(left: &Lanes, right: &Lanes, flags: u8) -> Lanes {
    let pairs: [_; LANES] = std::array::from_fn(|lane| [left[lane], right[lane]]);
    let blocks = pairs.as_flattened().as_flattened().as_chunks::<BLOCK_LEN>().0;
    compress(&Vec::from_iter(blocks), 0, [flags, 0, 0])
}

fn compress<const N: usize>(
    inputs: &[&[u8; N]],
    counter: u64,
    [all, first, last]: [u8; 3],
) -> Lanes {
    let mut lanes = Lanes::default();
    let (same, out) = (IncrementCounter::No, lanes.as_flattened_mut());
    Platform::detect().hash_many(inputs, &IV, counter, same, all, first, last, out);
    lanes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_pages_get_their_plain_hashes_and_zeros_none() {
        let mut pages = vec![ZERO_PAGE; 45];
        blake3::Hasher::new().finalize_xof().fill(pages.as_flattened_mut());
        pages.iter_mut().step_by(7).for_each(|page| *page = ZERO_PAGE);
        let plain = |page: &Page| if *page == ZERO_PAGE { ZERO } else { blake3::hash(page) };
        for count in 0..=pages.len() {
            let pages = &pages[..count];
            assert_eq!(hash_pages(pages), Vec::from_iter(pages.iter().map(plain)));
        }
    }
}
