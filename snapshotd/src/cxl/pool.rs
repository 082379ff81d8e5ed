//! This host's index of one pool's pages.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use quickmatch_mmtemplate::{Hash, ZERO};

use super::catalog::{Catalog, Id, Owner};
use super::segment::Segment;
use super::space::Space;

/// A page of a segment.
pub type Place = (Arc<Segment>, u32);

#[derive(Default)]
pub struct Pool {
    catalog: Arc<Catalog>,
    segments: HashMap<Id, Arc<Segment>>,
    /// The segments that would not open. They are tried again at each use.
    unopened: Vec<(Id, io::Error)>,
    /// The oldest copy of each page, since that is the likeliest to begin a long run.
    pages: HashMap<Hash, Place>,
}

impl Pool {
    pub fn reflects(&self, catalog: &Arc<Catalog>) -> bool {
        Arc::ptr_eq(&self.catalog, catalog) && self.unopened.is_empty()
    }

    /// Catches up with `catalog`. The work is only for what is new, unless a segment has gone.
    pub fn follow(&mut self, catalog: &Arc<Catalog>, owner: &Owner, space: &Space) {
        let wanted = Vec::from_iter(catalog.segments.iter().filter(|it| it.owner == *owner));
        let known = |id| self.segments.get(id).map(|it| &it.listed);
        let unchanged = wanted.iter().filter(|&&it| known(&it.id) == Some(it)).count();
        let mut old = HashMap::new();
        if unchanged < self.segments.len() {
            old = std::mem::take(self).segments;
        }
        self.unopened.clear();
        for listed in wanted {
            match old.remove(&listed.id).filter(|it| it.listed == *listed) {
                Some(segment) => self.add(segment),
                None if self.segments.contains_key(&listed.id) => {}
                None => match Segment::open(space, listed) {
                    Ok(segment) => self.add(segment.into()),
                    Err(error) => self.unopened.push((listed.id, error)),
                },
            }
        }
        self.catalog = catalog.clone();
    }

    pub fn add(&mut self, segment: Arc<Segment>) {
        for (at, hash) in (0..).zip(&segment.hashes).filter(|(_, hash)| **hash != ZERO) {
            let place = self.pages.entry(*hash).or_insert_with(|| (segment.clone(), at));
            if place.0.listed.is_damaged {
                *place = (segment.clone(), at);
            }
        }
        self.segments.insert(segment.listed.id, segment);
    }

    pub fn find(&self, hash: &Hash) -> Option<Place> {
        self.pages.get(hash).cloned()
    }

    /// `None` if it is not this pool's.
    pub fn segment(&self, id: Id) -> Option<io::Result<Arc<Segment>>> {
        let failure = || self.unopened.iter().find(|it| it.0 == id).map(|it| Err(copy(&it.1)));
        self.segments.get(&id).cloned().map(Ok).or_else(failure)
    }

    /// Why a page that was not found might be here all the same.
    pub fn trouble(&self) -> Option<io::Error> {
        self.unopened.first().map(|it| copy(&it.1))
    }
}

fn copy(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
