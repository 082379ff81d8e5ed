//! How a template's working set follows its invocations, after the first has taught it.
//!
//! Some clones report what they read and wrote. A page that two of the last few needed is added,
//! so one odd request changes nothing. A huge page in which none of them wrote is dropped.

use std::collections::VecDeque;

use quickmatch_mmtemplate::{PageSet, WorkingSet};

/// How many samples are kept.
const REMEMBERED: usize = 8;

/// After those, one start in so many gives another.
const EVERY: usize = 32;

#[derive(Default)]
pub struct Lessons {
    starts: usize,
    samples: VecDeque<WorkingSet>,
}

impl Lessons {
    /// Counts a start, and says whether it should give a sample.
    pub fn wants_sample(&mut self) -> bool {
        self.starts += 1;
        self.starts <= REMEMBERED || self.starts.is_multiple_of(EVERY)
    }

    /// Takes a sample, and gives what the `known` working set should become.
    pub fn revise(&mut self, known: &WorkingSet, sample: WorkingSet) -> WorkingSet {
        if self.samples.len() == REMEMBERED {
            self.samples.pop_front();
        }
        self.samples.push_back(sample);
        let [_, read_twice] = votes(self.samples.iter().map(|it| &it.read));
        let [written_once, written_twice] = votes(self.samples.iter().map(|it| &it.written));
        let kept = match self.samples.len() {
            REMEMBERED => known.written.intersection(&written_once.huge_pages()),
            _ => known.written.clone(),
        };
        let written = kept.union(&written_twice);
        WorkingSet { read: known.read.union(&read_twice).difference(&written), written }
    }
}

/// The pages that are in any of `sets`, and those that are in two.
fn votes<'a>(sets: impl Iterator<Item = &'a PageSet>) -> [PageSet; 2] {
    sets.fold(Default::default(), |[once, twice], set| {
        [once.union(set), twice.union(&once.intersection(set))]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(read: &[u32], written: &[u32]) -> WorkingSet {
        WorkingSet {
            read: read.iter().copied().collect(),
            written: written.iter().copied().collect(),
        }
    }

    #[test]
    fn a_page_is_added_once_two_clones_have_needed_it() {
        let (mut lessons, known) = (Lessons::default(), set(&[1, 2], &[3]));
        assert_eq!(lessons.revise(&known, set(&[7, 8], &[2, 9, 10])), known);
        assert_eq!(lessons.revise(&known, set(&[7], &[2, 9, 11])), set(&[1, 7], &[2, 3, 9]));
    }

    #[test]
    fn a_huge_page_is_dropped_once_none_of_the_last_eight_has_written_to_it() {
        let (mut lessons, known) = (Lessons::default(), set(&[], &[3, 4, 600]));
        let revised = Vec::from_iter((0..8).map(|_| lessons.revise(&known, set(&[], &[3]))));
        assert_eq!(revised[6..], [known, set(&[], &[3, 4])]);
    }

    #[test]
    fn the_first_eight_starts_are_sampled_and_then_one_in_32() {
        let mut lessons = Lessons::default();
        assert!((1..=70).filter(|_| lessons.wants_sample()).eq((1..=8).chain([32, 64])));
    }
}
