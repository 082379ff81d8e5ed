//! The first 8 MiB of a device, or a folder's file `head`: how a catalog is published.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | [`MAGIC`], and the version |
//! | 64 | The writer's id, or zero |
//! | 128 | The generation in the high half of a word, and its complement in the low; or zero |
//! | 4096 | The slot for even generations, and then the one for odd |
//!
//! A slot is a hash, a length and a catalog. The hash covers the generation too, so a slot that
//! was being written while it was read is never taken for the one that was wanted.

use std::io::{self, ErrorKind};
use std::num::NonZeroU64;
use std::str::FromStr;
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Hash, PAGE_SIZE};

use super::catalog::Catalog;
use super::space::Space;
use super::window::Window;
use super::{ATTEMPTS, about, damaged};

pub const HEAD: usize = 8 << 20;

const MAGIC: [u8; 7] = *b"QMCXL\0\0";
/// Raised whenever an older Quickmatch would misread the memory.
const VERSION: u8 = 1;

const WRITER: usize = 64;
pub(super) const GENERATION: usize = 128;
const SLOT: usize = (HEAD - PAGE_SIZE) / 2;
const PREAMBLE: usize = size_of::<Hash>() + size_of::<u32>();

/// How much of each end of a device must be zero for it to count as unused. Partition tables, file
/// systems and RAID sets all leave their marks there.
const BLANK: usize = 2 << 20;

#[derive(Clone, Copy)]
pub struct NodeId(NonZeroU64);

/// The newest catalog. While that does not change, a look costs one word of the shared memory.
pub struct Watch {
    space: Space,
    seen: Mutex<Option<Seen>>,
}

struct Seen {
    head: Arc<Window>,
    word: u64,
    catalog: Arc<Catalog>,
}

/// The right to change the memory, and the only writable mapping of it.
pub struct Writer<'a> {
    pub space: &'a Space,
    /// On a device it reaches to the end.
    pub window: Arc<Window>,
    node: NodeId,
}

impl Watch {
    pub fn new(space: Space) -> Self {
        Self { space, seen: Mutex::default() }
    }

    /// Whether nothing was ever published.
    pub fn is_unused(&self) -> io::Result<bool> {
        let Some(head) = self.space.head()? else { return Ok(true) };
        Ok(!is_formatted(&head).map_err(about(&self.space))?)
    }

    pub fn catalog(&self) -> io::Result<Arc<Catalog>> {
        let mut seen = self.seen.lock();
        let Some(head) = self.space.head()? else { return Ok(Arc::default()) };
        for _ in 0..ATTEMPTS {
            let word = head.load(GENERATION);
            if let Some(seen) = &*seen
                && (Arc::ptr_eq(&seen.head, &head) && seen.word == word)
            {
                return Ok(seen.catalog.clone());
            }
            let outcome = self.read(&head, word).map_err(about(&self.space));
            if outcome.is_ok() || head.load(GENERATION) == word {
                return Ok(seen
                    .insert(Seen { head, word, catalog: outcome?.into() })
                    .catalog
                    .clone());
            }
        }
        Err(overtaken())
    }

    fn read(&self, head: &Window, word: u64) -> io::Result<Catalog> {
        if !is_formatted(head)? || word == 0 {
            return Ok(Catalog::default());
        }
        let preamble = head.fetch(slot(word), PREAMBLE);
        let (sum, len) = preamble.split_last_chunk().expect("it ends with a length");
        let len = (u32::from_le_bytes(*len) as usize).min(SLOT - PREAMBLE);
        let bytes = head.fetch(slot(word) + PREAMBLE, len);
        if checksum(word, &bytes) != *sum {
            return Err(damaged("its catalog is damaged"));
        }
        if self.space.is_folder() {
            return Catalog::decode(&bytes, u64::MAX);
        }
        let catalog = Catalog::decode(&bytes, head.len() as u64)?;
        catalog.is_apart(HEAD as u64).then_some(catalog).ok_or_else(|| damaged("segments overlap"))
    }
}

