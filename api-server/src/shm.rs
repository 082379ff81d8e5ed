//! How functions reach each other.
//!
//! | Module | Does |
//! |---|---|
//! | `port` | Answers one guest's requests, and hands what they yield to its VMM |
//! | `route` | Finds the callee, and joins it to the caller by what lies between them |
//! | `session` | Keeps an instance running for as long as it has connections |
//! | `invoker` | Serves invocations by name |
//!
//! The server only introduces two guests, or each to a gateway worker. Their bytes never pass through it.

mod invoker;
mod port;
mod route;
mod session;

use std::io;
use std::sync::{Arc, OnceLock, Weak};

use quickmatch_gateway::Supervisor;
use quickmatch_ivshmem_device::Monitor;
use rustix::io::Errno;

pub(crate) use self::port::Port;
pub(crate) use self::route::{Dial, reach};
pub use self::session::Offer;
use self::session::Sessions;
pub(crate) use self::session::connect;
use crate::catalog::Entry;
use crate::config::Config;
use crate::error::{ApiError, Kind};
use crate::function::Target;
use crate::microvm::MicroVms;
use crate::node::Node;

/// A node's part in it.
pub(crate) struct Hub {
    /// Set once the node has been put together.
    pub node: OnceLock<Weak<Node>>,
    pub sessions: Sessions,
    /// The bytes of regions that each domain may have.
    region_limit: u64,
    /// What jails the workers.
    host: Option<Arc<MicroVms>>,
    uses_io_uring: bool,
}

/// A function, as one that may reach the others of its domain.
#[derive(Clone)]
pub(crate) struct Member {
    pub hub: Arc<Hub>,
    pub domain: String,
    pub function: String,
}

/// Why a guest cannot have what it asked for. The text goes to its log.
#[derive(Clone, Debug)]
pub(crate) struct Refusal(pub Errno, pub String);

impl Hub {
    pub fn new(config: &Config, host: Option<Arc<MicroVms>>) -> Arc<Self> {
        let ((node, sessions), uses_io_uring) = (Default::default(), config.uses_io_uring);
        Arc::new(Self { node, sessions, region_limit: config.region_memory, host, uses_io_uring })
    }

    /// A domain's monitor, which is made on first use.
    fn monitor(&self, node: &Node, domain: &str) -> Result<Arc<Monitor>, Refusal> {
        let tenant = node.tenants.living(domain)?;
        let mut monitor = tenant.shares.monitor.lock();
        let new = || Monitor::new(self.region_limit).map(Arc::new);
        let known = monitor.clone().map_or_else(new, Ok)?;
        Ok(monitor.insert(known).clone())
    }

    /// Its worker, likewise.
    pub fn worker(&self, node: &Node, domain: &str) -> Result<Arc<Supervisor>, Refusal> {
        let (tenant, monitor) = (node.tenants.living(domain)?, self.monitor(node, domain)?);
        let host =
            self.host.clone().ok_or_else(|| ApiError::unsupported("A gateway on this backend"))?;
        let uses_io_uring = self.uses_io_uring;
        let start = || {
            Supervisor::start(monitor, move |control| host.start_worker(control, uses_io_uring))
                .into()
        };
        Ok(tenant.shares.worker.lock().get_or_insert_with(start).clone())
    }
}

impl Member {
    fn node(&self) -> Result<Arc<Node>, ApiError> {
        let node = self.hub.node.get().and_then(Weak::upgrade);
        node.ok_or_else(|| Kind::Service.because("The server is stopping"))
    }

    /// Absent until the function's first deployment has been stored.
    fn entry(&self) -> Option<Arc<Entry>> {
        let own = Target { domain: &self.domain, name: &self.function, qualifier: None };
        self.node().ok()?.catalog.get(&own).ok()
    }

    fn monitor(&self) -> Result<Arc<Monitor>, Refusal> {
        self.hub.monitor(&*self.node()?, &self.domain)
    }
}

impl std::fmt::Debug for Member {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.domain, self.function)
    }
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        let errno = match error.kind {
            Kind::AccessDenied => Errno::ACCESS,
            Kind::ResourceNotFound | Kind::Validation => Errno::HOSTUNREACH,
            _ => Errno::CONNREFUSED,
        };
        Self(errno, error.message)
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::NOMEM) => {
                Self(Errno::NOMEM, "The account's regions would pass --region-memory".into())
            }
            Some(Errno::NFILE) => Self(
                Errno::NFILE,
                "The account or the server has too many connections and regions".into(),
            ),
            _ => Self(Errno::NOBUFS, error.to_string()),
        }
    }
}
