//! Calls to function URLs.

mod cors;
mod event;
pub mod reply;

use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use quickmatch_abi::frame::MAX_PAYLOAD;
use uuid::Uuid;

use super::gatekeeper::{MAX_EVENT, collect};
use super::lambda::invocations::trace_id;
use super::{auth, in_proportion_to};
use crate::catalog::Entry;
use crate::error::{ApiError, Kind};
use crate::function::{LATEST, Target, Url};
use crate::invoke::{Admission, Call, Streaming, invoke};
use crate::node::Node;

/// A request to a function URL.
pub struct Visit {
    pub request_id: Uuid,
    pub url_id: String,
    /// What follows the URL's own path.
    pub path: String,
    pub request: Parts,
}

/// A function URL, as it is at one moment.
struct Place {
    entry: Arc<Entry>,
    qualifier: String,
    url: Url,
}

impl Place {
    fn find(node: &Node, visit: &Visit) -> Result<Self, ApiError> {
        let (entry, qualifier) =
            node.catalog.url(&visit.url_id).filter(|_| node.runs_guests).ok_or_else(forbidden)?;
        let url = entry.family.attached.get(&qualifier).and_then(|it| it.url.clone());
        Ok(Self { url: url.ok_or_else(forbidden)?, entry, qualifier })
    }
}

/// Authenticates a visit if its URL asks for that, and runs its function.
pub async fn answer(node: Arc<Node>, visit: Visit, body: Body) -> Result<Response, ApiError> {
    let place = Place::find(&node, &visit)?;
    let mut response = match place.url.cors.is_some() && cors::is_preflight(&visit.request) {
        true => StatusCode::OK.into_response(),
        false => call(node, &place, &visit, body).await.into_response(),
    };
    place
        .url
        .cors
        .iter()
        .for_each(|cors| cors::apply(cors, &visit.request, response.headers_mut()));
    Ok(response)
}

async fn call(
    node: Arc<Node>,
    place: &Place,
    visit: &Visit,
    body: Body,
) -> Result<Response, ApiError> {
    let authenticate = || match auth::begin(&node.tenants, &visit.request, jiff::Timestamp::now())?
    {
        (holder, proof) if holder.tenant.domain() == place.entry.family.latest.domain => {
            Ok((holder.tenant, proof))
        }
        _ => Err(forbidden()),
    };
    let (caller, proof) = (!place.url.is_public).then(authenticate).transpose()?.unzip();
    let body = collect(body, MAX_EVENT, Kind::RequestTooLarge).await?;
    // That may have taken minutes.
    let Place { entry, qualifier, url } = &Place::find(&node, visit)?;
    if caller.is_none() && !url.is_public {
        return Err(forbidden());
    }
    let qualifier = Some(qualifier.as_str()).filter(|&it| it != LATEST);
    let target = &Target { qualifier, ..entry.family.latest.target() };
    let event = in_proportion_to(&body, || {
        proof.map_or(Ok(()), |proof| proof.finish(&body))?;
        Ok::<_, ApiError>(
            event::of(visit, caller.as_ref().map(|it| &it.account), &body).to_string(),
        )
    })?;
    if event.len() > MAX_PAYLOAD {
        return Err(Kind::RequestTooLarge
            .because(format!("As an event, the request must be at most {MAX_PAYLOAD} bytes")));
    }
    let admission = Admission::at_once(&node, entry, target, visit.request_id).await?;
    let call = Call::new(visit.request_id, target, trace_id(&visit.request.headers), event.into());
    let response = match url.streams {
        true => {
            reply::streamed(Streaming::begin(node, admission, call).await.map_err(discreetly)?)
                .await
        }
        false => match invoke(&node, admission, &call, None).await.map_err(discreetly)?.result {
            Ok(result) => in_proportion_to(&result, || reply::whole(&result)),
            Err(_) => Err("it failed"),
        },
    };
    Ok(response.unwrap_or_else(|why| {
        let line = format!("the URL answers 502 for the function, since {why}");
        entry.activity.journal.note(Some(&visit.request_id.to_string()), &line);
        (StatusCode::BAD_GATEWAY, "Internal Server Error").into_response()
    }))
}

/// A URL that does not exist looks like one that is not the caller's.
fn forbidden() -> ApiError {
    Kind::AccessDenied.because("Forbidden")
}

/// A visitor may be anyone, and is told nothing of the host.
fn discreetly(error: ApiError) -> ApiError {
    if error.is_in_doubt() { error.kind.because("Internal Server Error") } else { error }
}
