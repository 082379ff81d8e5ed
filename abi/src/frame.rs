//! The messages on a guest's channel.
//!
//! A frame is a little-endian `u32` length, then that many bytes of `postcard`. The guest ships
//! inside the host's binary, so the two ends match unless it comes from a stored template. A function's
//! is made again for a new kernel, and a VM's records its [`VERSION`].
//!
//! ```text
//! host                         guest
//!  Boot      ──────────────▶   runs the program until it asks for work
//!            ◀──────────────   Output* Ready                 the template is taken here
//!  Invoke    ──────────────▶
//!            ◀──────────────   Output* Reply Output* Ready
//! ```
//!
//! If the caller takes a stream, `Begin Chunk*` carry the result, and `Reply` says how it ended.
//!
//! From `Ready` until the next `Invoke` or [offer](shm) the guest runs no thread. `Exit` may come at any time,
//! and is the last frame. Either side may send a [`Flow`] at any time after `Boot`.
//!
//! A program that is not a function can be stopped at any moment, to be paused or saved:
//!
//! ```text
//!  Hold      ──────────────▶   and the host sends no more
//!            ◀──────────────   Ready                         no frame is on its way, in either direction
//!  Flow* Release ──────────▶   to this guest, or to a clone of it
//! ```

#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod samples;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;
use core::fmt;

use serde::{Deserialize, Serialize};

use crate::flow::{Flow, FlowId};
use crate::shm;

/// A saved VM holds its kernel, so this is raised whenever a guest of the last version would no
/// longer be understood: by a change to a frame, to [flows](crate::flow) or to [rings](crate::rings).
pub const VERSION: u32 = 1;

/// The largest event or result, in bytes. It is Lambda's limit.
pub const MAX_PAYLOAD: usize = 6_291_556;

/// The largest frame after its length prefix: a payload, and room for what describes it.
pub const MAX_FRAME: usize = MAX_PAYLOAD + 64 * 1024;

/// Where the guest serves Lambda's Runtime API, as `AWS_LAMBDA_RUNTIME_API` must give it.
pub const RUNTIME_API: &str = "127.0.0.1:9001";

const PREFIX: usize = size_of::<u32>();

/// What a clone must not inherit from its template. The guest applies it before any thread runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refresh {
    /// The new key of the guest's random generator.
    pub entropy: [u8; 32],
    /// The time, in nanoseconds since the Unix epoch.
    pub unix_ns: u64,
    /// The rate of the host's time-stamp counter.
    pub tsc_khz: u32,
}

/// A folder of an EROFS image, and where a guest sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount<'a> {
    /// The image, by the order of the pmem devices.
    pub image: u8,
    /// A name in the image's root, or nothing for the root itself.
    pub folder: &'a str,
    /// An absolute path.
    pub at: &'a str,
}

impl Mount<'_> {
    /// All of the first image, as the root.
    pub const ROOT: Self = Self { image: 0, folder: "", at: "/" };
}

/// How far the kernel is kept from the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gates {
    /// Not at all.
    Off,
    /// From its accidents, by protection keys where the host enforces them.
    #[default]
    On,
    /// From its malice too. Without such keys, the guest ends.
    Strict,
}

/// The program that a new guest is to run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot<'a> {
    /// Entropy and time.
    pub refresh: Refresh,
    /// The first is `/`. The others, and `/tmp`, `/dev` and `/proc`, need no directory in it.
    #[serde(borrow)]
    pub mounts: Vec<Mount<'a>>,
    /// The program's path, or a name to find in its `PATH`, then its arguments.
    pub argv: Vec<&'a str>,
    /// `NAME=value` pairs.
    pub env: Vec<&'a str>,
    /// The working directory.
    pub cwd: &'a str,
    /// What the program may use, `/tmp` included. The VM has [`crate::ram_mib`] of it.
    pub memory_mib: u32,
    /// Whether it is a function, which is served the Runtime API and has no input. Any other
    /// program reads [`crate::flow::STDIN`], and simply runs until `Exit`.
    pub is_function: bool,
    /// For a function that never asks for work: it is ready once it listens here, and waits.
    pub service_port: Option<u16>,
    /// What guards the kernel.
    pub gates: Gates,
    /// Whether to print each system call as [`Stream::Kernel`] output.
    pub trace: bool,
}

/// One invocation. Text fields become HTTP headers: the guest omits those that are empty, and
/// turns control characters into spaces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invoke<'a> {
    /// Entropy and time.
    pub refresh: Refresh,
    /// The request's id.
    pub request_id: &'a str,
    /// When the host will end the invocation, in milliseconds since the Unix epoch.
    pub deadline_ms: u64,
    /// The ARN by which the function was called.
    pub function_arn: &'a str,
    /// The X-Ray trace header.
    pub trace_id: &'a str,
    /// The caller's context, as JSON.
    pub client_context: &'a str,
    /// The instance will be rewound, so the guest stops at `Reply` and sends no `Ready`.
    pub last: bool,
    /// The result is to be passed on as it is written.
    pub streams: bool,
    /// The event.
    #[serde(with = "serde_bytes")]
    pub payload: &'a [u8],
}

