//! One running clone of a template.

use std::io;
use std::mem::take;
use std::os::fd::AsFd;
use std::sync::Arc;

use quickmatch_protocol::{Carrier, Request};
use quickmatch_snapshotd::Resident;
use tokio::task::spawn_blocking;

use super::stock::Starting;
use super::{Sandbox, VmTemplate};
use crate::backend::{Ended, Instance, Invocation, Log, Offer, Outcome, Reply, async_trait};
use crate::channel::Channel;

/// A VM that serves one function.
pub struct MicroVm {
    sandbox: Sandbox,
    channel: Channel,
    template: Arc<VmTemplate>,
    /// Keeps the template from being evicted.
    _resident: Arc<Resident>,
    /// Present until its first reply, or until it is left idle without one.
    starting: Option<Starting>,
    /// Present until its first reply.
    first: Option<Option<Lesson>>,
    /// A sample waits until the guest is idle. Taking one makes KVM forget its mappings, and a slow
    /// guest's reply comes while it still needs them.
    owes_sample: bool,
}

/// What a clone's first invocation is to teach its template.
pub(super) enum Lesson {
    /// The working set.
    First,
    /// What that lacks.
    Sample,
}

impl MicroVm {
    pub(super) fn new(
        template: Arc<VmTemplate>,
        _resident: Arc<Resident>,
        sandbox: Sandbox,
        channel: Channel,
        (starting, lesson): (Starting, Option<Lesson>),
    ) -> Self {
        Self {
            sandbox,
            channel,
            template,
            _resident,
            starting: Some(starting),
            first: Some(lesson),
            owes_sample: false,
        }
    }

    /// Its VMM, which can be asked for its counts, or to compare memory with the template.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// A template whose pages cannot be had is made again, so that only this invocation fails.
    fn explain(&self, ended: Ended) -> Ended {
        if self.sandbox.lost_memory().is_some() {
            self.template.kept.set_lost(true);
        }
        self.sandbox.explain(ended)
    }

    /// Tells the template how the clone's first work went, if this was that.
    async fn end_first(&mut self, has_run: bool, is_typical: bool) {
        self.starting = None;
        let Some(lesson) = self.first.take() else { return };
        self.template.judge(has_run);
        match lesson.filter(|_| is_typical) {
            // This one reply waits for the lesson, since the VM may not outlive it.
            Some(Lesson::First) => {
                warn(self.sandbox.learnt().await.and_then(|pages| self.template.learn(pages)));
            }
            Some(Lesson::Sample) => self.owes_sample = true,
            None => {}
        }
    }

    /// Asks for the sample that it owes, if any. Nothing waits for it.
    fn give_sample(&mut self) {
        if take(&mut self.owes_sample) {
            let template = self.template.clone();
            // If the VM ends first, later ones will give others.
            warn(self.sandbox.sample().map(|sample| {
                tokio::spawn(async move {
                    let sample = sample.await?;
                    spawn_blocking(move || template.refine(sample)).await?
                });
            }));
        }
    }
}

fn warn(taught: io::Result<()>) {
    if let Err(error) = taught {
        tracing::warn!("cannot learn a working set: {error}");
    }
}

#[async_trait]
impl Instance for MicroVm {
    async fn invoke(&mut self, invocation: &Invocation<'_>, log: &mut Log) -> Result<Reply, Ended> {
        let reply = self.channel.invoke(invocation, log).await;
        let has_run = matches!(reply, Ok(_) | Err(Ended::Exit { .. }));
        // A handler that failed took some other path than the usual one, and teaches nothing.
        self.end_first(has_run, matches!(reply, Ok(Reply { outcome: Outcome::Result, .. }))).await;
        if invocation.last {
            self.give_sample();
        }
        reply.map_err(|ended| self.explain(ended))
    }

    async fn ready(&mut self, log: &mut Log) -> Result<(), Ended> {
        self.channel.ready(log).await.map_err(|ended| self.explain(ended))?;
        self.give_sample();
        Ok(())
    }

    fn offer(&mut self, offer: Offer) {
        self.channel.offer(offer);
    }

    async fn serve(&mut self, log: &mut Log) -> Result<(), Ended> {
        self.channel.serve(log).await.map_err(|ended| self.explain(ended))
    }

    async fn learn(&mut self, so_far: Result<(), &Ended>) {
        self.end_first(matches!(so_far, Ok(()) | Err(Ended::Exit { .. })), so_far.is_ok()).await;
        self.give_sample();
    }

    fn rewind(&mut self) -> io::Result<()> {
        // Nothing that the last request left in the old channel, or in its flows, can reach the next.
        let (channel, theirs) = self.template.channel()?;
        self.sandbox.send(Request::Rewind(Carrier::Rings(theirs.as_fd())))?;
        self.channel = channel.with_peers(self.template.member.as_ref(), &self.sandbox.control);
        Ok(())
    }

    fn freeze(&mut self) -> io::Result<()> {
        self.starting = None;
        self.sandbox.freeze(&self.channel)
    }

    fn sleep(&mut self) {
        self.starting = None;
        // Which pages it has used cannot be told once it has slept.
        self.first.iter_mut().for_each(|lesson| *lesson = None);
        _ = self.sandbox.send(Request::Sleep { written: self.channel.written() });
    }

    fn retire(self: Box<Self>) {
        self.template.stock.recycle(self.template.kept.domain().as_str(), self.sandbox);
    }

    fn is_alive(&mut self) -> bool {
        self.channel.is_open()
    }

    fn pid(&self) -> u32 {
        self.sandbox.pid()
    }
}
