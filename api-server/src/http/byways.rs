//! The routes of byways.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::IntoResponse;
use quickmatch_gateway::packets::{Chain, Standing, Tally};
use serde::Serialize;
use utoipa::ToSchema;

use super::gatekeeper::Admitted;
use super::openapi::Octets;
use super::{Json, Name, Shared, parse};
use crate::byways::{Byway, Key};
use crate::error::{ApiError, Kind};
use crate::node::Node;
use crate::packets::Packets;
use crate::vms::Label;

#[derive(Serialize, ToSchema)]
pub struct BywayList {
    byways: Vec<BywayInfo>,
}

/// A byway, and how it is doing.
#[derive(Serialize, ToSchema)]
pub struct BywayInfo {
    #[serde(flatten)]
    byway: Byway,
    /// That of each function, if the byway runs on this node.
    status: Vec<FunctionStatus>,
}

/// Counts are of packets, are up to 100 ms late, and start again with the server.
#[derive(Serialize, ToSchema)]
struct FunctionStatus {
    /// `running`, or `starting`.
    state: &'static str,
    /// Its process on the host.
    pid: Option<u32>,
    restarts: u64,
    /// Why it was last started again.
    failure: Option<String>,
    /// The last 4 KiB of its standard error.
    log: String,
    /// Those that it was shown.
    offered: u64,
    dropped: u64,
    changed: u64,
    /// Its own.
    sent: u64,
    /// Verdicts and requests that were beyond its rights, or were malformed.
    refused: u64,
    /// Those that it did not judge, since it was not running or was too far behind.
    missed: u64,
}

/// Lists the byways.
#[utoipa::path(get, path = "/v1/byways",
    responses((status = 200, description = "In order of name", body = BywayList)))]
pub async fn list_byways(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
) -> Json<BywayList> {
    let own = node.byways.of(&domain);
    Json(BywayList { byways: own.iter().filter_map(|it| describe(&node, &it.0).ok()).collect() })
}

/// Adds a byway, provided that all its functions start.
#[utoipa::path(post, path = "/v1/byways", request_body = Byway,
    responses((status = 201, description = "It is in force", body = BywayInfo)))]
pub async fn add_byway(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
) -> Result<(StatusCode, Json<BywayInfo>), ApiError> {
    let byway = parse::<Byway>(&body)?.check()?;
    let name = byway.name.as_ref().ok_or_else(|| ApiError::invalid("Give the byway a name"))?;
    let key = (domain, name.to_string());
    Packets::put(&node, &key, byway, true).await?;
    Ok((StatusCode::CREATED, Json(describe(&node, &key)?)))
}

/// Describes a byway.
#[utoipa::path(get, path = "/v1/byways/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "As it is now", body = BywayInfo)))]
pub async fn get_byway(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<Json<BywayInfo>, ApiError> {
    describe(&node, &(domain, name)).map(Json)
}

/// Replaces a byway, provided that all its new functions start. No packet passes between the two.
#[utoipa::path(put, path = "/v1/byways/{name}", params(("name" = String, Path)), request_body = Byway,
    responses((status = 200, description = "The new one is in force", body = BywayInfo)))]
pub async fn replace_byway(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
    Name(name): Name<Label>,
) -> Result<Json<BywayInfo>, ApiError> {
    let key = (domain, name.to_string());
    let mut byway = node.byways.get(&key).and_then(|_| parse::<Byway>(&body))?.check()?;
    if *byway.name.get_or_insert(name.clone()) != name {
        return Err(ApiError::invalid("A byway's name cannot be changed"));
    }
    Packets::put(&node, &key, byway, false).await?;
    describe(&node, &key).map(Json)
}

/// Removes a byway. Its ports stay published, and their packets then pass untouched.
#[utoipa::path(delete, path = "/v1/byways/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It gets no more packets")))]
pub async fn remove_byway(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<StatusCode, ApiError> {
    let key = (domain, name);
    node.byways.get(&key)?;
    node.byways.remove(&key).await?;
    if let Some(packets) = &node.packets {
        packets.settle(&node).await;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Reads what a function has written to its standard output.
#[utoipa::path(get, path = "/v1/byways/{name}/functions/{position}/output",
    params(("name" = String, Path), ("position" = usize, Path, description = "From 0")),
    responses((status = 200, description = "Its first write, and the newest 4 MiB of the others",
        body = Octets, content_type = "application/octet-stream")))]
pub async fn read_byway_output(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name((name, position)): Name<(String, usize)>,
) -> Result<impl IntoResponse, ApiError> {
    let key = (domain, name);
    node.byways.get(&key)?;
    let output =
        node.packets.as_ref().and_then(|it| it.with_chain(&key, |chain| chain.output(position))?);
    let missing =
        || Kind::ResourceNotFound.because(format!("No function runs at position {position}"));
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, output.ok_or_else(missing)?))
}

fn describe(node: &Node, key: &Key) -> Result<BywayInfo, ApiError> {
    let standings = node.packets.as_ref().and_then(|it| it.with_chain(key, Chain::standings));
    let status = standings.into_iter().flatten().map(|standing| {
        let Standing { pid, is_ready, restarts, failure, log, tally } = standing;
        let Tally { offered, dropped, changed, sent, refused, missed } = tally;
        let (state, log) =
            (if is_ready { "running" } else { "starting" }, String::from_utf8_lossy(&log).into());
        FunctionStatus {
            state,
            pid,
            restarts,
            failure,
            log,
            offered,
            dropped,
            changed,
            sent,
            refused,
            missed,
        }
    });
    Ok(BywayInfo { byway: node.byways.get(key)?.byway.clone(), status: status.collect() })
}
