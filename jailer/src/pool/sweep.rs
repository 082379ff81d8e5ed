//! Removing a pool's cgroups, and finding those of pools that were killed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::hierarchy;

/// A branch's name is this, and 16 hexadecimal digits.
const PREFIX: &str = "quickmatch-";

/// The leaf of a branch that may hold the pool's own process.
pub const OWNER: &str = "owner";

/// How long the processes in a branch have to end.
const PATIENCE: Duration = Duration::from_secs(5);

/// `CGROUP_SUPER_MAGIC` and `CGROUP2_SUPER_MAGIC`.
const FILE_SYSTEMS: [i64; 2] = [0x27_e0eb, 0x6367_7270];

pub fn new_name() -> io::Result<String> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok(format!("{PREFIX}{:016x}", u64::from_ne_bytes(random)))
}

/// Removes the dead branches of one cgroup.
pub fn beneath(cgroup: &Path) {
    entries(cgroup).for_each(|path| remove_if_dead(&path));
}

/// Removes the dead branches to which `ledger` has links, and the links that then lead nowhere.
pub fn noted_in(ledger: &Path) {
    for link in entries(ledger) {
        if let Ok(branch) = fs::read_link(&link) {
            remove_if_dead(&branch);
            if !branch.exists() {
                _ = fs::remove_file(link);
            }
        }
    }
}

fn remove_if_dead(path: &Path) {
    let digits = path.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX));
    if digits.is_some_and(|it| it.len() == 16 && u64::from_str_radix(it, 16).is_ok())
        && let Ok(folder) = File::open(path)
        && rustix::fs::fstatfs(&folder).is_ok_and(|it| FILE_SYSTEMS.contains(&it.f_type))
        && folder.try_lock().is_ok()
    {
        remove(path);
    }
}

/// Kills what is in a branch's jails, and removes it. What cannot go is left for a later pool.
pub fn remove(branch: &Path) {
    let deadline = Instant::now() + PATIENCE;
    let is_busy = |path: &PathBuf| {
        fs::remove_dir(path).is_err_and(|error| error.kind() == ErrorKind::ResourceBusy)
    };
    let mut jails = Vec::from_iter(entries(branch).filter(|path| path.is_dir()));
    loop {
        jails.retain(|jail| is_busy(jail) && !jail.ends_with(OWNER));
        if jails.is_empty() || Instant::now() > deadline {
            break;
        }
        for processes in jails.iter().flat_map(|jail| hierarchy::read(jail, "cgroup.procs")) {
            let pids = processes.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
            pids.for_each(|pid| _ = kill_process(pid, Signal::KILL));
        }
        thread::sleep(Duration::from_millis(2));
    }
    _ = fs::remove_dir(branch);
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
