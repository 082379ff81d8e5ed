//! The operator's routes for accounts.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::gatekeeper::Admitted;
use super::{Json, Name, Shared, parameter, parse};
use crate::account::{Account, OPERATOR, Quotas};
use crate::error::{ApiError, Kind};
use crate::node::Node;
use crate::vms::rfc3339;

/// The longest that a replaced key may go on working.
const MAX_GRACE_S: u32 = 30 * 24 * 3600;

/// A route that takes this refuses every account but the operator's.
pub struct Operator(pub Arc<Node>);

impl FromRequestParts<Arc<Node>> for Operator {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, node: &Arc<Node>) -> Result<Self, ApiError> {
        let is_operator =
            parts.extensions.get::<Admitted>().is_some_and(|it| it.domain == OPERATOR.0);
        is_operator.then(|| Self(node.clone())).ok_or_else(only_the_operator)
    }
}

/// An account. Secrets are shown only when they are made.
#[derive(Serialize, ToSchema)]
#[schema(as = Account)]
pub struct AccountInfo {
    id: String,
    name: String,
    quotas: Quotas,
    /// Its egress rules.
    allow: Vec<String>,
    /// Whether its guests can reach only what those open.
    sealed: bool,
    /// In a cluster, the node that has its VMs, uploads and templates.
    home: Option<String>,
    /// The newest first. One whose removal was cut short has none.
    keys: Vec<KeyInfo>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Key)]
struct KeyInfo {
    access_key_id: String,
    secret_access_key: Option<String>,
    token: Option<String>,
    #[schema(format = DateTime)]
    expires_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct AccountList {
    accounts: Vec<AccountInfo>,
}

/// What is absent stays as it is, or takes its default.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AccountRequest {
    /// For a new account alone: a letter, and then letters, digits, hyphens and underscores.
    name: Option<String>,
    /// Likewise: 12 digits. By default they are random.
    id: Option<String>,
    #[serde(default)]
    quotas: QuotaChanges,
    /// They replace all its rules.
    allow: Option<Vec<String>>,
    sealed: Option<bool>,
    /// Nothing is moved there.
    home: Option<String>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct QuotaChanges {
    concurrency: Option<u32>,
    functions: Option<u32>,
    code_mib: Option<u32>,
    queue_mib: Option<u32>,
    vms: Option<u32>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RotationRequest {
    /// How long the last key goes on working. By default it stops at once.
    #[serde(default)]
    grace_seconds: u32,
}

/// Lists accounts.
#[utoipa::path(get, path = "/v1/accounts",
    responses((status = 200, description = "All, in order of id", body = AccountList)))]
pub async fn list_accounts(Operator(node): Operator) -> Json<AccountList> {
    Json(AccountList {
        accounts: node.tenants.all().iter().map(|it| describe(&it.account, false)).collect(),
    })
}

/// Adds an account.
#[utoipa::path(post, path = "/v1/accounts", request_body = AccountRequest,
    responses((status = 201, description = "It has its key's secrets", body = AccountInfo)))]
pub async fn add_account(
    Operator(node): Operator,
    Extension(Admitted { body, .. }): Extension<Admitted>,
) -> Result<(StatusCode, Json<AccountInfo>), ApiError> {
    let mut request: AccountRequest = parse(&body)?;
    let account = Account::generate(request.id.take(), request.name.take().unwrap_or_default());
    let mut account = account.map_err(|error| ApiError::host("make a key", error))?;
    request.apply(&mut account);
    Ok((StatusCode::CREATED, Json(describe(&node.tenants.add(account).await?.account, true))))
}

/// Changes an account's quotas or rules. New rules apply to new connections, at once.
#[utoipa::path(patch, path = "/v1/accounts/{account}", request_body = AccountRequest,
    params(("account" = String, Path, description = "Its name or its id")),
    responses((status = 200, description = "As it is now", body = AccountInfo)))]
