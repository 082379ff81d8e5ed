//! The routes of uploads.

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use super::gatekeeper::Admitted;
use super::openapi::Octets;
use super::{Json, Name, Shared, sigv4};
use crate::error::ApiError;
use crate::vms::{Label, UploadInfo};

#[derive(Serialize, ToSchema)]
pub struct UploadList {
    uploads: Vec<UploadInfo>,
}

/// Stores a kernel, an initrd, a disk or a zip under a name.
///
/// VMs and templates that use an earlier upload of that name keep what they had.
#[utoipa::path(put, path = "/v1/uploads/{name}",
    params(
        ("name" = String, Path),
        ("X-Amz-Content-SHA256" = Option<String>, Header, description = "The body's hash, to check")),
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses(
        (status = 200, description = "It replaced another", body = UploadInfo),
        (status = 201, description = "It is new", body = UploadInfo)))]
pub async fn put_upload(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name<Label>,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<UploadInfo>), ApiError> {
    let declared = sigv4::declared_hash(&headers);
    let (upload, replaced) = node.vms.uploads.put(&domain, &name, body, declared).await?;
    Ok((if replaced { StatusCode::OK } else { StatusCode::CREATED }, Json(upload)))
}

/// Lists uploads.
#[utoipa::path(get, path = "/v1/uploads",
    responses((status = 200, description = "All, in order of name", body = UploadList)))]
pub async fn list_uploads(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
) -> Result<Json<UploadList>, ApiError> {
    Ok(Json(UploadList { uploads: node.vms.uploads.list(&domain)? }))
}

/// Describes an upload.
#[utoipa::path(get, path = "/v1/uploads/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The upload", body = UploadInfo)))]
pub async fn get_upload(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name<Label>,
) -> Result<Json<UploadInfo>, ApiError> {
    node.vms.uploads.get(&domain, &name).map(Json)
}

/// Deletes an upload.
#[utoipa::path(delete, path = "/v1/uploads/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "VMs and templates that use it keep what they had")))]
pub async fn delete_upload(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name<Label>,
) -> Result<StatusCode, ApiError> {
    node.vms.uploads.delete(&domain, &name).map(|()| StatusCode::NO_CONTENT)
}
