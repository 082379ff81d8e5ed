//! Sets of page numbers.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::HUGE_PAGES;

/// A set of page numbers, held as ordered runs. Collect one from pages or from ranges of them,
/// in any order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Range<u32>>")]
pub struct PageSet(Vec<Range<u32>>);

/// The pages of one region that an invocation touched. It holds page numbers, never their data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// Pages that were only read.
    pub read: PageSet,
    /// Pages that were written.
    pub written: PageSet,
}

impl WorkingSet {
    /// The pages that were touched in either way.
    pub fn pages(&self) -> PageSet {
        self.read.union(&self.written)
    }

    /// How many those are.
    pub fn len(&self) -> usize {
        self.pages().len()
    }

    /// Whether nothing was touched.
    pub fn is_empty(&self) -> bool {
        self.read.is_empty() && self.written.is_empty()
    }

    /// The part that is not in `pages`.
    pub fn without(&self, pages: &PageSet) -> Self {
        Self { read: self.read.difference(pages), written: self.written.difference(pages) }
    }
}

impl PageSet {
    /// The runs, in order. None is empty, and no two touch.
    pub fn runs(&self) -> &[Range<u32>] {
        &self.0
    }

    /// Every page, in order.
    pub fn pages(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().cloned().flatten()
    }

    /// The number of pages.
    pub fn len(&self) -> usize {
        self.0.iter().map(ExactSizeIterator::len).sum()
    }

    /// Whether there are no pages.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any page lies in `range`.
    pub fn overlaps(&self, range: Range<u32>) -> bool {
        let first = self.0.partition_point(|run| run.end <= range.start);
        !range.is_empty() && self.0.get(first).is_some_and(|run| run.start < range.end)
    }

    /// The pages in either set.
    pub fn union(&self, other: &Self) -> Self {
        self.0.iter().chain(&other.0).cloned().collect()
    }

    /// The pages that are in this set and not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        for run in &self.0 {
            let mut start = run.start;
            let first = other.0.partition_point(|cut| cut.end <= start);
            for cut in other.0[first..].iter().take_while(|cut| cut.start < run.end) {
                rest.push(start..cut.start);
                start = cut.end;
            }
            rest.push(start..run.end);
        }
        rest
    }

    /// The pages in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        self.difference(&self.difference(other))
    }

    /// All the pages of each huge page that has any of these.
    pub fn huge_pages(&self) -> Self {
        let end =
            |run: &Range<u32>| run.end.checked_next_multiple_of(HUGE_PAGES).unwrap_or(u32::MAX);
        self.0.iter().map(|run| run.start - run.start % HUGE_PAGES..end(run)).collect()
    }

    /// Those of these that fill huge pages.
    pub fn whole_huge_pages(&self) -> Self {
        let start =
            |run: &Range<u32>| run.start.checked_next_multiple_of(HUGE_PAGES).unwrap_or(u32::MAX);
        self.0.iter().map(|run| start(run)..run.end - run.end % HUGE_PAGES).collect()
    }

    /// The page after the last.
    pub(crate) fn end(&self) -> u32 {
        self.0.last().map_or(0, |run| run.end)
    }

    /// Adds a run that starts no earlier than any before it.
    pub(crate) fn push(&mut self, run: Range<u32>) {
        match self.0.last_mut() {
            _ if run.is_empty() => {}
            Some(last) if run.start <= last.end => last.end = last.end.max(run.end),
            _ => self.0.push(run),
        }
    }
}

impl From<Range<u32>> for PageSet {
    fn from(run: Range<u32>) -> Self {
        vec![run].into()
    }
}

impl From<Vec<Range<u32>>> for PageSet {
    fn from(mut runs: Vec<Range<u32>>) -> Self {
        runs.sort_by_key(|run| run.start);
        let mut set = Self(Vec::with_capacity(runs.len()));
        runs.into_iter().for_each(|run| set.push(run));
        set
    }
}

impl FromIterator<Range<u32>> for PageSet {
    fn from_iter<I: IntoIterator<Item = Range<u32>>>(runs: I) -> Self {
        Vec::from_iter(runs).into()
    }
}

impl FromIterator<u32> for PageSet {
    fn from_iter<I: IntoIterator<Item = u32>>(pages: I) -> Self {
        pages.into_iter().map(|page| page..page.saturating_add(1)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn runs() -> impl Strategy<Value = Vec<Range<u32>>> {
        prop::collection::vec((0..60u32, 0..6u32).prop_map(|(at, len)| at..at + len), 0..12)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn runs_behave_as_a_set_of_numbers(a in runs(), b in runs(), at in 0..70u32, len in 0..5u32) {
            let model = |runs: &[Range<u32>]| BTreeSet::from_iter(runs.iter().cloned().flatten());
            let (x, y) = (model(&a), model(&b));
            let (a, b) = (PageSet::from_iter(a), PageSet::from_iter(b));
            prop_assert!(a.pages().eq(x.iter().copied()));
            prop_assert_eq!(a.len(), x.len());
            prop_assert_eq!(a.union(&b), x.union(&y).copied().collect());
            prop_assert_eq!(a.difference(&b), x.difference(&y).copied().collect());
            prop_assert_eq!(a.intersection(&b), x.intersection(&y).copied().collect());
            prop_assert_eq!(a.overlaps(at..at + len), x.range(at..at + len).next().is_some());
        }
    }
}
