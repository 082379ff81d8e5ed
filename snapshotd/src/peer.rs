//! Another host's templates, over TCP or RDMA.
//!
//! A [`Share`] serves a tier to the holders of keys, and a [`Peer`] is that tier at the far end.
//! Neither trusts the other with more than its key allows. docs/peers.md has the protocol.

mod admission;
mod dialer;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod grant;
mod key;
mod link;
mod message;
mod reader;
mod session;
mod share;
mod stage;
#[cfg(test)]
mod tests;
mod verbs;

use std::collections::HashSet;
use std::io;
use std::path::Path;

use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, ZERO, ZERO_PAGE};

use self::dialer::{Answer, Dialer, Pace};
pub use self::grant::{BadGrant, Grant};
pub use self::key::Key;
use self::message::{Call, Reply, Work, nonsense, unpack};
use self::reader::Readers;
pub use self::share::Share;
use crate::{BATCH, Clash, Collected, Domain, Manifest, Medium, Name, Pages, Progress, Tier};

/// The most templates that a peer may list for a domain.
const MAX_NAMES: usize = 1 << 18;

/// The tier that another host shares. It connects when it is first used, and again after a failure.
pub struct Peer {
    dialer: Dialer,
    readers: Option<Readers>,
}

impl Peer {
    /// The peer at `address`, which is `HOST:PORT`, that knows the key in the file `key`.
    pub fn tcp(address: &str, key: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self { dialer: Dialer::new(address, Key::read(key.as_ref())?)?, readers: None })
    }

    /// The same, but the pages of a start come by RDMA. It fails if this host has none.
    pub(crate) fn rdma(address: &str, key: impl AsRef<Path>) -> io::Result<Self> {
        let peer = Self::tcp(address, key)?;
        verbs::check()?;
        Ok(Self { readers: Some(Readers::default()), ..peer })
    }

    /// Makes a call, and has `take` find in the answer what was asked for.
    fn ask<T>(
        &self,
        domain: &Domain,
        call: Call,
        take: impl FnOnce(Reply, &[u8]) -> io::Result<T>,
    ) -> io::Result<T> {
        let Answer { reply, body } =
            self.dialer.call(Pace::Quick, domain, &call, &[], &mut dialer::only_wait)?;
        take(reply, &body).map_err(|error| self.dialer.blame(error))
    }

    /// Makes a call that may be long. `serve` gives the pages that the peer wants meanwhile.
    fn work(
        &self,
        domain: &Domain,
        (call, body): (Call, &[u8]),
        mut report: impl FnMut(Work),
        mut serve: impl FnMut(&[Hash]) -> io::Result<Vec<Page>>,
    ) -> io::Result<Reply> {
        let mut meanwhile = |reply| match reply {
            Reply::Working(work) => {
                report(work);
                Ok(None)
            }
            Reply::Wants(hashes) if hashes.len() <= BATCH && !hashes.contains(&ZERO) => {
                serve(&hashes).map(Some)
            }
            _ => Err(nonsense()),
        };
        Ok(self.dialer.call(Pace::Long, domain, &call, body, &mut meanwhile)?.reply)
    }
}

impl Tier for Peer {
    fn medium(&self) -> Medium {
        if self.readers.is_some() { Medium::Rdma } else { Medium::Tcp }
    }

    fn holds(&self, domain: &Domain, hashes: &[Hash]) -> io::Result<Vec<bool>> {
        self.ask(domain, Call::Holds(hashes.into()), |reply, _| match reply {
            Reply::Found(found) if found.len() == hashes.len() => Ok(found),
            _ => Err(nonsense()),
        })
    }

    fn read(&self, domain: &Domain, hashes: &[Hash], pages: &mut [Page]) -> io::Result<Vec<bool>> {
        let mut found = vec![false; hashes.len()];
        if let Some(readers) = &self.readers {
            readers.read(&self.dialer, domain, hashes, pages, &mut found);
        }
        let rest = Vec::from_iter((0..hashes.len()).filter(|&at| !found[at]));
        if rest.is_empty() {
            return Ok(found);
        }
        self.ask(domain, Call::Read(rest.iter().map(|&at| hashes[at]).collect()), |reply, body| {
            let Reply::Found(sent) = reply else { return Err(nonsense()) };
            if sent.len() != rest.len() {
                return Err(nonsense());
            }
            let places = Vec::from_iter(rest.iter().zip(sent).filter(|it| it.1).map(|it| *it.0));
            for (&at, page) in places.iter().zip(unpack(body, places.len())?) {
                (pages[at], found[at]) = (*page, true);
            }
            Ok(found)
        })
    }

