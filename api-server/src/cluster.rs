//! Many nodes as one platform.
//!
//! etcd holds what the nodes must agree on, and is on no call's path. All else passes directly
//! between two of them. A node trusts whoever has the cluster's key, and nobody else.
//!
//! | Module | Does |
//! |---|---|
//! | `identity` | Checks that etcd, the key and the data folder belong together, and imports a folder |
//! | `members` | Knows who is there, and keeps this node listed |
//! | `credentials`, `link` | Carry one node's `message`s to another, whose `desk` answers them |
//! | `placement` | Chooses the node that runs a function |
//! | `calls`, `tunnels` | Take an invocation or a connection there |
//! | `courier` | Moves code and templates |

pub mod calls;
mod courier;
mod credentials;
mod desk;
mod identity;
pub mod link;
mod members;
mod message;
mod placement;
pub mod tunnels;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use axum::Router;
use futures_util::StreamExt;
use parking_lot::Mutex;
use quickmatch_snapshotd::{self as snapshotd, Grant, Key, Share};
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use self::courier::Courier;
pub use self::identity::check_alone;
use self::link::Dialer;
pub use self::link::Line;
pub use self::members::{Member, Members};
pub use self::message::{Ask, Subject};
use self::placement::Hints;
pub use self::placement::{Need, standbys};
use crate::config::Config;
use crate::data_dir::DataDir;
use crate::error::{ApiError, Kind};
use crate::function::is_word;
use crate::node::Node;
use crate::store::etcd::{Etcd, EtcdSettings};
use crate::store::{Revision, Store, SwapError, Watch, Write};

/// How many nodes are asked at once, when all are.
pub const AT_ONCE: usize = 64;

/// What makes a server one node of a cluster.
#[derive(Clone, Debug)]
pub struct ClusterSettings {
    /// What the nodes agree through.
    pub etcd: EtcdSettings,
    /// A file with the secret that they all have.
    pub key: PathBuf,
    /// What this one is called.
    pub name: String,
    /// Where the others reach it. The next port serves its pages.
    pub listen: SocketAddr,
    /// How long it may be silent before it is taken for dead. It is whole seconds.
    pub timeout: Duration,
    /// Whether functions' connections to other nodes are encrypted. By default they are, off loopback.
    pub encrypts: Option<bool>,
    /// Whether to move what the data folder holds, from its time alone, into the cluster.
    pub imports: bool,
}

impl ClusterSettings {
    /// The default of [`Self::timeout`].
    pub const TIMEOUT: Duration = Duration::from_secs(5);

    /// How long an answer that needs no work may take.
    fn patience(&self) -> Duration {
        self.timeout * 2 / 5
    }
}

/// This node's part in it.
pub struct Cluster {
    pub members: Arc<Members>,
    pub etcd: Arc<Etcd>,
    /// What writes to etcd.
    pub store: Arc<dyn Store>,
    pub settings: ClusterSettings,
    /// It signs links to code, so that any node can honour one.
    pub link_secret: [u8; 32],
    /// The calls that this node has taken, or is answering for another, wherever they run.
    pub calls: Arc<AtomicU32>,
    dialer: Arc<Dialer>,
    hints: Hints,
    /// Until the node serves.
    desk: Mutex<Option<desk::Desk>>,
    _pages: Share,
}

/// etcd, where a write is acknowledged once the nodes that can be reached have acted on it. So a
/// caller whose next request goes to another node finds its change there.
struct Announced(Arc<Etcd>, Weak<Cluster>);

