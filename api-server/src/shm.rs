//! How the functions of one domain reach each other.
//!
//! | Module | Does |
//! |---|---|
//! | `port` | Answers one guest's requests, and hands what they yield to its VMM |
//! | `session` | Keeps an instance running for as long as it has connections |
//! | `invoker` | Serves invocations by name |
//!
//! The server only introduces two guests. Their bytes never pass through it.

mod invoker;
mod port;
mod session;

use std::io;
use std::sync::{Arc, OnceLock, Weak};

use quickmatch_ivshmem_device::Monitor;
use rustix::io::Errno;

pub(crate) use self::port::Port;
pub use self::session::Offer;
use self::session::Sessions;
use crate::catalog::Entry;
use crate::error::{ApiError, Kind};
use crate::function::Target;
use crate::node::Node;

/// A node's part in it.
pub(crate) struct Hub {
    /// Set once the node has been put together.
    pub node: OnceLock<Weak<Node>>,
    sessions: Sessions,
    /// The bytes of regions that each domain may have.
    region_limit: u64,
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
struct Refusal(Errno, String);

impl Hub {
    pub fn new(region_limit: u64) -> Arc<Self> {
        Arc::new(Self { node: OnceLock::new(), sessions: Sessions::default(), region_limit })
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
        let tenant = self.node()?.tenants.living(&self.domain)?;
        let mut monitor = tenant.shares.monitor.lock();
        let new = || Monitor::new(self.hub.region_limit).map(Arc::new);
        let known = monitor.clone().map_or_else(new, Ok)?;
        Ok(monitor.insert(known).clone())
    }

    /// The function that `text` names, and any qualifier, if both sidecars allow this one to call it.
    /// The guests' own check guards only against their programs.
    fn find(&self, node: &Node, text: &str) -> Result<(Arc<Entry>, Option<String>), ApiError> {
        let target = Target::parse(&self.domain, text, None)?;
        let entry = node.catalog.get(&target).or_else(|missing| {
            // Many clients put a host's name in lower case.
            let is_alike =
                |it: &Arc<Entry>| it.family.latest.name.to_ascii_lowercase() == target.name;
            let mut alike =
                node.catalog.list(&self.domain, "", usize::MAX).into_iter().filter(is_alike);
            alike.next().filter(|_| alike.next().is_none()).ok_or(missing)
        })?;
        let (caller, callee) = (&self.function, &entry.family.latest.name);
        if self.entry().is_some_and(|own| !own.family.sidecar.allows_callee(callee)) {
            return Err(Kind::AccessDenied
                .because(format!("The sidecar of {caller} does not allow calls to {callee}")));
        }
        if !entry.family.sidecar.allows_caller(caller) {
            return Err(Kind::AccessDenied
                .because(format!("The sidecar of {callee} does not allow calls from {caller}")));
        }
        Ok((entry, target.qualifier.map(Into::into)))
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
