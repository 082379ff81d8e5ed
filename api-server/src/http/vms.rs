//! The routes of VMs.

use std::str::FromStr;
use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::{CONNECTION, CONTENT_TYPE, UPGRADE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::http::{HeaderName, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::sync::Semaphore;
use utoipa::ToSchema;

use super::gatekeeper::Admitted;
use super::openapi::Octets;
use super::{Json, Name, Shared, parameter, parse};
use crate::error::{ApiError, Kind, excerpt};
use crate::node::Node;
use crate::templates::TemplateInfo;
use crate::vms::{MAX_INPUT, SnapshotRequest, Vm, VmInfo, VmRequest, VmStats};

const OFFSET: HeaderName = HeaderName::from_static("x-quickmatch-offset");

/// A connection that has been upgraded no longer counts as one of the server's.
const MAX_TUNNELS: usize = 1024;
static TUNNELS: Semaphore = Semaphore::const_new(MAX_TUNNELS);

#[derive(Serialize, ToSchema)]
pub struct VmList {
    pub vms: Vec<VmInfo>,
}

/// The caller's VM whose `{id}` is in the route.
pub struct Named(Arc<Vm>);

impl FromRequestParts<Arc<Node>> for Named {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, node: &Arc<Node>) -> Result<Self, Response> {
        let found = <(Extension<Admitted>, Name)>::from_request_parts(parts, node).await?;
        let (Extension(Admitted { domain, .. }), Name(id)) = found;
        node.vms.get(&domain, &id).map(Self).map_err(IntoResponse::into_response)
    }
}

/// Boots a VM.
#[utoipa::path(post, path = "/v1/vms", request_body = VmRequest,
    responses((status = 201, description = "Its kernel has begun to run", body = VmInfo)))]
pub async fn create_vm(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
) -> Result<(StatusCode, Json<VmInfo>), ApiError> {
    node.cluster.iter().try_for_each(|it| it.check_undrained())?;
    let vm =
        node.vms.create(&*node.tenants.living(&domain)?, parse(&body)?, &node.preparer).await?;
    Ok((StatusCode::CREATED, Json(vm)))
}

/// Lists VMs, with those that have ended and are not yet deleted.
#[utoipa::path(get, path = "/v1/vms",
    responses((status = 200, description = "All, oldest first", body = VmList)))]
pub async fn list_vms(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
) -> Json<VmList> {
    Json(VmList { vms: node.vms.list(&domain) })
}

/// Describes a VM.
#[utoipa::path(get, path = "/v1/vms/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The VM", body = VmInfo)))]
pub async fn get_vm(Named(vm): Named) -> Json<VmInfo> {
    Json(vm.info())
}

/// Ends a VM at once, and deletes it with its console and all that it wrote.
#[utoipa::path(delete, path = "/v1/vms/{id}", params(("id" = String, Path)),
    responses((status = 204, description = "It is gone")))]
pub async fn delete_vm(Named(vm): Named) -> StatusCode {
    vm.delete().await;
    StatusCode::NO_CONTENT
}

/// Stops a VM's CPUs and devices. A VM that is paused already stays so.
#[utoipa::path(post, path = "/v1/vms/{id}/pause", params(("id" = String, Path)),
    responses((status = 200, description = "It is paused", body = VmInfo)))]
pub async fn pause_vm(Named(vm): Named) -> Result<Json<VmInfo>, ApiError> {
    vm.pause().await.map(|()| Json(vm.info()))
}

/// Lets a paused VM go on. A VM that is running already goes on doing so.
#[utoipa::path(post, path = "/v1/vms/{id}/resume", params(("id" = String, Path)),
    responses((status = 200, description = "It is running", body = VmInfo)))]
pub async fn resume_vm(Named(vm): Named) -> Result<Json<VmInfo>, ApiError> {
    vm.resume().await.map(|()| Json(vm.info()))
}

/// Saves a VM's memory and disk as a template. The VM is then running or paused, as it was.
#[utoipa::path(post, path = "/v1/vms/{id}/snapshot", params(("id" = String, Path)),
    request_body = SnapshotRequest,
    responses((status = 201, description = "The template is stored durably", body = TemplateInfo)))]
