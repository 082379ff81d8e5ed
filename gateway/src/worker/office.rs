//! What all of a worker's connections share.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use quickmatch_ivshmem_device::Mapping;
use quickmatch_protocol::{Share, Socket};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::uring::Uring;
use crate::orders::{Counts, Enclosures, Lender, Order, Report};
use crate::watched::watch;

/// The longest that counts wait to be reported.
const REPORT_AFTER: Duration = Duration::from_millis(100);

/// How long a region waits for its domain to have room, and how often it asks meanwhile.
const ROOM_LIMIT: Duration = Duration::from_secs(30);
const ASK_EVERY: Duration = Duration::from_millis(10);

/// The most connections to published ports at once, so that they leave descriptors for functions'.
const MAX_STRANGERS: usize = if cfg!(test) { 4 } else { 1000 };

pub struct Office {
    pub uring: Option<Rc<Uring>>,
    /// A permit for each connection to a published port.
    pub strangers: Semaphore,
    control: AsyncFd<Socket>,
    /// Those that have yet to be reported, if there are any.
    counts: Cell<Option<Counts>>,
    asked: RefCell<HashMap<u64, oneshot::Sender<io::Result<Share<OwnedFd>>>>>,
    last_id: Cell<u64>,
}

impl Office {
    pub fn open(control: Socket, uring: Option<Rc<Uring>>) -> io::Result<Rc<Self>> {
        control.set_nonblocking(true)?;
        let (counts, asked, last_id) = Default::default();
        let control = watch(control, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Rc::new(Self {
            uring,
            strangers: Semaphore::new(MAX_STRANGERS),
            control,
            counts,
            asked,
            last_id,
        }))
    }

    pub async fn next_order(&self) -> io::Result<(Order, Enclosures)> {
        let (order, descriptors) =
            self.control.async_io(Interest::READABLE, Socket::recv_any).await?;
        Ok((order, Enclosures(descriptors.into_iter())))
    }

    pub fn count(self: &Rc<Self>, change: impl FnOnce(&mut Counts)) {
        let mut counts = self.counts.get().unwrap_or_default();
        change(&mut counts);
        if self.counts.replace(Some(counts)).is_none() {
            let office = self.clone();
            spawn_local(async move {
                sleep(REPORT_AFTER).await;
                office.report(&Report::Counts(office.counts.take().unwrap_or_default())).await
            });
        }
    }

    /// A new region. A domain that has no room is waited for, since its guests may free some.
    pub async fn allocate(&self, lender: Lender, chunks: u16) -> io::Result<Mapping> {
        let ask = async {
            loop {
                let (id, (answer, answered)) = (self.last_id.get() + 1, oneshot::channel());
                self.last_id.set(id);
                self.asked.borrow_mut().insert(id, answer);
                self.report(&Report::Allocate { id, lender, chunks }).await?;
                match answered.await {
                    Ok(Ok(share)) => return Mapping::new(share, chunks),
                    _ => sleep(ASK_EVERY).await,
                }
            }
        };
        timeout(ROOM_LIMIT, ask).await?
    }

    /// Passes on the server's answer to that.
    pub fn deliver(&self, id: u64, region: io::Result<Share<OwnedFd>>) -> io::Result<()> {
        _ = self.asked.borrow_mut().remove(&id).ok_or(io::ErrorKind::NotFound)?.send(region);
        Ok(())
    }

    async fn report(&self, report: &Report) -> io::Result<()> {
        self.control.async_io(Interest::WRITABLE, |it| it.send(report, &[] as &[OwnedFd])).await
    }
}
