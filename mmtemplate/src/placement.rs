//! Where the pieces of a region lie in its new segment.
//!
//! A VMM can map 2 MiB with one huge page only if they lie in the segment as they do in the region.
//! So a piece that covers a huge page starts after a gap, and the other pieces fill the gaps.

use std::ops::Range;

use crate::HUGE_PAGES;

/// The page of the segment at which each of `pieces` starts, and the size of the segment.
pub fn place(pieces: &[Range<u32>]) -> (Vec<u32>, u32) {
    let is_large =
        |piece: &Range<u32>| piece.start.next_multiple_of(HUGE_PAGES) + HUGE_PAGES <= piece.end;
    let (mut offsets, mut gaps, mut end) = (vec![0; pieces.len()], Vec::new(), 0u32);
    for (piece, offset) in pieces.iter().zip(&mut offsets).filter(|(it, _)| is_large(it)) {
        *offset = end + piece.start.wrapping_sub(end) % HUGE_PAGES;
        gaps.push(end..*offset);
        end = *offset + piece.len() as u32;
    }
    gaps.push(end..u32::MAX);
    for (piece, offset) in pieces.iter().zip(&mut offsets).filter(|(it, _)| !is_large(it)) {
        if let Some(gap) = gaps.iter_mut().find(|gap| gap.len() >= piece.len()) {
            (*offset, gap.start) = (gap.start, gap.start + piece.len() as u32);
            end = end.max(gap.start);
        }
    }
    (offsets, end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_piece_keeps_its_place_in_a_huge_page_and_small_ones_fill_the_gaps() {
        let pieces = [10..90, 100..150, 612..1700, 1800..2400, 3000..3010, 4096..4608];
        assert_eq!(place(&pieces), (vec![0, 1188, 100, 2048, 80, 1536], 2648));
    }
}
