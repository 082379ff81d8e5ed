//! The published ports of functions and of VMs.

use axum::Extension;
use axum::extract::State;

use super::gatekeeper::Admitted;
use super::{Json, Name, Shared, parse};
use crate::catalog::Draft;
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
    let (target, _turn) = (Target::unqualified(&domain, &name)?, node.doors.changing.lock().await);
    let (entry, owner) =
        (node.catalog.get(&target)?, Owner::Function(domain.clone(), target.name.into()));
    let ports = node.doors.settle(&node, &owner, parse(&body)?)?;
    for qualifier in ports.ports.iter().filter_map(|it| it.qualifier.as_deref()) {
        entry.version(&Target::parse(&domain, target.name, Some(qualifier))?)?;
    }
    let replace = |draft: &mut Draft| Ok(std::mem::replace(&mut draft.family.ports, ports.clone()));
    node.catalog.change(&target, replace).await?;
    node.doors.refresh(&node);
    Ok(Json(ports))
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
    let (vm, _turn) = (node.vms.get(&domain, &id)?, node.doors.changing.lock().await);
    let ports = node.doors.settle(&node, &Owner::Vm(domain, id), parse(&body)?)?;
    if ports.ports.iter().any(|it| it.qualifier.is_some()) {
        return Err(ApiError::invalid("A VM's port has no qualifier"));
    }
    vm.ports.lock().clone_from(&ports);
    node.doors.refresh(&node);
    Ok(Json(ports))
}
