//! What a function has written: its first record, which may be a file's header, and its newest.

use std::collections::VecDeque;

const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Output {
    first: Vec<u8>,
    newest: VecDeque<u8>,
    /// Those of the newest records. Small ones count together, so that this stays short.
    lengths: VecDeque<usize>,
}

impl Output {
    /// A new process's first record takes the place of all that the last one wrote.
    pub fn add(&mut self, record: &[u8], is_first: bool) {
        if is_first {
            return *self = Self { first: record.into(), ..Self::default() };
        }
        while self.newest.len() + record.len() > MAX_BYTES
            && let Some(oldest) = self.lengths.pop_front()
        {
            self.newest.drain(..oldest);
        }
        self.newest.extend(record);
        match self.lengths.back_mut() {
            Some(last) if *last < 1024 => *last += record.len(),
            _ => self.lengths.push_back(record.len()),
        }
    }

    pub fn whole(&self) -> Vec<u8> {
        let (front, back) = self.newest.as_slices();
        [&self.first, front, back].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_record_stays_and_the_oldest_others_go_whole() {
        let mut output = Output::default();
        output.add(b"stale", true);
        output.add(b"head", true);
        (0..100).for_each(|number| output.add(&[number; 60_000], false));
        let newest = (31..100).flat_map(|number| [number; 60_000]);
        assert!(output.whole().into_iter().eq(b"head".iter().copied().chain(newest)));
    }
}
