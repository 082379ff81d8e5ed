//! Freeing pages that nothing needs, while templates are being stored and VMs are running.
//!
//! What is needed is what the templates that are held, with a name or by a VM, say. A pack on which
//! a draft has counted since the collection began is left for the next. Pages are durable in their
//! new pack before the old one goes, and whoever is reading that one still has it open.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use quickmatch_mmtemplate::{Hash, ZERO_PAGE, hash_pages};

use super::appender::Appender;
use super::pack::Pack;
use super::pool::Pool;
use super::{Disk, Local};
use crate::{BATCH, Blob, Collected, Domain, Listed, Progress, Tier};

/// A pack is written again once this share of it is garbage: a tenth.
const WASTE: usize = 10;

/// Packs under this many pages are merged, since each costs two descriptors.
const SMALL: u32 = 1024;

/// No draft has this number.
const COLLECTOR: u64 = u64::MAX;

/// A pool's packs as the collection found them, each with a mark for every page that is needed.
struct Marks {
    pool: Arc<Pool>,
    packs: HashMap<u16, (Arc<Pack>, Vec<bool>)>,
}

pub(super) fn collect(disk: &Disk, domain: &Domain, progress: &Progress) -> io::Result<Collected> {
    let _alone = disk.upkeep.lock();
    let pools = disk.pools(domain)?;
    let bytes = || pools.iter().map(|pool| pool.bytes()).sum::<u64>();
    let [mut public, mut own] = pools.clone().map(Marks::new);
    // Nobody knows what an unreadable template needs, and its owner may yet put it right.
    if let Some((name, why)) = disk.unreadable(Some(domain)) {
        return Err(in_the_way(&format!("the template {name} is unusable"), why));
    }
    let mut is_public_known = disk.unreadable(None).is_none();

    let claims = disk.claims();
    let blobs = claims.iter().flat_map(|it| it.blobs.iter().map(|blob| (&it.domain, blob)));
    let blobs = HashSet::<(&Domain, &Blob)>::from_iter(blobs);
    blobs.iter().filter(|it| it.0 == domain).for_each(|(_, blob)| progress.expect(blob.bytes));
    for (owner, blob) in blobs {
        // The caller is not to learn the sizes of other domains' files.
        let progress = if owner == domain { progress } else { &Progress::default() };
        let marked = blob.walk(&Local(disk, owner), progress, |_, nodes| {
            let rest = public.mark(nodes.iter().map(|node| node.1).collect())?;
            // A page that is not listed may yet be there, so no slot can be called garbage.
            let is_whole = match owner == domain {
                true => own.mark(rest)?.is_empty(),
                false => !disk.holds(owner, &rest)?.contains(&false),
            };
            is_whole.then_some(()).ok_or_else(super::missing)
        });
        match marked {
            Err(why) if owner == domain => return Err(in_the_way(&user(disk, domain, blob), why)),
            marked => is_public_known &= marked.is_ok(),
        }
    }

    let mut freed_bytes = own.sweep(disk, progress)?;
    if is_public_known {
        freed_bytes += public.sweep(disk, progress)?;
    }
    Ok(Collected { freed_bytes, kept_bytes: bytes() })
}

fn user(disk: &Disk, domain: &Domain, damaged: &Blob) -> String {
    let has = |listed: &Listed| listed.as_ref().is_ok_and(|it| it.claim.blobs.contains(damaged));
    match disk.list(domain).iter().find(|(_, listed)| has(listed)) {
        Some((name, _)) => format!("the template {name} is damaged"),
        None => "the template of a running VM is damaged".into(),
    }
}

fn in_the_way(what: &str, why: impl std::fmt::Display) -> io::Error {
    let why = format!("{what}, so nothing was freed: {why}. Verify, and delete what stays damaged");
    io::Error::new(io::ErrorKind::InvalidData, why)
}

impl Marks {
    fn new(pool: Arc<Pool>) -> Self {
        let packs = pool.packs();
        let locked = pool.state.write();
        packs.iter().for_each(|(_, pack)| pack.is_wanted.store(pack.is_pinned(), SeqCst));
        drop(locked);
        let unmarked = |pack: Arc<Pack>| (pack.clone(), vec![false; pack.len() as usize]);
        Self { pool, packs: packs.into_iter().map(|(at, pack)| (at, unmarked(pack))).collect() }
    }

