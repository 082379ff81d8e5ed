//! The memory that an instance holds, and that the host lacks.

use std::fs;

use quickmatch_mmtemplate::PAGE_SIZE;

/// About what the kernel holds for a VM and its jail.
const KERNEL_BYTES: u64 = 2 << 20;

/// The host is short of memory when less than one part in so many is available.
const RESERVE: u64 = 16;

/// What a process shares with no other.
pub fn of(pid: u32) -> u64 {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
    let pages =
        |column| statm.split(' ').nth(column).and_then(|it| it.parse::<u64>().ok()).unwrap_or(0);
    KERNEL_BYTES + pages(1).saturating_sub(pages(2)) * PAGE_SIZE as u64
}

/// The bytes that must be freed for the host to have its reserve.
pub fn shortfall() -> u64 {
    fs::read_to_string("/proc/meminfo").ok().and_then(|it| shortfall_in(&it)).unwrap_or(0)
}

fn shortfall_in(meminfo: &str) -> Option<u64> {
    let kib = |name| {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        line.strip_suffix("kB")?.trim().parse::<u64>().ok()
    };
    Some((kib("MemTotal:")? / RESERVE).saturating_sub(kib("MemAvailable:")?) << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_is_short_by_what_it_lacks_of_a_sixteenth() {
        let with = |kib| shortfall_in(&format!("MemTotal:  1600 kB\nMemAvailable:  {kib} kB\n"));
        assert_eq!([500, 100, 60].map(with), [Some(0), Some(0), Some(40 << 10)]);
    }
}
