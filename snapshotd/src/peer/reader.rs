//! The client's half of RDMA: tables of where a peer has staged pages, and READs by them.
//!
//! All of it is a guess that a hash confirms. Whatever does not come this way is asked for.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, hash_pages};

use self::Setback::Rdma;
use super::dialer::{Answer, Dialer, Pace, SILENCE, exchange, only_wait};
use super::link::{Link, is_open};
use super::message::{Call, Reply, Tag, nonsense, tag};
use super::verbs::{Protection, Remote, Requester, STALE};
use crate::{Blob, Domain, Entry, Manifest};

/// The most tables that are kept for a domain, and the most pages in them.
const MAX_TABLES: usize = 1024;
const MAX_TAGS: usize = 1 << 21;

/// How long RDMA is left alone after it fails, so that a broken fabric does not slow every start.
const REST: Duration = Duration::from_secs(30);
/// How long a start waits for another's staging, before it does without.
const QUEUEING: Duration = Duration::from_secs(2);

/// A reader for each domain that has had a start.
#[derive(Default)]
pub struct Readers(Mutex<HashMap<Domain, Arc<Reader>>>);

/// Its locks are apart, so that no fault waits while another template is staged.
#[derive(Default)]
struct Reader {
    /// The connection with which the peer's queue pair lives.
    control: Mutex<Option<Link>>,
    lane: Mutex<Option<Lane>>,
    /// When RDMA itself last failed.
    failed: Mutex<Option<Instant>>,
}

enum Setback {
    /// The peer cannot be reached.
    Link(io::Error),
    /// It can still be asked for pages.
    Rdma(io::Error),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Link(error)
    }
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
    /// Has the peer stage those of `manifest`'s regions that it has not. If only RDMA fails, that
    /// is no error.
    pub fn expect(&self, dialer: &Dialer, domain: &Domain, manifest: &Manifest) -> io::Result<()> {
        let reader = self.0.lock().entry(domain.clone()).or_default().clone();
        let mut regions = manifest.parts.iter().filter(|(part, _)| part.mappings().is_some());
        match regions.try_for_each(|(_, entry)| reader.prepare(dialer, domain, entry)) {
            Ok(()) => {}
            Err(Setback::Rdma(error)) => warn(dialer, error),
            Err(Setback::Link(error)) => return Err(dialer.blame(error)),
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
            *lane = None;
            // The peer has only dropped a copy, which the next start has it make again.
            if error.kind() != STALE {
                reader.rest();
                warn(dialer, error);
            }
        }
    }
}

fn warn(dialer: &Dialer, error: io::Error) {
    tracing::warn!("{}. Its pages come by TCP for now", dialer.blame(error));
}

impl Reader {
    /// Whether there is a table for `blob`, which then comes first.
    fn recalls(&self, blob: Blob) -> bool {
        let mut lane = self.lane.lock();
        let Some(Lane { tables, .. }) = alive(&mut lane) else { return false };
        let table = tables.iter().position(|it| it.blob == blob).and_then(|at| tables.remove(at));
        table.map(|table| tables.push_front(table)).is_some()
    }

    fn rest(&self) {
        *self.failed.lock() = Some(Instant::now());
    }

    /// Sees that there is a table for `entry`, unless RDMA has lately failed.
    fn prepare(&self, dialer: &Dialer, domain: &Domain, entry: &Entry) -> Result<(), Setback> {
        if self.recalls(entry.blob) || self.failed.lock().is_some_and(|at| at.elapsed() < REST) {
            return Ok(());
        }
        let control = self.control.try_lock_for(QUEUEING);
        let mut control = control.ok_or_else(|| Rdma(io::Error::other("it is slow to stage")))?;
        if self.recalls(entry.blob) {
            return Ok(());
        }
        let link = control.take().filter(|link| is_open(link.socket()));
        let link = link.map_or_else(|| dialer.dial(), Ok)?;
        let learnt = self.learn(&link, domain, entry);
        match learnt {
            Err(Setback::Link(_)) => *self.lane.lock() = None,
            _ => *control = Some(link),
        }
        learnt
    }

    fn learn(&self, link: &Link, domain: &Domain, entry: &Entry) -> Result<(), Setback> {
        if alive(&mut self.lane.lock()).is_none() {
            let lane = Lane::open(link, domain).inspect_err(|setback| {
                if matches!(setback, Rdma(_)) {
                    self.rest();
                }
            })?;
            *self.lane.lock() = Some(lane);
        }
        let hot = entry.hot.pages().runs().iter().cloned().flatten().collect();
        let (Reply::Staged(start), tags) =
            ask(link, domain, Call::Stage { blob: entry.blob, hot })?
        else {
            return Err(nonsense().into());
        };
        let mut places = Vec::from_iter(tags.as_chunks().0.iter().copied().zip(0..));
        places.sort_unstable();
        if let Some(lane) = &mut *self.lane.lock() {
            lane.keep(Table { blob: entry.blob, start, places });
        }
        Ok(())
    }
}

fn ask(link: &Link, domain: &Domain, call: Call) -> Result<(Reply, Vec<u8>), Setback> {
    let Answer { reply, body } = exchange(link, Pace::Staging, domain, &call, &[], &mut only_wait)?;
    Ok((reply.checked().map_err(Rdma)?, body))
}

/// The lane, unless the peer has let go of its end. A READ would take a second to find that out.
fn alive(lane: &mut Option<Lane>) -> Option<&mut Lane> {
    lane.take_if(|lane| !is_open(&lane.control));
    lane.as_mut()
}

impl Lane {
    fn open(link: &Link, domain: &Domain) -> Result<Self, Setback> {
        let control = link.socket().clone();
        let protection = Protection::open(control.local_addr()?.ip()).map_err(Rdma)?;
        let mut requester = Requester::new(&protection).map_err(Rdma)?;
        let (Reply::Paired(theirs), _) = ask(link, domain, Call::Pair(requester.endpoint()))?
        else {
            return Err(nonsense().into());
        };
        requester.connect(&theirs, control.peer_addr()?.ip()).map_err(Rdma)?;
        Ok(Self { requester, control, tables: VecDeque::new() })
    }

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
                return Err(STALE.into());
            }
        }
        Ok(())
    }
}
