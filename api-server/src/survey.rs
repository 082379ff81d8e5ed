//! Questions that each node can answer only for itself. A lone server is all the nodes.

use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::cluster::{AT_ONCE, Ask, Subject};
use crate::error::{ApiError, Kind};
use crate::http::{figures_of, load};
use crate::node::Node;
use crate::{doors, packets};

/// Far longer than any answer takes.
const LIMIT: std::time::Duration = std::time::Duration::from_mins(5);

#[derive(Clone, Serialize, Deserialize)]
pub enum Query {
    /// Those of a domain's functions.
    Figures(String),
    Instances(Subject),
    EndInstances(Subject),
    /// How many instances each version of a function has, and why any lacks more.
    Standbys(Subject),
    /// From where each node's name says, and for at most so many of the newest lines.
    Log(Subject, Vec<(String, u64)>, Option<usize>),
    /// A domain's.
    Holdings(String),
    Clear(String),
    Load,
    /// The node ports that VMs have.
    VmPorts,
    PacketAddresses,
}

/// Each node's answer, with its name, which is empty for a lone server. Those that cannot be reached
/// are left out.
pub async fn survey<T: DeserializeOwned + Send>(
    node: &Node,
    query: Query,
) -> Result<Vec<(String, T)>, ApiError> {
    let own = serde_json::from_value(answer(node, &query).await?)
        .map_err(|error| ApiError::host("answer", error))?;
    let Some(cluster) = &node.cluster else { return Ok(vec![(String::new(), own)]) };
    let (mut all, ask) = (vec![(cluster.name().to_owned(), own)], &Ask::Survey(query));
    let asking = cluster.members.others().into_iter().map(|peer| async move {
        let (answer, _) = cluster.line(&peer).await?.exchange(ask, LIMIT).await?;
        Ok::<_, ApiError>((peer.name.clone(), answer))
    });
    let mut answers = stream::iter(Vec::from_iter(asking)).buffer_unordered(AT_ONCE);
    while let Some(answer) = answers.next().await {
        match answer {
            Err(error) if error.kind == Kind::ServiceUnavailable => {}
            answer => all.push(answer?),
        }
    }
    all.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(all)
}

/// This node's.
pub async fn answer(node: &Node, query: &Query) -> Result<Value, ApiError> {
    Ok(match query {
        Query::Figures(domain) => json!(figures_of(node, domain)),
        Query::Instances(subject) => json!(node.instances.list(&subject.find(node)?.1.serving())),
        Query::EndInstances(subject) => {
            json!(node.instances.clear(&subject.find(node)?.1.serving()))
        }
        Query::Standbys(subject) => {
            let (entry, _) = subject.find(node)?;
            let versions = entry.versions.iter();
            versions
                .map(|(version, it)| {
                    json!((version, node.instances.list(it).len(), node.standbys.failure(it)))
                })
                .collect()
        }
        Query::Log(subject, places, last) => {
            let name = node.cluster.as_ref().map_or("", |it| it.name());
            let (after, (entry, _)) =
                (places.iter().find(|it| it.0 == name).map_or(0, |it| it.1), subject.find(node)?);
            let page = block_in_place(|| entry.activity.journal.read(after, *last));
            json!(page.map_err(|error| ApiError::host("read the log", error))?)
        }
        Query::Holdings(domain) => json!(node.holdings(domain)?),
        Query::Clear(domain) => json!(node.clear(domain).await?),
        Query::Load => json!(load(node)),
        Query::VmPorts => json!(doors::of_vms(node)),
        Query::PacketAddresses => json!(packets::addresses(node)),
    })
}
