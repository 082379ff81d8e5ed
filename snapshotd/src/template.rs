//! A template, as this node holds it.

use std::sync::Arc;

use parking_lot::RwLock;

use crate::{Blob, Domain, Manifest, Name, Part};

/// A template. Its pages stay on the disk for as long as it is held, with a name or without.
pub struct Template {
    pub(crate) claim: Arc<Claim>,
    manifest: RwLock<Arc<Manifest>>,
    /// The tier in which it was left by a lazy pull.
    pub lender: Option<Name>,
}

/// Files that a collection must keep.
pub(crate) struct Claim {
    pub domain: Domain,
    pub blobs: Vec<Blob>,
}

impl Template {
    pub(crate) fn new(domain: Domain, manifest: Manifest, lender: Option<Name>) -> Arc<Self> {
        let kept =
            manifest.parts.iter().filter(|(part, _)| lender.is_none() || part.is_always_local());
        let claim = Arc::new(Claim { domain, blobs: kept.map(|(_, entry)| entry.blob).collect() });
        Arc::new(Self { claim, manifest: RwLock::new(manifest.into()), lender })
    }

    /// Whose it is.
    pub fn domain(&self) -> &Domain {
        &self.claim.domain
    }

    /// Its manifest. Only the working set ever changes.
    pub fn manifest(&self) -> Arc<Manifest> {
        self.manifest.read().clone()
    }
}

impl Part {
    /// Whether even a lazy pull copies it: it is small, or is what a template is rebuilt from.
    pub(crate) fn is_always_local(self) -> bool {
        matches!(self, Self::State | Self::Zip)
    }
}
