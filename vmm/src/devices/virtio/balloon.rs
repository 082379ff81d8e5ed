//! A virtio balloon: the guest names pages that it is not using, and the host takes them back.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use quickmatch_mmtemplate::PageSet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Chain, Device, Identity, Queues};
use crate::devices::{Counts, Fault};
use crate::map::{MIB, PAGE};
use crate::memory;
use crate::state::StateError;

const STATISTICS: u32 = 1;
const DEFLATE_ON_OOM: u32 = 2;
const HINTING: u32 = 3;
const REPORTING: u32 = 5;

const INFLATE: usize = 0;
const DEFLATE: usize = 1;

/// The offset of the number of pages that the driver says it has given.
const ACTUAL: u64 = 4;

/// The two commands that start no round of hinting. After the second, the guest may use the pages.
const STOP: u32 = 0;
const DONE: u32 = 1;

const PAGES_PER_MIB: u32 = (MIB / PAGE) as u32;

/// The most bytes of page numbers or statistics that are read from one request.
const MAX_LIST: usize = 4096;

/// Firecracker's name for each statistic, in the order of their tags.
const NAMES: &str = "swap_in swap_out major_faults minor_faults free_memory total_memory \
    available_memory disk_caches hugetlb_allocations hugetlb_failures oom_kill alloc_stall \
    async_scan direct_scan async_reclaim direct_reclaim";

/// As Firecracker's API gives them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonOptions {
    pub amount_mib: u32,
    pub deflate_on_oom: bool,
    /// Zero turns statistics off.
    #[serde(default)]
    pub stats_polling_interval_s: u16,
    #[serde(default)]
    pub free_page_hinting: bool,
    #[serde(default)]
    pub free_page_reporting: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Driver {
    actual_pages: u32,
    statistics: BTreeMap<u16, u64>,
    /// The request that brought them. To return it asks for new ones.
    held: Option<u16>,
    /// The last round of hinting, and what each side last said of it.
    round: u32,
    host_command: u32,
    guest_command: Option<u32>,
    acknowledges: bool,
}

pub struct Balloon {
    pub options: BalloonOptions,
    driver: Driver,
    last_statistics: Instant,
    counts: Counts,
}

impl Balloon {
    pub fn new(options: BalloonOptions) -> Self {
        let counts = Counts::of(&["inflate_count", "deflate_count", "stats_updates_count"]);
        Self { options, driver: Driver::default(), last_statistics: Instant::now(), counts }
    }

    fn target_pages(&self) -> u32 {
        self.options.amount_mib.saturating_mul(PAGES_PER_MIB)
    }

    pub fn statistics(&self) -> Value {
        let mut all = json!({
            "target_pages": self.target_pages(),
            "actual_pages": self.driver.actual_pages,
            "target_mib": self.options.amount_mib,
            "actual_mib": self.driver.actual_pages / PAGES_PER_MIB,
        });
        for (tag, name) in (0..).zip(NAMES.split(' ')) {
            if let Some(&value) = self.driver.statistics.get(&tag) {
                all[name] = value.into();
            }
        }
        all
    }

    /// Asks for every free page. With `acknowledges`, the guest gets them back when it has ended.
    pub fn start_hinting(&mut self, acknowledges: bool) {
        let driver = &mut self.driver;
        driver.round = driver.round.wrapping_add(1).max(DONE + 1);
        (driver.host_command, driver.acknowledges) = (driver.round, acknowledges);
    }

    pub fn stop_hinting(&mut self) {
        self.driver.host_command = DONE;
    }

    pub fn hinting(&self) -> Value {
        json!({ "host_cmd": self.driver.host_command, "guest_cmd": self.driver.guest_command })
    }

