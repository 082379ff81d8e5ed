//! The sandboxes that are kept ready, and the task that replaces them.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_jailer::Pool;
use quickmatch_protocol::Request;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::{Sandbox, Size, Tuning};

/// Making a sandbox would slow the start that took one. It waits for the reply, or this long.
const AFTER_TAKING: Duration = Duration::from_millis(25);

/// Time for a reply to reach its client.
const AFTER_REPLY: Duration = Duration::from_millis(1);

/// Generic sandboxes: each has a VM and a vCPU, and has seen no function.
pub(super) struct Stock {
    vmm: PathBuf,
    jails: Arc<Pool>,
    tuning: Tuning,
    ready: Mutex<Vec<Sandbox>>,
    /// When the next refill is due. The latest word stands.
    refill: watch::Sender<Instant>,
}

impl Stock {
    pub fn new(vmm: &Path, jails: Pool, tuning: Tuning) -> Arc<Self> {
        let (refill, due) = watch::channel(Instant::now());
        let (vmm, jails) = (vmm.to_owned(), Arc::new(jails));
        let stock = Arc::new(Self { vmm, jails, tuning, ready: Mutex::default(), refill });
        tokio::spawn(keep_full(Arc::downgrade(&stock), due));
        stock
    }

    /// A new sandbox for a guest of `size`, which leaves the ready ones to others.
    pub async fn spawn(&self, size: Size) -> io::Result<Sandbox> {
        Sandbox::spawn(&self.vmm, &self.jails, size).await
    }

    /// Gives `request`, for a guest of `size`, to a ready sandbox, or to a new one if none is left
    /// alive.
    pub async fn assign(
        &self,
        request: Request<BorrowedFd<'_>>,
        size: Size,
    ) -> io::Result<Sandbox> {
        while let Some(mut sandbox) = self.take() {
            if sandbox.resize(size).and_then(|()| sandbox.send(request.clone())).is_ok() {
                self.refill.send_replace(Instant::now() + AFTER_TAKING);
                return Ok(sandbox);
            }
        }
        let sandbox = self.spawn(size).await?;
        sandbox.send(request)?;
        Ok(sandbox)
    }

    /// Says that a start is over, so that its sandbox can be replaced.
    pub fn started(&self) {
        self.refill.send_replace(Instant::now() + AFTER_REPLY);
    }

    fn take(&self) -> Option<Sandbox> {
        self.ready.lock().pop()
    }

    async fn fill(&self) -> io::Result<()> {
        // Bounded, so that the task looks at the time again while starts keep taking.
        let missing = self.tuning.sandboxes - self.ready.lock().len();
        let waiting = Size { ram_mib: 2 * u32::from(self.tuning.huge_pages), vcpus: 1 };
        for _ in 0..missing {
            let sandbox = self.spawn(waiting).await?;
            sandbox.ready().await?;
            sandbox.send(Request::Prepare { huge_pages: self.tuning.huge_pages })?;
            sandbox.ready().await?;
            self.ready.lock().push(sandbox);
        }
        Ok(())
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
        if let Some(stock) = stock.upgrade()
            && let Err(error) = stock.fill().await
        {
            tracing::warn!("cannot keep a sandbox ready: {error}");
        }
        if due.changed().await.is_err() {
            return;
        }
    }
}
