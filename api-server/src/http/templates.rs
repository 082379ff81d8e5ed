//! The routes of saved VMs.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use super::gatekeeper::Admitted;
use super::vms::VmList;
use super::{Json, Name, Shared, parse};
use crate::error::ApiError;
use crate::vms::{CloneRequest, Label, TemplateInfo};

#[derive(Serialize, ToSchema)]
pub struct TemplateList {
    templates: Vec<TemplateInfo>,
}

/// Lists the templates that were made from VMs.
#[utoipa::path(get, path = "/v1/templates",
    responses((status = 200, description = "All, in order of name", body = TemplateList)))]
pub async fn list_templates(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
) -> Json<TemplateList> {
    Json(TemplateList { templates: node.vms.templates.list(&domain) })
}

/// Describes a template.
#[utoipa::path(get, path = "/v1/templates/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The template", body = TemplateInfo)))]
pub async fn get_template(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name<Label>,
) -> Result<Json<TemplateInfo>, ApiError> {
    Ok(Json(node.vms.templates.get(&domain, &name)?.info()))
}

/// Deletes a template.
#[utoipa::path(delete, path = "/v1/templates/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "Its clones go on running")))]
pub async fn delete_template(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name<Label>,
) -> Result<StatusCode, ApiError> {
    node.vms.templates.delete(&domain, &name).map(|()| StatusCode::NO_CONTENT)
}

/// Starts clones of a template: all that are asked for, or none.
#[utoipa::path(post, path = "/v1/templates/{name}/clones", params(("name" = String, Path)),
    request_body = CloneRequest,
    responses((status = 201, description = "They are running", body = VmList)))]
pub async fn restore_template(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
    Name(name): Name<Label>,
) -> Result<(StatusCode, Json<VmList>), ApiError> {
    let vms = node.vms.restore(&domain, &name, parse(&body)?).await?;
    Ok((StatusCode::CREATED, Json(VmList { vms })))
}
