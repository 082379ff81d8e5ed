//! The routes under `/v1`. One list makes both the router and its description, so they agree.

use std::sync::Arc;

use axum::{Extension, Router};
use serde::Serialize;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, ResponseBuilder};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::templates::{self, files, pages, tiers};
use super::{
    Json, accounts, byways, figures, lambda, logs, nodes, ports, sidecar, uploads, v1, vms,
};
use crate::node::Node;

#[derive(OpenApi)]
#[openapi(
    info(title = "Quickmatch", description = "MicroVMs, accounts, and what Lambda's own API lacks for functions. \
        A request may be signed with SigV4, for the service `lambda`, in place of the token."),
    security(("token" = [])),
    components(schemas(Refusal)),
)]
struct Outline;

/// Why a request was refused. The header `X-Amzn-ErrorType` names the kind of error.
#[derive(Serialize, ToSchema)]
pub struct Refusal {
    /// `User` or `Service`: whose fault it was.
    #[serde(rename = "Type")]
    pub fault: &'static str,
    pub message: String,
    #[serde(flatten)]
    #[schema(ignore)]
    pub details: serde_json::Map<String, serde_json::Value>,
}

/// Raw bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Octets(#[expect(dead_code, reason = "it is only described")] Vec<u8>);

/// `x-aws-routes` in the description lists those of `lambda`.
pub fn routes(runs_guests: bool, lambda: &[lambda::Route]) -> Router<Arc<Node>> {
    let (router, mut description) = OpenApiRouter::with_openapi(Outline::openapi())
        .routes(routes!(describe))
        .routes(routes!(accounts::list_accounts, accounts::add_account))
        .routes(routes!(accounts::change_account, accounts::remove_account))
        .routes(routes!(accounts::rotate_key))
        .routes(routes!(templates::list_templates))
        .routes(routes!(
            templates::get_template,
            files::import_template,
            templates::delete_template
        ))
        .routes(routes!(templates::serve_pages))
        .routes(routes!(files::export_memory))
        .routes(routes!(files::export_state))
        .routes(routes!(pages::inspect_template))
        .routes(routes!(pages::diff_templates))
        .routes(routes!(pages::verify_templates))
        .routes(routes!(pages::collect_garbage))
        .routes(routes!(tiers::list_tiers))
        .routes(routes!(tiers::push_template))
        .routes(routes!(tiers::pull_template))
        .merge(if runs_guests { for_guests() } else { OpenApiRouter::new() })
        .split_for_parts();
    add_what_all_share(&mut description);
    let listed = lambda.iter().map(|route| format!("{} {}", route.method, route.path));
    description.extensions = Some([("x-aws-routes", Vec::from_iter(listed))].into_iter().collect());
    router.layer(Extension(Arc::new(description)))
}

fn for_guests() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(figures::list_functions))
        .routes(routes!(figures::metrics))
        .routes(routes!(v1::deploy))
        .routes(routes!(logs::read_log))
        .routes(routes!(v1::instances, v1::end_instances))
        .routes(routes!(v1::template))
        .routes(routes!(sidecar::get_sidecar, sidecar::put_sidecar))
        .routes(routes!(ports::get_function_ports, ports::put_function_ports))
        .routes(routes!(ports::get_vm_ports, ports::put_vm_ports))
        .routes(routes!(byways::list_byways, byways::add_byway))
        .routes(routes!(byways::get_byway, byways::replace_byway, byways::remove_byway))
        .routes(routes!(byways::read_byway_output))
        .routes(routes!(nodes::list_nodes))
        .routes(routes!(nodes::change_node))
        .routes(routes!(uploads::list_uploads))
        .routes(routes!(uploads::put_upload, uploads::get_upload, uploads::delete_upload))
        .routes(routes!(vms::create_vm, vms::list_vms))
        .routes(routes!(vms::get_vm, vms::delete_vm))
        .routes(routes!(vms::read_console, vms::write_console))
        .routes(routes!(vms::pause_vm))
        .routes(routes!(vms::resume_vm))
        .routes(routes!(vms::snapshot_vm))
        .routes(routes!(vms::get_vm_stats))
        .routes(routes!(vms::connect_vsock))
        .routes(routes!(templates::restore_template))
        .routes(routes!(templates::restore_function))
}

fn add_what_all_share(description: &mut openapi::OpenApi) {
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("token", token);
    let body = Content::new(Some(Ref::from_schema_name("Refusal")));
    let refusal = ResponseBuilder::new().description("A refusal").content("application/json", body);
    let refusal = refusal.build();
    for (path, item) in &mut description.paths.paths {
        let tag = path.split('/').nth(2).map(|it| vec![it.trim_end_matches(".json").to_owned()]);
        let operations =
            [&mut item.get, &mut item.put, &mut item.post, &mut item.patch, &mut item.delete];
        for operation in operations.into_iter().flatten() {
            operation.responses.responses.insert("default".into(), refusal.clone().into());
            operation.tags.clone_from(&tag);
        }
    }
}

/// Describes the routes under `/v1`.
#[utoipa::path(get, path = "/v1/openapi.json",
    responses((status = 200, description = "This document", body = Object)))]
async fn describe(Extension(it): Extension<Arc<openapi::OpenApi>>) -> Json<openapi::OpenApi> {
    Json(Arc::unwrap_or_clone(it))
}
