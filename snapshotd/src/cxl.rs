//! Templates in memory that several hosts map.
//!
//! Pages lie in *segments*, which never change. A *catalog* says which segments there are, and what
//! each template needs of them. One node, the writer, fills new segments, flushes them, and then
//! publishes a new catalog with a single store. Readers write nothing at all, and take no lock that
//! another host could hold. docs/tiers.md has the format.

mod catalog;
mod draft;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod head;
mod pool;
mod segment;
mod space;
#[cfg(test)]
mod tests;
mod window;

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, ZERO_PAGE};

use self::catalog::{Catalog, Id, Owner};
use self::draft::Draft;
use self::head::{NodeId, Watch, Writer};
use self::pool::Pool;
use self::segment::Segment;
use self::space::Space;
use crate::{
    Blob, Clash, Collected, Domain, InPlace, Manifest, Medium, Name, Pages, Progress, Tier,
};

/// How often a reader starts again because the writer has overtaken it.
const ATTEMPTS: usize = 8;

/// A folder, whose files guests map in place, or a DAX device, which only this process maps.
pub struct Cxl {
    space: Space,
    node: NodeId,
    watch: Arc<Watch>,
    pools: Mutex<HashMap<Owner, Arc<RwLock<Pool>>>>,
    /// Held throughout a change.
    changing: Mutex<()>,
    /// From the end of a lease to the reuse of its memory: time to notice, three renewals, and one
    /// to spare.
    grace: Duration,
    received: AtomicU64,
}

impl Cxl {
    /// Uses `path`, without changing it. The first node to change it becomes its writer.
    pub fn open(path: &Path, node_id: &str) -> io::Result<Self> {
        let space = Space::open(path)?;
        let watch = Arc::new(Watch::new(space.clone()));
        // Damage may be put right while a server runs. A wrong path will not be.
        if let Err(error) = watch.catalog()
            && error.kind() != ErrorKind::InvalidData
        {
            return Err(error);
        }
        let (pools, changing, received) = Default::default();
        let (node, grace) = (node_id.parse()?, 5 * InPlace::RENEWAL);
        Ok(Self { space, node, watch, pools, changing, grace, received })
    }

    /// Makes this node the writer in place of `node_id`, which must have stopped. It does nothing
    /// if this node is the writer already.
    pub fn take_over(&self, node_id: &str) -> io::Result<()> {
        Writer::claim(&self.space, self.node, Some(node_id.parse()?)).map(drop)
    }

    /// Has `work` change a copy of the catalog, and publish it if it will.
    fn change<T>(&self, work: impl FnOnce(&Writer, Catalog) -> io::Result<T>) -> io::Result<T> {
        let _alone = self.changing.lock();
        let writer = Writer::claim(&self.space, self.node, None)?;
        work(&writer, Catalog::clone(&*self.watch.catalog()?))
    }

    /// Gives the outcome of a run of `look` during which no memory was freed.
    fn steadily<T>(&self, mut look: impl FnMut(&Catalog) -> io::Result<T>) -> io::Result<T> {
        for _ in 0..ATTEMPTS {
            let catalog = self.watch.catalog()?;
            let outcome = look(&catalog);
            if self.watch.catalog()?.collections == catalog.collections {
                return outcome;
            }
        }
        Err(head::overtaken())
    }

    /// The public pool and the domain's, as the catalog now has them.
    fn pools(&self, domain: &Domain) -> io::Result<[Arc<RwLock<Pool>>; 2]> {
        let current = |owner: Owner| {
            let pool = self.pools.lock().entry(owner.clone()).or_default().clone();
            if !pool.read().reflects(&self.watch.catalog()?) {
                // The catalog is read under the lock, so that a pool never goes back in time.
                let mut pool = pool.write();
                pool.follow(&self.watch.catalog()?, &owner, &self.space);
            }
            io::Result::Ok(pool)
        };
        Ok([current(None)?, current(Some(domain.clone()))?])
    }

    fn segment(&self, domain: &Domain, id: Id) -> io::Result<Arc<Segment>> {
        let pools = self.pools(domain)?;
        let [public, own] = pools.each_ref().map(|pool| pool.read().segment(id));
        public.or(own).unwrap_or_else(|| Err(damaged(format!("the segment {id} is not listed"))))
    }
}

impl Tier for Cxl {
    fn medium(&self) -> Medium {
        Medium::Cxl
    }

    fn holds(&self, domain: &Domain, hashes: &[Hash]) -> io::Result<Vec<bool>> {
        let pools = self.pools(domain)?;
        let is_held = |hash| pools.iter().any(|pool| pool.read().find(hash).is_some());
        Ok(hashes.iter().map(is_held).collect())
    }

