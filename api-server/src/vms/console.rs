//! What a VM has printed, and what is on its way to be typed.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::pending;

use bytes::Bytes;
use futures_util::{Stream, stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, watch};

use crate::error::{ApiError, Kind};

/// How much output is kept.
const HISTORY: usize = 256 * 1024;

/// The most input in one request.
pub const MAX_INPUT: usize = 64 * 1024;

/// How many requests' input may wait for the guest.
const INPUT_QUEUE: usize = 16;

/// The end of the output. A position counts from the VM's first byte.
#[derive(Default)]
struct History {
    bytes: VecDeque<u8>,
    start: u64,
}

impl History {
    fn push(&mut self, output: &[u8]) {
        let excess = (self.bytes.len() + output.len()).saturating_sub(HISTORY);
        let forgotten = self.bytes.drain(..excess.min(self.bytes.len())).len();
        self.bytes.extend(&output[excess - forgotten..]);
        self.start += excess as u64;
    }

    /// What is kept from `position` on, and where that starts.
    fn since(&self, position: u64) -> (u64, Vec<u8>) {
        let skipped = position.saturating_sub(self.start).min(self.bytes.len() as u64);
        (self.start + skipped, self.bytes.range(skipped as usize..).copied().collect())
    }
}

/// The callers' side.
pub struct Console {
    history: watch::Receiver<History>,
    input: mpsc::Sender<Bytes>,
}

/// The VM's side of the output. Followers end once every one is dropped.
#[derive(Clone)]
pub struct Screen(watch::Sender<History>);

/// The VM's side of the input.
pub struct Keyboard(mpsc::Receiver<Bytes>);

impl Console {
    pub(super) fn new() -> (Self, Screen, Keyboard) {
        let ((screen, history), (input, keys)) =
            (watch::channel(History::default()), mpsc::channel(INPUT_QUEUE));
        (Self { history, input }, Screen(screen), Keyboard(keys))
    }

    /// What is kept from `position` on, and where that starts.
    pub fn read(&self, position: u64) -> (u64, Vec<u8>) {
        self.history.borrow().since(position)
    }

    /// The output from `position` to the VM's end. A guest never waits for a follower, so one that
    /// falls behind by more than the history misses the bytes between.
    pub fn follow(&self, position: u64) -> impl Stream<Item = Result<Bytes, Infallible>> + use<> {
        stream::unfold((self.history.clone(), position), |(mut history, position)| async move {
            loop {
                let (start, bytes) = history.borrow_and_update().since(position);
                if !bytes.is_empty() {
                    let next = start + bytes.len() as u64;
                    return Some((Ok(bytes.into()), (history, next)));
                }
                history.changed().await.ok()?;
            }
        })
    }

    /// Queues all of `input`, or none.
    pub fn write(&self, input: Bytes) -> Result<(), ApiError> {
        self.input.try_send(input).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => {
                Kind::TooManyRequests.because("The VM has yet to read its earlier input")
            }
            mpsc::error::TrySendError::Closed(_) => super::vm::has_ended(),
        })
    }
}

impl Screen {
    pub fn print(&self, output: &[u8]) {
        self.0.send_modify(|history| history.push(output));
    }

    /// Prints what `source` gives, to its end.
    pub async fn show(&self, mut source: impl AsyncRead + Unpin) {
        let mut buffer = [0; 4096];
        while let Ok(len @ 1..) = source.read(&mut buffer).await {
            self.print(&buffer[..len]);
        }
    }
}

impl Keyboard {
    /// Passes input to `sink` for as long as it is polled.
    pub async fn type_into(mut self, mut sink: impl AsyncWrite + Unpin) -> Infallible {
        while let Some(input) = self.0.recv().await
            && sink.write_all(&input).await.is_ok()
        {}
        pending().await
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn the_history_is_the_end_of_the_output_and_knows_where_that_is(
            writes in prop::collection::vec(0..HISTORY * 3 / 2, 0..5),
            position in 0..4 * HISTORY,
        ) {
            let all = Vec::from_iter((0..writes.iter().sum()).map(|at: usize| (at % 251) as u8));
            let (mut history, mut rest) = (History::default(), &all[..]);
            writes.iter().for_each(|&len| history.push(rest.split_off(..len).unwrap()));
            let start = position.clamp(all.len().saturating_sub(HISTORY), all.len());
            prop_assert!(history.since(position as u64) == (start as u64, all[start..].to_vec()));
        }
    }
}
