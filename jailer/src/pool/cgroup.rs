//! Each jail's cgroups, and the limits in them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use super::branch::Branch;
use super::sweep;
use crate::attempt::AttemptOn;
use crate::hierarchy::Version::{V1, V2};
use crate::hierarchy::{self, Hierarchy};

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
    /// CPU time, in hundredths of a busy CPU.
    pub cpu_percent: u32,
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
    controls: Controls,
    applied: Mutex<Option<Limits>>,
}

/// They are kept open, as opening them would be most of the cost of repurposing a jail.
#[derive(Debug, Default)]
struct Controls {
    memory: Option<File>,
    memory_used: Option<File>,
    cpu: Option<File>,
    threads: Option<File>,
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
                // A kernel can be built with this controller and without its quotas.
                V1 if *controller == "cpu" => own.join("cpu.cfs_quota_us").exists(),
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
        let controls = Controls::default();
        let mut cgroup = Cgroup { pool: self.clone(), name, controls, applied: Mutex::default() };
        cgroup.folders().try_for_each(|(_, path)| fs::create_dir(&path).on("create", &path))?;
        cgroup.controls = Controls {
            memory: cgroup.control(
                "memory",
                ["memory.limit_in_bytes", "memory.max"],
                OFlags::WRONLY,
            )?,
            memory_used: cgroup.control(
                "memory",
                ["memory.usage_in_bytes", "memory.current"],
                OFlags::RDONLY,
            )?,
            cpu: cgroup.control("cpu", ["cpu.cfs_quota_us", "cpu.max"], OFlags::WRONLY)?,
            threads: cgroup.control("pids", ["pids.max"; 2], OFlags::WRONLY)?,
        };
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

    /// Opens a file of `controller`, if the pool has that, by its names in versions 1 and 2.
    fn control(
        &self,
        controller: &str,
        [v1, v2]: [&str; 2],
        access: OFlags,
    ) -> io::Result<Option<File>> {
        let found = self.folders().find(|(branch, _)| branch.controllers.contains(&controller));
        let open = |(branch, folder): (&Branch, PathBuf)| {
            let path = folder.join(if branch.version == V1 { v1 } else { v2 });
            let file = rustix::fs::open(&path, access | OFlags::CLOEXEC, Mode::empty());
            file.map(File::from).on("open", &path)
        };
        found.map(open).transpose()
    }

    /// Writes only those that change.
    pub fn limit(&self, limits: Limits) -> io::Result<()> {
        let mut applied = self.applied.lock();
        let before = applied.take();
        let set = |file: &Option<File>, of: fn(Limits) -> u64| match file {
            Some(file) if before.map(of) != Some(of(limits)) => {
                file.write_all_at(of(limits).to_string().as_bytes(), 0)
            }
            _ => Ok(()),
        };
        let Controls { memory, cpu, threads, .. } = &self.controls;
        set(memory, |it| it.memory_bytes).on("limit the memory of", &self.name)?;
        set(threads, |it| it.threads.into()).on("limit the threads of", &self.name)?;
        match (set(cpu, |it| u64::from(it.cpu_percent) * PERIOD / 100), cpu) {
            // Version 1 refuses more than a cgroup above has. That one's limit then holds.
            (Err(error), Some(cpu))
                if error.kind() == ErrorKind::InvalidInput && limits.cpu_percent > 0 =>
            {
                cpu.write_all_at(b"-1", 0)
            }
            (written, _) => written,
        }
        .on("limit the CPU time of", &self.name)?;
        *applied = Some(limits);
        Ok(())
    }

    pub fn defer(&self, is_deferred: bool) -> io::Result<()> {
        let Some(file) = self.control("cpu", ["cpu.idle"; 2], OFlags::WRONLY)? else {
            return Ok(());
        };
        file.write_all_at(if is_deferred { b"1" } else { b"0" }, 0)
    }

    /// Whether it holds no memory that would count against its next user.
    pub fn is_empty(&self) -> bool {
        let used = |gauge: &File| {
            let mut digits = [0; 32];
            let count = gauge.read_at(&mut digits, 0).ok()?;
            str::from_utf8(&digits[..count]).ok()?.trim_end().parse::<u64>().ok()
        };
        let gauge = self.controls.memory_used.as_ref();
        gauge.is_none_or(|gauge| used(gauge).is_some_and(|bytes| bytes <= MAX_RESIDUE))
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
