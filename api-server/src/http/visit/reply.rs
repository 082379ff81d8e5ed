//! A function's result, as an HTTP response. The function is hostile.

use std::collections::BTreeMap;
use std::io;

use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, SET_COOKIE};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::Response;
use base64::prelude::*;
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use percent_encoding::CONTROLS;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::invoke::Streaming;

/// A stream of this type begins with the status and the headers as JSON, and then eight zeros.
const WITH_PRELUDE: &str = "application/vnd.awslambda.http-integration-response";
const END_OF_PRELUDE: [u8; 8] = [0; 8];

/// The most that the headers and cookies may take, as JSON.
const MAX_HEAD: usize = 16 * 1024;

/// Headers that are about the connection, and so are the server's to write.
const OURS: [&str; 7] =
    ["connection", "content-length", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"];

/// Why a result makes no response.
type Flaw = &'static str;

/// Nothing of it is built until its size is known.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Described<'a> {
    #[serde(borrow)]
    status_code: Option<&'a RawValue>,
    headers: Option<&'a RawValue>,
    cookies: Option<&'a RawValue>,
    body: Option<&'a RawValue>,
    is_base64_encoded: Option<&'a RawValue>,
}

/// An object with a `statusCode` describes the response. Any other result is its body.
pub fn whole(result: &Bytes) -> Result<Response, Flaw> {
    let is_object = result.trim_ascii_start().starts_with(b"{");
    let described = serde_json::from_slice::<Described>(result).ok();
    let Some(described) = described.filter(|it| is_object && it.status_code.is_some()) else {
        let body =
            serde_json::from_slice::<String>(result).map_or_else(|_| result.clone(), Bytes::from);
        return Described::default().respond("application/json", body.into());
    };
    let body = described.body.map(text).unwrap_or_default();
    let body = match described.is_base64_encoded.map(RawValue::get) {
        Some("true") => {
            let digits = body.replace(|it: char| it == '=' || it.is_ascii_whitespace(), "");
            BASE64_STANDARD_NO_PAD.decode(digits).or(Err("its body is not base64"))?
        }
        _ => body.into_bytes(),
    };
    described.respond("application/json", body.into())
}

/// A failure after the status has gone breaks the connection, so that no one takes a part for all.
pub async fn streamed(mut streaming: Streaming) -> Result<Response, Flaw> {
    if streaming.has_failed() {
        return Err("it failed");
    }
    let (mut content_type, mut first, mut prelude) =
        (streaming.content_type.take().unwrap_or_default(), BytesMut::new(), None);
    if content_type == WITH_PRELUDE {
        // Each place is looked at once, however small the chunks are.
        let mut end = 0;
        loop {
            match first[end..].first_chunk() {
                Some(&END_OF_PRELUDE) => break,
                Some(_) if end == MAX_HEAD => return Err("its prelude is over 16 KiB"),
                Some(_) => end += 1,
                None => first
                    .extend_from_slice(&streaming.chunk().await.ok_or("its prelude has no end")?),
            }
        }
        prelude = Some(first.split_to(end + END_OF_PRELUDE.len()).split_to(end));
        content_type.clear();
    }
    let described: Described = serde_json::from_slice(prelude.as_deref().unwrap_or(b"{}"))
        .or(Err("its prelude is not a JSON object"))?;
    let rest = stream::unfold(Some(streaming), |streaming| async {
        let mut streaming = streaming?;
        if let Some(chunk) = streaming.chunk().await {
            return Some((Ok(chunk), Some(streaming)));
        }
        let has_failed = !streaming.finish().await.is_ok_and(|it| it.result.is_ok());
        has_failed.then(|| (Err(io::Error::other("the function failed")), None))
    });
    let content_type =
        if content_type.is_empty() { "application/octet-stream" } else { &content_type };
    described
        .respond(content_type, Body::from_stream(stream::iter([Ok(first.freeze())]).chain(rest)))
}

impl Described<'_> {
    fn respond(&self, default_type: &str, body: Body) -> Result<Response, Flaw> {
        let (headers, cookies) =
            (self.headers.map_or("{}", RawValue::get), self.cookies.map_or("[]", RawValue::get));
        if headers.len() + cookies.len() + default_type.len() > MAX_HEAD {
            return Err("its headers are over 16 KiB");
        }
        let headers: BTreeMap<String, &RawValue> =
            serde_json::from_str(headers).or(Err("its headers are not an object"))?;
        let cookies: Vec<String> =
            serde_json::from_str(cookies).or(Err("its cookies are not a list of strings"))?;
        let status = self
            .status_code
            .map_or(Ok(200), |code| text(code).parse())
            .ok()
            .filter(|it| (200..600).contains(it));
        let mut response = Response::new(body);
        *response.status_mut() = status
            .and_then(|it| StatusCode::from_u16(it).ok())
            .ok_or("its statusCode is not 200 to 599")?;
        let all = response.headers_mut();
        for (name, value) in headers {
            let name = HeaderName::try_from(name)
                .or(Err("one of its headers has a name that none can have"))?;
            if !OURS.contains(&name.as_str()) && value.get() != "null" {
                all.append(name, escape(&text(value))?);
            }
        }
        cookies
            .iter()
            .try_for_each(|cookie| escape(cookie).map(|it| _ = all.append(SET_COOKIE, it)))?;
        all.entry(CONTENT_TYPE).or_insert(escape(default_type)?);
        Ok(response)
    }
}

/// A string's content, or the JSON of anything else.
fn text(value: &RawValue) -> String {
    serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().into())
}

/// Control characters and all that is not ASCII are percent-encoded.
fn escape(text: &str) -> Result<HeaderValue, Flaw> {
    percent_encoding::utf8_percent_encode(text, CONTROLS)
        .to_string()
        .try_into()
        .or(Err("a header cannot be sent"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_result_that_cannot_be_sent_is_refused_with_its_flaw() {
        for (result, flaw) in [
            (json!({"statusCode": 101}), "statusCode"),
            (json!({"statusCode": 200, "headers": {"a b": ""}}), "name"),
            (json!({"statusCode": 200, "headers": [1]}), "not an object"),
            (json!({"statusCode": 200, "cookies": ["x".repeat(MAX_HEAD)]}), "16 KiB"),
            (json!({"statusCode": 200, "body": "!", "isBase64Encoded": true}), "base64"),
        ] {
            assert!(whole(&result.to_string().into()).unwrap_err().contains(flaw), "{flaw}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_header_stays_one_line_of_printable_text(value in "[\\x00-\\xffa-c\r\n:]{0,20}") {
            let result = json!({"statusCode": "201", "headers": {"X": value, "Content-Length": 9, "Y": null}});
            let response = whole(&result.to_string().into()).unwrap();
            prop_assert_eq!(response.headers().len(), 2);
            prop_assert!(response.headers()["x"].as_bytes().iter().all(|byte| matches!(byte, b' '..=b'~')));
        }
    }
}
