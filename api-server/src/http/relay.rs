//! Requests about what only one node has: an account's VMs, byways, uploads and templates, which are at its
//! home, or anything on a node that the caller names.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::EXPECT;
use axum::http::request::Parts;
use axum::http::{HeaderName, Method, StatusCode};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::BRIEF_WORK;
use super::gatekeeper::{Admitted, Vouched};
use crate::account::OPERATOR;
use crate::cluster::{Ask, Cluster, Member};
use crate::error::{ApiError, Kind, excerpt};
use crate::node::{Node, UPLOAD};

const NODE: HeaderName = HeaderName::from_static("x-quickmatch-node");

const AT_HOME: [&str; 5] = ["/v1/vms", "/v1/byways", "/v1/uploads", "/v1/templates", "/v1/tiers"];

/// The node that is to answer a request, unless that is this one.
pub async fn destination(
    cluster: &Cluster,
    node: &Node,
    admitted: &Admitted,
    request: &Parts,
) -> Result<Option<Arc<Member>>, ApiError> {
    let find = |name: &str, what| {
        let away =
            || Kind::ServiceUnavailable.because(format!("{what}, {}, is not there", excerpt(name)));
        cluster.members.get(name).ok_or_else(away)
    };
    let Admitted { domain, .. } = admitted;
    let member = match request.headers.get(NODE) {
        Some(name) => {
            let named = find(&String::from_utf8_lossy(name.as_bytes()), "The node")?;
            // Each node holds an account to its quotas, so it could have them once on each.
            if domain != OPERATOR.0
                && makes_something(request)
                && home(cluster, node, domain, Some(&named)).await?.as_ref() != Some(&named.name)
            {
                return Err(Kind::AccessDenied.because(
                    "An account makes VMs, byways, uploads and templates only at its home node",
                ));
            }
            Some(named)
        }
        None if is_for_home(admitted, request) => {
            let wish = (request.method != Method::GET).then_some(&cluster.members.own);
            let name = home(cluster, node, domain, wish).await?;
            name.map(|it| find(&it, "The account's home node")).transpose()?
        }
        None => None,
    };
    Ok(member.filter(|it| !cluster.members.is_own(it)))
}

fn makes_something(request: &Parts) -> bool {
    let is_about_a_vm = request.uri.path().starts_with("/v1/vms/");
    is_at_home(request)
        && !is_about_a_vm
        && ![Method::GET, Method::DELETE].contains(&request.method)
}

fn is_for_home(Admitted { body, .. }: &Admitted, request: &Parts) -> bool {
    let names_upload = || {
        let request = (body.len() <= BRIEF_WORK)
            .then(|| serde_json::from_slice::<serde_json::Value>(body).ok());
        let request = request.flatten().unwrap_or_default();
        [&request["ImageUri"], &request["Code"]["ImageUri"]]
            .iter()
            .any(|it| it.as_str().is_some_and(|it| it.starts_with(UPLOAD)))
    };
    is_at_home(request) || !request.uri.path().ends_with("invocations") && names_upload()
}

fn is_at_home(request: &Parts) -> bool {
    AT_HOME.iter().any(|it| request.uri.path().starts_with(it))
}

/// An account that has no home is given the one of any `wish`, or another if that is drained.
async fn home(
    cluster: &Cluster,
    node: &Node,
    domain: &str,
    wish: Option<&Arc<Member>>,
) -> Result<Option<String>, ApiError> {
    let mut tenant = node.tenants.living(domain)?;
    if let Some(wish) = wish.filter(|_| tenant.account.home.is_none()) {
        let members = &cluster.members;
        let others = members.ranked(domain.as_bytes());
        let name = &[wish]
            .into_iter()
            .chain(&others)
            .find(|it| !members.is_drained(&it.name))
            .unwrap_or(wish)
            .name;
        let settle = node.tenants.change(domain, |it| Ok(_ = it.home.get_or_insert(name.into())));
        tenant = settle.await?;
    }
    Ok(tenant.account.home.clone())
}

/// Passes on a request whose sender is known, with its body and any upgrade.
pub async fn pass_on(
    cluster: &Cluster,
    to: &Arc<Member>,
    vouched: Vouched,
    mut request: Request,
) -> Result<Response, ApiError> {
    let mut line = cluster.line(to).await?;
    line.send(&Ask::Http(vouched), &[]).await?;
    request.headers_mut().remove(EXPECT);
    let caller = request.extensions_mut().remove::<OnUpgrade>();
    let exchange = async {
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(line.into_conversation().0)).await?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await
    };
    let lost =
        |error| Kind::ServiceUnavailable.because(format!("The node {} was lost: {error}", to.name));
    let mut response = exchange.await.map_err(lost)?;
    if let Some(caller) = caller.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let callee = hyper::upgrade::on(&mut response);
        tokio::spawn(async {
            if let Ok((caller, callee)) = tokio::try_join!(caller, callee) {
                _ = tokio::io::copy_bidirectional(
                    &mut TokioIo::new(caller),
                    &mut TokioIo::new(callee),
                )
                .await;
            }
        });
    }
    Ok(response.map(Body::new))
}
