//! Lambda's routes. One list makes both the router and what `/v1/openapi.json` says of them.

mod aliases;
mod asked;
mod concurrency;
pub mod configuration;
mod event_rules;
mod event_stream;
mod functions;
pub mod invocations;
mod layers;
mod paging;
mod policy;
pub mod sts;
mod tags;
mod urls;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use serde_json::Value;

use self::asked::Asked;
use super::Json;
use crate::error::ApiError;
use crate::node::Node;

/// What most routes give. `null` stands for no body.
type Answer = Result<Value, ApiError>;

/// The member of an answer that is sent as `X-Quickmatch-Warning`, since SDKs would drop it.
const WARNING: &str = "Warning";

pub struct Route {
    pub method: &'static str,
    pub path: &'static str,
    pub handler: MethodRouter<Arc<Node>>,
}

/// A row with a status has a handler from [`Asked`] to [`Answer`]. Any other has one of axum's.
macro_rules! table {
    (@handler $handler:path) => { $handler };
    (@handler $handler:path, $status:literal) => {
        async |asked: Asked| $handler(&asked).await.map(|answer| respond($status, answer))
    };
    ($($method:ident $path:literal => $handler:path $(, $status:literal)?;)*) => {
        vec![$(Route {
            method: stringify!($method),
            path: $path,
            handler: on(MethodFilter::$method, table!(@handler $handler $(, $status)?)),
        }),*]
    };
}

/// Older clients end some paths with a slash.
pub fn routes() -> Vec<Route> {
    table! {
        POST "/" => sts::call;
        GET "/2015-03-31/functions" => functions::list, 200;
        GET "/2015-03-31/functions/" => functions::list, 200;
        POST "/2015-03-31/functions" => functions::create, 201;
        POST "/2015-03-31/functions/" => functions::create, 201;
        GET "/2015-03-31/functions/{name}" => functions::get, 200;
        DELETE "/2015-03-31/functions/{name}" => functions::delete, 204;
        GET "/2015-03-31/functions/{name}/aliases" => aliases::list, 200;
        POST "/2015-03-31/functions/{name}/aliases" => aliases::create, 201;
        GET "/2015-03-31/functions/{name}/aliases/{alias}" => aliases::get, 200;
        PUT "/2015-03-31/functions/{name}/aliases/{alias}" => aliases::update, 200;
        DELETE "/2015-03-31/functions/{name}/aliases/{alias}" => aliases::delete, 204;
        PUT "/2015-03-31/functions/{name}/code" => functions::update_code, 200;
        GET "/2015-03-31/functions/{name}/configuration" => functions::get_configuration, 200;
        PUT "/2015-03-31/functions/{name}/configuration" => functions::update_configuration, 200;
        POST "/2015-03-31/functions/{name}/invocations" => invocations::invoke;
        GET "/2015-03-31/functions/{name}/policy" => policy::get, 200;
        POST "/2015-03-31/functions/{name}/policy" => policy::add, 201;
        DELETE "/2015-03-31/functions/{name}/policy/{statement}" => policy::remove, 204;
        GET "/2015-03-31/functions/{name}/versions" => functions::list_versions, 200;
        POST "/2015-03-31/functions/{name}/versions" => functions::publish, 201;
        GET "/2016-08-19/account-settings" => concurrency::account_settings, 200;
        GET "/2016-08-19/account-settings/" => concurrency::account_settings, 200;
        GET "/2017-03-31/tags/{name}" => tags::list, 200;
        POST "/2017-03-31/tags/{name}" => tags::add, 204;
        DELETE "/2017-03-31/tags/{name}" => tags::remove, 204;
        PUT "/2017-10-31/functions/{name}/concurrency" => concurrency::reserve, 200;
        DELETE "/2017-10-31/functions/{name}/concurrency" => concurrency::unreserve, 204;
        GET "/2018-10-31/layers" => layers::list, 200;
        GET "/2018-10-31/layers/{name}/versions" => layers::list_versions, 200;
        POST "/2018-10-31/layers/{name}/versions" => layers::publish, 201;
        GET "/2018-10-31/layers/{name}/versions/{version}" => layers::get, 200;
        DELETE "/2018-10-31/layers/{name}/versions/{version}" => layers::delete, 204;
        GET "/2019-09-25/functions/{name}/event-invoke-config" => event_rules::get, 200;
        PUT "/2019-09-25/functions/{name}/event-invoke-config" => event_rules::put, 200;
        POST "/2019-09-25/functions/{name}/event-invoke-config" => event_rules::update, 200;
        DELETE "/2019-09-25/functions/{name}/event-invoke-config" => event_rules::delete, 204;
        GET "/2019-09-25/functions/{name}/event-invoke-config/list" => event_rules::list, 200;
        GET "/2019-09-30/functions/{name}/concurrency" => concurrency::reserved, 200;
        GET "/2019-09-30/functions/{name}/provisioned-concurrency" => concurrency::provisioned, 200;
        PUT "/2019-09-30/functions/{name}/provisioned-concurrency" => concurrency::provision, 202;
        DELETE "/2019-09-30/functions/{name}/provisioned-concurrency" => concurrency::unprovision, 204;
        GET "/2020-06-30/functions/{name}/code-signing-config" => functions::get_code_signing, 200;
        GET "/2021-10-31/functions/{name}/url" => urls::get, 200;
        POST "/2021-10-31/functions/{name}/url" => urls::create, 201;
        PUT "/2021-10-31/functions/{name}/url" => urls::update, 200;
        DELETE "/2021-10-31/functions/{name}/url" => urls::delete, 204;
        GET "/2021-10-31/functions/{name}/urls" => urls::list, 200;
        POST "/2021-11-15/functions/{name}/response-streaming-invocations" => invocations::stream;
    }
}

fn respond(status: u16, mut answer: Value) -> Response {
    let status = StatusCode::from_u16(status).unwrap_or_default();
    let warning = answer.as_object_mut().and_then(|members| members.remove(WARNING));
    match (answer, warning.as_ref().and_then(Value::as_str)) {
        (Value::Null, _) => status.into_response(),
        (answer, None) => (status, Json(tidy(answer))).into_response(),
        (answer, Some(text)) => {
            (status, [("x-quickmatch-warning", text)], Json(tidy(answer))).into_response()
        }
    }
}

/// Leaves out the members that have no value, as Lambda does.
pub fn tidy(value: Value) -> Value {
    match value {
        Value::Object(members) => members
            .into_iter()
            .filter(|it| !it.1.is_null())
            .map(|(key, it)| (key, tidy(it)))
            .collect(),
        Value::Array(items) => items.into_iter().map(tidy).collect(),
        other => other,
    }
}
