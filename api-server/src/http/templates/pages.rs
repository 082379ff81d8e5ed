//! The routes that go through templates' pages: to count, compare, verify and free them.

use std::collections::BTreeMap;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use quickmatch_snapshotd::{self as snapshotd, Census, Collected, Difference, Part, Verdict};
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;
use utoipa::ToSchema;

use super::Own;
use crate::error::ApiError;
use crate::http::gatekeeper::Admitted;
use crate::http::work::Work;
use crate::http::{Name, Shared, parse};
use crate::templates::{TemplateInfo, refusal};

#[derive(Serialize, ToSchema)]
pub struct Inspection {
    template: TemplateInfo,
    #[serde(flatten)]
    census: Census,
}

/// Counts a template's shared, unique, zero and hot bytes, by part and by tier.
#[utoipa::path(get, path = "/v1/templates/{name}/pages", params(("name" = String, Path)),
    responses((status = 200, description = "The counts", body = Inspection)))]
pub async fn inspect_template(
    own: Own,
    Name(name): Name<snapshotd::Name>,
    work: Work,
) -> Result<Response, ApiError> {
    let template = own.get(&name)?;
    let inspect = work.block(move |progress| {
        let census =
            own.store.inspect(&template, progress).map_err(refusal(format!("inspect {name}")))?;
        Ok(Inspection { template: TemplateInfo::new(&name, &template), census })
    });
    Ok(inspect.await)
}

#[derive(Serialize, ToSchema)]
pub struct Comparison {
    identical: bool,
    changed_bytes: u64,
    #[schema(value_type = BTreeMap<String, Difference>)]
    parts: BTreeMap<Part, Difference>,
}

/// Finds the pages in which two templates differ.
#[utoipa::path(get, path = "/v1/templates/{name}/diff/{other}",
    params(("name" = String, Path), ("other" = String, Path)),
    responses((status = 200, description = "How each part differs", body = Comparison)))]
pub async fn diff_templates(
    own: Own,
    Name((name, other)): Name<(snapshotd::Name, snapshotd::Name)>,
    work: Work,
) -> Result<Response, ApiError> {
    let (first, second) = (own.get(&name)?, own.get(&other)?);
    let diff = work.block(move |progress| {
        let parts = own
            .store
            .diff(&first, &second, progress)
            .map_err(refusal(format!("compare {name} with {other}")))?;
        let identical = first.manifest().has_parts_of(&second.manifest());
        Ok(Comparison {
            identical,
            changed_bytes: parts.values().map(|it| it.changed_bytes).sum(),
            parts,
        })
    });
    Ok(diff.await)
}

/// What to verify.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VerifyRequest {
    /// By default, all templates and every page on the disk.
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    names: Vec<snapshotd::Name>,
}

/// Hashes stored pages. What is damaged is mended from memory, from a tier, or from a function's code.
#[utoipa::path(post, path = "/v1/templates/-/verify", request_body = VerifyRequest,
    responses((status = 200, description = "What was found", body = Verdict)))]
pub async fn verify_templates(
    State(node): Shared,
    Own { store, domain }: Own,
    Extension(Admitted { body, .. }): Extension<Admitted>,
    work: Work,
) -> Result<Response, ApiError> {
    let VerifyRequest { names } = parse(&body)?;
    let verify = work.run(|progress| async move {
        let mut verdict = block_in_place(|| store.verify(&domain, &names, &progress))
            .map_err(refusal("verify"))?;
        for damage in verdict.damaged.iter_mut().filter(|damage| !damage.repaired) {
            if let Some(deployment) = node.owner_of(&domain, &damage.name) {
                block_in_place(|| deployment.lose_template());
                damage.repaired = deployment.template(&node.preparer).await.is_ok();
            }
        }
        Ok(verdict)
    });
    Ok(verify.await)
}

/// Where to collect.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CollectRequest {
    /// By default, this host's disk.
    #[schema(value_type = Option<String>)]
    tier: Option<snapshotd::Name>,
}

/// Frees the pages that no template and no running VM needs, and compacts the rest.
#[utoipa::path(post, path = "/v1/templates/-/gc", request_body = CollectRequest,
    responses((status = 200, description = "What was freed", body = Collected)))]
pub async fn collect_garbage(
    Own { store, domain }: Own,
    Extension(Admitted { body, .. }): Extension<Admitted>,
    work: Work,
) -> Result<Response, ApiError> {
    let CollectRequest { tier } = parse(&body)?;
    Ok(work
        .block(move |progress| {
            store.collect(&domain, tier.as_ref(), progress).map_err(refusal("collect garbage"))
        })
        .await)
}
