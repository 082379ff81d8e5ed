//! A function's sidecar.

use axum::Extension;
use axum::extract::State;

use super::gatekeeper::Admitted;
use super::{Json, Name, Shared};
use crate::catalog::Draft;
use crate::error::ApiError;
use crate::function::{Sidecar, Target, request};

/// Shows a function's sidecar.
#[utoipa::path(get, path = "/v1/functions/{name}/sidecar", params(("name" = String, Path)),
    responses((status = 200, description = "It has no handlers until it is set", body = Sidecar)))]
pub async fn get_sidecar(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<Json<Sidecar>, ApiError> {
    Ok(Json(node.catalog.get(&Target::unqualified(&domain, &name)?)?.family.sidecar.clone()))
}

/// Replaces it, for all versions, and on connections that are already open.
#[utoipa::path(put, path = "/v1/functions/{name}/sidecar", params(("name" = String, Path)),
    request_body = Sidecar,
    responses((status = 200, description = "It is stored", body = Sidecar)))]
pub async fn put_sidecar(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<Json<Sidecar>, ApiError> {
    let replace = |draft: &mut Draft| {
        draft.family.sidecar = request::parse(&body)?;
        draft.family.sidecar.check()
    };
    let ((), entry) = node.catalog.change(&Target::unqualified(&domain, &name)?, replace).await?;
    Ok(Json(entry.family.sidecar.clone()))
}
