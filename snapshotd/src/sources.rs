//! Every place where a page may be, nearest first.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Hash, Page, Pool, Pools, ZERO_PAGE, hash_pages};

use crate::{Disk, Domain, Medium, Name, Pages, Tier};

/// How long a tier that has failed is asked last, so that not every fault waits for it.
const DISGRACE: Duration = Duration::from_secs(30);

pub(crate) struct Sources {
    pub pools: Pools,
    pub disk: Arc<Disk>,
    /// The disk is among them.
    pub tiers: Vec<Source>,
}

pub(crate) struct Source {
    pub name: Name,
    pub tier: Arc<dyn Tier>,
    failed: Mutex<Option<Instant>>,
}

/// The pages that one domain can have, from wherever they are. Each has been checked.
#[derive(Clone)]
pub(crate) struct Reader {
    sources: Arc<Sources>,
    domain: Domain,
    pub pool: Pool,
}

impl Sources {
    pub fn new(disk: Arc<Disk>, others: Vec<(Name, Arc<dyn Tier>)>) -> Arc<Self> {
        let own = ("disk".parse().expect("it is a name"), disk.clone() as _);
        let all = others.into_iter().chain([own]);
        let mut tiers =
            Vec::from_iter(all.map(|(name, tier)| Source { name, tier, failed: None.into() }));
        tiers.sort_by_key(|source| source.tier.medium());
        Arc::new(Self { pools: Pools::default(), disk, tiers })
    }

    pub fn reader(self: &Arc<Self>, domain: &Domain) -> Reader {
        let pool = self.pools.domain(domain.as_str());
        Reader { sources: self.clone(), domain: domain.clone(), pool }
    }

    /// One of those that the operator named.
    pub fn named(&self, name: &Name) -> io::Result<&Source> {
        let others = || self.tiers.iter().filter(|source| source.tier.medium() != Medium::Disk);
        others().find(|source| source.name == *name).ok_or_else(|| {
            let known = match Vec::from_iter(others().map(|source| source.name.as_str())).join(", ")
            {
                none if none.is_empty() => "no --tier".into(),
                names => format!("only {names}"),
            };
            io::Error::new(
                ErrorKind::NotFound,
                format!("there is no tier {name}: the server has {known}"),
            )
        })
    }

    /// In the order in which to ask them.
    fn ranked(&self) -> Vec<&Source> {
        let mut all = Vec::from_iter(&self.tiers);
        all.sort_by_cached_key(|it| it.failed.lock().is_some_and(|at| at.elapsed() < DISGRACE));
        all
    }
}

impl Source {
    /// Makes a call, whose error then names the tier.
    pub fn ask<T>(&self, call: impl FnOnce(&dyn Tier) -> io::Result<T>) -> io::Result<T> {
        call(&*self.tier).map_err(|error| {
            // Whatever the tier could not find, it was not what the caller named.
            let kind = Some(error.kind()).filter(|&kind| kind != ErrorKind::NotFound);
            io::Error::new(
                kind.unwrap_or(ErrorKind::Other),
                format!("the tier {}: {error}", self.name),
            )
        })
    }

    /// Says which pages it gave, and gave right.
    fn read(&self, domain: &Domain, hashes: &[Hash], pages: &mut [Page]) -> io::Result<Vec<bool>> {
        let outcome = self.ask(|tier| tier.read(domain, hashes, pages));
        let earlier =
            std::mem::replace(&mut *self.failed.lock(), outcome.is_err().then(Instant::now));
        if let (Err(error), None) = (&outcome, earlier) {
            tracing::warn!("Could not read from {}", error.to_string().escape_debug());
        }
        let mut found = outcome?;
        if self.tier.medium() != Medium::Disk && found.contains(&true) {
            for ((found, hash), actual) in found.iter_mut().zip(hashes).zip(hash_pages(pages)) {
                if *found && *hash != actual {
                    tracing::error!("The tier {} gave a wrong page for {hash}", self.name);
                    *found = false;
                }
            }
        }
        Ok(found)
    }
}

impl Reader {
    /// Whether each page is said to be somewhere other than in memory.
    pub fn holds_all(&self, hashes: &[Hash]) -> io::Result<()> {
        let (mut lacking, mut failure) = (hashes.to_vec(), None);
        for source in self.sources.ranked() {
            if lacking.is_empty() {
                break;
            }
            match source.ask(|tier| tier.holds(&self.domain, &lacking)).map(Vec::into_iter) {
                Ok(mut found) => lacking.retain(|_| found.next() != Some(true)),
                Err(error) => failure = Some(error),
            }
        }
        if lacking.is_empty() { Ok(()) } else { Err(unavailable(failure)) }
    }
}

impl Pages for Reader {
    fn read(&self, hashes: &[Hash], pages: &mut [Page]) -> io::Result<()> {
        let (mut lacking, mut failure) = (Vec::new(), None);
        for (at, hash) in hashes.iter().enumerate() {
            lacking.extend((!self.pool.read(hash, &mut pages[at])?).then_some(at));
        }
        for source in self.sources.ranked() {
            let outcome = match lacking.len() {
                0 => break,
                all if all == hashes.len() => source.read(&self.domain, hashes, pages),
                some => {
                    let wanted = Vec::from_iter(lacking.iter().map(|&at| hashes[at]));
                    let mut given = vec![ZERO_PAGE; some];
                    let found = source.read(&self.domain, &wanted, &mut given);
                    lacking.iter().zip(given).for_each(|(&at, page)| pages[at] = page);
                    found
                }
            };
            match outcome.map(Vec::into_iter) {
                Ok(mut found) => lacking.retain(|_| found.next() != Some(true)),
                Err(error) => failure = Some(error),
            }
        }
        if lacking.is_empty() { Ok(()) } else { Err(unavailable(failure)) }
    }
}

/// A domain's pages in one tier alone. Each has been checked.
pub(crate) struct Visitor<'a>(pub &'a dyn Tier, pub &'a Domain);

impl Pages for Visitor<'_> {
    fn read(&self, hashes: &[Hash], pages: &mut [Page]) -> io::Result<()> {
        let is_whole = !self.0.read(self.1, hashes, pages)?.contains(&false);
        (is_whole && hash_pages(pages) == hashes).then_some(()).ok_or_else(crate::disk::missing)
    }
}

fn unavailable(failure: Option<io::Error>) -> io::Error {
    match failure {
        Some(error) => io::Error::other(format!("a page cannot be had from {error}")),
        None => crate::disk::missing(),
    }
}
