//! The sandboxes that are kept ready, and the task that replaces them.

mod shelves;

use std::io;
use std::num::NonZero;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_jailer::Pool;
use quickmatch_protocol::{Report, Request};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use self::shelves::{FOR_CROWD, Shelves};
use super::{Sandbox, Size, Tuning};

/// Making a sandbox would slow the start that took one. It waits for the reply, or this long.
const AFTER_TAKING: Duration = Duration::from_millis(25);

/// Time for a reply to reach its client.
const AFTER_REPLY: Duration = Duration::from_millis(1);

/// It also waits while every core has a start, but for no longer than this after the last began.
/// Their handlers may well be asleep.
const AFTER_BURST: Duration = Duration::from_millis(250);

/// How often demand is reviewed. A burst that outlasts the usual keep-alive is still remembered.
const REVIEW_EVERY: Duration = Duration::from_secs(15 * 60);

/// The most sandboxes that a burst can have primed, and the part of the host's memory that they may hold.
const MAX_PRIMED: u64 = 16;
const PRIMED_SHARE: u64 = 32;

/// Sandboxes: each has a VM and a vCPU, and no function.
pub(super) struct Stock {
    pub vmm: PathBuf,
    pub jails: Arc<Pool>,
    pub tuning: Tuning,
    cores: usize,
    shelves: Mutex<Shelves<Sandbox>>,
    last_start: Mutex<Instant>,
    /// When the next refill is due. The latest word stands.
    refill: watch::Sender<Instant>,
}

/// A start that is under way, until it is dropped.
pub(super) struct Starting(Arc<Stock>);

impl Stock {
    pub fn new(vmm: &Path, jails: Pool, tuning: Tuning) -> Arc<Self> {
        let (refill, due) = watch::channel(Instant::now());
        let host = rustix::system::sysinfo();
        let primed_bytes = (2 << 20) * u64::from(FOR_CROWD);
        let most_primed = host.totalram * u64::from(host.mem_unit) / PRIMED_SHARE / primed_bytes;
        let shelves = Shelves::new(tuning.sandboxes, most_primed.min(MAX_PRIMED) as usize).into();
        let (vmm, jails) = (vmm.to_owned(), Arc::new(jails));
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let stock = Arc::new(Self {
            vmm,
            jails,
            tuning,
            cores,
            shelves,
            last_start: Instant::now().into(),
            refill,
        });
        tokio::spawn(keep_full(Arc::downgrade(&stock), due));
        tokio::spawn(keep_reviewing(Arc::downgrade(&stock)));
        stock
    }

    /// A new sandbox for a guest of `size`, which leaves the ready ones to others.
    pub async fn spawn(&self, size: Size) -> io::Result<Sandbox> {
        Sandbox::spawn(&self.vmm, &self.jails, size).await
    }

    /// Says that a start has begun, which no refill should slow.
    pub fn starting(self: &Arc<Self>) -> Starting {
        self.shelves.lock().starting += 1;
        *self.last_start.lock() = Instant::now();
        Starting(self.clone())
    }

    /// Has the next sandbox primed for a start like this one, which copies onto `huge_pages`.
    pub fn expect(&self, huge_pages: usize) {
        self.shelves.lock().need = huge_pages;
    }

    /// Whether the starts that are under way leave time for work that can wait.
    pub fn has_spare_core(&self) -> bool {
        self.shelves.lock().starting < self.cores.max(2)
    }

    /// Gives `request`, for a guest of `size`, to a ready sandbox, or to a new one if none is left
    /// alive. With a `domain`, it may be one that has run that domain's guests.
    pub async fn assign(
        &self,
        request: Request<BorrowedFd<'_>>,
        size: Size,
        domain: Option<&str>,
    ) -> io::Result<Sandbox> {
        self.refill.send_replace(Instant::now() + AFTER_TAKING);
        let is_lean = matches!(&request, Request::Attach(attach) if attach.lean);
        let take = || match is_lean {
            true => self.shelves.lock().take_unprimed(domain),
            false => self.shelves.lock().take(domain),
        };
        while let Some(mut sandbox) = take() {
            if sandbox.resize(size).and_then(|()| sandbox.send(request.clone())).is_ok() {
                return Ok(sandbox);
            }
        }
        let sandbox = self.spawn(size).await?;
        sandbox.send(request)?;
        Ok(sandbox)
    }

    /// Has a clone of `domain`'s become a sandbox again, if any is wanted. Otherwise it ends.
    pub fn recycle(self: &Arc<Self>, domain: &str, sandbox: Sandbox) {
        let is_wanted = sandbox.is_untethered() && self.shelves.lock().has_room();
        if is_wanted && sandbox.send(Request::Detach).is_ok() {
            let (stock, domain) = (self.clone(), domain.to_owned());
            tokio::spawn(async move {
                if sandbox.wait_for(|it| matches!(it, Report::Detached).then_some(())).await.is_ok()
                {
                    let _surplus = stock.shelves.lock().put_used(domain, sandbox);
                }
            });
        }
    }

    /// Makes one sandbox, unless none is lacking or that must wait.
    async fn add_one(&self) -> io::Result<bool> {
        let Some(kind) = self.shelves.lock().lacking() else { return Ok(false) };
        let latest = *self.last_start.lock() + AFTER_BURST;
        if !self.has_spare_core() && Instant::now() < latest {
            self.refill.send_replace(latest);
            return Ok(false);
        }
        let (huge_pages, lasting) = self.shelves.lock().huge_pages(kind);
        let sandbox = self.spawn(Size { ram_mib: 2 * u32::from(huge_pages), vcpus: 1 }).await?;
        sandbox.ready().await?;
        sandbox.send(Request::Prepare { huge_pages, lasting })?;
        sandbox.ready().await?;
        self.shelves.lock().put(kind, sandbox);
        Ok(true)
    }
}

impl Drop for Starting {
    fn drop(&mut self) {
        self.0.shelves.lock().starting -= 1;
        self.0.refill.send_replace(Instant::now() + AFTER_REPLY);
    }
}

/// Runs until the stock is dropped. After a failure it waits for the next start to try again.
async fn keep_full(stock: Weak<Stock>, mut due: watch::Receiver<Instant>) {
    loop {
        let deadline = *due.borrow_and_update();
        match timeout_at(deadline, due.changed()).await {
            Ok(Ok(())) => continue,
            Ok(Err(_)) => return,
            Err(_) => {}
        }
        while let Some(stock) = stock.upgrade() {
            let added = stock.add_one().await;
            if !added
                .inspect_err(|it| tracing::warn!("cannot keep a sandbox ready: {it}"))
                .unwrap_or(false)
            {
                break;
            }
        }
        if due.changed().await.is_err() {
            return;
        }
    }
}

async fn keep_reviewing(stock: Weak<Stock>) {
    loop {
        sleep(REVIEW_EVERY).await;
        let Some(stock) = stock.upgrade() else { return };
        let _surplus = stock.shelves.lock().review();
    }
}
