//! A clone's memory: its working set put in place, its pages given back while it is idle, and what
//! it can teach its template.

use std::io;
use std::os::fd::OwnedFd;

use quickmatch_mmtemplate::{Deltas, Observer, Own, PageSet, Pagemap, Wire, WorkingSet};
use quickmatch_protocol::blob;

use super::machine::Machine;
use crate::Failure;
use crate::host::{Attempt, HostError};
use crate::memory::{Learner, Memory, prepopulate};

pub struct CloneMemory {
    pub pagemap: Pagemap,
    /// For each region, or none until it is known.
    pub hot: Vec<WorkingSet>,
    /// The pages of RAM that were copied onto huge pages.
    pub copied: PageSet,
    /// Present while the working set is being learnt.
    pub learner: Option<Learner>,
    /// Present while what it lacks is being noted.
    pub observer: Option<Observer>,
    /// Present while the clone is asleep.
    pub deltas: Option<Deltas>,
}

impl CloneMemory {
    /// Faults in the working set, but for the pages of RAM that are `present`.
    pub fn prepopulate(&self, machine: &mut Machine, present: &PageSet) -> Result<(), HostError> {
        let mut hot = self.hot.clone();
        if let Some(ram) = hot.first_mut() {
            *ram = ram.without(present);
        }
        prepopulate(&machine.memory, &mut machine.vcpu, &hot)
    }

    /// Ends the learning, and gives the working set.
    pub fn learnt(&mut self, memory: &Memory) -> Result<OwnedFd, Failure> {
        let learner = self.learner.take().ok_or(Failure::OutOfTurn("is not learning"))?;
        let pages = learner.touched(memory, &self.pagemap)?;
        self.hot = Learner::sets(memory, &self.pagemap)?;
        Ok(learner.finish(memory).map(|()| pages)?)
    }

    /// The pages of RAM that it has read beyond its working set, and those that it has written.
    pub fn sample(&mut self, memory: &Memory) -> Result<OwnedFd, HostError> {
        let (ram, known) = (&memory.regions()[0], self.hot.first().cloned().unwrap_or_default());
        let sample = || -> io::Result<_> {
            let WorkingSet { read, written: private } = ram.working_set(&self.pagemap)?;
            // A page can be written and end as it began. That shows only if it was not copied ahead.
            let faulted =
                private.difference(&private.whole_huge_pages()).difference(&known.written);
            let written = ram.changed(&private)?.union(&faulted);
            let sample = WorkingSet { read: read.difference(&known.read), written };
            blob::seal("quickmatch-working-set", &vec![sample].encode())
        };
        let sample = sample().to("sample the working set");
        self.observer = None;
        sample
    }

    /// Gives back the pages of a guest that is idle after `written` bytes of input, until more come.
    pub fn sleep(&mut self, machine: &mut Machine, written: u64) -> Result<(), Failure> {
        if self.deltas.is_some() || !machine.lull(written)? {
            return Ok(());
        }
        (self.learner, self.observer) = (None, None);
        let (memory, spare) = (machine.memory.clone(), machine.spare_pages());
        let ram = &memory.regions()[0];
        let private = ram.private_pages(&self.pagemap).to("find the written pages")?;
        let own = Own { private: &private, copied: &self.copied, spare: &spare };
        let deltas = ram.pack(own, || machine.has_input()).to("give pages back")?;
        self.copied = self.copied.intersection(&deltas.left);
        self.deltas = Some(deltas);
        Ok(())
    }

    /// Takes them again, if it is asleep. It copies no huge page: that would cost it several times
    /// the memory for as long as it is awake, and it may well have slept for want of memory.
    pub fn wake(&mut self, machine: &mut Machine) -> Result<(), HostError> {
        let Some(deltas) = self.deltas.take() else { return Ok(()) };
        machine.memory.regions()[0].unpack(&deltas).to("take pages again")?;
        machine.rouse()?;
        self.prepopulate(machine, &deltas.left)
    }
}
