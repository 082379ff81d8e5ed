//! The routes that list, delete and restore templates.

pub mod files;
pub mod pages;
pub mod tiers;

use std::io;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use quickmatch_snapshotd::{self as snapshotd, Domain, Paging, Store, Template, Tier};
use serde::Serialize;
use tokio::task::block_in_place;
use utoipa::ToSchema;

use super::gatekeeper::Admitted;
use super::lambda::configuration::configuration;
use super::vms::VmList;
use super::work::Work;
use super::{Json, Name, Shared, parameter, parse};
use crate::error::{ApiError, Kind};
use crate::node::Node;
use crate::templates::{self, Details, Origin, TemplateInfo, refusal};
use crate::vms::CloneRequest;

/// The caller's templates.
pub struct Own {
    store: Arc<Store>,
    domain: Domain,
}

impl FromRequestParts<Arc<Node>> for Own {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, node: &Arc<Node>) -> Result<Self, ApiError> {
        let domain = parts.extensions.get::<Admitted>().map_or("", |it| &it.domain);
        let domain = templates::domain(domain).map_err(refusal("find your templates"))?;
        Ok(Self { store: node.templates.clone(), domain })
    }
}

impl Own {
    fn get(&self, name: &snapshotd::Name) -> Result<Arc<Template>, ApiError> {
        templates::get(&self.store, &self.domain, name)
    }
}

/// The `tier` in a query.
fn tier(uri: &Uri) -> Result<Option<snapshotd::Name>, ApiError> {
    let name = parameter(uri, "tier").map(|name| name.parse()).transpose();
    name.map_err(|error| Kind::Validation.because(error))
}

#[derive(Serialize, ToSchema)]
pub struct TemplateList {
    templates: Vec<TemplateInfo>,
}

/// Lists templates: of VMs, of functions, and imported.
#[utoipa::path(get, path = "/v1/templates",
    params(("tier" = Option<String>, Query, description = "List that tier's, and not this host's")),
    responses((status = 200, description = "All, in order of name", body = TemplateList)))]
pub async fn list_templates(
    Own { store, domain }: Own,
    uri: Uri,
) -> Result<Json<TemplateList>, ApiError> {
    let list = |tier: &dyn Tier| {
        let describe = |name: &snapshotd::Name| match tier.manifest(&domain, name) {
            Ok(manifest) => Some(Ok(TemplateInfo::of(name, &manifest?))),
            Err(why)
                if matches!(
                    why.kind(),
                    io::ErrorKind::InvalidData | io::ErrorKind::Unsupported
                ) =>
            {
                Some(Ok(TemplateInfo::unusable(name, why)))
            }
            Err(error) => Some(Err(error)),
        };
        tier.names(&domain)?.iter().filter_map(describe).collect()
    };
    let tier = tier(&uri)?;
    let templates = block_in_place(|| match tier {
        Some(tier) => store.with_tier(&tier, list),
        None => Ok(store
            .disk()
            .list(&domain)
            .iter()
            .map(|(name, it)| TemplateInfo::listed(name, it))
            .collect()),
    });
    Ok(Json(TemplateList { templates: templates.map_err(refusal("list templates"))? }))
}

/// Describes a template.
#[utoipa::path(get, path = "/v1/templates/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The template", body = TemplateInfo)))]
pub async fn get_template(
    own: Own,
    Name(name): Name<snapshotd::Name>,
) -> Result<Json<TemplateInfo>, ApiError> {
    let listed =
        own.store.disk().find(&own.domain, &name).ok_or_else(|| templates::not_found(&name))?;
    Ok(Json(TemplateInfo::listed(&name, &listed)))
}

/// Deletes a template. A function's is made again when the function is next invoked.
#[utoipa::path(delete, path = "/v1/templates/{name}",
    params(("name" = String, Path),
        ("tier" = Option<String>, Query, description = "Delete it there, and not on this host")),
    responses((status = 204, description = "Its clones go on running. A collection frees its pages")))]
pub async fn delete_template(
    State(node): Shared,
    Own { store, domain }: Own,
    Name(name): Name<snapshotd::Name>,
    uri: Uri,
) -> Result<StatusCode, ApiError> {
    let tier = tier(&uri)?;
    let removed = block_in_place(|| match &tier {
        Some(tier) => store.with_tier(tier, |tier| tier.remove(&domain, &name)),
        None => store.disk().remove(&domain, &name).inspect(|_| {
            node.owner_of(&domain, &name)
                .iter()
                .for_each(|deployment| deployment.forget_template());
        }),
    });
    let existed = removed.map_err(refusal(format!("delete the template {name}")))?;
    match tier {
        _ if existed => Ok(StatusCode::NO_CONTENT),
        Some(tier) => {
            Err(Kind::ResourceNotFound.because(format!("The tier {tier} has no template {name}")))
        }
        None => Err(templates::not_found(&name)),
    }
}

/// Starts clones of a VM's template: all that are asked for, or none.
#[utoipa::path(post, path = "/v1/templates/{name}/clones", params(("name" = String, Path)),
    request_body = CloneRequest,
    responses((status = 201, description = "They are running", body = VmList)))]
pub async fn restore_template(
    State(node): Shared,
    Extension(Admitted { domain, body, .. }): Extension<Admitted>,
    Name(name): Name<snapshotd::Name>,
) -> Result<(StatusCode, Json<VmList>), ApiError> {
    node.cluster.iter().try_for_each(|it| it.check_undrained())?;
    let vms = node.vms.restore(&*node.tenants.living(&domain)?, &name, parse(&body)?).await?;
    Ok((StatusCode::CREATED, Json(VmList { vms })))
}

/// Deploys the function that a template is of, in place of any other of its name.
#[utoipa::path(post, path = "/v1/templates/{name}/function", params(("name" = String, Path)),
    responses((status = 200, description = "Lambda's FunctionConfiguration", body = Object)))]
pub async fn restore_function(
    State(node): Shared,
    own: Own,
    Name(name): Name<snapshotd::Name>,
    _turn: Work,
) -> Result<Json, ApiError> {
    Ok(Json(configuration(&*node.install(&*own.get(&name)?).await?, None)))
}

/// Serves an imported template's memory to Firecracker, until the template is deleted or the server
/// stops.
#[utoipa::path(post, path = "/v1/templates/{name}/page-server", params(("name" = String, Path)),
    responses((status = 200, description = "It is listening", body = Paging)))]
pub async fn serve_pages(
    own: Own,
    Name(name): Name<snapshotd::Name>,
) -> Result<Json<Paging>, ApiError> {
    let (template, failed) = (own.get(&name)?, refusal(format!("serve the template {name}")));
    if !matches!(Details::of(&template.manifest()).map_err(&failed)?.origin, Origin::Import) {
        return Err(Kind::ResourceConflict.because(format!(
            "The template {name} is Quickmatch's own, and Firecracker cannot load it"
        )));
    }
    block_in_place(|| own.store.serve(&template)).map(Json).map_err(failed)
}