/// A frame from the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToGuest<'a> {
    /// The first frame, sent once.
    #[serde(borrow)]
    Boot(Boot<'a>),
    /// Sent only after `Ready`, or to a VM that was restored to that point.
    Invoke(Invoke<'a>),
    /// News of a connection.
    Flow(FlowId, Flow<'a>),
    /// Stops every thread of a program that is not a function. Answered by `Ready`.
    Hold,
    /// Lets the threads go on.
    Release(Refresh),
    /// News of shared memory.
    Shm(shm::News<'a>),
}

/// A frame from the guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToHost<'a> {
    /// Bytes for the log, at most 64 KiB at a time. They need not be whole lines, or UTF-8.
    Output(Stream, #[serde(with = "serde_bytes")] &'a [u8]),
    /// The runtime has asked for work, or the program is held.
    Ready,
    /// What the runtime posted.
    Reply {
        /// Which route it posted to.
        outcome: Outcome,
        /// The most memory that the program has held.
        peak_mib: u32,
        /// The body of the post.
        #[serde(with = "serde_bytes")]
        body: &'a [u8],
    },
    /// The program has ended.
    Exit {
        /// Why.
        cause: ExitCause,
        /// The most memory that the program held.
        peak_mib: u32,
    },
    /// News of a connection.
    Flow(FlowId, Flow<'a>),
    /// A streamed result begins, with this content type.
    Begin(&'a str),
    /// More of it.
    Chunk(#[serde(with = "serde_bytes")] &'a [u8]),
    /// A step about shared memory.
    Shm(shm::Ask<'a>),
}

/// Who wrote some output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// The program, to standard output.
    Stdout,
    /// The program, to standard error.
    Stderr,
    /// The kernel, in whole lines.
    Kernel,
}

/// The kind of a [`ToHost::Reply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The handler's result.
    Result,
    /// The handler failed.
    Error,
    /// The result was over [`MAX_PAYLOAD`], and the body is empty.
    TooLarge,
    /// Initialisation or an after-restore hook failed. The instance cannot serve.
    InitError,
}

/// Why a program ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitCause {
    /// It exited with this status.
    Status(u8),
    /// It was killed by this signal.
    Signal(u8),
    /// It needed more than its memory size.
    OutOfMemory,
    /// It could not be started, for this errno.
    NotStarted(u16),
    /// It was not started, since its gates are strict and the host does not enforce keys.
    NoKeys,
}

/// Why bytes are not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameError {
    /// The length is over [`MAX_FRAME`].
    TooLong(usize),
    /// The bytes do not spell exactly one message.
    Malformed,
}

impl fmt::Display for FrameError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLong(len) => write!(f, "a frame of {len} bytes is over {MAX_FRAME}"),
            Self::Malformed => f.write_str("a frame is malformed"),
        }
    }
}

impl core::error::Error for FrameError {}

/// Gives `message`, as one frame, to `sink` in pieces. On an error `sink` gets nothing.
pub fn write(message: &impl Serialize, mut sink: impl FnMut(&[u8])) -> Result<(), FrameError> {
    struct Pieces<F>(F);

    impl<F: FnMut(&[u8])> postcard::ser_flavors::Flavor for Pieces<F> {
        type Output = ();

        fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
            self.try_extend(&[byte])
        }

        fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
            (self.0)(bytes);
            Ok(())
        }

        fn finalize(self) -> postcard::Result<()> {
            Ok(())
        }
    }

    let len = postcard::experimental::serialized_size(message).or(Err(FrameError::Malformed))?;
    if len > MAX_FRAME {
        return Err(FrameError::TooLong(len));
    }
    sink(&(len as u32).to_le_bytes());
    postcard::serialize_with_flavor(message, Pieces(sink)).or(Err(FrameError::Malformed))
}

/// Appends `message` to `out` as one frame. On an error `out` is unchanged.
pub fn encode(message: &impl Serialize, out: &mut Vec<u8>) -> Result<(), FrameError> {
    write(message, |bytes| out.extend_from_slice(bytes))
}

/// The size of the frame that starts `bytes`, prefix included, once the prefix has arrived.
pub fn size(bytes: &[u8]) -> Result<Option<usize>, FrameError> {
    match bytes.first_chunk().map(|prefix| u32::from_le_bytes(*prefix) as usize) {
        Some(len) if len > MAX_FRAME => Err(FrameError::TooLong(len)),
        len => Ok(len.map(|len| PREFIX + len)),
    }
}

/// The first message in `bytes` and the size of its frame, or `None` while it is incomplete.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<Option<(T, usize)>, FrameError> {
    let Some(frame) = size(bytes)?.and_then(|size| bytes.get(..size)) else { return Ok(None) };
    match postcard::take_from_bytes(&frame[PREFIX..]) {
        Ok((message, [])) => Ok(Some((message, frame.len()))),
        _ => Err(FrameError::Malformed),
    }
}
