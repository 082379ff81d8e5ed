//! Requests about what only one node has: an account's VMs, uploads and templates, which are at its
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

const AT_HOME: [&str; 4] = ["/v1/vms", "/v1/uploads", "/v1/templates", "/v1/tiers"];

/// The node that is to answer a request, unless that is this one.
pub async fn destination(
    cluster: &Cluster,
    node: &Node,
    admitted: &Admitted,
    request: &Parts,
) -> Result<Option<Arc<Member>>, ApiError> {
    let (name, what) = match request.headers.get(NODE) {
        Some(name) => {
            let name = Some(String::from_utf8_lossy(name.as_bytes()).into());
            // Each node holds an account to its quotas, so it could have them once on each.
            if admitted.domain != OPERATOR.0
                && ![Method::GET, Method::DELETE].contains(&request.method)
                && is_at_home(request)
                && home(cluster, node, &admitted.domain, true).await? != name
            {
                return Err(Kind::AccessDenied
                    .because("Away from its home node, an account may only read and delete"));
            }
            (name, "The node")
        }
        None if is_for_home(admitted, request) => (
            home(cluster, node, &admitted.domain, request.method != Method::GET).await?,
            "The account's home node",
        ),
        None => return Ok(None),
    };
    let find = |name: String| {
        let away = || {
            Kind::ServiceUnavailable.because(format!("{what}, {}, is not there", excerpt(&name)))
        };
        cluster.members.get(&name).ok_or_else(away)
    };
    Ok(name.map(find).transpose()?.filter(|it| !cluster.members.is_own(it)))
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

/// An account's home is the first node at which it `makes` something, or another if that is drained.
async fn home(
    cluster: &Cluster,
    node: &Node,
    domain: &str,
    makes: bool,
) -> Result<Option<String>, ApiError> {
    let mut tenant = node.tenants.living(domain)?;
    if tenant.account.home.is_none() && makes {
        let members = &cluster.members;
        let mut choices =
            [members.own.clone()].into_iter().chain(members.helpers(domain.as_bytes()));
        let chosen = choices.find(|it| !members.is_drained(&it.name));
        let name = chosen.as_ref().map_or(cluster.name(), |it| &it.name);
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