    fn names(&self, domain: &Domain) -> io::Result<Vec<Name>> {
        let mut all: Vec<Name> = Vec::new();
        loop {
            let call = Call::Names { after: all.last().cloned() };
            let names = self.ask(domain, call, |reply, _| match reply {
                Reply::Names(names) if all.len() + names.len() > MAX_NAMES => {
                    Err(io::Error::other(format!("it lists over {MAX_NAMES} templates")))
                }
                Reply::Names(names)
                    if all.last().into_iter().chain(&names).is_sorted_by(|a, b| a < b) =>
                {
                    Ok(names)
                }
                _ => Err(nonsense()),
            })?;
            let is_last = names.len() < message::NAMES;
            all.extend(names);
            if is_last {
                return Ok(all);
            }
        }
    }

    fn manifest(&self, domain: &Domain, name: &Name) -> io::Result<Option<Manifest>> {
        self.ask(domain, Call::Manifest(name.clone()), |reply, body| match reply {
            Reply::Exists(exists) => exists.then(|| Manifest::decode(body)).transpose(),
            _ => Err(nonsense()),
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
        let total = manifest.bytes();
        // Enough for every page and its index, twice over.
        let most = 3 * total / PAGE_SIZE as u64 + BATCH as u64;
        let (mut seen, mut allowance) = (Work { total, ..Work::default() }, most);
        let report = |work: Work| {
            let moved = work.moved.min(most);
            seen.follow(Work { done: work.done.min(total), total, moved }, progress);
        };
        let (mut own_error, offered) = (None, offered(manifest, source)?);
        let serve = |hashes: &[Hash]| {
            allowance = allowance.checked_sub(hashes.len().max(1) as u64).ok_or_else(nonsense)?;
            if !hashes.iter().all(|hash| offered.contains(&start_of(hash))) {
                return Err(nonsense());
            }
            let mut pages = vec![ZERO_PAGE; hashes.len()];
            let read = source.read(hashes, &mut pages);
            read.map_err(|error| own_error.insert(error).kind().into()).and(Ok(pages))
        };
        let call = (Call::Receive(name.clone(), clash), &manifest.encode()?[..]);
        // A failure of `source` is not the peer's.
        match self.work(domain, call, report, serve).map_err(|it| own_error.unwrap_or(it))? {
            Reply::Exists(true) => Ok(()),
            _ => Err(self.dialer.blame(nonsense())),
        }
    }

    fn remove(&self, domain: &Domain, name: &Name) -> io::Result<bool> {
        match self.work(domain, (Call::Remove(name.clone()), &[]), drop, |_| Err(nonsense()))? {
            Reply::Exists(existed) => Ok(existed),
            _ => Err(self.dialer.blame(nonsense())),
        }
    }

    fn collect(&self, domain: &Domain, progress: &Progress) -> io::Result<Collected> {
        let mut seen = Work::default();
        let report = |work| seen.follow(work, progress);
        match self.work(domain, (Call::Collect, &[]), report, |_| Err(nonsense()))? {
            Reply::Collected { freed_bytes, kept_bytes } => {
                Ok(Collected { freed_bytes, kept_bytes })
            }
            _ => Err(self.dialer.blame(nonsense())),
        }
    }

    fn expect(&self, domain: &Domain, manifest: &Manifest) -> io::Result<()> {
        self.readers.as_ref().map_or(Ok(()), |all| all.expect(&self.dialer, domain, manifest))
    }

    fn received_bytes(&self) -> u64 {
        self.dialer.received_bytes()
    }
}

/// The pages that the receiver of a push may ask for.
fn offered(manifest: &Manifest, source: &dyn Pages) -> io::Result<HashSet<[u8; 12]>> {
    let mut pages = HashSet::new();
    for entry in manifest.parts.values() {
        entry.blob.walk(source, &Progress::default(), |_, nodes| {
            pages.extend(nodes.iter().map(|node| start_of(&node.1)));
            Ok(())
        })?;
    }
    Ok(pages)
}

/// Enough of a hash that nobody can find another that shares it.
fn start_of(hash: &Hash) -> [u8; 12] {
    hash.as_bytes().as_chunks().0[0]
}
