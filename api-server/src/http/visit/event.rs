//! An HTTP request, as version 2.0 of API Gateway's event.

use std::collections::BTreeMap;

use axum::http::header::{AUTHORIZATION, COOKIE};
use base64::prelude::*;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Visit;
use crate::account::Account;
use crate::http::lambda::tidy;
use crate::listener::Peer;

/// Parts of the content types whose bodies are passed as they are, and not in base64.
const TEXTUAL: [&str; 4] = ["text/", "json", "xml", "javascript"];

/// `caller` is absent for a URL that is open to all.
pub fn of(
    Visit { request_id, url_id, path, request }: &Visit,
    caller: Option<&Account>,
    body: &[u8],
) -> Value {
    let (now, query) = (Timestamp::now(), request.uri.query().unwrap_or_default());
    // An account's token is not for its functions to see.
    let shown =
        request.headers.iter().filter(|(name, _)| caller.is_none() || *name != AUTHORIZATION);
    let shown = shown.map(|(name, value)| {
        (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned())
    });
    let headers = joined(shown);
    let header = |name: &str| headers.get(name).map_or("", String::as_str);
    let cookies = request.headers.get_all(COOKIE).iter().filter_map(|it| it.to_str().ok());
    let cookies = Vec::from_iter(cookies.flat_map(|it| it.split(';')).map(str::trim));
    let parameters = joined(form_urlencoded::parse(query.as_bytes()).into_owned());
    let is_textual =
        body.is_empty() || TEXTUAL.iter().any(|it| header("content-type").contains(it));
    let text = is_textual.then(|| str::from_utf8(body).ok()).flatten();
    let authorizer = caller.map(|Account { id, name, .. }| {
        json!({"iam": {"accountId": id, "callerId": id, "userId": id, "userArn": format!("arn:aws:iam::{id}:user/{name}")}})
    });
    tidy(json!({
        "version": "2.0",
        "routeKey": "$default",
        "rawPath": path,
        "rawQueryString": query,
        "cookies": Some(cookies).filter(|it| !it.is_empty()),
        "headers": headers,
        "queryStringParameters": Some(parameters).filter(|it| !it.is_empty()),
        "requestContext": {
            "accountId": caller.map_or("anonymous", |account| &account.id),
            "apiId": url_id,
            "authorizer": authorizer,
            "domainName": header("host"),
            "domainPrefix": url_id,
            "http": {
                "method": request.method.as_str(),
                "path": percent_encoding::percent_decode_str(path).decode_utf8_lossy(),
                "protocol": format!("{:?}", request.version),
                "sourceIp": request.extensions.get().map(|Peer(address)| address.ip().to_canonical()),
                "userAgent": header("user-agent"),
            },
            "requestId": request_id,
            "routeKey": "$default",
            "stage": "$default",
            "time": now.strftime("%d/%b/%Y:%H:%M:%S +0000").to_string(),
            "timeEpoch": now.as_millisecond(),
        },
        "body": (!body.is_empty()).then(|| text.map_or_else(|| BASE64_STANDARD.encode(body), Into::into)),
        "isBase64Encoded": text.is_none(),
    }))
}

/// The values of one name have commas between them.
fn joined(pairs: impl Iterator<Item = (String, String)>) -> BTreeMap<String, String> {
    let mut all = BTreeMap::<_, String>::new();
    for (name, value) in pairs {
        all.entry(name).and_modify(|so_far| so_far.extend([",", &value])).or_insert(value);
    }
    all
}
