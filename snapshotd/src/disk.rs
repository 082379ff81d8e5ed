//! This host's durable store.
//!
//! | In its folder | Is |
//! |---|---|
//! | `node` | The version of this layout, and the node's id |
//! | `pools/DOMAIN/`, `pools/_public/` | Packs of pages |
//! | `templates/DOMAIN/NAME` | A manifest. Its pages are durable before it has this name |
//! | `scratch/` | What is unfinished. It is emptied at each start |

mod appender;
mod collect;
mod draft;
pub(crate) mod files;
mod index;
mod names;
mod pack;
mod pool;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::{fs, io};

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Hash, Page};

pub use self::draft::Draft;
pub use self::names::{Clash, Listed};
use self::pool::Pool;
use crate::template::Claim;
use crate::{Collected, Domain, Manifest, Medium, Name, Pages, Progress, Template, Tier};

/// How `node` begins. The number is raised whenever an older Quickmatch would misread the folder.
const FORMAT: &str = "quickmatch templates 1";

/// The templates in a folder. Only one process may have it open.
pub struct Disk {
    root: PathBuf,
    pub(crate) scratch: PathBuf,
    node: String,
    pools: Mutex<HashMap<String, Arc<Pool>>>,
    named: Mutex<BTreeMap<Domain, BTreeMap<Name, Listed>>>,
    /// Held while a name is given or taken away, so that the map and the folder agree.
    renaming: Mutex<()>,
    /// What is needed of the pools.
    claims: Mutex<Vec<Weak<Claim>>>,
    /// How many claims there have ever been.
    admitted: AtomicUsize,
    /// Held by a collection or a check.
    upkeep: Mutex<()>,
}

impl Disk {
    /// Uses `root`, making it if need be.
    pub fn open(root: &Path) -> io::Result<Self> {
        files::create_folder(root)?;
        let scratch = root.join("scratch");
        files::create_folder(&scratch)?;
        let node = read_node(root, &scratch)?;
        for path in files::entries(&scratch)? {
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
        }
        let (pools, named, renaming, claims, admitted, upkeep) = Default::default();
        let disk = Self {
            root: root.into(),
            scratch,
            node,
            pools,
            named,
            renaming,
            claims,
            admitted,
            upkeep,
        };
        files::create_folder(&root.join("pools"))?;
        disk.read_names()?;
        disk.domains().iter().try_for_each(|domain| disk.pools(domain).map(drop))?;
        Ok(disk)
    }

    /// What tells this folder from any other, for as long as it lasts.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// Begins a template.
    pub fn draft<'a>(&'a self, domain: &Domain, progress: &'a Progress) -> io::Result<Draft<'a>> {
        Draft::new(self, domain, progress)
    }

    /// The size of the domain's pool and the public one.
    pub fn bytes(&self, domain: &Domain) -> io::Result<u64> {
        Ok(self.pools(domain)?.iter().map(|pool| pool.bytes()).sum())
    }

    /// Hashes all that a domain can read. Gives how many pages were not as they were listed.
    pub(crate) fn check(&self, domain: &Domain, progress: &Progress) -> io::Result<u64> {
        let (_alone, mut corrected) = (self.upkeep.lock(), 0);
        progress.expect(self.bytes(domain)?);
        for pool in self.pools(domain)? {
            for (number, pack) in pool.packs() {
                pack.check(|page, hash| {
                    corrected += 1;
                    pool.state.write().enter(number, page, &[*hash])
                })?;
                progress.advance(pack.bytes());
            }
        }
        Ok(corrected)
    }

    /// The public pool, and then the domain's.
    fn pools(&self, domain: &Domain) -> io::Result<[Arc<Pool>; 2]> {
        let mut pools = self.pools.lock();
        let mut open = |name: &str| match pools.get(name) {
            Some(pool) => io::Result::Ok(pool.clone()),
            None => {
                let pool = Pool::open(self.root.join("pools").join(name), &self.scratch)?;
                Ok(pools.entry(name.into()).or_insert(pool.into()).clone())
            }
        };
        Ok([open(Domain::PUBLIC)?, open(domain.as_str())?])
    }

    /// The same, but it makes none, so that a peer who only reads leaves nothing behind.
    fn open_pools(&self, domain: &Domain) -> Vec<Arc<Pool>> {
        let pools = self.pools.lock();
        [Domain::PUBLIC, domain.as_str()].iter().filter_map(|it| pools.get(*it).cloned()).collect()
    }

