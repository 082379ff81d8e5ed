//! Quickmatch's own routes for functions.

use axum::Extension;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use serde::Serialize;
use serde_json::Value;
use tokio::task::block_in_place;
use utoipa::ToSchema;

use super::functions::{configuration, find};
use super::gatekeeper::Admitted;
use super::{Json, Name, Shared, in_proportion_to};
use crate::error::{ApiError, Kind};
use crate::function::{CreateRequest, Target};
use crate::preparer::{InitFailure, Unprepared};
use crate::scheduler::Listing;

/// Creates or replaces a function in one step, provided that it initialises.
///
/// Lambda's own updates cannot promise that: code and settings change apart, and neither is tried
/// first.
#[utoipa::path(put, path = "/v1/functions/{name}", operation_id = "deploy_function",
    params(("name" = String, Path)),
    request_body(content = Object, description = "The body of Lambda's CreateFunction"),
    responses(
        (status = 200, description = "It was replaced. Lambda's FunctionConfiguration", body = Object),
        (status = 201, description = "It is new. Lambda's FunctionConfiguration", body = Object)))]
pub async fn deploy(
    State(node): Shared,
    Extension(Admitted { id, domain, body }): Extension<Admitted>,
    Name(name): Name,
) -> Result<(StatusCode, Json), ApiError> {
    let target = Target::unqualified(&domain, &name)?;
    let (mut request, zip) = in_proportion_to(&body, || CreateRequest::parse(&body))?;
    let old = node.catalog.get(&target).ok();
    let revision_id = old.as_ref().map(|old| old.deployment.function.revision_id.to_string());
    if request.revision_id.is_some() && request.revision_id != revision_id {
        return Err(Kind::PreconditionFailed
            .because("The Revision Id provided does not match the latest Revision Id."));
    }
    request.role.get_or_insert_with(|| format!("arn:aws:iam::{domain}:role/quickmatch"));
    if request.runtime.is_none() {
        request.runtime = Some(block_in_place(|| node.preparer.preferred_python())?.to_string());
    }
    match node.deploy(&target, request.into_settings()?, zip, old.as_ref()).await {
        Ok(deployment) => {
            let status = if old.is_some() { StatusCode::OK } else { StatusCode::CREATED };
            Ok((status, Json(configuration(&deployment))))
        }
        Err(Unprepared::Host(error)) => Err(error),
        Err(Unprepared::Init(InitFailure { failure, log, .. })) => Err(Kind::InvalidParameterValue
            .because("The function failed to initialise, so nothing was changed")
            .with("FunctionError", String::from_utf8_lossy(&failure.body(&id.to_string())))
            .with("Log", String::from_utf8_lossy(log.tail()))),
    }
}

#[derive(Serialize, ToSchema)]
pub struct InstanceList {
    instances: Vec<Listing>,
}

/// Lists a function's instances.
#[utoipa::path(get, path = "/v1/functions/{name}/instances", operation_id = "list_instances",
    params(("name" = String, Path)),
    responses((status = 200, description = "Those that are alive", body = InstanceList)))]
pub async fn instances(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<Json<InstanceList>, ApiError> {
    let entry = find(&node, &admitted, &name, &uri)?;
    Ok(Json(InstanceList { instances: node.instances.list(&entry.deployment) }))
}

/// Ends a function's instances, so that its next start is cold.
#[utoipa::path(delete, path = "/v1/functions/{name}/instances", params(("name" = String, Path)),
    responses((status = 204, description = "Busy ones end with their requests")))]
pub async fn end_instances(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<StatusCode, ApiError> {
    node.instances.clear(&find(&node, &admitted, &name, &uri)?.deployment);
    Ok(StatusCode::NO_CONTENT)
}

/// Counts the pages of a function's template.
#[utoipa::path(get, path = "/v1/functions/{name}/template", operation_id = "get_function_template",
    params(("name" = String, Path)),
    responses((status = 200, description = "Named counts", body = HashMap<String, u64>)))]
pub async fn template(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<Json, ApiError> {
    let template = find(&node, &admitted, &name, &uri)?.deployment.prepared().ok_or_else(|| {
        Kind::ResourceNotFound.because("The function has no template yet. Invoking it makes one")
    })?;
    Ok(Json(Value::from_iter(template.figures())))
}
