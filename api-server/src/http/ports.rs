//! The published ports of functions and of VMs.

use std::net::IpAddr;

use axum::Extension;
use axum::extract::State;

use super::gatekeeper::Admitted;
use super::{Json, Name, Shared, parse};
use crate::doors::Owner;
use crate::error::ApiError;
use crate::function::{Ports, Target};
use crate::packets::{Packets, no_such_address};
use crate::survey::{Query, survey};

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
    if wanted.ports.iter().any(|it| it.address.is_some()) {
        let known = survey::<Vec<IpAddr>>(&node, Query::PacketAddresses).await?;
        let known = Vec::from_iter(known.into_iter().flat_map(|it| it.1));
        let unknown =
            wanted.ports.iter().filter_map(|it| it.address).find(|it| !known.contains(it));
        unknown.map_or(Ok(()), |it| Err(no_such_address(it, &known)))?;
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
    let (vm, wanted) = (node.vms.get(&domain, &id)?, parse::<Ports>(&body)?);
    for address in wanted.ports.iter().filter_map(|it| it.address) {
        Packets::at(&node, address)?;
        if !vm.has_card() || address.is_ipv6() {
            return Err(ApiError::invalid(
                "Of VMs, the packet path serves only Linux guests, by IPv4",
            ));
        }
    }
    if wanted.ports.iter().any(|it| it.qualifier.is_some()) {
        return Err(ApiError::invalid("A VM's port has no qualifier"));
    }
    node.doors.publish(&node, &Owner::Vm(domain, id), wanted).await.map(Json)
}
