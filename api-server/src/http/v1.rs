//! Quickmatch's own routes.

use axum::Extension;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use quickmatch_image::Runtime;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::functions::{configuration, find};
use super::gatekeeper::Admitted;
use super::{Json, Name, Shared, in_proportion_to};
use crate::error::{ApiError, Kind};
use crate::function::{CreateRequest, Target};
use crate::node::Node;
use crate::preparer::{InitFailure, Unprepared};

/// Creates or replaces a function in one step, provided that it initialises. Lambda's own updates
/// cannot promise that: code and settings change apart, and neither is tried first.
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
        request.runtime = Some(preferred_python(&node)?.to_string());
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

pub async fn instances(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<Json, ApiError> {
    let entry = find(&node, &admitted, &name, &uri)?;
    Ok(Json(json!({"instances": node.instances.list(&entry.deployment)})))
}

pub async fn end_instances(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<StatusCode, ApiError> {
    node.instances.clear(&find(&node, &admitted, &name, &uri)?.deployment);
    Ok(StatusCode::NO_CONTENT)
}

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

fn preferred_python(node: &Node) -> Result<Runtime, ApiError> {
    block_in_place(|| node.preparer.find_runtime(|it| matches!(it, Runtime::Python(_))))
        .map_err(|_| Kind::InvalidParameterValue.because("The server's host has no Python"))
}
