//! Keeping a collection from deleting pages on which a push has counted.
//!
//! A node writes an object of its own, and then lists everyone's. Of two that do so at once, at
//! least one sees the other, and gives way. Pushes share; a collection runs alone. A lock that is
//! not renewed lapses by the store's clock, so nodes' clocks need not agree.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use super::bucket::Bucket;
use super::http::{PATIENCE, RETRIES};
use crate::Name;

const FOLDER: &str = "_locks/";

const RENEWAL: Duration = Duration::from_secs(20);

/// How long after a renewal its holder may still begin a step that needs the lock.
const TRUSTED: Duration = Duration::from_secs(90);

/// How long after a renewal others respect the lock.
pub const TERM: Duration = Duration::from_mins(5);

const _: () = assert!(
    TRUSTED.as_secs() + (RETRIES.len() as u64 + 1) * PATIENCE.as_secs() < TERM.as_secs(),
    "a step that is begun must end within the term"
);

/// How often a node tries before it says that the store is busy.
const TRIES: u32 = 4;

/// The names of this process's locks. Any other with this node's id is a dead process's.
static HELD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Push,
    Collect,
}

/// An object named `PURPOSE.RANDOM.NODE`. Dropping it deletes that.
pub struct Lock<'a> {
    bucket: &'a dyn Bucket,
    name: String,
    /// When the last renewal was sent. It stands still once the lock is not to be trusted.
    pub(super) renewed: Mutex<Duration>,
}

impl<'a> Lock<'a> {
    /// Does `work` under a lock, which a thread renews meanwhile.
    pub fn hold<T>(
        bucket: &'a dyn Bucket,
        node: &Name,
        purpose: Purpose,
        work: impl FnOnce(&Self) -> io::Result<T>,
    ) -> io::Result<T> {
        let lock = &Self::take(bucket, node, purpose)?;
        std::thread::scope(|scope| {
            let (_working, finished) = mpsc::channel::<()>();
            std::thread::Builder::new().spawn_scoped(scope, move || {
                while finished.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                    // If failures go on, the work finds out at its next check.
                    let _ = lock.renew();
                }
            })?;
            work(lock)
        })
    }

    /// Succeeds if one more request is sure to end while the lock is held.
    pub fn check(&self) -> io::Result<()> {
        if now().saturating_sub(*self.renewed.lock()) < TRUSTED {
            return Ok(());
        }
        Err(io::Error::new(ErrorKind::TimedOut, "its lock could not be renewed in time. Try again"))
    }

    fn take(bucket: &'a dyn Bucket, node: &Name, purpose: Purpose) -> io::Result<Self> {
        let mut tries = 0;
        loop {
            let random = getrandom::u64()?;
            let name = format!("{}.{random:016x}.{node}", purpose.word());
            HELD.lock().insert(name.clone());
            let lock = Self { bucket, name, renewed: now().into() };
            lock.renew()?;
            let Some(busy) = lock.rival(node, purpose)? else { return Ok(lock) };
            drop(lock);
            tries += 1;
            if tries == TRIES {
                return Err(io::Error::new(ErrorKind::ResourceBusy, busy));
            }
            // Both may have given way.
            std::thread::sleep(Duration::from_millis(random % 100) * tries);
        }
    }

    pub(super) fn renew(&self) -> io::Result<()> {
        let sent = now();
        self.check()?;
        self.bucket.put(&format!("{FOLDER}{}", self.name), &[])?;
        // If it had lapsed meanwhile, a collection may have come and gone.
        self.check()?;
        *self.renewed.lock() = sent;
        Ok(())
    }

    /// Says who is in the way, and clears away the locks of the dead.
    fn rival(&self, node: &Name, purpose: Purpose) -> io::Result<Option<String>> {
        let mut others = self.bucket.list(FOLDER)?.objects;
        let Some(own) = others.iter().position(|it| it.name == self.name) else {
            let why = "it does not list an object that it has just stored, so it cannot be locked";
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        };
        let present = others.swap_remove(own).written;
        for other in others {
            let [word, _, holder] = Vec::from_iter(other.name.splitn(3, '.'))[..] else { continue };
            let age = Duration::try_from(present.duration_since(other.written)).unwrap_or_default();
            if age > TERM || holder == node.as_str() && !HELD.lock().contains(&other.name) {
                self.bucket.delete(&format!("{FOLDER}{}", other.name))?;
            } else if purpose == Purpose::Collect || word != Purpose::Push.word() {
                return Ok(Some(format!(
                    "the node {holder:.128?} has locked it to {word:.16}. Try again when that is \
                     done. If the node has died, its lock lapses in {} seconds",
                    (TERM - age).as_secs() + 1
                )));
            }
        }
        Ok(None)
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        // Failing that, it lapses.
        let _ = self.bucket.delete(&format!("{FOLDER}{}", self.name));
        HELD.lock().remove(&self.name);
    }
}

impl Purpose {
    fn word(self) -> &'static str {
        match self {
            Self::Push => "push",
            Self::Collect => "collect",
        }
    }
}

/// Unlike `Instant`, it goes on while the host is suspended.
fn now() -> Duration {
    // With room to look back from, even just after boot.
    TERM + Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}
