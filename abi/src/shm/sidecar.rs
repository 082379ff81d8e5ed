//! The library sidecar: a chain of handlers in the guest's kernel, which sees each message that a
//! function sends to another, or receives from one.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

/// Which way a message goes. It is also an index into [`Counts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    /// From the function.
    Send,
    /// To it.
    Receive,
}

/// One link of the chain. A message that it holds up is not seen by those after it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Handler {
    /// Refuses the peers that are not listed. With no list, it refuses none.
    Allow {
        /// Those that have connected to the function.
        callers: Option<Vec<String>>,
        /// Those to which it has connected.
        callees: Option<Vec<String>>,
    },
    /// Makes messages wait their turn.
    RateLimit {
        /// Which.
        on: Direction,
        /// How many may pass in a second.
        per_second: u32,
        /// How many may pass at once, after a lull.
        burst: u32,
    },
    /// Keeps [`Counts`].
    Metrics,
    /// Writes a line to the function's log for one message in this many.
    Log(u32),
}

/// What has reached [`Handler::Metrics`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// The messages that passed.
    pub messages: [u64; 2],
    /// Their bytes.
    pub bytes: [u64; 2],
    /// Those that a later handler refused.
    pub denied: u64,
    /// Those that a later handler made wait.
    pub delayed: u64,
}