    /// Marks one copy of each page. Gives those that have none.
    fn mark(&mut self, hashes: Vec<Hash>) -> io::Result<Vec<Hash>> {
        let (mut finder, mut rest) = (self.pool.finder(), Vec::new());
        for hash in hashes {
            let mut copies = finder.copies(&hash, 0)?;
            if copies.len() > 1 {
                // The copy that stays must be a sound one, and the same one for every template.
                copies.sort_by_key(|place| (place.pack, place.page));
                copies.retain(|&place| {
                    let mut page = [ZERO_PAGE];
                    finder.pack(place).read(place.page.into(), &mut page);
                    hash_pages(&page) == [hash]
                });
            }
            match copies.first() {
                Some(place) => {
                    let marks = self.packs.get_mut(&place.pack);
                    marks.into_iter().for_each(|(_, marks)| marks[usize::from(place.page)] = true);
                }
                None => rest.push(hash),
            }
        }
        Ok(rest)
    }

    /// Gives the bytes freed.
    fn sweep(self, disk: &Disk, progress: &Progress) -> io::Result<u64> {
        let small = self
            .packs
            .values()
            .filter(|(pack, marks)| pack.len() < SMALL && marks.contains(&true))
            .count();
        let mut victims =
            Vec::from_iter(self.packs.iter().filter_map(|(&number, (pack, marks))| {
                let needed = marks.iter().filter(|&&is_needed| is_needed).count();
                let is_wasteful = (marks.len() - needed) * WASTE >= marks.len();
                (is_wasteful || small > 1 && pack.len() < SMALL).then_some((needed, number))
            }));
        // Those that cost nothing go first, and each group frees room for the next.
        victims.sort_unstable();
        let (empty, mut rest) = victims.split_at(victims.partition_point(|it| it.0 == 0));
        let mut freed = self.replace(empty, disk, progress)?;
        while !rest.is_empty() {
            let sums =
                rest.iter().scan(0, |sum, victim| Some(std::mem::replace(sum, *sum + victim.0)));
            let (group, later) =
                rest.split_at(sums.take_while(|&sum| sum < 16 * SMALL as usize).count());
            match self.replace(group, disk, progress) {
                // Compaction can wait, and the caller should hear of the room that there is now.
                Err(error) if error.kind() == io::ErrorKind::StorageFull && freed > 0 => break,
                more => freed += more?,
            }
            rest = later;
        }
        Ok(freed)
    }

    /// Moves the marked pages of some packs to a new one, and deletes those.
    fn replace(
        &self,
        victims: &[(usize, u16)],
        disk: &Disk,
        progress: &Progress,
    ) -> io::Result<u64> {
        let mut numbers = Vec::from_iter(victims.iter().map(|victim| victim.1));
        let locked = self.pool.state.write();
        numbers.retain(|number| !self.packs[number].0.is_wanted.load(SeqCst));
        let packs = Vec::from_iter(numbers.iter().map(|number| &self.packs[number]));
        packs.iter().for_each(|(pack, _)| pack.is_condemned.store(true, SeqCst));
        drop(locked);

        let mut appender = Appender::new(self.pool.clone(), &disk.scratch, COLLECTOR);
        let moved =
            packs.iter().try_for_each(|(pack, marks)| rescue(pack, marks, &mut appender, progress));
        let new = moved.and_then(|()| appender.commit()).inspect_err(|_| {
            packs.iter().for_each(|(pack, _)| pack.is_condemned.store(false, SeqCst));
        })?;
        self.pool.state.write().remove(&numbers);
        packs.iter().try_for_each(|(pack, _)| pack.delete())?;
        let old: u64 = packs.iter().map(|(pack, _)| pack.bytes()).sum();
        Ok(old - new.iter().map(|pin| pin.0.bytes()).sum::<u64>())
    }
}

fn rescue(pack: &Pack, marks: &[bool], into: &mut Appender, progress: &Progress) -> io::Result<()> {
    progress.expect(pack.bytes());
    let mut pages = vec![ZERO_PAGE; BATCH];
    for (first, marks) in (0..).step_by(BATCH).zip(marks.chunks(BATCH)) {
        let pages = &mut pages[..marks.len()];
        if marks.contains(&true) {
            // Unlike a lookup, this must not take a passing error for damage.
            pack.read_exactly(first, pages)?;
            let all = hash_pages(pages).into_iter().zip(&*pages).zip(marks);
            into.append(&Vec::from_iter(all.filter(|it| *it.1).map(|it| it.0)))?;
        }
        progress.advance(size_of_val(pages) as u64);
    }
    Ok(())
}
