//! The published ports of functions and of VMs.

use axum::Extension;
use axum::extract::State;

use super::gatekeeper::Admitted;
use super::{Json, Name, Shared, parse};
use crate::doors::Owner;
use crate::error::ApiError;
use crate::function::{Ports, Target};

/// Lists a function's published ports.
#[utoipa::path(get, path = "/v1/functions/{name}/ports", params(("name" = String, Path)),
    responses((status = 200, description = "It has none until they are set", body = Ports)))]
pub async fn get_function_ports(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<Json<Ports>, ApiError> {
    Ok(Json(node.catalog.get(&Target::unqualified(&domain, &name)?)?.family.ports.clone()))
}

/// Replaces them. Anyone who can reach a node can then connect to those.
#[utoipa::path(put, path = "/v1/functions/{name}/ports", params(("name" = String, Path)),
    request_body = Ports,
    responses((status = 200, description = "This node listens, and the others soon will", body = Ports)))]
pub async fn put_function_ports(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<Json<Ports>, ApiError> {
    let target = Target::unqualified(&domain, &name)?;
    let (entry, wanted) = (node.catalog.get(&target)?, parse::<Ports>(&body)?);
    for qualifier in wanted.ports.iter().filter_map(|it| it.qualifier.as_deref()) {
        entry.version(&Target::parse(&domain, target.name, Some(qualifier))?)?;
    }
    let owner = Owner::Function(domain.clone(), target.name.into());
    node.doors.publish(&node, &owner, wanted).await.map(Json)
}

/// Lists a VM's published ports.
#[utoipa::path(get, path = "/v1/vms/{id}/ports", params(("id" = String, Path)),
    responses((status = 200, description = "It has none until they are set", body = Ports)))]
pub async fn get_vm_ports(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(id): Name,
) -> Result<Json<Ports>, ApiError> {
    Ok(Json(node.vms.get(&domain, &id)?.ports.lock().clone()))
}

/// Replaces them. Anyone who can reach its node can then connect to those.
#[utoipa::path(put, path = "/v1/vms/{id}/ports", params(("id" = String, Path)),
    request_body = Ports,
    responses((status = 200, description = "Its node listens", body = Ports)))]
pub async fn put_vm_ports(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
    Name(id): Name,
) -> Result<Json<Ports>, ApiError> {
    let wanted = node.vms.get(&domain, &id).and_then(|_| parse::<Ports>(&body))?;
    if wanted.ports.iter().any(|it| it.qualifier.is_some()) {
        return Err(ApiError::invalid("A VM's port has no qualifier"));
    }
    node.doors.publish(&node, &Owner::Vm(domain, id), wanted).await.map(Json)
}
