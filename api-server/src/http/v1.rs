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
use crate::cluster::Subject;
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::function::request::{self, Creation};
use crate::function::{Settings, Target, check};
use crate::node::Node;
use crate::preparer::{InitFailure, Unprepared};
use crate::scheduler::Listing;
use crate::survey::{Query, survey};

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
        Err(Unprepared::Init(InitFailure { failure, log, .. })) => {
            Err(ApiError::invalid("The function failed to initialise, so nothing was changed")
                .with("FunctionError", String::from_utf8_lossy(&failure.body(&id.to_string())))
                .with("Log", String::from_utf8_lossy(&log)))
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct InstanceList {
    instances: Vec<Located>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = LocatedInstance)]
struct Located {
    #[serde(flatten)]
    instance: Listing,
    /// Where it is, in a cluster.
    #[serde(skip_serializing_if = "String::is_empty")]
    #[schema(required = false)]
    node: String,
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
    let all =
        survey::<Vec<Listing>>(&node, Query::Instances(find(&node, &admitted, &name, &uri)?.0))
            .await?;
    let locate = |(node, own): (String, Vec<_>)| {
        own.into_iter().map(move |instance| Located { instance, node: node.clone() })
    };
    Ok(Json(InstanceList { instances: all.into_iter().flat_map(locate).collect() }))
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
    survey::<()>(&node, Query::EndInstances(find(&node, &admitted, &name, &uri)?.0)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Counts the pages of a function's template, on this node.
#[utoipa::path(get, path = "/v1/functions/{name}/template", operation_id = "get_function_template",
    params(("name" = String, Path)),
    responses((status = 200, description = "Named counts", body = HashMap<String, u64>)))]
pub async fn template(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<Json, ApiError> {
    let template = find(&node, &admitted, &name, &uri)?.1.prepared().ok_or_else(|| {
        Kind::ResourceNotFound.because("The function has no template yet. Invoking it makes one")
    })?;
    Ok(Json(Value::from_iter(template.figures())))
}

/// The version that a route's `{name}` and `Qualifier` mean.
fn find(
    node: &Node,
    admitted: &Admitted,
    name: &str,
    uri: &Uri,
) -> Result<(Subject, Arc<Deployment>), ApiError> {
    let qualifier = parameter(uri, "Qualifier");
    let target = Target::parse(&admitted.domain, name, qualifier.as_deref())?;
    let entry = node.catalog.get(&target)?;
    let deployment = entry.version(&target)?;
    Ok((Subject::of(&entry, deployment.function.version), deployment.clone()))
}