    fn read(&self, domain: &Domain, hashes: &[Hash], pages: &mut [Page]) -> io::Result<Vec<bool>> {
        self.steadily(|_| {
            let (pools, mut found) = (self.pools(domain)?, vec![false; hashes.len()]);
            for ((hash, page), found) in hashes.iter().zip(&mut *pages).zip(&mut found) {
                if let Some((segment, at)) = pools.iter().find_map(|pool| pool.read().find(hash)) {
                    segment.read(at, std::slice::from_mut(page));
                    self.received.fetch_add(PAGE_SIZE as u64, Relaxed);
                    *found = true;
                }
            }
            match pools.iter().find_map(|pool| pool.read().trouble()) {
                Some(error) if found.contains(&false) => Err(error),
                _ => Ok(found),
            }
        })
    }

    fn names(&self, domain: &Domain) -> io::Result<Vec<Name>> {
        let catalog = self.watch.catalog()?;
        let own = catalog.templates.keys().filter(|(owner, _)| owner == domain);
        Ok(own.map(|(_, name)| name.clone()).collect())
    }

    fn manifest(&self, domain: &Domain, name: &Name) -> io::Result<Option<Manifest>> {
        self.steadily(|catalog| {
            let Some(template) = catalog.template(domain, name) else { return Ok(None) };
            let (id, len) = template.manifest;
            let mut pages = vec![ZERO_PAGE; len.div_ceil(PAGE_SIZE)];
            self.segment(domain, id)?.read(0, &mut pages);
            self.received.fetch_add(len as u64, Relaxed);
            Manifest::decode(&pages.as_flattened()[..len]).map(Some)
        })
    }

    fn receive(
        &self,
        domain: &Domain,
        name: &Name,
        clash: Clash,
        manifest: &Manifest,
        source: &dyn Pages,
        progress: &Progress,
    ) -> io::Result<()> {
        let encoded = manifest.encode()?;
        self.change(|writer, catalog| {
            catalog.template(domain, name).map_or(Ok(()), |_| clash.judge(name))?;
            let mut draft = Draft::new(writer, catalog, domain, self.pools(domain)?);
            for (&part, entry) in &manifest.parts {
                draft.add(part, entry, source, progress)?;
            }
            draft.publish(name, &encoded)
        })
    }

    fn remove(&self, domain: &Domain, name: &Name) -> io::Result<bool> {
        if self.watch.catalog()?.template(domain, name).is_none() {
            return Ok(false);
        }
        self.change(|writer, mut catalog| {
            let removed = catalog.templates.remove(&(domain.clone(), name.clone()));
            writer.publish(&catalog).and(Ok(removed.is_some()))
        })
    }

    fn collect(&self, domain: &Domain, progress: &Progress) -> io::Result<Collected> {
        if self.watch.is_unused()? {
            return Ok(Collected::default());
        }
        self.change(|writer, mut catalog| {
            let owners = [None, Some(domain.clone())];
            let before = catalog.bytes(&owners);
            let templates = catalog.templates.values();
            let needed = HashSet::<Id>::from_iter(templates.flat_map(|it| &it.needs).copied());
            catalog.segments.retain(|it| needed.contains(&it.id) || !owners.contains(&it.owner));
            let kept_bytes = catalog.bytes(&owners);
            if kept_bytes < before {
                catalog.collections = catalog.collections.wrapping_add(1);
                writer.publish(&catalog)?;
            }
            // That ended the leases. Among these are also the files of a writer that was killed.
            let files = self.space.unlisted(&owners, &needed)?;
            let file_bytes = files.iter().map(|(_, bytes)| bytes).sum();
            progress.expect(file_bytes);
            if !files.is_empty() {
                std::thread::sleep(self.grace);
            }
            for (path, bytes) in files {
                std::fs::remove_file(path)?;
                progress.advance(bytes);
            }
            Ok(Collected { freed_bytes: file_bytes.max(before - kept_bytes), kept_bytes })
        })
    }

    fn map(&self, domain: &Domain, name: &Name, region: &Blob) -> io::Result<Option<InPlace>> {
        self.steadily(|catalog| {
            let mut regions = catalog.template(domain, name).into_iter().flat_map(|it| &it.regions);
            let Some(region) = regions.find(|it| it.blob == *region) else { return Ok(None) };
            let mut segments = Vec::new();
            for &id in &region.segments {
                let segment = self.segment(domain, id)?;
                segment.refresh();
                segments.push(self.space.file(&segment.listed)?);
            }
            let (watch, ids) = (self.watch.clone(), region.segments.clone());
            let is_leased = Box::new(move || {
                watch.catalog().is_ok_and(|now| ids.iter().all(|&id| now.segment(id).is_some()))
            });
            Ok(Some(InPlace { layout: region.layout.clone(), segments, is_leased }))
        })
    }

    fn received_bytes(&self) -> u64 {
        self.received.load(Relaxed)
    }
}

fn damaged(why: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.into())
}

/// Says what an error is about.
fn about(what: impl std::fmt::Display) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{what}: {error}"))
}
