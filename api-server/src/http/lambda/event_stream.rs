//! AWS's event stream, as InvokeWithResponseStream uses it.

use std::convert::Infallible;

use axum::body::Body;
use base64::prelude::*;
use futures_util::stream;
use serde_json::{Value, json};

use super::tidy;
use crate::invoke::Streaming;

pub const CONTENT_TYPE: &str = "application/vnd.amazon.eventstream";

/// The code of a header whose value is a string.
const STRING: u8 = 7;

/// A `PayloadChunk` for each piece of the result, and then an `InvokeComplete`.
pub fn body(streaming: Streaming, request_id: String, wants_log: bool) -> Body {
    Body::from_stream(stream::unfold(Some((streaming, request_id)), move |state| async move {
        let (mut streaming, request_id) = state?;
        let (event, state) = match streaming.chunk().await {
            Some(chunk) => (
                message("PayloadChunk", "application/octet-stream", &chunk),
                Some((streaming, request_id)),
            ),
            None => {
                let ending = tidy(ending(streaming, &request_id, wants_log).await).to_string();
                (message("InvokeComplete", "application/json", ending.as_bytes()), None)
            }
        };
        Some((Ok::<_, Infallible>(event), state))
    }))
}

async fn ending(streaming: Streaming, request_id: &str, wants_log: bool) -> Value {
    let completion = match streaming.finish().await {
        Ok(completion) => completion,
        Err(error) => {
            return json!({"ErrorCode": error.kind.wire().1, "ErrorDetails": error.message});
        }
    };
    let error = completion.result.err().map(|failure| failure.body(request_id));
    let code = error.as_ref().map(|body| {
        let error = serde_json::from_slice::<Value>(body).unwrap_or_default();
        error["errorType"].as_str().unwrap_or("Unhandled").to_owned()
    });
    json!({
        "ErrorCode": code,
        "ErrorDetails": error.as_deref().map(String::from_utf8_lossy),
        "LogResult": wants_log.then(|| BASE64_STANDARD.encode(completion.log.tail())),
    })
}

/// Two lengths and their CRC, the headers, the payload, and the CRC of all that.
fn message(event_type: &str, content_type: &str, payload: &[u8]) -> Vec<u8> {
    let mut headers = Vec::new();
    for (name, value) in
        [(":event-type", event_type), (":content-type", content_type), (":message-type", "event")]
    {
        let (name_len, value_len) = ([name.len() as u8], (value.len() as u16).to_be_bytes());
        headers
            .extend([&name_len, name.as_bytes(), &[STRING], &value_len, value.as_bytes()].concat());
    }
    let mut bytes = [16 + headers.len() + payload.len(), headers.len()]
        .map(|len| (len as u32).to_be_bytes())
        .concat();
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes.extend(headers);
    bytes.extend_from_slice(payload);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}