    /// Whether the public pool has a page.
    pub(crate) fn is_public(&self, hash: Hash) -> io::Result<bool> {
        let (public, mut found) = (self.pools.lock().get(Domain::PUBLIC).cloned(), [false]);
        public.iter().try_for_each(|pool| pool.holds(&[hash], &mut found)).and(Ok(found[0]))
    }

    /// Keeps a template's pages for as long as anyone holds it.
    fn admit(&self, template: &Template) {
        let mut claims = self.claims.lock();
        // Only when it would grow, so that to open a folder costs the same for each template.
        if claims.len() == claims.capacity() {
            claims.retain(|claim| claim.strong_count() > 0);
            let live = claims.len();
            claims.reserve(live);
        }
        claims.push(Arc::downgrade(&template.claim));
        self.admitted.fetch_add(1, Relaxed);
    }

    /// A count that changes when a template is let go, and so there may be garbage.
    pub(crate) fn released(&self) -> usize {
        let claims = self.claims.lock();
        self.admitted.load(Relaxed) - claims.iter().filter(|it| it.strong_count() > 0).count()
    }

    fn claims(&self) -> Vec<Arc<Claim>> {
        self.claims.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

fn read_node(root: &Path, scratch: &Path) -> io::Result<String> {
    let path = root.join("node");
    if !path.try_exists()? {
        let id = getrandom::u64().map_err(io::Error::other)?;
        files::stage(scratch, format!("{FORMAT}\n{id:016x}\n").as_bytes())?.persist(&path)?;
        files::sync_folder(root)?;
    }
    let text = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
    match Vec::from_iter(text.lines())[..] {
        [FORMAT, id] if id.parse::<Name>().is_ok() => Ok(id.into()),
        _ => Err(io::Error::other(format!(
            "{} is damaged, or in a newer format than {FORMAT:?}",
            path.display()
        ))),
    }
}

impl Tier for Disk {
    fn medium(&self) -> Medium {
        Medium::Disk
    }

    fn holds(&self, domain: &Domain, hashes: &[Hash]) -> io::Result<Vec<bool>> {
        let mut found = vec![false; hashes.len()];
        self.open_pools(domain).iter().try_for_each(|pool| pool.holds(hashes, &mut found))?;
        Ok(found)
    }

    /// Unlike other tiers, it gives only pages that it has checked.
    fn read(&self, domain: &Domain, hashes: &[Hash], pages: &mut [Page]) -> io::Result<Vec<bool>> {
        let mut found = vec![false; hashes.len()];
        self.open_pools(domain).iter().try_for_each(|pool| pool.read(hashes, pages, &mut found))?;
        Ok(found)
    }

    fn names(&self, domain: &Domain) -> io::Result<Vec<Name>> {
        Ok(self.list(domain).into_iter().map(|(name, _)| name).collect())
    }

    fn manifest(&self, domain: &Domain, name: &Name) -> io::Result<Option<Manifest>> {
        let template = self.find(domain, name).transpose();
        let template = template.map_err(|why| io::Error::new(io::ErrorKind::InvalidData, &*why))?;
        Ok(template.map(|template| Manifest::clone(&template.manifest())))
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
        self.check_room(domain, name, clash)?;
        let mut draft = self.draft(domain, progress)?;
        manifest.parts.values().try_for_each(|entry| draft.copy(entry, source))?;
        draft.publish(name, manifest.clone(), clash).map(drop)
    }

    fn remove(&self, domain: &Domain, name: &Name) -> io::Result<bool> {
        self.remove_if(domain, name, |_| true)
    }

    fn collect(&self, domain: &Domain, progress: &Progress) -> io::Result<Collected> {
        collect::collect(self, domain, progress)
    }

    fn received_bytes(&self) -> u64 {
        0
    }
}

pub(crate) fn missing() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "some of its pages are missing or damaged")
}

/// The pages that a domain has on this disk.
pub(crate) struct Local<'a>(pub &'a Disk, pub &'a Domain);

impl Pages for Local<'_> {
    fn read(&self, hashes: &[Hash], pages: &mut [Page]) -> io::Result<()> {
        if self.0.read(self.1, hashes, pages)?.contains(&false) {
            return Err(missing());
        }
        Ok(())
    }
}
