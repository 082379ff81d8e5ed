//! Quickmatch's own routes for functions.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use serde::Serialize;
use serde_json::Value;
use tokio::task::block_in_place;
use utoipa::ToSchema;

use super::gatekeeper::Admitted;
use super::lambda::configuration::configuration;
use super::{Json, Name, Shared, in_proportion_to, parameter};
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::function::request::{self, Creation};
use crate::function::{Settings, Target, check};
use crate::journal::Page;
use crate::node::Node;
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
    Extension(Admitted { id, domain, body, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<(StatusCode, Json), ApiError> {
    let target = Target::unqualified(&domain, &name)?;
    let mut request: Creation = in_proportion_to(&body, || request::parse(&body))?;
    let (source, mut changes) = (request.source()?, request.changes);
    if request.publish == Some(true) {
        return Err(ApiError::invalid("This route does not publish. Call PublishVersion after it"));
    }
    let old = node.catalog.get(&target).ok();
    let was = old.as_ref().map(|old| &old.latest().function);
    check::revision(
        changes.revision_id.as_deref(),
        was.map(|it| it.revision_id).unwrap_or_default(),
    )?;
    changes.role.get_or_insert_with(|| format!("arn:aws:iam::{domain}:role/quickmatch"));
    if changes.runtime.is_none() && source.is_zip() {
        changes.runtime = Some(block_in_place(|| node.preparer.preferred_python())?.to_string());
    }
    let settings = changes.apply(Settings::default(), source.is_zip(), |arn| {
        let kept = was.and_then(|was| was.settings.layers.iter().find(|it| it.arn == arn));
        kept.cloned().map_or_else(|| node.layers.find(&domain, arn), Ok)
    })?;
    match node
        .deploy(&target, source, settings, request.tags.unwrap_or_default(), old.as_deref())
        .await
    {
        Ok(deployment) => {
            let status = if old.is_some() { StatusCode::OK } else { StatusCode::CREATED };
            Ok((status, Json(configuration(&deployment, None))))
        }
        Err(Unprepared::Host(error)) => Err(error),
        Err(Unprepared::Init(InitFailure { failure, log, .. })) => Err(Kind::InvalidParameterValue
            .because("The function failed to initialise, so nothing was changed")
            .with("FunctionError", String::from_utf8_lossy(&failure.body(&id.to_string())))
            .with("Log", String::from_utf8_lossy(&log))),
    }
}

#[derive(Serialize, ToSchema)]
pub struct InstanceList {
    instances: Vec<Listing>,
}

/// Lists a function's instances.
#[utoipa::path(get, path = "/v1/functions/{name}/instances", operation_id = "list_instances",
    params(("name" = String, Path, description = "It may end in a version or an alias")),
    responses((status = 200, description = "Those that are alive", body = InstanceList)))]
pub async fn instances(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<Json<InstanceList>, ApiError> {
    let deployment = find(&node, &admitted, &name, &uri)?.serving();
    Ok(Json(InstanceList { instances: node.instances.list(&deployment) }))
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
    node.instances.clear(&find(&node, &admitted, &name, &uri)?.serving());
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
    let template = find(&node, &admitted, &name, &uri)?.prepared().ok_or_else(|| {
        Kind::ResourceNotFound.because("The function has no template yet. Invoking it makes one")
    })?;
    Ok(Json(Value::from_iter(template.figures())))
}

/// Reads a function's log, of all its versions.
#[utoipa::path(get, path = "/v1/functions/{name}/logs",
    params(("name" = String, Path),
        ("after" = Option<u64>, Query, description = "The `next` of the page before"),
        ("last" = Option<u32>, Query, description = "Begin with this many of the newest lines")),
    responses((status = 200, description = "Up to 512 KiB of it, oldest first", body = Page)))]
pub async fn read_log(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<Json<Page>, ApiError> {
    let number = |field| {
        let read = |text: &str| {
            text.parse::<u64>().map_err(|_| ApiError::constraint(text, field, "be a number"))
        };
        parameter(&uri, field).as_deref().map(read).transpose()
    };
    let (after, last) = (number("after")?.unwrap_or(0), number("last")?.map(|it| it as usize));
    let entry = node.catalog.get(&Target::unqualified(&domain, &name)?)?;
    let page = block_in_place(|| entry.activity.journal.read(after, last));
    page.map(Json).map_err(|error| ApiError::host("read the log", error))
}

/// The version that a route's `{name}` and `Qualifier` mean.
fn find(
    node: &Node,
    admitted: &Admitted,
    name: &str,
    uri: &Uri,
) -> Result<Arc<Deployment>, ApiError> {
    let qualifier = parameter(uri, "Qualifier");
    node.catalog.version(&Target::parse(&admitted.domain, name, qualifier.as_deref())?)
}
