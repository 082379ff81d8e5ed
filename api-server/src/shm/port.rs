//! One guest's requests for shared memory. Dropping the port drops those that are under way.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use quickmatch_abi::shm::device::{LINES, Line, MAX_REGION};
use quickmatch_abi::shm::{Ask, MAX_ASKED, MAX_NAME, News};
use quickmatch_ivshmem_device::{End, Lease};
use quickmatch_protocol::{Grant, Request, Share, Socket};
use rustix::io::Errno;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Sleep, sleep};

use super::{Member, Offer, Refusal};
use crate::activity::Activity;
use crate::channel::refresh;
use crate::function::Sidecar;

const PAUSE: Duration = Duration::from_millis(1);

/// Until the guest first asks for something, or is offered it, this does nothing.
pub struct Port {
    member: Member,
    vmm: Arc<Socket>,
    /// By line. One whose lease has ended is free.
    lines: Vec<Lease>,
    tasks: JoinSet<Done>,
    unanswered: usize,
    offers: VecDeque<Offer>,
    /// How many offers the guest has been told of.
    offered: u64,
    sidecar: Option<(Arc<Activity>, watch::Receiver<Sidecar>)>,
    is_holding: bool,
    needs_nudge: bool,
    pause: Option<Pin<Box<Sleep>>>,
}

enum Done {
    Connection(u64, String, Result<End, Refusal>),
    Region(u64, Result<Share<OwnedFd>, Refusal>),
    /// It is only to wake the channel's task.
    SidecarChanged,
}

impl Port {
    pub fn new(member: Member, vmm: Arc<Socket>) -> Self {
        let (lines, tasks, unanswered, offers, offered, sidecar, is_holding, needs_nudge) =
            Default::default();
        Self {
            member,
            vmm,
            lines,
            tasks,
            unanswered,
            offers,
            offered,
            sidecar,
            is_holding,
            needs_nudge,
            pause: None,
        }
    }

    /// Whether the guest has said that it has a connection or a region.
    pub fn is_holding(&self) -> bool {
        self.is_holding
    }

    /// Has the guest told of its sidecar before any other news, and of each change from then on.
    pub fn follow_sidecar(&mut self) {
        if self.sidecar.is_none()
            && let Some(entry) = self.member.entry()
        {
            let mut changes = entry.activity.sidecar.subscribe();
            changes.mark_changed();
            self.sidecar = Some((entry.activity.clone(), changes));
        }
    }

    pub fn offer(&mut self, offer: Offer) {
        self.follow_sidecar();
        self.offers.push_back(offer);
    }

    /// Takes one step from the guest, and says whether that has now served every offer.
    pub fn receive(&mut self, ask: Ask) -> Result<bool, &'static str> {
        let member = || self.member.clone();
        match ask {
            Ask::Served(count) => return Ok(count == self.offered && self.offers.is_empty()),
            Ask::Holding => self.is_holding = true,
            Ask::Counts(counts) => self.sidecar.iter().for_each(|it| it.0.messages.add(&counts)),
            _ if self.unanswered == MAX_ASKED => {
                return Err("the guest asked for too much at once");
            }
            Ask::Connect { id, function, port } if function.len() <= MAX_NAME => {
                let (member, function) = (member(), function.to_owned());
                self.start(async move {
                    let end = member.dial(&function, port).await;
                    Done::Connection(id, function, end)
                });
            }
            Ask::Allocate { id, chunks: chunks @ 1..=MAX_REGION } => {
                let member = member();
                let allocate = spawn_blocking(move || Ok(member.monitor()?.allocate(chunks)?));
                self.start(async move {
                    Done::Region(
                        id,
                        allocate.await.unwrap_or_else(|it| Err(std::io::Error::from(it).into())),
                    )
                });
            }
            Ask::Connect { .. } | Ask::Allocate { .. } => {
                return Err("the guest asked for what cannot be");
            }
        }
        Ok(false)
    }

    /// Gives `send` the next news for the guest, once there is some. The VMM already has what it names.
    pub fn poll_news(&mut self, cx: &mut Context, send: impl FnOnce(News)) -> Poll<()> {
        if self.unanswered + self.offers.len() > 0 {
            ready!(self.poll_room(cx));
        }
        if let Some((_, changes)) =
            self.sidecar.as_mut().filter(|it| it.1.has_changed().unwrap_or(false))
        {
            send(News::Sidecar(changes.borrow_and_update().chain()));
            let mut changes = changes.clone();
            self.tasks.spawn(async move {
                _ = changes.changed().await;
                Done::SidecarChanged
            });
        } else if let Some(Offer { end, caller, port }) = self.offers.pop_front() {
            // If it has no line, the caller sees its own close.
            if let Ok(refresh) = refresh() {
                self.offered += 1;
                send(News::Offer { refresh, line: self.attach(end).ok(), caller: &caller, port });
            }
        } else {
            let Some(Ok(done)) = ready!(self.tasks.poll_join_next(cx)) else {
                return Poll::Pending;
            };
            let (id, doing, answer) = match done {
                Done::SidecarChanged => return Poll::Ready(()),
                Done::Connection(id, function, end) => {
                    let line = end.and_then(|end| self.attach(end));
                    (
                        id,
                        format!("connect to {}", function.escape_debug()),
                        line.map(|line| News::Connected(id, line)),
                    )
                }
                Done::Region(id, share) => {
                    let granted =
                        share.and_then(|share| Ok(self.vmm.send_grant(Grant::Region(share))?));
                    (id, "allocate a region".into(), granted.and(Ok(News::Allocated(id))))
                }
            };
            self.unanswered -= 1;
            match answer {
                Ok(news) => send(news),
                Err(Refusal(errno, why)) => send(News::Refused(
                    id,
                    errno.raw_os_error() as u16,
                    &format!("cannot {doing}: {why}"),
                )),
            }
        }
        self.needs_nudge = true;
        Poll::Ready(())
    }

    /// Call it once the news has been written. A guest that is polling would otherwise hear late.
    pub fn nudge(&mut self) {
        if std::mem::take(&mut self.needs_nudge) {
            _ = self.vmm.send_request(Request::Nudge);
        }
    }

    /// Waits for a VMM that has fallen behind. Its socket has a reader elsewhere, so this polls.
    fn poll_room(&mut self, cx: &mut Context) -> Poll<()> {
        while !self.vmm.has_room() {
            ready!(self.pause.get_or_insert_with(|| Box::pin(sleep(PAUSE))).as_mut().poll(cx));
            self.pause = None;
        }
        Poll::Ready(())
    }

    fn start(&mut self, task: impl Future<Output = Done> + Send + 'static) {
        self.follow_sidecar();
        self.unanswered += 1;
        self.tasks.spawn(task);
    }

    fn attach(&mut self, end: End) -> Result<Line, Refusal> {
        self.member.monitor()?.usage();
        let line = self.lines.iter().position(|it| !it.is_held()).unwrap_or(self.lines.len());
        if line == usize::from(LINES) {
            return Err(Refusal(Errno::NOBUFS, format!("The instance has {LINES} connections")));
        }
        self.lines.resize(self.lines.len().max(line + 1), Lease::default());
        self.lines[line] = end.lease.clone();
        self.vmm.send_grant(end.grant(line as Line))?;
        Ok(line as Line)
    }
}
