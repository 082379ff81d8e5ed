//! Templates in an S3-compatible store, compressed: the cold tier.
//!
//! | Under the prefix | Is |
//! |---|---|
//! | `DOMAIN/packs/`, `_public/packs/` | Packs of pages, which never change |
//! | `DOMAIN/templates/NAME` | A manifest. It is written after all its packs |
//! | `_locks/` | Who is pushing, and who is collecting |
//!
//! A public part has all its pages in the public pool, and any other in its domain's, so each pool
//! can be collected knowing only its own parts. Any number of nodes may read and write at once.

mod bucket;
mod collect;
mod fetch;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod http;
mod lock;
mod pack;
mod packer;
mod pool;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Hash, Page, ZERO};

use self::bucket::Bucket;
use self::fetch::Frames;
use self::http::Http;
pub use self::http::S3Settings;
use self::lock::{Lock, Purpose};
use self::packer::Packer;
use self::pool::Pool;
use crate::blob::{Cursor, read_checked};
use crate::{
    BATCH, Clash, Collected, Domain, Entry, Manifest, Medium, Name, Pages, Progress, Tier,
};

/// How often a read follows pages that a collection has moved.
const ATTEMPTS: usize = 3;

/// How old a listing may be to say what the store holds.
const RECENT: Duration = Duration::from_secs(1);

/// A prefix in a bucket. It connects when it is first used, and again after a failure.
pub struct S3 {
    bucket: Box<dyn Bucket>,
    node: Name,
    pools: Mutex<HashMap<String, Arc<Pool>>>,
    frames: Frames,
}

impl S3 {
    /// Checks the settings, and takes credentials from the environment and from nowhere else.
    pub fn open(settings: S3Settings, node_id: &str) -> io::Result<Self> {
        let credentials = http::credentials(|name| std::env::var(name).ok())?;
        Self::new(Http::new(settings, credentials)?, node_id)
    }

    fn new(bucket: impl Bucket + 'static, node_id: &str) -> io::Result<Self> {
        let node = node_id.parse().map_err(|why| io::Error::new(ErrorKind::InvalidInput, why))?;
        let (pools, frames) = Default::default();
        Ok(Self { bucket: Box::new(bucket), node, pools, frames })
    }

    /// The public pool, and then the domain's.
    fn pools(&self, domain: &Domain) -> [Arc<Pool>; 2] {
        let mut pools = self.pools.lock();
        [Domain::PUBLIC, domain.as_str()].map(|owner| {
            pools.entry(owner.into()).or_insert_with(|| Pool::new(owner).into()).clone()
        })
    }

    /// The same, with all that the store held at the time `since`.
    fn pools_since(&self, domain: &Domain, since: Instant) -> io::Result<[Arc<Pool>; 2]> {
        let pools = self.pools(domain);
        pools.iter().try_for_each(|pool| pool.refresh(&*self.bucket, since)).and(Ok(pools))
    }
}

impl Tier for S3 {
    fn medium(&self) -> Medium {
        Medium::S3
    }

    fn holds(&self, domain: &Domain, hashes: &[Hash]) -> io::Result<Vec<bool>> {
        let now = Instant::now();
        let pools = self.pools_since(domain, now.checked_sub(RECENT).unwrap_or(now))?;
        Ok(hashes.iter().map(|hash| pools.iter().any(|pool| pool.find(hash).is_some())).collect())
    }

    fn read(&self, domain: &Domain, hashes: &[Hash], pages: &mut [Page]) -> io::Result<Vec<bool>> {
        let (mut pools, mut found) = (self.pools(domain), vec![false; hashes.len()]);
        // The first attempt goes by what is known already, which is nearly always enough.
        for attempt in 0..=ATTEMPTS {
            if attempt > 0 {
                pools = self.pools_since(domain, Instant::now())?;
            }
            let place = |at: usize| Some((at, pools.iter().find_map(|it| it.find(&hashes[at]))?));
            let wanted = Vec::from_iter((0..hashes.len()).filter(|&at| !found[at]).flat_map(place));
            self.frames.read(&*self.bucket, &wanted, |at, page| {
                (pages[at], found[at]) = (*page, true);
            })?;
            let is_settled = attempt > 0 && wanted.iter().all(|&(at, _)| found[at]);
            if is_settled || !found.contains(&false) {
                break;
            }
        }
        Ok(found)
    }

    fn names(&self, domain: &Domain) -> io::Result<Vec<Name>> {
        let objects = self.bucket.list(&format!("{domain}/templates/"))?.objects;
        let mut names = Vec::from_iter(objects.iter().filter_map(|it| it.name.parse().ok()));
        names.sort_unstable();
        Ok(names)
    }

    fn manifest(&self, domain: &Domain, name: &Name) -> io::Result<Option<Manifest>> {
        // One byte more than is allowed, so that a longer one is refused as such.
        let bytes = self.bucket.get(&key_of(domain, name), 0..Manifest::MAX_LEN as u64 + 1)?;
        // Its packs may be newer than any listing of ours.
        self.pools(domain).iter().for_each(|pool| pool.doubt());
        bytes.map(|bytes| Manifest::decode(&bytes)).transpose()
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
        Lock::hold(&*self.bucket, &self.node, Purpose::Push, |lock| {
            let pools = self.pools_since(domain, Instant::now())?;
            let mut packers = pools.each_ref().map(|pool| Packer::new(&*self.bucket, pool));
            let mut take = |entry: &Entry, hashes: &[Hash]| {
                let packer = &mut packers[usize::from(!entry.public)];
                let lacking = packer.lacking(hashes);
                progress.moved(lacking.len());
                packer.add(lacking.iter().zip(&read_checked(source, &lacking)?))
            };
            // Hot pages first, so that a start finds them in a few long ranges.
            for entry in manifest.parts.values() {
                let hot = Vec::from_iter(entry.hot.pages().pages());
                let mut hashes = Cursor::new(entry.blob).hashes(&hot, source)?;
                hashes.retain(|hash| *hash != ZERO);
                hashes.chunks(BATCH).try_for_each(|batch| take(entry, batch))?;
            }
            for entry in manifest.parts.values() {
                entry.blob.walk(source, progress, |_, nodes| {
                    take(entry, &Vec::from_iter(nodes.iter().map(|node| node.1)))
                })?;
            }
            packers.iter_mut().try_for_each(Packer::flush)?;
            lock.check()?;
            match clash {
                Clash::Refuse if self.bucket.create(&key_of(domain, name), &encoded)? => Ok(()),
                Clash::Refuse => clash.judge(name),
                Clash::Replace => self.bucket.put(&key_of(domain, name), &encoded),
            }
        })
    }

    fn remove(&self, domain: &Domain, name: &Name) -> io::Result<bool> {
        let key = key_of(domain, name);
        // A store answers a deletion alike whether or not there was anything to delete.
        let existed = self.bucket.get(&key, 0..1)?.is_some();
        if existed { self.bucket.delete(&key).and(Ok(true)) } else { Ok(false) }
    }

    fn collect(&self, domain: &Domain, progress: &Progress) -> io::Result<Collected> {
        Lock::hold(&*self.bucket, &self.node, Purpose::Collect, |lock| {
            collect::collect(self, lock, domain, progress)
        })
    }

    fn received_bytes(&self) -> u64 {
        self.bucket.received_bytes()
    }
}

fn key_of(domain: &Domain, name: &Name) -> String {
    format!("{domain}/templates/{name}")
}

fn damaged(why: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}