impl<'a> Writer<'a> {
    /// Succeeds if the writer is `node`, or has been `old`, or if there has been none.
    pub fn claim(space: &'a Space, node: NodeId, old: Option<NodeId>) -> io::Result<Self> {
        let vacant = |writer| writer == 0 || old.is_some_and(|it| it.0.get() == writer);
        // A reader is told who the writer is, even if it cannot map the memory to write.
        let writer = space.head()?.map_or(0, |head| head.load(WRITER));
        if let Some(head) = space.head()?
            && is_formatted(&head).map_err(about(space))?
            && !(vacant(writer) || writer == node.0.get())
        {
            return Err(not_the_writer(writer));
        }
        let claimed = Self { space, window: space.writable_head()?.into(), node };
        if !is_formatted(&claimed.window).map_err(about(space))? {
            let mut magic = [VERSION; 8];
            magic[..MAGIC.len()].copy_from_slice(&MAGIC);
            // If another node is first it writes the same, and one of us loses below.
            let _ = claimed.window.swap(0, 0, u64::from_le_bytes(magic))?;
        }
        if vacant(writer) {
            let _ = claimed.window.swap(WRITER, writer, node.0.get())?;
        }
        claimed.check().and(Ok(claimed))
    }

    /// Fails if another node has taken over.
    pub fn check(&self) -> io::Result<()> {
        match self.window.load(WRITER) {
            writer if writer == self.node.0.get() => Ok(()),
            other => Err(not_the_writer(other)),
        }
    }

    /// Makes `catalog` the newest, in one step. All that it lists must have been flushed.
    pub fn publish(&self, catalog: &Catalog) -> io::Result<()> {
        self.stage(catalog)?.commit()
    }

    /// Does all of that which can fail for want of room.
    pub fn stage(&self, catalog: &Catalog) -> io::Result<Staged<'_>> {
        let bytes = postcard::to_allocvec(catalog).map_err(io::Error::other)?;
        if bytes.len() > SLOT - PREAMBLE {
            let why = format!("the catalog of {} is full. Delete some templates", self.space);
            return Err(io::Error::new(ErrorKind::StorageFull, why));
        }
        self.check()?;
        let old = self.window.load(GENERATION);
        let generation = ((old >> 32) as u32).wrapping_add(1);
        let new = u64::from(generation) << 32 | u64::from(!generation);
        let len = (bytes.len() as u32).to_le_bytes();
        let contents = [&checksum(new, &bytes).as_bytes()[..], &len, &bytes].concat();
        self.window.write(slot(new), &contents);
        self.window.flush(slot(new)..slot(new) + contents.len())?;
        Ok(Staged { writer: self, old, new })
    }
}

/// A catalog in the slot that nobody reads.
pub struct Staged<'a> {
    writer: &'a Writer<'a>,
    old: u64,
    new: u64,
}

impl Staged<'_> {
    pub fn commit(self) -> io::Result<()> {
        let swapped = self.writer.window.swap(GENERATION, self.old, self.new)?;
        swapped
            .map(drop)
            .map_err(|_| io::Error::other("another node is writing with this one's id"))
    }
}

impl FromStr for NodeId {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        u64::from_str_radix(text, 16).ok().and_then(NonZeroU64::new).map(Self).ok_or_else(|| {
            let why = format!("a node's id is 16 hexadecimal digits, unlike {text:.40?}");
            io::Error::new(ErrorKind::InvalidInput, why)
        })
    }
}

/// False if it is blank, and an error if it is anything but that or ours.
fn is_formatted(head: &Window) -> io::Result<bool> {
    let is_zero = |at| head.fetch(at, BLANK) == vec![0; BLANK];
    if head.load(0) == 0 && is_zero(0) && is_zero(head.len() - BLANK) {
        return Ok(false);
    }
    // Read again, since its writer may have just begun.
    let why = match head.load(0).to_le_bytes() {
        [magic @ .., VERSION] if magic == MAGIC => return Ok(true),
        [magic @ .., other] if magic == MAGIC => {
            format!(
                "it is in format {other}, and this version of Quickmatch reads format {VERSION}"
            )
        }
        _ => "it holds something other than templates. If that is not wanted, zero its first and \
              last 2 MiB"
            .into(),
    };
    Err(io::Error::new(ErrorKind::Unsupported, why))
}

pub(super) fn slot(word: u64) -> usize {
    PAGE_SIZE + (word >> 32 & 1) as usize * SLOT
}

pub(super) fn checksum(word: u64, catalog: &[u8]) -> Hash {
    blake3::Hasher::new().update(&word.to_le_bytes()).update(catalog).finalize()
}

fn not_the_writer(writer: u64) -> io::Error {
    let why = format!(
        "only its writer, the node {writer:016x}, can change it. To hand over, stop that node and \
         add ?take-over={writer:016x} to the tier's URL on this one"
    );
    io::Error::new(ErrorKind::PermissionDenied, why)
}

pub fn overtaken() -> io::Error {
    io::Error::new(ErrorKind::ResourceBusy, "its writer changes it faster than it can be read")
}
