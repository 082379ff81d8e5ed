//! A template, as this node holds it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::page_server::PageServer;
use crate::{Blob, Domain, Manifest, Name, Part, Resident};

/// A template. Its pages stay on the disk for as long as it is held, with a name or without.
pub struct Template {
    pub(crate) claim: Arc<Claim>,
    pub(crate) manifest: RwLock<Arc<Manifest>>,
    /// Where it was left by a lazy pull.
    pub lender: Option<Lender>,
    /// Its form in memory, and when that was last asked for.
    pub(crate) resident: Mutex<Option<(Arc<Resident>, Instant)>>,
    /// Held while that is made.
    pub(crate) loading: Mutex<()>,
    pub(crate) page_server: Mutex<Option<PageServer>>,
    is_lost: AtomicBool,
}

/// A template in another tier.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lender {
    /// The tier.
    pub tier: Name,
    /// Its name there.
    pub name: Name,
}

/// Files that a collection must keep.
pub(crate) struct Claim {
    pub domain: Domain,
    pub blobs: Vec<Blob>,
}

impl Template {
    pub(crate) fn new(domain: Domain, manifest: Manifest, lender: Option<Lender>) -> Arc<Self> {
        let kept =
            manifest.parts.iter().filter(|(part, _)| lender.is_none() || part.is_always_local());
        let claim = Arc::new(Claim { domain, blobs: kept.map(|(_, entry)| entry.blob).collect() });
        let manifest = RwLock::new(manifest.into());
        let (resident, loading, page_server, is_lost) = Default::default();
        Arc::new(Self { claim, manifest, lender, resident, loading, page_server, is_lost })
    }

    /// Whose it is.
    pub fn domain(&self) -> &Domain {
        &self.claim.domain
    }

    /// Its manifest. Only the working set ever changes.
    pub fn manifest(&self) -> Arc<Manifest> {
        self.manifest.read().clone()
    }

    /// Its form in memory, if it has one now. That then counts as used.
    pub fn resident(&self) -> Option<Arc<Resident>> {
        let mut slot = self.resident.lock();
        let (resident, used) = slot.as_mut().filter(|(it, _)| it.regions.check_leases().is_ok())?;
        *used = Instant::now();
        Some(resident.clone())
    }

    /// The same, for one who only looks.
    pub fn peek(&self) -> Option<Arc<Resident>> {
        self.resident.lock().as_ref().map(|(resident, _)| resident.clone())
    }

    /// Lets go of that form. It is freed once no VM uses it.
    pub fn evict(&self) {
        self.resident.lock().take();
    }

    /// Whether someone has found that it should be made again. The store makes nothing of this.
    pub fn is_lost(&self) -> bool {
        self.is_lost.load(SeqCst)
    }

    /// Says so, or takes that back.
    pub fn set_lost(&self, is_lost: bool) {
        self.is_lost.store(is_lost, SeqCst);
    }

    /// Whether one of its parts is left in the lender.
    pub(crate) fn is_lent(&self, part: Part) -> bool {
        self.lender.is_some() && !part.is_always_local()
    }
}

impl Part {
    /// Whether even a lazy pull copies it: it is small, or is what a template is rebuilt from.
    pub(crate) fn is_always_local(self) -> bool {
        matches!(self, Self::State | Self::Zip)
    }
}
