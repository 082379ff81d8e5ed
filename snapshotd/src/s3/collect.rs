//! Freeing pages that no template needs, while other nodes read.
//!
//! Pages are in their new pack before the old one goes, and a reader that misses the old one lists
//! the pool again.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Instant;

use quickmatch_mmtemplate::{Hash, ZERO_PAGE};

use super::lock::Lock;
use super::pack::Pack;
use super::packer::Packer;
use super::pool::Pool;
use super::{S3, damaged};
use crate::sources::Visitor;
use crate::{BATCH, Collected, Domain, Progress, Tier};

/// A pack is written again once this share of it is garbage: a quarter.
const WASTE: usize = 4;

/// What is needed of the public pool, and of the domain's.
type Needs = [HashSet<Hash>; 2];

pub fn collect(
    s3: &S3,
    lock: &Lock,
    domain: &Domain,
    progress: &Progress,
) -> io::Result<Collected> {
    let pools = s3.pools_since(domain, Instant::now())?;
    let (mut needs, mut is_public_known) = (Needs::default(), true);
    mark(s3, domain, true, &mut needs, progress)?;
    let others = s3.bucket.list("")?.folders.into_iter().filter_map(|it| it.parse().ok());
    for other in others.filter(|other: &Domain| other != domain) {
        match mark(s3, &other, false, &mut needs, progress) {
            // Nobody knows what a damaged template needs, and its owner may yet put it right.
            Err(why) if is_damage(&why) => is_public_known = false,
            marked => marked?,
        }
    }
    let mut freed_bytes = sweep(s3, lock, &pools[1], &needs[1], progress)?;
    if is_public_known {
        freed_bytes += sweep(s3, lock, &pools[0], &needs[0], progress)?;
    }
    let packs = s3.pools_since(domain, Instant::now())?.map(|pool| pool.packs());
    Ok(Collected { freed_bytes, kept_bytes: packs.iter().flatten().map(|it| it.bytes()).sum() })
}

/// Adds what a domain's templates need: all of it, or only what is public.
fn mark(
    s3: &S3,
    owner: &Domain,
    is_own: bool,
    needs: &mut Needs,
    progress: &Progress,
) -> io::Result<()> {
    let mut seen = HashSet::new();
    for name in s3.names(owner)? {
        let mut walk = || {
            let parts =
                s3.manifest(owner, &name)?.into_iter().flat_map(|it| it.parts.into_values());
            for entry in
                parts.filter(|it| (is_own || it.public) && seen.insert((it.blob, it.public)))
            {
                progress.expect(entry.blob.bytes);
                entry.blob.walk(&Visitor(s3, owner), progress, |_, nodes| {
                    needs[usize::from(!entry.public)].extend(nodes.iter().map(|node| node.1));
                    Ok(())
                })?;
            }
            Ok(())
        };
        walk().map_err(|why: io::Error| {
            let text = format!("nothing was freed, since the template {name} is unreadable: {why}");
            io::Error::new(why.kind(), text)
        })?;
    }
    Ok(())
}

fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::Unsupported)
}

/// Gives the bytes freed.
fn sweep(
    s3: &S3,
    lock: &Lock,
    pool: &Pool,
    needed: &HashSet<Hash>,
    progress: &Progress,
) -> io::Result<u64> {
    let (mut doomed, mut packer) = (pool.broken(), Packer::new(&*s3.bucket, pool));
    // Of two copies, the one that stays is the one in the index. All are chosen before any moves.
    let is_kept = |pack: &Arc<Pack>, at: usize| {
        let hash = &pack.hashes[at];
        needed.contains(hash)
            && pool.find(hash).is_some_and(|it| it.0.key == pack.key && it.1 == at)
    };
    let victims = Vec::from_iter(pool.packs().into_iter().filter_map(|pack| {
        let all = pack.hashes.len();
        let kept = Vec::from_iter((0..all).filter(|&at| is_kept(&pack, at)));
        ((all - kept.len()) * WASTE >= all).then_some((pack, kept))
    }));
    victims.iter().for_each(|(pack, _)| progress.expect(pack.bytes()));
    for (pack, kept) in &victims {
        for batch in kept.chunks(BATCH) {
            let places = Vec::from_iter(batch.iter().map(|&at| (pack.clone(), at)).enumerate());
            let (mut pages, mut found) = (vec![ZERO_PAGE; batch.len()], 0);
            s3.frames
                .read(&*s3.bucket, &places, |at, page| (pages[at], found) = (*page, found + 1))?;
            if found < batch.len() {
                return Err(damaged(format!("the pack {} has vanished", pack.key)));
            }
            packer.add(batch.iter().map(|&at| &pack.hashes[at]).zip(&pages))?;
        }
        doomed.insert(pack.key.clone(), pack.bytes());
        progress.advance(pack.bytes());
    }
    packer.flush()?;
    for key in doomed.keys() {
        lock.check()?;
        s3.bucket.delete(key)?;
    }
    Ok(doomed.values().sum::<u64>().saturating_sub(packer.stored_bytes))
}
