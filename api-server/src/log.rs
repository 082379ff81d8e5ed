//! The end of what a function printed.

use crate::journal::Pen;

/// Keeps the last [`Log::LIMIT`] bytes written to it, however many there are.
#[derive(Default)]
pub struct Log {
    /// Up to twice the limit, so that old bytes are moved out seldom.
    bytes: Vec<u8>,
    /// It is given them all.
    pen: Option<Pen>,
}

impl Log {
    /// The size of Lambda's log tail, in bytes.
    pub const LIMIT: usize = 4096;

    /// One that also writes to a function's journal.
    pub(crate) fn kept_by(pen: Pen) -> Self {
        Self { bytes: Vec::new(), pen: Some(pen) }
    }

    /// An empty one that writes to the same journal.
    pub(crate) fn sequel(&self) -> Self {
        Self { bytes: Vec::new(), pen: self.pen.as_ref().map(Pen::another) }
    }

    /// Appends `output`, which need not be whole lines, or UTF-8.
    pub fn push(&mut self, output: &[u8]) {
        self.pen.iter_mut().for_each(|pen| pen.write(output));
        self.quote(output);
    }

    /// The same for output that the journal has already.
    pub(crate) fn quote(&mut self, output: &[u8]) {
        let output = last(output, Self::LIMIT);
        if self.bytes.len() + output.len() > 2 * Self::LIMIT {
            self.bytes.drain(..self.bytes.len() - Self::LIMIT);
        }
        self.bytes.extend_from_slice(output);
    }

    /// Appends `line` as a line of its own.
    pub(crate) fn push_line(&mut self, line: &str) {
        self.pen.iter_mut().for_each(|pen| pen.line(line));
        if self.bytes.last().is_some_and(|&byte| byte != b'\n') {
            self.quote(b"\n");
        }
        self.quote(line.as_bytes());
        self.quote(b"\n");
    }

    /// What has been kept.
    pub fn tail(&self) -> &[u8] {
        last(&self.bytes, Self::LIMIT)
    }
}

fn last(bytes: &[u8], count: usize) -> &[u8] {
    &bytes[bytes.len().saturating_sub(count)..]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_line_never_joins_unfinished_output() {
        let mut log = Log::default();
        log.push(b"half");
        log.push_line("END");
        log.push_line("REPORT");
        assert_eq!(log.tail(), b"half\nEND\nREPORT\n");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_tail_is_the_end_of_all_output_in_bounded_memory(
            writes in prop::collection::vec((any::<u8>(), 0..3 * Log::LIMIT), 0..12),
        ) {
            let (mut log, mut all) = (Log::default(), Vec::new());
            for (first, len) in writes {
                let output: Vec<u8> = (0..len).map(|at| first.wrapping_add(at as u8)).collect();
                log.push(&output);
                all.extend(output);
                prop_assert_eq!(log.tail(), last(&all, Log::LIMIT));
                prop_assert!(log.bytes.len() <= 2 * Log::LIMIT);
            }
        }
    }
}
