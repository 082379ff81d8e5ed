//! What ties a clone to its template: rewinding to it, and comparing with it.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use quickmatch_mmtemplate::{PageSet, Region};
use quickmatch_protocol::{Carrier, Difference, Stats};

use super::clone_memory::CloneMemory;
use super::machine::Machine;
use super::state::State;
use crate::Failure;
use crate::host::{Attempt, HostError};
use crate::map::{self, PAGE};
use crate::memory::{self, Memory};

/// How many pages a clone may keep beyond twice its usual number, before a rewind frees them.
const SLACK_PAGES: usize = 1024;

/// A clone's record of its template.
pub struct Instance {
    state: State,
    pub pages: CloneMemory,
    /// If so, it can never be a sandbox again.
    pub is_tethered: bool,
    rewindable: bool,
    /// The pages of RAM that are worth keeping private: the working set, or else the first run's,
    /// until a run is far larger or smaller.
    usual: Option<PageSet>,
    attached: Duration,
    prepopulated: Duration,
    rewinding: Duration,
    rewound_pages: u64,
    translation_drops: u64,
}

impl Instance {
    pub fn new(
        state: State,
        pages: CloneMemory,
        attached: Duration,
        prepopulated: Duration,
    ) -> Self {
        Self {
            state,
            pages,
            is_tethered: false,
            rewindable: false,
            usual: None,
            attached,
            prepopulated,
            rewinding: Duration::ZERO,
            rewound_pages: 0,
            translation_drops: 0,
        }
    }

    /// `usual` is the pages of RAM that an invocation is known to write.
    pub fn allow_rewinds(&mut self, usual: Option<PageSet>) {
        (self.rewindable, self.usual) = (true, usual);
    }

    /// Puts `machine` back as it was attached, but for the pages that it has mapped.
    pub fn rewind(
        &mut self,
        machine: &mut Machine,
        carrier: Carrier<OwnedFd>,
    ) -> Result<(), Failure> {
        let start = Instant::now();
        machine.reconnect(carrier)?;
        if !self.rewindable {
            return Err(Failure::OutOfTurn("was not attached to be rewound"));
        }
        machine.settle()?;

        let memory = machine.memory.clone();
        let ram = &memory.regions()[0];
        let tables = self.page_tables(ram);
        let private = ram.private_pages(&self.pages.pagemap).to("find the written pages")?;
        // Even tables that look the same may have held a mapping that was never flushed.
        if tables.clone().is_some_and(|tables| private.overlaps(tables)) {
            machine.vcpu.flush_tlb(&self.state.vcpu)?;
        }
        // This comes before memory, as an MSR can tell KVM to keep writing to a page.
        machine.restore(&self.state)?;
        let changed = self.rewind_ram(ram, &private, tables.clone()).to("rewind RAM")?;
        // Shadow page tables do not follow the VMM's writes to the guest's.
        if tables.is_none_or(|tables| changed.overlaps(tables)) {
            machine.vm.drop_translations()?;
            self.translation_drops += 1;
        }
        self.rewinding += start.elapsed();
        Ok(())
    }

    /// The pages of RAM that the template said may be page tables.
    fn page_tables(&self, ram: &Region) -> Option<Range<u32>> {
        let page = |address| (map::ram_offset(address) / PAGE).min(ram.pages().into()) as u32;
        let tables = self.state.devices.page_tables()?;
        Some(page(tables.start)..page(tables.end)).filter(|tables| !tables.is_empty())
    }

    /// Only a private page can differ, whoever wrote it, so no dirty log is needed. Gives the pages
    /// that were copied back, which include every one of `tables` that had changed.
    fn rewind_ram(
        &mut self,
        ram: &Region,
        private: &PageSet,
        tables: Option<Range<u32>>,
    ) -> io::Result<PageSet> {
        let usual = self.usual.get_or_insert_with(|| private.clone());
        let outgrows = |pages: &PageSet| private.len() > 2 * pages.len() + SLACK_PAGES;
        let tables = PageSet::from_iter(tables);
        // A large request's pages are kept only while the next ones are as large, so neither it nor
        // the first decides what every later request and rewind costs.
        let changed = if outgrows(usual) {
            let surplus = private.difference(usual).difference(&tables);
            ram.discard(&surplus)?;
            self.rewound_pages += surplus.len() as u64;
            *usual = private.clone();
            ram.rewind(&private.difference(&surplus))?
        } else {
            let changed = ram.rewind(private)?;
            if outgrows(&changed) {
                ram.discard(&private.difference(&changed).difference(&tables))?;
                *usual = changed.clone();
            }
            changed
        };
        self.rewound_pages += changed.len() as u64;
        Ok(changed)
    }

    /// Adds the clone's own counts to `stats`.
    pub fn count(&self, stats: Stats) -> Stats {
        Stats {
            rewound_pages: self.rewound_pages,
            translation_drops: self.translation_drops,
            attach_us: self.attached.as_micros() as u64,
            prepopulate_us: self.prepopulated.as_micros() as u64,
            rewind_us: self.rewinding.as_micros() as u64,
            ..stats
        }
    }
}

/// Compares every byte of RAM and of the images with the template.
pub fn verify(memory: &Memory) -> Result<Difference, HostError> {
    let mut difference = Difference::default();
    for (index, region) in memory.regions().iter().enumerate() {
        let pages = region.verify().to("compare memory with the template")?;
        let number = |page| memory::address(index, u64::from(page) * PAGE) / PAGE;
        let room = Difference::MAX_LISTED - difference.pages.len();
        difference.pages.extend(pages.pages().take(room).map(number));
        difference.count += pages.len() as u64;
    }
    Ok(difference)
}
