//! VMs that run a function's initialisation themselves.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use quickmatch_gateway::Policy;
use quickmatch_snapshotd::Regions;

use super::stock::Stock;
use super::{Sandbox, Size};
use crate::backend::{
    Ended, Instance, Invocation, Log, Offer, PrepareError, Reply, Spec, Template, async_trait,
};
use crate::channel::Channel;

/// What it takes to boot one function.
#[derive(Clone)]
pub struct Recipe {
    pub(super) stock: Arc<Stock>,
    pub kernel: Arc<OwnedFd>,
    /// The runtime's and the code's.
    pub images: Arc<Regions>,
    pub policy: Arc<Policy>,
}

impl Recipe {
    /// A VM that has yet to be initialised.
    pub async fn power_on(&self, spec: Spec) -> io::Result<BootedVm> {
        // A boot is long, so it leaves the ready sandboxes to the starts that need them.
        let sandbox = self.stock.spawn(Size::of_program(spec.memory_mib)).await?;
        let images = self.images.lend()?;
        let channel = sandbox.power_on(self.kernel.as_fd(), images.memory(), &spec).await?;
        let channel = channel.with_network(self.policy.clone());
        let channel = channel.with_peers(spec.network.member.as_ref(), &sandbox.control);
        Ok(BootedVm { sandbox, channel, spec, _images: self.images.clone() })
    }
}

/// What stands in for the template of a function whose instances each initialise.
pub struct Uncloned {
    recipe: Recipe,
    spec: Spec,
    obstacle: Obstacle,
}

/// Why a function has no template.
pub enum Obstacle {
    /// Its owner has asked for none.
    Choice,
    /// Its initialisation leaves a connection to this peer open.
    Connection(SocketAddr),
    /// It leaves one to another function open, or keeps a region.
    Sharing,
    /// Its initialisation fetches its role's credentials.
    Credentials,
}

impl Uncloned {
    pub fn new(recipe: Recipe, spec: &Spec, obstacle: Obstacle) -> Self {
        let mut spec = spec.clone();
        spec.set_on_demand();
        Self { recipe, spec, obstacle }
    }
}

#[async_trait]
impl Template for Uncloned {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        Ok(Box::new(self.recipe.power_on(self.spec.clone()).await?))
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let sizes = self.recipe.images.all().iter().map(|image| image.layout().pages.into());
        ["runtime_pages", "code_pages"].into_iter().zip(sizes).collect()
    }

    fn warning(&self) -> Option<String> {
        let (cause, cure) = match self.obstacle {
            Obstacle::Choice => return None,
            Obstacle::Connection(peer) => (
                format!("leaves a connection to {peer} open"),
                "connect in the handler, or set SnapStart's ApplyOn to PublishedVersions and \
                 reconnect when the connection is reset",
            ),
            Obstacle::Sharing => (
                "keeps a connection to another function, or a region".into(),
                "make those in the handler",
            ),
            Obstacle::Credentials => (
                "fetches its role's credentials, which no template may hold".into(),
                "make the first call to AWS in the handler",
            ),
        };
        Some(format!(
            "Init {cause}, so each instance runs init itself and cold starts are slower. To start \
             from a snapshot, {cure}. The tag quickmatch:snapshot=off silences this warning."
        ))
    }
}

/// A VM that is no clone.
pub struct BootedVm {
    pub sandbox: Sandbox,
    pub channel: Channel,
    pub spec: Spec,
    /// Keeps the images' pages in their pools.
    pub _images: Arc<Regions>,
}

#[async_trait]
impl Instance for BootedVm {
    async fn initialise(&mut self, log: &mut Log) -> Result<(), PrepareError> {
        self.sandbox.initialise(&mut self.channel, &self.spec, log).await
    }

    async fn invoke(&mut self, invocation: &Invocation<'_>, log: &mut Log) -> Result<Reply, Ended> {
        self.channel.invoke(invocation, log).await.map_err(|ended| self.sandbox.explain(ended))
    }

    async fn ready(&mut self, log: &mut Log) -> Result<(), Ended> {
        self.channel.ready(log).await.map_err(|ended| self.sandbox.explain(ended))
    }

    fn offer(&mut self, offer: Offer) {
        self.channel.offer(offer);
    }

    async fn serve(&mut self, log: &mut Log) -> Result<(), Ended> {
        self.channel.serve(log).await.map_err(|ended| self.sandbox.explain(ended))
    }

    fn rewind(&mut self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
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
