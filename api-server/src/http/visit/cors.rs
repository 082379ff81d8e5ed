//! Cross-origin requests.

use axum::http::header::*;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method};

use crate::function::Cors;

pub fn is_preflight(request: &Parts) -> bool {
    let has = |name| request.headers.contains_key(name);
    request.method == Method::OPTIONS && has(ORIGIN) && has(ACCESS_CONTROL_REQUEST_METHOD)
}

/// Adds to `reply` what `cors` grants to `request`, if it grants anything.
pub fn apply(cors: &Cors, request: &Parts, reply: &mut HeaderMap) {
    let text = |name| request.headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let is_open = |list: &[String]| list.iter().any(|it| it == "*");
    let allows = |list: &[String], wanted: &str| {
        is_open(list) || list.iter().any(|it| it.eq_ignore_ascii_case(wanted))
    };
    let (origin, method, headers) =
        (text(ORIGIN), text(ACCESS_CONTROL_REQUEST_METHOD), text(ACCESS_CONTROL_REQUEST_HEADERS));
    let mut asked_for = headers.split(',').map(str::trim).filter(|name| !name.is_empty());
    let may_follow =
        allows(&cors.allow_methods, method) && asked_for.all(|it| allows(&cors.allow_headers, it));

    reply.append(VARY, HeaderValue::from_static("Origin"));
    if origin.is_empty()
        || !allows(&cors.allow_origins, origin)
        || (is_preflight(request) && !may_follow)
    {
        return;
    }
    // A browser takes `*` literally when it sends credentials, so what was asked for is echoed.
    let with_credentials = cors.allow_credentials == Some(true);
    let origin = if is_open(&cors.allow_origins) && !with_credentials { "*" } else { origin };
    let mut granted = vec![(ACCESS_CONTROL_ALLOW_ORIGIN, origin.to_owned())];
    granted.extend(with_credentials.then(|| (ACCESS_CONTROL_ALLOW_CREDENTIALS, "true".into())));
    if is_preflight(request) {
        granted.extend([
            (ACCESS_CONTROL_ALLOW_METHODS, method.into()),
            (ACCESS_CONTROL_ALLOW_HEADERS, headers.into()),
        ]);
        granted.extend(cors.max_age.map(|seconds| (ACCESS_CONTROL_MAX_AGE, seconds.to_string())));
    } else {
        granted.push((ACCESS_CONTROL_EXPOSE_HEADERS, cors.expose_headers.join(",")));
    }
    for (name, value) in granted.into_iter().filter(|(_, value)| !value.is_empty()) {
        _ = value.try_into().map(|value| reply.insert(name, value));
    }
}
