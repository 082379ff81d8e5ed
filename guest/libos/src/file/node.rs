//! An open regular file or directory.

use alloc::rc::Rc;
use core::cell::Cell;

use super::File;
use crate::fs::{Kind, Metadata, Place};
use crate::transfer::{Sink, Source};
use crate::{Errno, Result};

pub struct NodeFile {
    pub place: Rc<Place>,
    /// An offset in a file, or a cursor in a directory.
    pub position: Cell<usize>,
}

impl NodeFile {
    pub fn new(place: Rc<Place>) -> Self {
        Self { place, position: Cell::new(0) }
    }

    pub fn read_at(&self, offset: usize, to: &mut dyn Sink) -> Result<()> {
        match self.metadata().kind {
            Kind::Directory => Err(Errno::EISDIR),
            _ => self.place.node.read(offset, to),
        }
    }
}

impl File for NodeFile {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        let room = to.room();
        let result = self.read_at(self.position.get(), to);
        self.position.update(|position| position + (room - to.room()));
        result
    }

    fn write(&self, from: &mut dyn Source) -> Result<()> {
        let left = from.left();
        let result = self.place.write(self.position.get(), from);
        self.position.update(|position| position + (left - from.left()));
        result
    }

    fn unread(&self) -> Result<usize> {
        Ok(self.metadata().size.saturating_sub(self.position.get()))
    }

    fn metadata(&self) -> Metadata {
        self.place.node.metadata()
    }
}
