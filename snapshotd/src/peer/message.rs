//! What peers say to each other.
//!
//! A message is a head in postcard's encoding, and then a body of plain bytes. A client's head is a
//! domain and a [`Call`]. The server answers with any number of [`Reply::Working`] and
//! [`Reply::Wants`], and then one other reply. Variants go by their position: add only at the end.

use std::io::{self, ErrorKind};

use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page};
use serde::{Deserialize, Serialize};

use super::verbs::{Endpoint, Remote};
use crate::{Blob, Clash, Name, Progress};

/// The names in a reply, unless it is the last.
pub const NAMES: usize = 4096;

/// The most characters of an error that pass between peers.
const MAX_COMPLAINT: usize = 500;

/// The kinds of error that keep their meaning at the far end, by position.
const KINDS: [ErrorKind; 8] = [
    ErrorKind::Other,
    ErrorKind::PermissionDenied,
    ErrorKind::NotFound,
    ErrorKind::InvalidData,
    ErrorKind::Unsupported,
    ErrorKind::StorageFull,
    ErrorKind::ResourceBusy,
    ErrorKind::AlreadyExists,
];

/// What a client asks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// Gives [`Reply::Found`].
    Holds(Vec<Hash>),
    /// The same, with those pages as its body.
    Read(Vec<Hash>),
    /// Gives [`Reply::Names`].
    Names { after: Option<Name> },
    /// Gives [`Reply::Exists`], with the manifest as its body.
    Manifest(Name),
    /// Has a manifest as its body, and gives [`Reply::Exists`].
    Receive(Name, Clash),
    /// Gives [`Reply::Exists`], of the time before.
    Remove(Name),
    /// Gives [`Reply::Collected`].
    Collect,
    /// Gives [`Reply::Paired`]. The queue pair lasts until the connection ends or pairs again.
    Pair(Endpoint),
    /// Gives [`Reply::Staged`]. It must follow a [`Self::Pair`] for the same domain.
    Stage { blob: Blob, hot: Vec<u32> },
}

/// What a server says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The call has failed, and the connection can still be used.
    Failed { kind: u8, why: String },
    /// The call goes on.
    Working(Work),
    /// The client is to send these pages, as the body of a message with no head.
    Wants(Vec<Hash>),
    /// Which pages there are.
    Found(Vec<bool>),
    /// The next names, in order.
    Names(Vec<Name>),
    /// Whether there is such a template.
    Exists(bool),
    /// What a collection did.
    Collected { freed_bytes: u64, kept_bytes: u64 },
    /// The server's end of a queue pair.
    Paired(Endpoint),
    /// Where a file's pages can be read. The body has the [`Tag`] of each, in their order there.
    Staged(Remote),
}

impl Reply {
    /// Tells the far end of an error.
    pub fn failed(error: &io::Error) -> Self {
        let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as u8;
        Self::Failed { kind, why: error.to_string().chars().take(MAX_COMPLAINT).collect() }
    }

    /// Itself, or the error that it tells of, made safe for a terminal.
    pub fn checked(self) -> io::Result<Self> {
        let Self::Failed { kind, why } = self else { return Ok(self) };
        let why = String::from_iter(why.chars().filter(|it| !it.is_control()).take(MAX_COMPLAINT));
        Err(io::Error::new(*KINDS.get(usize::from(kind)).unwrap_or(&ErrorKind::Other), why))
    }
}

/// A [`Progress`] at one moment.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Work {
    /// In bytes.
    pub done: u64,
    /// In bytes.
    pub total: u64,
    /// In pages.
    pub moved: u64,
}

impl Work {
    /// What `progress` says now.
    pub fn of(progress: &Progress) -> Self {
        let (done, total) = progress.bytes();
        Self { done, total, moved: progress.moved_bytes() / PAGE_SIZE as u64 }
    }

    /// Catches up with `now`, and raises `progress` by as much.
    pub fn follow(&mut self, now: Self, progress: &Progress) {
        let rise = |seen: &mut u64, now: u64| {
            // No true count is near this, and no sum of such counts overflows.
            let rise = now.min(1 << 48).saturating_sub(*seen);
            *seen += rise;
            rise
        };
        progress.expect(rise(&mut self.total, now.total));
        progress.advance(rise(&mut self.done, now.done));
        progress.moved(rise(&mut self.moved, now.moved) as usize);
    }
}

/// The start of a page's hash: enough to guess its place, as the whole hash then checks the guess.
pub type Tag = [u8; 4];

/// The tag of the page that `hash` names.
pub fn tag(hash: &Hash) -> Tag {
    hash.as_bytes().as_chunks().0[0]
}

/// A body that must be `count` pages.
pub fn unpack(body: &[u8], count: usize) -> io::Result<&[Page]> {
    if body.len() == count * PAGE_SIZE { Ok(body.as_chunks().0) } else { Err(nonsense()) }
}

/// The error for a message that has no place in the protocol.
pub fn nonsense() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it sent a message that breaks the protocol")
}