impl Cluster {
    /// Reads who is there. The others know nothing of this node until it [joins](Self::join).
    pub async fn open(
        settings: &ClusterSettings,
        config: &Config,
        data: &DataDir,
        templates: &snapshotd::Store,
        endpoint: &str,
    ) -> io::Result<Arc<Self>> {
        let ClusterSettings { key, name, listen, .. } = settings;
        if !is_word(name, 63) {
            let must = "is 1 to 63 letters, digits, hyphens and underscores";
            return Err(io::Error::other(format!("a node's name {must}, unlike {name:?}")));
        }
        if listen.ip().is_unspecified() || listen.port() == u16::MAX {
            return Err(io::Error::other(format!(
                "other nodes could not reach {listen} and the port after it"
            )));
        }
        let secret = |purpose| Key::derive(key, &format!("Quickmatch cluster 1: {purpose}"));
        let (acceptor, connector) = credentials::from_secret(&secret("nodes")?)?;
        let (link_secret, etcd) =
            (secret("links")?, Arc::new(Etcd::new(&settings.etcd, settings.patience())?));
        identity::check(&etcd, settings, data, secret("fingerprint")?).await?;

        let listener = TcpListener::bind(listen).await.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot listen for nodes on {listen}: {error}"))
        })?;
        let next = SocketAddr::new(listen.ip(), listen.port() + u16::from(listen.port() != 0));
        let pages = templates.share(next, Grant::to_read(key.clone()))?;
        let own = Member {
            name: name.clone(),
            folder: templates.disk().node().into(),
            address: listener.local_addr()?,
            pages: pages.address(),
            endpoint: endpoint.into(),
            max_instances: config.max_instances as u64,
            has_keys: config.has_keys,
        };
        let cluster = Arc::new_cyclic(|cluster| {
            let store = Arc::new(Announced(etcd.clone(), cluster.clone()));
            let members = Members::new(own, store.clone());
            Self {
                dialer: Dialer::new(connector, members.clone(), settings.patience()),
                members,
                etcd,
                store,
                settings: settings.clone(),
                link_secret,
                calls: Arc::default(),
                hints: Hints::default(),
                desk: Some(desk::Desk { listener, acceptor }).into(),
                _pages: pages,
            }
        });
        cluster.members.follow().await.and(Ok(cluster))
    }

    /// Answers other nodes, and lists this one, until the runtime ends. What they pass on goes to `router`.
    pub async fn join(
        self: &Arc<Self>,
        node: &Arc<Node>,
        router: Router,
        stop: &watch::Sender<bool>,
    ) -> io::Result<()> {
        let desk = self.desk.lock().take().ok_or(io::ErrorKind::AlreadyExists)?;
        tokio::spawn(desk.serve(self.clone(), node.clone(), router, stop.clone()));
        tokio::spawn(tunnels::sever_the_lost(self.clone(), node.clone()));
        tokio::spawn(placement::obey_draining(self.clone(), node.clone()));
        tokio::spawn(courier::keep_copies(node.clone()));
        self.members.enrol(self.etcd.clone(), self.settings.timeout, stop.subscribe()).await
    }

    pub fn name(&self) -> &str {
        &self.members.own.name
    }

    /// Refuses work that could not be sent elsewhere, if this node is drained.
    pub fn check_undrained(&self) -> Result<(), ApiError> {
        match self.members.is_drained(self.name()) {
            true => {
                Err(Kind::ServiceUnavailable
                    .because(format!("The node {} is drained", self.name())))
            }
            false => Ok(()),
        }
    }
}

#[async_trait]
impl Store for Announced {
    async fn swap(
        &self,
        expected: Option<Revision>,
        writes: Vec<Write>,
    ) -> Result<Revision, SwapError> {
        let key = writes.first().map(|it| it.0.clone()).unwrap_or_default();
        let revision = self.0.swap(expected, writes).await?;
        if let Some(cluster) = self.1.upgrade() {
            let ask = Ask::CatchUp(key, revision);
            let tell = |peer: Arc<Member>| {
                let (cluster, ask) = (&cluster, &ask);
                async move { _ = cluster.ask::<()>(&peer, ask).await }
            };
            futures_util::stream::iter(cluster.members.others())
                .for_each_concurrent(AT_ONCE, tell)
                .await;
        }
        Ok(revision)
    }

    async fn watch(&self, prefix: &str) -> io::Result<Watch> {
        self.0.watch(prefix).await
    }
}
