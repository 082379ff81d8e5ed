//! The server's half of RDMA: copies of files, in memory that peers read without its help.
//!
//! Each domain has a protection domain of its own, which holds its copies and its peers' queue
//! pairs. The device refuses a READ across two, whatever key it bears.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, TcpStream};
use std::sync::{Arc, Weak};
use std::time::Instant;

use memmap2::MmapMut;
use parking_lot::Mutex;
use quickmatch_mmtemplate::{Hash, PAGE_SIZE, ZERO};

use super::message::{Tag, tag};
use super::verbs::{Endpoint, Exposed, Protection, Remote, Responder};
use crate::blob::Cursor;
use crate::sources::Visitor;
use crate::{BATCH, Blob, Domain, Pages, Progress, Tier};

/// All that a server has pinned.
pub struct Stage {
    /// In pages. One file may take half, and the rest of it must be asked for.
    budget: usize,
    zones: Mutex<Vec<Weak<Zone>>>,
    /// Held while a copy is made, so that the room made for it stays free.
    copying: Mutex<()>,
}

/// One domain's copies at one of this host's addresses. They go with its last queue pair.
struct Zone {
    address: IpAddr,
    domain: Domain,
    protection: Arc<Protection>,
    copies: Mutex<Vec<Staged>>,
}

struct Staged {
    blob: Blob,
    memory: Exposed,
    tags: Vec<Tag>,
    asked: Instant,
}

/// A peer's way into one domain's copies.
pub struct Window {
    responder: Responder,
    zone: Arc<Zone>,
}

impl Window {
    /// What the peer must connect to.
    pub fn endpoint(&self) -> Endpoint {
        self.responder.endpoint()
    }

    /// Whose pages it shows.
    pub fn domain(&self) -> &Domain {
        &self.zone.domain
    }
}

impl Stage {
    /// One that pins at most `budget` pages, and loads nothing until a peer pairs.
    pub fn new(budget: usize) -> Self {
        Self { budget, zones: Mutex::default(), copying: Mutex::default() }
    }

    /// Pairs with the peer at the end of `socket`, which is entitled to `domain`.
    pub fn open(
        &self,
        socket: &TcpStream,
        domain: &Domain,
        theirs: &Endpoint,
    ) -> io::Result<Window> {
        let zone = self.zone(socket.local_addr()?.ip(), domain)?;
        let responder = Responder::new(&zone.protection, theirs, socket.peer_addr()?.ip())?;
        Ok(Window { responder, zone })
    }

    /// Where `blob`'s pages can be read through `window`, and the tag of each.
    pub fn show(
        &self,
        Window { zone, .. }: &Window,
        tier: &dyn Tier,
        blob: Blob,
        hot: &[u32],
    ) -> io::Result<(Remote, Vec<Tag>)> {
        if let Some(shown) = zone.find(blob) {
            return Ok(shown);
        }
        let source = Visitor(tier, &zone.domain);
        let hashes = choose(blob, hot, &source, zone.protection.max_pages().min(self.budget / 2))?;
        if hashes.is_empty() {
            return Ok(Default::default());
        }
        let _copying = self.copying.lock();
        if let Some(shown) = zone.find(blob) {
            return Ok(shown);
        }
        self.make_room(hashes.len());
        let mut copy = MmapMut::map_anon(hashes.len() * PAGE_SIZE)?;
        for (hashes, pages) in hashes.chunks(BATCH).zip(copy.as_chunks_mut().0.chunks_mut(BATCH)) {
            source.read(hashes, pages)?;
        }
        let memory = Exposed::new(&zone.protection, copy)?;
        let (remote, tags) = (memory.remote(), Vec::from_iter(hashes.iter().map(tag)));
        zone.copies.lock().push(Staged { blob, memory, tags: tags.clone(), asked: Instant::now() });
        Ok((remote, tags))
    }

    fn zone(&self, address: IpAddr, domain: &Domain) -> io::Result<Arc<Zone>> {
        let mut zones = self.zones.lock();
        zones.retain(|zone| zone.strong_count() > 0);
        let mut live = zones.iter().filter_map(Weak::upgrade);
        if let Some(zone) = live.find(|zone| (zone.address, &zone.domain) == (address, domain)) {
            return Ok(zone);
        }
        let (domain, protection) = (domain.clone(), Protection::open(address)?);
        let zone = Arc::new(Zone { address, domain, protection, copies: Mutex::default() });
        zones.push(Arc::downgrade(&zone));
        Ok(zone)
    }

    /// Drops the copies that were asked for longest ago, until `pages` more would fit.
    fn make_room(&self, pages: usize) {
        let zones = Vec::from_iter(self.zones.lock().iter().filter_map(Weak::upgrade));
        let mut copies = Vec::new();
        for zone in &zones {
            copies.extend(
                zone.copies.lock().iter().map(|it| (it.asked, it.tags.len(), zone, it.blob)),
            );
        }
        copies.sort_by_key(|&(asked, ..)| asked);
        let mut pinned = pages;
        for (_, len, zone, blob) in copies.into_iter().rev() {
            pinned += len;
            if pinned > self.budget {
                zone.copies.lock().retain(|copy| copy.blob != blob);
            }
        }
    }
}

impl Zone {
    fn find(&self, blob: Blob) -> Option<(Remote, Vec<Tag>)> {
        let mut copies = self.copies.lock();
        let copy = copies.iter_mut().find(|copy| copy.blob == blob)?;
        copy.asked = Instant::now();
        Some((copy.memory.remote(), copy.tags.clone()))
    }
}

/// Up to `most` of a file's distinct pages. The hot ones come first, so that a start needs few
/// READs, and then the index and the rest.
fn choose(blob: Blob, hot: &[u32], source: &dyn Pages, most: usize) -> io::Result<Vec<Hash>> {
    let (mut chosen, mut seen) = (Vec::new(), HashSet::from([ZERO]));
    let mut add = |hash| {
        if chosen.len() < most && seen.insert(hash) {
            chosen.push(hash);
        }
    };
    Cursor::new(blob).hashes(hot, source)?.into_iter().for_each(&mut add);
    blob.walk(source, &Progress::default(), |_, nodes| {
        nodes.iter().for_each(|node| add(node.1));
        Ok(())
    })?;
    Ok(chosen)
}
