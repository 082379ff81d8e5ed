//! The one interface to every place that holds templates.

use std::fs::File;
use std::io;

use quickmatch_mmtemplate::{Hash, Layout, Page};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Blob, Clash, Domain, Manifest, Name, Pages, Progress};

/// What a tier is made of. Pages are looked for in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Medium {
    /// This host's memory.
    Memory,
    /// Memory that several hosts map.
    Cxl,
    /// This host's disk.
    Disk,
    /// A peer's memory.
    Rdma,
    /// A peer.
    Tcp,
    /// An object store.
    S3,
}

/// A place that holds templates, and their pages by hash.
///
/// A hash resolves in the pool of the domain that asks and in the public pool, and nowhere else. A
/// tier is not trusted: its caller checks each page. Every call blocks, may come from any thread,
/// and fails within seconds if the far end is silent. A tier that has failed is asked again later,
/// and must then reconnect by itself.
pub trait Tier: Send + Sync {
    /// What it is made of.
    fn medium(&self) -> Medium;

    /// Says which of at most 256 `hashes` it has.
    fn holds(&self, domain: &Domain, hashes: &[Hash]) -> io::Result<Vec<bool>>;

    /// The same, and puts those in their places among `pages`.
    fn read(&self, domain: &Domain, hashes: &[Hash], pages: &mut [Page]) -> io::Result<Vec<bool>>;

    /// The domain's templates, in order.
    fn names(&self, domain: &Domain) -> io::Result<Vec<Name>>;

    /// A template's manifest as it is now, if there is one.
    fn manifest(&self, domain: &Domain, name: &Name) -> io::Result<Option<Manifest>>;

    /// Takes from `source` the pages of `manifest` that it lacks, makes them durable, and then gives
    /// it `name` in one step, in which any `clash` is judged. `progress` advances by
    /// [`Manifest::bytes`], and counts the pages taken as moved.
    fn receive(
        &self,
        domain: &Domain,
        name: &Name,
        clash: Clash,
        manifest: &Manifest,
        source: &dyn Pages,
        progress: &Progress,
    ) -> io::Result<()>;

    /// Deletes a template, but not its pages. False if there was none.
    fn remove(&self, domain: &Domain, name: &Name) -> io::Result<bool>;

    /// Frees the pages, of the domain's pool and the public one, that no template needs.
    fn collect(&self, domain: &Domain, progress: &Progress) -> io::Result<Collected>;

    /// Hears that a start is about to read some of `manifest`'s pages.
    fn expect(&self, _domain: &Domain, _manifest: &Manifest) -> io::Result<()> {
        Ok(())
    }

    /// A region of the template `name`, if guests can map it where it lies.
    fn map(&self, _domain: &Domain, _name: &Name, _region: &Blob) -> io::Result<Option<InPlace>> {
        Ok(None)
    }

    /// The bytes that have come from it since it was opened, with its protocol's own.
    fn received_bytes(&self) -> u64;
}

/// What a collection did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize, ToSchema)]
pub struct Collected {
    /// The room that it gave back.
    pub freed_bytes: u64,
    /// The room that the two pools still take.
    pub kept_bytes: u64,
}

/// A region in a tier's own memory.
pub struct InPlace {
    /// Where its pages are in `segments`.
    pub layout: Layout,
    /// Read-only files that hold nothing of another domain's. There are at most 16.
    pub segments: Vec<File>,
    /// Whether they may still be used. Asked every [`InPlace::RENEWAL`], it says no at least three
    /// such times before their memory is put to another use.
    pub is_leased: Box<dyn Fn() -> bool + Send + Sync>,
}

impl InPlace {
    /// How often a lease is looked at.
    pub const RENEWAL: std::time::Duration = std::time::Duration::from_secs(1);
}