    fn inflate(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault> {
        while let Some(chain) = queues.pop(INFLATE)? {
            let pages = PageSet::from_iter(list(&chain).into_iter().map(u32::from_le_bytes));
            for run in pages.runs() {
                self.discard(queues, u64::from(run.start) * PAGE, run.len() as u64 * PAGE);
            }
            self.counts.add("inflate_count", 1);
            queues.finish(INFLATE, chain.head, 0)?;
        }
        // The pages come back as they are touched.
        while let Some(chain) = queues.pop(DEFLATE)? {
            self.counts.add("deflate_count", 1);
            queues.finish(DEFLATE, chain.head, 0)?;
        }
        Ok(())
    }

    fn discard(&mut self, queues: &Queues<'_>, address: u64, len: u64) {
        if memory::discard(queues.ram, address, len).is_err() {
            self.counts.add("event_fails", 1);
        }
    }

    fn take_statistics(&mut self, queues: &mut Queues<'_>, index: usize) -> Result<(), Fault> {
        while let Some(chain) = queues.pop(index)? {
            let entries = list(&chain).into_iter().map(|[low, high, value @ ..]: [u8; 10]| {
                (u16::from_le_bytes([low, high]), u64::from_le_bytes(value))
            });
            (self.driver.statistics, self.last_statistics) = (entries.collect(), Instant::now());
            self.counts.add("stats_updates_count", 1);
            if let Some(surplus) = self.driver.held.replace(chain.head) {
                queues.finish(index, surplus, 0)?;
            }
        }
        let due = self.last_statistics
            + Duration::from_secs(self.options.stats_polling_interval_s.into());
        match self.driver.held.take_if(|_| due <= Instant::now()) {
            Some(head) => queues.finish(index, head, 0)?,
            None if self.driver.held.is_some() => queues.wake_at(due),
            None => {}
        }
        Ok(())
    }

    /// Takes the pages that are reported, or that are hinted at in the present round.
    fn take_free_pages(
        &mut self,
        queues: &mut Queues<'_>,
        index: usize,
        hinted: bool,
    ) -> Result<(), Fault> {
        while let Some(chain) = queues.pop(index)? {
            let driver = &mut self.driver;
            if let Some(command) = chain.readable.first().map(u32::from_le_bytes).filter(|_| hinted)
            {
                let ends_round =
                    command == STOP && driver.guest_command == Some(driver.host_command);
                if ends_round && driver.acknowledges {
                    driver.host_command = DONE;
                }
                driver.guest_command = Some(command);
            }
            if !hinted
                || driver.host_command > DONE && driver.guest_command == Some(driver.host_command)
            {
                chain
                    .writable
                    .places()
                    .for_each(|(address, len)| self.discard(queues, address, len));
            }
            queues.finish(index, chain.head, 0)?;
        }
        Ok(())
    }
}

fn list<const N: usize>(chain: &Chain) -> Vec<[u8; N]> {
    let mut bytes = [0; MAX_LIST];
    let len = chain.readable.copy_to(&mut bytes);
    bytes[..len].as_chunks().0.into()
}

impl Device for Balloon {
    fn identity(&self) -> Identity {
        let options = &self.options;
        let with_queues = [
            (options.stats_polling_interval_s > 0, STATISTICS),
            (options.free_page_hinting, HINTING),
            (options.free_page_reporting, REPORTING),
        ];
        let mut features = Vec::from_iter(with_queues.iter().filter(|it| it.0).map(|it| it.1));
        let queues = 2 + features.len();
        features.extend(options.deflate_on_oom.then_some(DEFLATE_ON_OOM));
        Identity { id: VIRTIO_ID_BALLOON, queues, features }
    }

    fn config(&self) -> Vec<u8> {
        let Driver { actual_pages, host_command, .. } = self.driver;
        [self.target_pages(), actual_pages, host_command, 0].map(u32::to_le_bytes).concat()
    }

    fn configure(&mut self, offset: u64, value: u32) {
        if offset == ACTUAL {
            self.driver.actual_pages = value;
        }
    }

    fn process(&mut self, queues: &mut Queues<'_>, _: Option<usize>) -> Result<(), Fault> {
        let command = self.driver.host_command;
        self.inflate(queues)?;
        // Only the features that the driver took have queues, which are numbered without gaps.
        let taken = [STATISTICS, HINTING, REPORTING].map(|it| queues.has(it).then_some(it));
        for (index, feature) in (DEFLATE + 1..).zip(taken.into_iter().flatten()) {
            match feature {
                STATISTICS => self.take_statistics(queues, index),
                _ => self.take_free_pages(queues, index, feature == HINTING),
            }?;
        }
        queues.config_changed |= command != self.driver.host_command;
        Ok(())
    }

    fn reset(&mut self) {
        self.driver = Driver::default();
    }

    fn save(&self) -> Vec<u8> {
        postcard::to_allocvec(&self.driver).unwrap_or_default()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), StateError> {
        self.driver = postcard::from_bytes(saved).or(Err(StateError::Impossible("the balloon")))?;
        Ok(())
    }

    fn counts(&mut self) -> &mut Counts {
        &mut self.counts
    }
}
