//! What one node asks of another. Every answer is a `Result`, whose error is an `ApiError`.

use std::net::SocketAddr;
use std::sync::Arc;

use quickmatch_gateway::Keys;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Need;
use crate::catalog::Entry;
use crate::code::Blob;
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::events::TwinAsk;
use crate::function::{Function, Target, Version};
use crate::http::Vouched;
use crate::invoke::Call;
use crate::node::Node;
use crate::store::Revision;
use crate::survey::Query;

/// What is said to be held is kept until the next request, or the end of the conversation.
#[derive(Serialize, Deserialize)]
pub enum Ask {
    Ping,
    /// To act on the write to this key.
    CatchUp(String, Revision),
    /// To hold a call's turns of concurrency, for this qualifier.
    Turns(Subject, Option<String>),
    /// How well it could run a function.
    Bid(Subject, Need),
    /// To tell those who ask for bids that this family runs on that node.
    Hint(Uuid, String),
    /// The body is the event. There may be many answers.
    Invoke {
        subject: Subject,
        call: Call,
        streams: bool,
    },
    /// After the answer, the socket is the workers'.
    Connect {
        subject: Subject,
        qualifier: Option<String>,
        caller: String,
        port: u16,
        keys: Option<Keys>,
        from: SocketAddr,
    },
    /// There is no answer, and HTTP follows.
    Http(Vouched),
    /// Whether it has a domain's code.
    HasCode(String, Blob),
    /// To hold that as a template, whose manifest is the answer's body.
    Code(String, Blob),
    /// To fetch it from this node, and hold it.
    KeepCode(String, Blob, String),
    /// To hold a function's template, likewise.
    Template(Subject),
    /// To fetch that from this node.
    KeepTemplate(Subject, String),
    /// The body is any payload.
    Twin(TwinAsk),
    Survey(Query),
}

/// A version of a function.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    domain: String,
    name: String,
    version: Version,
    /// Of its family, as the asker knows it.
    revision: Revision,
}

impl Subject {
    pub fn of(entry: &Entry, version: Version) -> Self {
        let Target { domain, name, .. } = entry.family.latest.target();
        Self { domain: domain.into(), name: name.into(), version, revision: entry.revision }
    }

    pub fn whatever_its_revision(Function { domain, name, version, .. }: &Function) -> Self {
        Self {
            domain: domain.clone(),
            name: name.clone(),
            version: *version,
            revision: Revision::default(),
        }
    }

    /// A node that is behind the asker refuses, so that no old code takes its calls. Nor may the
    /// revision that this one is replacing take them, since the asker calls the update done.
    pub fn find(&self, node: &Node) -> Result<(Arc<Entry>, Arc<Deployment>), ApiError> {
        let target = Target { domain: &self.domain, name: &self.name, qualifier: None };
        let entry = node.catalog.get(&target).ok().filter(|it| it.revision >= self.revision);
        let found = entry.and_then(|it| Some((it.versions.get(&self.version)?.clone(), it)));
        let (deployment, entry) = found.ok_or_else(|| {
            Kind::ServiceUnavailable
                .because(format!("Two nodes disagree, for now, about {}", self.name))
        })?;
        Ok((entry, deployment))
    }
}
