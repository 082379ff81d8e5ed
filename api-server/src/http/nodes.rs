//! The operator's routes for the nodes of a cluster.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use axum::Extension;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::accounts::Operator;
use super::gatekeeper::Admitted;
use super::{Json, Name, parse};
use crate::error::{ApiError, Kind};
use crate::node::Node;
use crate::survey::{Query, survey};

#[derive(Serialize, ToSchema)]
pub struct NodeList {
    /// The name of the one that answers. A lone server has none, and lists no node.
    answered_by: Option<String>,
    /// Whether that one can reach etcd. If not, the list is as it was when it last could.
    has_etcd: bool,
    nodes: Vec<NodeInfo>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Node)]
pub struct NodeInfo {
    name: String,
    /// Where clients reach it.
    endpoint: String,
    /// Where other nodes do.
    address: String,
    drained: bool,
    max_instances: u64,
    /// Absent if it does not answer.
    load: Option<Load>,
}

/// What a node has. A drained one may be stopped with no harm once the first three are zero.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = NodeLoad)]
pub struct Load {
    instances: usize,
    events: usize,
    vms: usize,
    calls: u32,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeRequest {
    drained: bool,
}

pub fn load(node: &Node) -> Load {
    let (instances, events, vms) = (node.instances.count(), node.events.total(), node.vms.count());
    Load { instances, events, vms, calls: node.running.load(Relaxed) }
}

/// Lists the nodes whose leases are alive.
#[utoipa::path(get, path = "/v1/nodes",
    responses((status = 200, description = "All, in order of name", body = NodeList)))]
pub async fn list_nodes(Operator(node): Operator) -> Result<Json<NodeList>, ApiError> {
    let Some(cluster) = &node.cluster else {
        return Ok(Json(NodeList { answered_by: None, has_etcd: false, nodes: Vec::new() }));
    };
    let mut loads = HashMap::<_, _>::from_iter(survey(&node, Query::Load).await?);
    let nodes = cluster.members.all().into_iter().map(|it| NodeInfo {
        name: it.name.clone(),
        endpoint: it.endpoint.clone(),
        address: it.address.to_string(),
        drained: cluster.members.is_drained(&it.name),
        max_instances: it.max_instances,
        load: loads.remove(&it.name),
    });
    let (answered_by, has_etcd) = (Some(cluster.name().into()), cluster.etcd.is_reachable());
    Ok(Json(NodeList { answered_by, has_etcd, nodes: nodes.collect() }))
}

/// Drains a node, or undoes that. A drained one runs no new work, and passes its requests on.
#[utoipa::path(patch, path = "/v1/nodes/{name}", params(("name" = String, Path)),
    request_body = NodeRequest,
    responses((status = 200, description = "All nodes, as they are now", body = NodeList)))]
pub async fn change_node(
    Operator(node): Operator,
    Extension(Admitted { body, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<Json<NodeList>, ApiError> {
    let NodeRequest { drained } = parse(&body)?;
    let cluster = node
        .cluster
        .as_ref()
        .ok_or_else(|| Kind::ResourceNotFound.because("The server runs alone. See --etcd"))?;
    cluster.members.drain(&name, drained).await?;
    list_nodes(Operator(node)).await
}