pub async fn snapshot_vm(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
    Named(vm): Named,
) -> Result<(StatusCode, Json<TemplateInfo>), ApiError> {
    let template = node.vms.snapshot(&domain, &vm, parse(&body)?).await?;
    Ok((StatusCode::CREATED, Json(template)))
}

/// Counts what running a VM has cost its host.
#[utoipa::path(get, path = "/v1/vms/{id}/stats", params(("id" = String, Path)),
    responses((status = 200, description = "Counts since it started", body = VmStats)))]
pub async fn get_vm_stats(Named(vm): Named) -> Result<Json<VmStats>, ApiError> {
    vm.stats().await.map(Json)
}

/// Reads a VM's console, of which the last 256 KiB are kept.
///
/// The bytes are the guest's own. Escape them before they reach a terminal.
#[utoipa::path(get, path = "/v1/vms/{id}/console",
    params(
        ("id" = String, Path),
        ("offset" = Option<u64>, Query, description = "How many of the VM's first bytes to skip"),
        ("follow" = Option<bool>, Query, description = "Whether to go on until the VM ends")),
    responses((status = 200, description = "The output", body = Octets,
        content_type = "application/octet-stream",
        headers(("X-Quickmatch-Offset" = u64, description = "How many bytes came before these")))))]
pub async fn read_console(Named(vm): Named, uri: Uri) -> Result<Response, ApiError> {
    let (offset, follow) = (query(&uri, "offset")?, query(&uri, "follow")?);
    let (start, bytes) = vm.console.read(offset);
    let body = if follow {
        let rest = vm.console.follow(start + bytes.len() as u64);
        Body::from_stream(stream::iter([Ok(bytes.into())]).chain(rest))
    } else {
        bytes.into()
    };
    let kind = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((kind, [(OFFSET, start)], body).into_response())
}

/// Types up to 64 KiB on a VM's console: Linux's serial port, or a program's standard input.
#[utoipa::path(post, path = "/v1/vms/{id}/console", params(("id" = String, Path)),
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses((status = 204, description = "All of it is queued")))]
pub async fn write_console(
    Extension(Admitted { body, .. }): Extension<Admitted>,
    Named(vm): Named,
) -> Result<StatusCode, ApiError> {
    if body.len() > MAX_INPUT {
        return Err(Kind::RequestEntityTooLarge
            .because(format!("Input must be at most {MAX_INPUT} bytes at a time")));
    }
    vm.console.write(body).map(|()| StatusCode::NO_CONTENT)
}

/// Turns this connection into one to a vsock port of a Linux guest.
#[utoipa::path(get, path = "/v1/vms/{id}/vsock/{port}",
    params(
        ("id" = String, Path),
        ("port" = u32, Path),
        ("Connection" = String, Header, description = "`upgrade`"),
        ("Upgrade" = String, Header, description = "`vsock`")),
    responses((status = 101, description = "What follows is raw bytes, in both directions")))]
pub async fn connect_vsock(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name((id, port)): Name<(String, u32)>,
    mut request: Request,
) -> Result<Response, ApiError> {
    let vm = node.vms.get(&domain, &id)?;
    let is_asked = request.headers().get(UPGRADE).is_some_and(|protocol| protocol == "vsock");
    let upgrade = request.extensions_mut().remove::<OnUpgrade>().filter(|_| is_asked);
    let upgrade = upgrade
        .ok_or_else(|| ApiError::invalid("Send 'Connection: upgrade' and 'Upgrade: vsock'"))?;
    let seat = TUNNELS.try_acquire().map_err(|_| {
        Kind::TooManyRequests.because(format!("{MAX_TUNNELS} vsock connections are open already"))
    })?;
    let mut guest = vm.dial(port).await?;
    tokio::spawn(async move {
        let _seat = seat;
        // Its errors are the caller's or the guest's, and only end it.
        if let Ok(caller) = upgrade.await {
            _ = tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut guest).await;
        }
    });
    let headers = [(CONNECTION, "upgrade"), (UPGRADE, "vsock")];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

fn query<T: FromStr + Default>(uri: &Uri, name: &str) -> Result<T, ApiError> {
    let Some(text) = parameter(uri, name) else { return Ok(T::default()) };
    let refuse = |_| format!("'{}' is not a value for {name}", excerpt(&text));
    text.parse().map_err(refuse).map_err(ApiError::invalid)
}
