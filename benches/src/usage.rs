//! The memory that the whole host uses, the kernel's included.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use quickmatch_api_server::Config;
use quickmatch_mmtemplate::{PAGE_SIZE, trim_heap};

const EVERY: Duration = Duration::from_millis(50);

/// Time for the last idle instance to have given its pages back.
pub const SETTLING: Duration = Config::SLEEP_AFTER.saturating_add(Duration::from_millis(1500));

pub fn total() -> Result<u64> {
    field(&fs::read_to_string("/proc/meminfo")?, "MemTotal:")
}

/// All that is neither free nor a cache of what is on disk. Files in memory count.
pub fn used() -> Result<i64> {
    used_in(&fs::read_to_string("/proc/meminfo")?, &fs::read_to_string("/proc/zoneinfo")?)
}

/// The same, once the kernel has finished freeing what has just ended.
pub fn used_at_rest() -> Result<i64> {
    // All systems share this process, and none should pay for what another has freed.
    trim_heap();
    let mut before = used()?;
    for _ in 0..20 {
        thread::sleep(4 * EVERY);
        let now = used()?;
        if std::mem::replace(&mut before, now).abs_diff(now) < 1 << 20 {
            break;
        }
    }
    Ok(before)
}

/// What the host caches of files that are on disk.
pub fn cached() -> Result<i64> {
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    Ok((field(&meminfo, "Active(file):")? + field(&meminfo, "Inactive(file):")?) as i64)
}

/// Does `work`, and gives the milliseconds and the bytes above `floor` at each look meanwhile, the
/// last of which is at rest. What `work` brings into the page cache counts.
pub fn watch(floor: i64, work: impl FnOnce() -> Result<()>) -> Result<[Vec<f64>; 2]> {
    let floor = floor + cached()?;
    let (began, is_done) = (Instant::now(), AtomicBool::new(false));
    let look = || {
        let (mut times, mut bytes) = (Vec::new(), Vec::new());
        while !is_done.load(Relaxed) {
            times.push(began.elapsed().as_secs_f64() * 1e3);
            bytes.push((used()? + cached()? - floor) as f64);
            thread::sleep(EVERY);
        }
        Ok([times, bytes])
    };
    thread::scope(|scope| {
        let (watcher, outcome) = (scope.spawn(look), work().and_then(|()| used_at_rest()));
        is_done.store(true, Relaxed);
        outcome.and(watcher.join().expect("the watcher panicked"))
    })
}

fn used_in(meminfo: &str, zoneinfo: &str) -> Result<i64> {
    let spare = ["MemFree:", "Active(file):", "Inactive(file):", "KReclaimable:"];
    let spare = spare.iter().map(|name| field(meminfo, name)).sum::<Result<u64>>()?;
    // Each CPU keeps free pages of its own, at times hundreds of MiB, which `MemFree` leaves out.
    let count = |line: &str| line.trim().strip_prefix("count:")?.trim().parse::<u64>().ok();
    let listed = zoneinfo.lines().filter_map(count).sum::<u64>() * PAGE_SIZE as u64;
    Ok(field(meminfo, "MemTotal:")? as i64 - (spare + listed) as i64)
}

fn field(meminfo: &str, name: &str) -> Result<u64> {
    Ok(kib(meminfo, name).with_context(|| format!("the kernel gives no {name}"))? << 10)
}

/// The size on the line of a file in `/proc` that starts with `name`.
pub fn kib(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB")?.trim().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_in_memory_count_and_cached_files_and_listed_free_pages_do_not() {
        let meminfo = "MemTotal: 1000 kB\nMemFree: 500 kB\nShmem: 64 kB\nActive(file): 100 kB\n\
                       Inactive(file): 50 kB\nKReclaimable: 10 kB\n";
        assert_eq!(used_in(meminfo, "  cpu: 0\n   count: 4\n   count:  6\n").unwrap(), 300 << 10);
    }
}
