//! Each jail's cgroups, and the limits in them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::branch::Branch;
use super::sweep;
use crate::attempt::AttemptOn;
use crate::hierarchy::Version::{self, V1, V2};
use crate::hierarchy::{self, Hierarchy, write};

const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];

/// The kernel's default period for CPU quotas, in microseconds.
const PERIOD: u64 = 100_000;

/// The most that may stay charged to a jail that is used again. The kernel frees some memory late,
/// and charges some ahead. More than this is a file that the last inmate wrote.
const MAX_RESIDUE: u64 = 16 << 20;

/// The most that a jail's processes may use together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Memory, with what the kernel holds for them. Beyond it they are killed.
    pub memory_bytes: u64,
    /// CPU time, as a number of busy CPUs.
    pub cpus: u32,
    /// Threads.
    pub threads: u32,
}

/// A pool's part of every hierarchy that has one of its controllers.
#[derive(Debug)]
pub struct Cgroups {
    branches: Vec<Branch>,
    ledger: Option<PathBuf>,
    made: AtomicU64,
}

/// One jail's: a folder of the same name in each branch.
#[derive(Debug)]
pub struct Cgroup {
    pool: Arc<Cgroups>,
    name: String,
    applied: Mutex<Option<Limits>>,
}

impl Cgroups {
    /// Takes what controllers it can get, and adds a line to `gaps` for the others.
    pub fn open(ledger: Option<&Path>, gaps: &mut Vec<String>) -> io::Result<Self> {
        if let Some(ledger) = ledger {
            fs::create_dir_all(ledger).on("create", ledger)?;
            sweep::noted_in(ledger);
        }
        let (name, ledger) = (sweep::new_name()?, ledger.map(Path::to_owned));
        let mut cgroups = Self { branches: Vec::new(), ledger, made: AtomicU64::new(0) };
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mut wanted = CONTROLLERS.to_vec();
        let gap = |lost: &[&str], why: &str| format!("limits on {}: {why}", lost.join(", "));
        for hierarchy in Hierarchy::all()? {
            let Some(own) = hierarchy.place_of(&membership) else { continue };
            let offered = |controller: &mut &str| match hierarchy.version {
                V1 => hierarchy.has(controller),
                V2 => hierarchy::lists(&own, "cgroup.controllers", controller),
            };
            let controllers = Vec::from_iter(wanted.extract_if(.., offered));
            if controllers.is_empty() {
                continue;
            }
            sweep::beneath(&own);
            match Branch::grow(hierarchy.version, &own, &name, &controllers) {
                Ok(branch) => cgroups.branches.push(branch),
                Err(why) => gaps.push(gap(&controllers, &why.to_string())),
            }
        }
        if !wanted.is_empty() {
            gaps.push(gap(&wanted, "this process's cgroup has no such controller"));
        }
        if let Some(ledger) = &cgroups.ledger {
            for Branch { path, controllers, .. } in &cgroups.branches {
                let note = ledger.join(format!("{name}.{}", controllers[0]));
                std::os::unix::fs::symlink(path, &note).on("create", &note)?;
            }
        }
        Ok(cgroups)
    }

    pub fn add(self: &Arc<Self>) -> io::Result<Cgroup> {
        let name = format!("jail-{}", self.made.fetch_add(1, Ordering::Relaxed));
        let cgroup = Cgroup { pool: self.clone(), name, applied: Mutex::default() };
        cgroup.folders().try_for_each(|(_, path)| fs::create_dir(&path).on("create", &path))?;
        Ok(cgroup)
    }

    pub fn close(&self) {
        self.branches.iter().for_each(Branch::prune);
        self.ledger.as_deref().into_iter().for_each(sweep::noted_in);
    }
}

impl Cgroup {
    fn folders(&self) -> impl Iterator<Item = (&Branch, PathBuf)> {
        self.pool.branches.iter().map(|branch| (branch, branch.path.join(&self.name)))
    }

    fn under(&self, controller: &str) -> Option<(Version, PathBuf)> {
        let branch = self.pool.branches.iter().find(|it| it.controllers.contains(&controller))?;
        Some((branch.version, branch.path.join(&self.name)))
    }

    /// Writes only those that change.
    pub fn limit(&self, limits: Limits) -> io::Result<()> {
        let mut applied = self.applied.lock();
        let before = applied.take();
        let changed = |controller, of: fn(Limits) -> u64| {
            self.under(controller).filter(|_| before.map(of) != Some(of(limits)))
        };
        match changed("memory", |it| it.memory_bytes) {
            Some((V1, path)) => write(&path, "memory.limit_in_bytes", limits.memory_bytes)?,
            Some((V2, path)) => write(&path, "memory.max", limits.memory_bytes)?,
            None => {}
        }
        let quota = u64::from(limits.cpus) * PERIOD;
        match changed("cpu", |it| it.cpus.into()) {
            Some((V1, path)) => match write(&path, "cpu.cfs_quota_us", quota) {
                // Version 1 refuses more than a cgroup above has. That one's limit then holds.
                Err(error) if error.kind() == ErrorKind::InvalidInput && quota > 0 => {
                    write(&path, "cpu.cfs_quota_us", -1)?;
                }
                written => written?,
            },
            Some((V2, path)) => write(&path, "cpu.max", quota)?,
            None => {}
        }
        if let Some((_, path)) = changed("pids", |it| it.threads.into()) {
            write(&path, "pids.max", limits.threads)?;
        }
        *applied = Some(limits);
        Ok(())
    }

    /// Whether it holds no process, and no memory that would count against its next user.
    pub fn is_empty(&self) -> bool {
        let at_most = |most: u64, path: &Path, file| {
            hierarchy::read(path, file).is_ok_and(|it| it.parse().is_ok_and(|n: u64| n <= most))
        };
        self.under("pids").is_none_or(|(_, path)| at_most(0, &path, "pids.current"))
            && self.under("memory").is_none_or(|(version, path)| match version {
                V1 => at_most(MAX_RESIDUE, &path, "memory.usage_in_bytes"),
                V2 => at_most(MAX_RESIDUE, &path, "memory.current"),
            })
    }

    /// The `tasks` file of each folder of version 1, and any folder of version 2.
    pub fn entrances(&self) -> io::Result<(Vec<File>, Option<File>)> {
        let (mut tasks, mut unified) = (Vec::new(), None);
        for (branch, path) in self.folders() {
            match branch.version {
                V1 => {
                    let file = File::options().write(true).open(path.join("tasks"));
                    tasks.push(file.on("join", &path)?);
                }
                V2 => unified = Some(File::open(&path).on("join", &path)?),
            }
        }
        Ok((tasks, unified))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // One that is still busy goes with its branch.
        self.folders().for_each(|(_, path)| _ = fs::remove_dir(path));
    }
}
