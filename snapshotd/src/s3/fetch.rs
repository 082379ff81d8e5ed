//! Reading pages with few requests.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_mmtemplate::Page;

use super::bucket::{Bucket, side_by_side};
use super::pack::{FRAME_PAGES, Pack};
use super::pool::Place;

/// How many frames are kept: 4 MiB. The next fault is often for a neighbour of the last.
const KEPT: usize = 64;

/// Two frames share a request if fewer than this lie between them.
const GAP: usize = 4;

/// The frames that were read last, newest first.
#[derive(Default)]
pub struct Frames(Mutex<VecDeque<Kept>>);

/// A frame of a pack, and its pages.
type Kept = (Arc<Pack>, usize, Vec<Page>);

/// A frame, and for each page that is wanted of it, the caller's number and its own.
struct Wanted<'a> {
    pack: &'a Arc<Pack>,
    frame: usize,
    pages: Vec<(usize, usize)>,
}

impl Frames {
    /// Gives `found` each page of `places`, with the number beside it, unless its pack has gone.
    pub fn read(
        &self,
        bucket: &dyn Bucket,
        places: &[(usize, Place)],
        mut found: impl FnMut(usize, &Page),
    ) -> io::Result<()> {
        let mut deliver = |wanted: &Wanted, pages: &[Page]| {
            wanted.pages.iter().for_each(|&(number, at)| found(number, &pages[at]));
        };
        let mut lacking = by_frame(places);
        lacking.retain(|wanted| {
            let kept = self.0.lock();
            let same =
                kept.iter().find(|it| Arc::ptr_eq(&it.0, wanted.pack) && it.1 == wanted.frame);
            same.map(|it| deliver(wanted, &it.2)).is_none()
        });

        let is_near = |a: &Wanted, b: &Wanted| a.pack.key == b.pack.key && b.frame - a.frame <= GAP;
        let runs = Vec::from_iter(lacking.chunk_by(is_near));
        let answers = side_by_side(&runs, |run| {
            let (pack, last) = (run[0].pack, run[run.len() - 1].frame);
            let span = pack.span(run[0].frame..last + 1);
            let Some(bytes) = bucket.get(&pack.key, span.clone())? else { return Ok(Vec::new()) };
            run.iter().map(|wanted| pack.unpack(wanted.frame, span.start, &bytes)).collect()
        })?;

        let mut kept = self.0.lock();
        for (wanted, pages) in runs.into_iter().zip(answers).flat_map(|it| it.0.iter().zip(it.1)) {
            deliver(wanted, &pages);
            kept.truncate(KEPT - 1);
            kept.push_front((wanted.pack.clone(), wanted.frame, pages));
        }
        Ok(())
    }
}

/// In order of pack, and then of frame.
fn by_frame(places: &[(usize, Place)]) -> Vec<Wanted<'_>> {
    let mut frames = BTreeMap::new();
    for (number, (pack, page)) in places {
        let frame = page / FRAME_PAGES;
        let wanted =
            frames.entry((&pack.key, frame)).or_insert(Wanted { pack, frame, pages: vec![] });
        wanted.pages.push((*number, page % FRAME_PAGES));
    }
    frames.into_values().collect()
}
