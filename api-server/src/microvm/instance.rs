//! One running clone of a template.

use std::io;
use std::mem::take;
use std::os::fd::AsFd;
use std::sync::Arc;

use quickmatch_protocol::{Carrier, Request};
use quickmatch_snapshotd::Resident;

use super::{Sandbox, VmTemplate};
use crate::backend::{Ended, Instance, Invocation, Log, Outcome, Reply, async_trait};
use crate::channel::Channel;

/// A VM that serves one function.
pub struct MicroVm {
    sandbox: Sandbox,
    channel: Channel,
    template: Arc<VmTemplate>,
    /// Keeps the template from being evicted.
    _resident: Arc<Resident>,
    /// It has yet to give its first reply.
    starting: bool,
    /// Its VMM is recording the pages that it touches.
    learning: bool,
}

impl MicroVm {
    pub(super) fn new(
        template: Arc<VmTemplate>,
        _resident: Arc<Resident>,
        sandbox: Sandbox,
        channel: Channel,
        learning: bool,
    ) -> Self {
        Self { sandbox, channel, template, _resident, starting: true, learning }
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

    async fn teach_template(&self) -> io::Result<()> {
        self.template.learn(self.sandbox.learnt().await?)
    }
}

#[async_trait]
impl Instance for MicroVm {
    async fn invoke(&mut self, invocation: &Invocation<'_>, log: &mut Log) -> Result<Reply, Ended> {
        let reply = self.channel.invoke(invocation, log).await;
        if take(&mut self.starting) {
            self.template.stock.started();
            self.template.judge(matches!(reply, Ok(_) | Err(Ended::Exit { .. })));
        }
        let reply = reply.map_err(|ended| self.explain(ended))?;
        // This one reply waits for the lesson, since the VM may not outlive it. A handler that
        // failed took some other path than the usual one, and teaches nothing.
        if take(&mut self.learning)
            && reply.outcome == Outcome::Result
            && let Err(error) = self.teach_template().await
        {
            tracing::warn!("cannot learn a working set: {error}");
        }
        Ok(reply)
    }

    async fn ready(&mut self, log: &mut Log) -> Result<(), Ended> {
        self.channel.ready(log).await.map_err(|ended| self.explain(ended))
    }

    fn rewind(&mut self) -> io::Result<()> {
        // Nothing that the last request left in the old channel, or in its flows, can reach the next.
        let (channel, theirs) = self.template.channel()?;
        self.sandbox.send(Request::Rewind(Carrier::Rings(theirs.as_fd())))?;
        self.channel = channel;
        Ok(())
    }

    fn freeze(&mut self) -> io::Result<()> {
        self.sandbox.freeze(&self.channel)
    }

    fn is_alive(&mut self) -> bool {
        self.channel.is_open()
    }

    fn pid(&self) -> u32 {
        self.sandbox.pid()
    }
}
