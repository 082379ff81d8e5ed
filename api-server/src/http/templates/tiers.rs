//! The routes that list tiers, and move templates to and from them.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use quickmatch_snapshotd::{self as snapshotd, Clash, Lender, TierInfo};
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;
use utoipa::ToSchema;

use super::Own;
use crate::error::{ApiError, Kind};
use crate::http::gatekeeper::Admitted;
use crate::http::work::Work;
use crate::http::{Json, Name, Shared, parse};
use crate::templates::{Details, SavedFunction, TemplateInfo, function_of, name_for, refusal};

#[derive(Serialize, ToSchema)]
pub struct TierList {
    tiers: Vec<TierInfo>,
}

/// Lists the places where pages are looked for.
#[utoipa::path(get, path = "/v1/tiers",
    responses((status = 200, description = "Nearest first", body = TierList)))]
pub async fn list_tiers(own: Own) -> Result<Json<TierList>, ApiError> {
    let tiers = block_in_place(|| own.store.tiers(&own.domain)).map_err(refusal("list tiers"))?;
    Ok(Json(TierList { tiers }))
}

/// Where to push.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PushRequest {
    #[schema(value_type = String)]
    tier: snapshotd::Name,
    /// Whether to replace another template of that name. A function's always is.
    #[serde(default)]
    force: bool,
}

/// Where to pull from.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PullRequest {
    #[schema(value_type = String)]
    tier: snapshotd::Name,
    /// Whether to leave its pages there, for guests to map or to fetch as they need them.
    #[serde(default)]
    lazy: bool,
    /// Whether to replace another template of that name. A function always is.
    #[serde(default)]
    force: bool,
}

/// A template that has been pushed or pulled.
#[derive(Serialize, ToSchema)]
pub struct Transfer {
    template: TemplateInfo,
    /// The length of its parts.
    bytes: u64,
    /// In the pages that the destination lacked.
    moved_bytes: u64,
}

/// Copies a template to a tier, sending only the pages that it lacks.
#[utoipa::path(post, path = "/v1/templates/{name}/push", params(("name" = String, Path)),
    request_body = PushRequest,
    responses((status = 200, description = "It is durable there", body = Transfer)))]
pub async fn push_template(
    own: Own,
    Extension(Admitted { body, .. }): Extension<Admitted>,
    Name(name): Name<snapshotd::Name>,
    work: Work,
) -> Result<Response, ApiError> {
    let (PushRequest { tier, force }, template) = (parse(&body)?, own.get(&name)?);
    let push = work.block(move |progress| {
        let (failed, clash, to) =
            (refusal(format!("push {name}")), clash(&name, force), Lender { tier, name });
        own.store.push(&template, &to, clash, progress).map_err(failed)?;
        let (bytes, moved_bytes) = (template.manifest().bytes(), progress.moved_bytes());
        Ok(Transfer { template: TemplateInfo::new(&to.name, &template), bytes, moved_bytes })
    });
    Ok(push.await)
}

/// Copies a template from a tier. A function's also deploys the function, if the server runs any.
#[utoipa::path(post, path = "/v1/templates/{name}/pull", params(("name" = String, Path)),
    request_body = PullRequest,
    responses((status = 200, description = "It is durable here", body = Transfer)))]
pub async fn pull_template(
    State(node): Shared,
    own: Own,
    Extension(Admitted { body, .. }): Extension<Admitted>,
    Name(name): Name<snapshotd::Name>,
    work: Work,
) -> Result<Response, ApiError> {
    let PullRequest { tier, lazy, force } = parse(&body)?;
    let pull = work.run(|progress| async move {
        let (Own { store, domain }, failed) = (&own, refusal(format!("pull {name}")));
        let from = Lender { tier, name: name.clone() };
        let manifest = block_in_place(|| store.look_up(domain, &from)).map_err(&failed)?;
        Details::of(&manifest).map_err(&failed)?;
        let function = SavedFunction::of(&manifest).and_then(|saved| saved.function().ok());
        let is_its_name = function.is_some_and(|it| name_for(&it).is_ok_and(|own| own == name));
        if function_of(&name).is_some() && !is_its_name {
            return Err(Kind::ResourceConflict
                .because(format!("The template {name} is not of that function")));
        }
        let deploys = function_of(&name).is_some() && node.runs_guests;
        let place = (!deploys).then(|| (&name, clash(&name, force)));
        let pulled =
            block_in_place(|| store.pull(domain, manifest, lazy.then_some(from), place, &progress));
        let mut template = pulled.map_err(&failed)?;
        if deploys {
            template = node
                .install(&template)
                .await?
                .prepared()
                .and_then(|it| it.kept().cloned())
                .unwrap_or(template);
        }
        let (bytes, moved_bytes) = (template.manifest().bytes(), progress.moved_bytes());
        Ok(Transfer { template: TemplateInfo::new(&name, &template), bytes, moved_bytes })
    });
    Ok(pull.await)
}

fn clash(name: &snapshotd::Name, force: bool) -> Clash {
    if force || function_of(name).is_some() { Clash::Replace } else { Clash::Refuse }
}
