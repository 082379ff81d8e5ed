//! The memory of a VMM that has served requests, leaving out its guest's.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::WORKLOAD;
use crate::bench::Bench;
use crate::figures::Figures;
use crate::rig::Rig;
use crate::systems::System;
use crate::usage::kib;
use crate::workload::{HELLO, Workload};

pub const METRICS: [&str; 3] = ["private_kib", "resident_kib", "page_tables_kib"];

const REQUESTS: usize = 100;

/// A guest's region is reserved whole, and is larger than this. Nothing of the VMM's own is.
const REGION: u64 = 1 << 30;

/// One entry of `smaps`.
#[derive(Default)]
struct Mapping {
    addresses: Range<u64>,
    /// It was made with `MAP_NORESERVE`, as all of a guest's are.
    unreserved: bool,
    private_kib: u64,
    resident_kib: u64,
}

pub fn measure(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let (hello, rig) = (Workload::usual(bench, HELLO)?, Rig::start(bench, |_| {})?);
    let function = rig.deploy(&hello, System::Warm)?;
    for number in 0..REQUESTS {
        rig.client.invoke(&function, hello.case(number))?;
    }

    let read = |file| rig.inspect(&function, file);
    let [private, resident] = own_kib(&read("smaps")?)?;
    let tables = kib(&read("status")?, "VmPTE:");
    let values = [private, resident, tables.context("the kernel reports no page tables")?];
    METRICS
        .into_iter()
        .zip(values)
        .for_each(|(metric, kib)| figures.add(WORKLOAD, "vmm", metric, kib as f64));
    Ok(())
}

/// What is private and what is resident, outside the guest's regions.
fn own_kib(smaps: &str) -> Result<[u64; 2]> {
    let mappings = parse(smaps);
    let adjoin = |a: &Mapping, b: &Mapping| {
        a.unreserved && b.unreserved && a.addresses.end == b.addresses.start
    };
    let (guest, own): (Vec<_>, Vec<_>) = mappings.chunk_by(adjoin).partition(|run| {
        let bytes: u64 = run.iter().map(|it| it.addresses.end - it.addresses.start).sum();
        run[0].unreserved && bytes >= REGION
    });
    ensure!(!guest.is_empty(), "the guest's memory cannot be told from the VMM's");
    let total = |of: fn(&Mapping) -> u64| own.iter().copied().flatten().map(of).sum();
    Ok([total(|it| it.private_kib), total(|it| it.resident_kib)])
}

fn parse(smaps: &str) -> Vec<Mapping> {
    let addresses = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
    };
    let mut mappings = Vec::new();
    for line in smaps.lines() {
        if let Some(addresses) = addresses(line) {
            mappings.push(Mapping { addresses, ..Mapping::default() });
        } else if let Some(mapping) = mappings.last_mut() {
            let private = kib(line, "Private_Clean:").or_else(|| kib(line, "Private_Dirty:"));
            mapping.private_kib += private.unwrap_or(0);
            mapping.resident_kib += kib(line, "Rss:").unwrap_or(0);
            mapping.unreserved |= line.starts_with("VmFlags:") && line.contains(" nr");
        }
    }
    mappings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_run_of_unreserved_mappings_is_the_guests() {
        let mapping = |range, flags| {
            format!("{range} rw-p 0\nRss: 12 kB\nPrivate_Dirty: 8 kB\nVmFlags: rd {flags}\n")
        };
        let own = mapping("1000-5000", "nr") + &mapping("c000-10000", "ac");
        let guest = mapping("10000-20000", "nr") + &mapping("20000-80000000", "nr");
        assert!(own_kib(&own).is_err());
        assert_eq!(own_kib(&(own + &guest)).unwrap(), [16, 24]);
    }
}
