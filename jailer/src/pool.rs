//! Jails that are made ahead, and cleaned and reused.
//!
//! A jail is what is dear to make and what its inmate cannot change: a network namespace, a mount
//! namespace with an empty root, cgroups and a uid. What an inmate can leave something in is cheap,
//! and new for each: its pid, IPC and UTS namespaces.

mod branch;
mod cgroup;
#[allow(unsafe_code)]
mod jail;
#[allow(unsafe_code)]
mod namespaces;
mod sweep;
mod uids;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SendError, Sender};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};

use self::cgroup::Cgroups;
pub use self::cgroup::Limits;
pub use self::jail::{Jail, Program};
use self::uids::Uids;
use crate::process::Child;

/// Jails that come back to find this many idle are taken apart.
const MAX_IDLE: usize = 64;

/// How long a killed inmate has to end. Only one that is stuck in the kernel takes longer.
const END_LIMIT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

/// A host's jails, as one process holds them. Dropping it is [`Pool::close`].
#[derive(Debug)]
pub struct Pool {
    yard: Arc<Yard>,
    gaps: Vec<String>,
    chores: Sender<Chore>,
    janitor: Mutex<Option<JoinHandle<()>>>,
}

/// What a pool shares with its janitor, the thread that does all that nobody should wait for.
#[derive(Debug)]
struct Yard {
    cgroups: Arc<Cgroups>,
    /// Without them, each jail has a user namespace.
    uids: Option<Arc<Uids>>,
    spare: usize,
    idle: Mutex<Vec<Jail>>,
}

#[derive(Debug)]
enum Chore {
    Clean(Child, Jail),
    Refill,
    Stop,
}

/// A program in a jail. Dropping it kills it, and gives the jail back to its pool.
#[derive(Debug)]
pub struct Inmate {
    /// It is taken only as the inmate ends.
    held: Option<(Child, Jail)>,
    chores: Sender<Chore>,
}

impl Pool {
    /// Opens a pool that keeps `spare` jails ready. It fails on a host that cannot make one.
    ///
    /// First it clears away what dead pools left, beside its own cgroups or wherever the folder
    /// `ledger` says. There it notes its own.
    pub fn open(ledger: Option<&Path>, spare: usize) -> io::Result<Self> {
        let mut gaps = Vec::new();
        let uids = Uids::lease().map_err(|why| gaps.push(format!("a uid for each jail: {why}")));
        let cgroups = Arc::new(Cgroups::open(ledger, &mut gaps)?);
        let yard = Yard { cgroups, uids: uids.ok().map(Arc::new), spare, idle: Mutex::default() };
        let first = yard.make()?;
        yard.idle.lock().push(first);

        let (yard, (chores, due)) = (Arc::new(yard), mpsc::channel());
        let janitor = thread::Builder::new().name("janitor".into());
        let janitor = janitor.spawn({
            let yard = yard.clone();
            move || yard.keep(due)
        })?;
        _ = chores.send(Chore::Refill);
        Ok(Self { yard, gaps, chores, janitor: Mutex::new(Some(janitor)) })
    }

    /// Each thing that this host did not let the jails have, and why.
    pub fn gaps(&self) -> &[String] {
        &self.gaps
    }

    /// An idle jail, or else a new one.
    pub fn take(&self, limits: Limits) -> io::Result<Jail> {
        let mut idle = self.yard.idle.lock();
        let (jail, left) = (idle.pop(), idle.len());
        drop(idle);
        if left < self.yard.spare {
            _ = self.chores.send(Chore::Refill);
        }
        let jail = jail.map_or_else(|| self.yard.make(), Ok)?;
        jail.limit(limits).and(Ok(jail))
    }

    /// Starts `program` in `jail`.
    pub fn run(&self, jail: Jail, program: &Program<'_>) -> io::Result<Inmate> {
        Ok(Inmate { held: Some((jail.run(program)?, jail)), chores: self.chores.clone() })
    }

    /// Keeps `jail` for its next user if nothing is left of its last, or else takes it apart.
    pub fn put_back(&self, jail: Jail) {
        self.yard.put_back(jail);
    }

    /// Kills what is still in its cgroups, and removes them.
    pub fn close(&self) {
        let mut janitor = self.janitor.lock();
        if let Some(thread) = janitor.take() {
            _ = self.chores.send(Chore::Stop);
            _ = thread.join();
            self.yard.idle.lock().clear();
            self.yard.cgroups.close();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}

impl Yard {
    fn make(&self) -> io::Result<Jail> {
        Jail::make(&self.cgroups, self.uids.as_ref())
    }

    fn put_back(&self, jail: Jail) {
        if jail.is_clean() {
            let mut idle = self.idle.lock();
            if idle.len() < MAX_IDLE.max(self.spare) {
                idle.push(jail);
            }
        }
    }

    fn refill(&self) -> io::Result<()> {
        let missing = self.spare.saturating_sub(self.idle.lock().len());
        (0..missing).try_for_each(|_| self.make().map(|jail| self.idle.lock().push(jail)))
    }

    fn keep(&self, chores: Receiver<Chore>) {
        for chore in chores {
            let done = match chore {
                Chore::Clean(child, jail) => bury(child).map(|()| self.put_back(jail)),
                Chore::Refill => self.refill(),
                Chore::Stop => return,
            };
            if let Err(error) = done {
                tracing::warn!("cannot keep a jail ready: {error}");
            }
        }
    }
}

impl Inmate {
    fn held(&self) -> &(Child, Jail) {
        self.held.as_ref().expect("an inmate has its jail until it ends")
    }

    /// The id of its process, as this process sees it.
    pub fn pid(&self) -> u32 {
        self.held().0.pid.as_raw_pid().cast_unsigned()
    }

    /// Where it runs.
    pub fn jail(&self) -> &Jail {
        &self.held().1
    }

    /// Kills it, and waits for its jail.
    pub fn end(mut self) -> io::Result<Jail> {
        let (child, jail) = self.held.take().expect("an inmate ends once");
        child.kill();
        bury(child).and(Ok(jail))
    }
}

impl Drop for Inmate {
    fn drop(&mut self) {
        let Some((child, jail)) = self.held.take() else { return };
        child.kill();
        if let Err(SendError(Chore::Clean(child, _jail))) =
            self.chores.send(Chore::Clean(child, jail))
        {
            _ = bury(child);
        }
    }
}

/// Waits for a killed inmate. As the first process of its namespace, it ends after all the others.
fn bury(child: Child) -> io::Result<()> {
    let ended =
        || rustix::event::poll(&mut [PollFd::new(&child.handle, PollFlags::IN)], Some(&END_LIMIT));
    if rustix::io::retry_on_intr(ended)? == 0 {
        return Err(io::Error::other(format!("process {} outlives being killed", child.pid)));
    }
    child.reap();
    Ok(())
}
