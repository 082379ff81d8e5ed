//! The client's half of RDMA: tables of where a peer has staged pages, and READs by them.
//!
//! All of it is a guess that a hash confirms. Whatever does not come this way is asked for.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, hash_pages};

use super::dialer::{Answer, Dialer, Pace, SILENCE, exchange, only_wait};
use super::link::{Link, is_open};
use super::message::{Call, Reply, Tag, nonsense, tag};
use super::verbs::{Protection, Remote, Requester};
use crate::{Blob, Domain, Entry, Manifest};

/// The most tables that are kept for a domain, and the most pages in them.
const MAX_TABLES: usize = 1024;
const MAX_TAGS: usize = 1 << 21;

/// A reader for each domain that has had a start.
#[derive(Default)]
pub struct Readers(Mutex<HashMap<Domain, Arc<Reader>>>);

/// It has two locks, so that no fault waits while another template is staged.
#[derive(Default)]
struct Reader {
    /// The connection with which the peer's queue pair lives.
    control: Mutex<Option<Link>>,
    lane: Mutex<Option<Lane>>,
}

/// A queue pair, and what can be read through it.
struct Lane {
    requester: Requester,
    control: Arc<TcpStream>,
    /// The last to be expected comes first.
    tables: VecDeque<Table>,
}

struct Table {
    blob: Blob,
    start: Remote,
    /// Each page's tag and its place after `start`, in order.
    places: Vec<(Tag, u32)>,
}

impl Readers {
    /// Has the peer stage those of `manifest`'s regions that it has not. It is an error only if the
    /// peer cannot be reached at all.
    pub fn expect(&self, dialer: &Dialer, domain: &Domain, manifest: &Manifest) -> io::Result<()> {
        let reader = self.0.lock().entry(domain.clone()).or_default().clone();
        let regions = manifest.parts.iter().filter(|(part, _)| part.mappings().is_some());
        for (_, entry) in regions.filter(|(_, entry)| !reader.recalls(entry.blob)) {
            let mut control = reader.control.lock();
            if reader.recalls(entry.blob) {
                continue;
            }
            let link = control.take().filter(|link| is_open(link.socket()));
            let link = link.map_or_else(|| dialer.dial(), Ok).map_err(|it| dialer.blame(it))?;
            match reader.learn(&link, domain, entry) {
                Ok(outcome) => {
                    *control = Some(link);
                    if let Err(error) = outcome {
                        tracing::warn!("{}. Its pages will come by TCP", dialer.blame(error));
                        break;
                    }
                }
                Err(error) => {
                    *reader.lane.lock() = None;
                    return Err(dialer.blame(error));
                }
            }
        }
        Ok(())
    }

    /// Reads what it can of `hashes` into `pages`, and marks that in `found`.
    pub fn read(
        &self,
        dialer: &Dialer,
        domain: &Domain,
        hashes: &[Hash],
        pages: &mut [Page],
        found: &mut [bool],
    ) {
        let Some(reader) = self.0.lock().get(domain).cloned() else { return };
        let mut lane = reader.lane.lock();
        let Some(open) = alive(&mut lane) else { return };
        if let Err(error) = open.read(dialer, hashes, pages, found) {
            tracing::info!("{}. Asking for those pages instead", dialer.blame(error));
            *lane = None;
        }
    }
}

impl Reader {
    /// Whether there is a table for `blob`, which then comes first.
    fn recalls(&self, blob: Blob) -> bool {
        let mut lane = self.lane.lock();
        let Some(Lane { tables, .. }) = alive(&mut lane) else { return false };
        let table = tables.iter().position(|it| it.blob == blob).and_then(|at| tables.remove(at));
        table.map(|table| tables.push_front(table)).is_some()
    }

    /// Gets a table for `entry`. The outer error is the link's, and the inner one RDMA's alone.
    fn learn(&self, link: &Link, domain: &Domain, entry: &Entry) -> io::Result<io::Result<()>> {
        let ask = |call| exchange(link, Pace::Staging, domain, &call, &[], &mut only_wait);
        if alive(&mut self.lane.lock()).is_none() {
            let (own, far) = (link.socket().local_addr()?.ip(), link.socket().peer_addr()?.ip());
            let mut requester = match Protection::open(own).and_then(|it| Requester::new(&it)) {
                Ok(requester) => requester,
                Err(error) => return Ok(Err(error)),
            };
            let connected = match ask(Call::Pair(requester.endpoint()))?.reply.checked() {
                Ok(Reply::Paired(theirs)) => requester.connect(&theirs, far),
                Ok(_) => return Err(nonsense()),
                Err(error) => Err(error),
            };
            if connected.is_err() {
                return Ok(connected);
            }
            let control = link.socket().clone();
            *self.lane.lock() = Some(Lane { requester, control, tables: VecDeque::new() });
        }
        let hot = entry.hot.pages().runs().iter().cloned().flatten().collect();
        let Answer { reply, body } = ask(Call::Stage { blob: entry.blob, hot })?;
        let start = match reply.checked() {
            Ok(Reply::Staged(start)) => start,
            Ok(_) => return Err(nonsense()),
            Err(error) => return Ok(Err(error)),
        };
        let mut places = Vec::from_iter(body.as_chunks().0.iter().copied().zip(0..));
        places.sort_unstable();
        if let Some(lane) = &mut *self.lane.lock() {
            lane.keep(Table { blob: entry.blob, start, places });
        }
        Ok(Ok(()))
    }
}

/// The lane, unless the peer has let go of its end. A READ would take a second to find that out.
fn alive(lane: &mut Option<Lane>) -> Option<&mut Lane> {
    lane.take_if(|lane| !is_open(&lane.control));
    lane.as_mut()
}

impl Lane {
    fn keep(&mut self, table: Table) {
        self.tables.push_front(table);
        self.tables.truncate(MAX_TABLES);
        let mut tags = 0;
        self.tables.retain(|table| {
            tags += table.places.len();
            tags <= MAX_TAGS
        });
    }

    fn find(&self, hash: &Hash) -> Option<Remote> {
        self.tables.iter().find_map(|Table { start, places, .. }| {
            let at = places.binary_search_by_key(&tag(hash), |place| place.0).ok()?;
            Some(start.page(places[at].1))
        })
    }

    fn read(
        &mut self,
        dialer: &Dialer,
        hashes: &[Hash],
        pages: &mut [Page],
        found: &mut [bool],
    ) -> io::Result<()> {
        let known = hashes.iter().enumerate().filter_map(|(at, it)| Some((self.find(it)?, at)));
        let mut known = Vec::from_iter(known);
        // Neighbours then share a READ.
        known.sort_unstable();
        let (remotes, places): (Vec<_>, Vec<_>) = known.into_iter().unzip();
        let read = self.requester.read(&remotes, SILENCE)?;
        dialer.count(read.len() * PAGE_SIZE);
        for ((page, hash), at) in read.iter().zip(hash_pages(read)).zip(places) {
            if hash == hashes[at] {
                (pages[at], found[at]) = (*page, true);
            } else if tag(&hash) != tag(&hashes[at]) {
                return Err(io::Error::other("a READ gave a page other than the one staged there"));
            }
        }
        Ok(())
    }
}
