//! Lambda's routes for creating, reading and deleting functions.

use axum::Extension;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use serde_json::{Value, json};

use super::gatekeeper::Admitted;
use super::{Json, Name, Shared, in_proportion_to, parameter};
use crate::catalog::Entry;
use crate::deployment::{self, Deployment};
use crate::error::{ApiError, Kind};
use crate::function::{CreateRequest, Function, LATEST, Target};
use crate::node::Node;

/// The most functions in a page, however many are asked for.
const PAGE: usize = 50;

pub async fn create(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
) -> Result<(StatusCode, Json), ApiError> {
    let (mut request, zip) = in_proportion_to(&body, || CreateRequest::parse(&body))?;
    let name = request.take_name()?;
    let target = Target::unqualified(&domain, &name)?;
    let deployment = node.create(&target, request.into_settings()?, zip).await?;
    let created = configuration(&deployment);
    // The outcome becomes the function's state, and each invocation reports a failure afresh.
    tokio::spawn(async move { _ = deployment.template(&node.preparer).await });
    Ok((StatusCode::CREATED, Json(created)))
}

pub async fn get(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<Json, ApiError> {
    let deployment = find(&node, &admitted, &name, &uri)?.deployment;
    let mut reply = json!({"Configuration": configuration(&deployment), "Code": {}});
    let tags = &deployment.function.settings.tags;
    if !tags.is_empty() {
        reply["Tags"] = json!(tags);
    }
    Ok(Json(reply))
}

pub async fn get_configuration(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<Json, ApiError> {
    Ok(Json(configuration(&find(&node, &admitted, &name, &uri)?.deployment)))
}

pub async fn list_tags(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
) -> Result<Json, ApiError> {
    let entry = node.catalog.get(&Target::unqualified(&admitted.domain, &name)?)?;
    Ok(Json(json!({"Tags": entry.deployment.function.settings.tags})))
}

pub async fn list(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    uri: Uri,
) -> Result<Json, ApiError> {
    let count = match parameter(&uri, "MaxItems").map(|text| (text.parse(), text)) {
        None => PAGE,
        Some((Ok(count @ 1..=10_000), _)) => PAGE.min(count),
        Some((_, text)) => return Err(ApiError::constraint(text, "maxItems", "be 1 to 10000")),
    };
    // The marker is the last name given, so paging is sound while functions come and go.
    let marker = parameter(&uri, "Marker");
    let after = marker.as_deref().map(|name| Target::unqualified(&domain, name)).transpose();
    let after = after.map_err(|_| Kind::InvalidParameterValue.because("Invalid Marker"))?;
    let found = node.catalog.list(&domain, after.as_ref(), count + 1);
    let page: Vec<Value> = found.iter().take(count).map(|it| configuration(it)).collect();
    let mut reply = json!({"Functions": page});
    if found.len() > count {
        reply["NextMarker"] = json!(found[count - 1].function.name);
    }
    Ok(Json(reply))
}

pub async fn delete(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<StatusCode, ApiError> {
    let qualifier = parameter(&uri, "Qualifier");
    let target = Target::parse(&admitted.domain, &name, qualifier.as_deref())?;
    let entry = node.catalog.get(&target)?;
    if target.qualifier == Some(LATEST) {
        return Err(Kind::InvalidParameterValue
            .because("$LATEST version cannot be deleted without deleting the function."));
    }
    node.catalog.delete(&entry).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The version that a route's `{name}` and `Qualifier` mean.
pub fn find(node: &Node, admitted: &Admitted, name: &str, uri: &Uri) -> Result<Entry, ApiError> {
    let qualifier = parameter(uri, "Qualifier");
    node.catalog.get(&Target::parse(&admitted.domain, name, qualifier.as_deref())?)
}

/// Lambda's `FunctionConfiguration`.
pub fn configuration(deployment: &Deployment) -> Value {
    let function @ Function { settings, .. } = &deployment.function;
    let apply_on = if settings.snap_start { "PublishedVersions" } else { "None" };
    let mut reply = json!({
        "FunctionName": function.name,
        "FunctionArn": function.arn(),
        "Version": function.version,
        "RevisionId": function.revision_id,
        "LastModified": function.last_modified,
        "CodeSize": function.code_size,
        "CodeSha256": function.code_sha256,
        "Runtime": settings.runtime,
        "Handler": settings.handler,
        "Role": settings.role,
        "Description": settings.description,
        "Timeout": settings.timeout_s,
        "MemorySize": settings.memory_mib,
        "PackageType": "Zip",
        "Architectures": ["x86_64"],
        "EphemeralStorage": {"Size": 512},
        "SnapStart": {"ApplyOn": apply_on, "OptimizationStatus": "Off"},
        "TracingConfig": {"Mode": "PassThrough"},
    });
    if !settings.variables.is_empty() {
        reply["Environment"] = json!({"Variables": settings.variables});
    }
    let (state, update, reason) = match deployment.state() {
        deployment::State::Pending => {
            ("Pending", "InProgress", Some(("Creating", "The function is being created.".into())))
        }
        deployment::State::Active => ("Active", "Successful", None),
        deployment::State::Failed(why) => ("Failed", "Failed", Some(("InternalError", why))),
    };
    reply["State"] = state.into();
    reply["LastUpdateStatus"] = update.into();
    if let Some((code, why)) = reason {
        reply["StateReasonCode"] = code.into();
        reply["StateReason"] = why.into();
    } else if let Some(warning) = deployment.prepared().and_then(|it| it.warning()) {
        reply["StateReason"] = warning.into();
    }
    reply
}
