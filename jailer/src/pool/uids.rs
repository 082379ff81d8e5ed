//! A block of uids that no other pool on the host has.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::thread::CapabilitySet;

use crate::attempt::AttemptOn;

/// Above those that distributions give to users and containers, and below systemd's foreign range.
const UIDS: Range<u32> = 0x7000_0000..0x7ffe_0000;
const BLOCK: u32 = 1 << 16;

/// It has a file for each block, which the block's holder keeps locked.
const LEASES: &str = "/run/quickmatch-uids";

/// What it takes to make a jail, to enter it as another user, and to equip and end its inmate.
const NEEDED: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::KILL);

#[derive(Debug)]
pub struct Uids {
    _lease: File,
    /// Those never used, and those given back.
    free: Mutex<(Range<u32>, Vec<u32>)>,
}

/// One jail's uid, which is also its gid.
#[derive(Debug)]
pub struct Identity {
    pub id: u32,
    block: Arc<Uids>,
}

impl Uids {
    pub fn lease() -> io::Result<Self> {
        if !rustix::process::geteuid().is_root() {
            return Err(io::Error::other("only root can change uid"));
        }
        let lacking = NEEDED - rustix::thread::capabilities(None)?.effective;
        if let Some((name, _)) = lacking.iter_names().next() {
            return Err(io::Error::other(format!("this process lacks CAP_{name}")));
        }
        let maps = ["/proc/self/uid_map", "/proc/self/gid_map"].map(fs::read_to_string);
        if !maps.iter().flatten().all(|map| covers(map, UIDS)) {
            return Err(io::Error::other("this user namespace has too few uids"));
        }

        DirBuilder::new().recursive(true).mode(0o700).create(LEASES).on("create", LEASES)?;
        for first in UIDS.step_by(BLOCK as usize) {
            let path = Path::new(LEASES).join(first.to_string());
            let lease = File::create(&path).on("create", &path)?;
            match lease.try_lock() {
                Ok(()) => {
                    let free = Mutex::new((first..first + BLOCK, Vec::new()));
                    return Ok(Self { _lease: lease, free });
                }
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error).on("lock", &path),
            }
        }
        Err(io::Error::other(format!("every block in {LEASES} is taken")))
    }

    pub fn take(self: &Arc<Self>) -> io::Result<Identity> {
        let (unused, returned) = &mut *self.free.lock();
        let id = returned.pop().or_else(|| unused.next());
        let id = id.ok_or_else(|| io::Error::other(format!("there are {BLOCK} jails already")))?;
        Ok(Identity { id, block: self.clone() })
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        self.block.free.lock().1.push(self.id);
    }
}

/// Whether one line of a user namespace's `map` has all of `ids`.
fn covers(map: &str, ids: Range<u32>) -> bool {
    map.lines().any(|line| {
        let numbers = Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u64>));
        let (start, end) = (u64::from(ids.start), u64::from(ids.end));
        matches!(numbers[..], [first, _, count] if first <= start && end <= first + count)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_with_few_uids_has_none_for_jails() {
        assert!(covers("         0          0 4294967295\n", UIDS));
        assert!(!covers("0 1000 1\n1 100000 65536\n", UIDS));
    }
}