pub async fn change_account(
    Operator(node): Operator,
    Extension(Admitted { body, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<Json<AccountInfo>, ApiError> {
    let (request, tenant) = (parse::<AccountRequest>(&body)?, node.tenants.find(&name)?);
    if request.name.is_some() || request.id.is_some() {
        return Err(ApiError::invalid("An account's name and id cannot be changed"));
    }
    let changed = node.tenants.change(tenant.domain(), |account| {
        request.apply(account);
        Ok(())
    });
    Ok(Json(describe(&changed.await?.account, false)))
}

/// Removes an account.
#[utoipa::path(delete, path = "/v1/accounts/{account}",
    params(("account" = String, Path, description = "Its name or its id"),
        ("force" = Option<bool>, Query, description = "Delete all that it owns too")),
    responses((status = 204, description = "It is gone")))]
pub async fn remove_account(
    Operator(node): Operator,
    Name(name): Name,
    uri: Uri,
) -> Result<StatusCode, ApiError> {
    let force = parameter(&uri, "force").is_some_and(|it| it == "true");
    node.remove_account(&*node.tenants.find(&name)?, force).await.and(Ok(StatusCode::NO_CONTENT))
}

/// Gives an account a new key. An account may do this for itself.
#[utoipa::path(post, path = "/v1/accounts/{account}/keys", request_body = RotationRequest,
    params(("account" = String, Path, description = "Its name or its id")),
    responses((status = 201, description = "It has its new key's secrets", body = AccountInfo)))]
pub async fn rotate_key(
    State(node): Shared,
    Extension(Admitted { domain, has_old_key, body, .. }): Extension<Admitted>,
    Name(name): Name,
) -> Result<(StatusCode, Json<AccountInfo>), ApiError> {
    let caller = node.tenants.living(&domain)?;
    if !caller.account.is_operator() && !caller.account.answers_to(&name) {
        return Err(only_the_operator());
    }
    // Whoever has stolen one must not be able to outlast it.
    if has_old_key {
        return Err(Kind::AccessDenied.because("A key that has been replaced cannot make another"));
    }
    let (RotationRequest { grace_seconds }, tenant) = (parse(&body)?, node.tenants.find(&name)?);
    let grace =
        crate::function::check::within(grace_seconds.into(), "grace_seconds", 0..=MAX_GRACE_S)?;
    let rotated =
        node.tenants.change(tenant.domain(), |it| it.rotate(Duration::from_secs(grace.into())));
    Ok((StatusCode::CREATED, Json(describe(&rotated.await?.account, true))))
}

impl AccountRequest {
    fn apply(self, Account { quotas, allow, sealed, home, .. }: &mut Account) {
        let QuotaChanges { concurrency, functions, code_mib, queue_mib, vms } = self.quotas;
        *quotas = Quotas {
            concurrency: concurrency.unwrap_or(quotas.concurrency),
            functions: functions.unwrap_or(quotas.functions),
            code_mib: code_mib.unwrap_or(quotas.code_mib),
            queue_mib: queue_mib.unwrap_or(quotas.queue_mib),
            vms: vms.unwrap_or(quotas.vms),
        };
        self.allow.into_iter().for_each(|rules| *allow = rules);
        *sealed = self.sealed.unwrap_or(*sealed);
        *home = self.home.or(home.take());
    }
}

fn describe(account: &Account, has_new_key: bool) -> AccountInfo {
    let Account { id, name, keys, quotas, allow, sealed, home, .. } = account.clone();
    let keys = keys.into_iter().enumerate().map(|(place, key)| KeyInfo {
        access_key_id: key.access_key_id,
        secret_access_key: (has_new_key && place == 0).then_some(key.secret_access_key),
        token: (has_new_key && place == 0).then_some(key.token),
        expires_at: key.expires_at.map(rfc3339),
    });
    AccountInfo { id, name, quotas, allow, sealed, home, keys: keys.collect() }
}

fn only_the_operator() -> ApiError {
    Kind::AccessDenied.because("Only the operator's account can manage accounts and nodes")
}
