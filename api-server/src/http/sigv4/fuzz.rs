//! The fuzzer cannot sign, so this does that for it.

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderName, HeaderValue, Method, Request};

use super::*;

const SECRET: &str = "secret";
const TIME: &str = "20260102T030405Z";

/// A request as text. It is refused as it is, and once it is signed any change spoils it.
pub fn signature(bytes: &[u8]) -> Option<()> {
    let (request, body) = parse(bytes)?;
    let header = |name| request.headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or("");
    let fields = header(AUTHORIZATION.as_str()).strip_prefix(ALGORITHM).unwrap_or("");
    let claim = Claim::parse(fields).ok()?;
    let holds = |signature, secret: &str, request: &Parts, body: &[u8]| {
        let claim = Claim { signature, ..Claim::parse(fields).unwrap() };
        let now = "2026-01-02T03:04:05Z".parse().unwrap();
        claim.begin(secret.into(), request, now).and_then(|it| it.finish(body)).is_ok()
    };
    assert!(!holds(claim.signature, SECRET, &request, body));

    let canonical = Sha256::new_with_prefix(claim.canonical_request(&request).ok()?);
    let names = Vec::from_iter(claim.signed_headers.split(';'));
    let signer =
        Signature { claim, secret: SECRET.into(), time: header("x-amz-date"), request: canonical };
    let signed = signer.mac(&hex::encode(Sha256::digest(body))).finalize().into_bytes().into();
    holds(signed, SECRET, &request, body).then_some(())?;
    assert!(!holds(signed, "another", &request, body));
    assert!(!holds(signed, SECRET, &request, &[body, b" "].concat()));
    let mut changed = request.clone();
    changed.method = if request.method == Method::GET { Method::PUT } else { Method::GET };
    assert!(!holds(signed, SECRET, &changed, body));
    for name in names.into_iter().chain(MUST_SIGN).flat_map(HeaderName::try_from) {
        let mut changed = request.clone();
        changed.headers.append(name, HeaderValue::from_static("more"));
        assert!(!holds(signed, SECRET, &changed, body));
    }
    Some(())
}

/// Requests that lack only the right signature.
pub fn signature_samples() -> Vec<Vec<u8>> {
    let request = |line: &str, service: &str, more: &str| {
        let signature = hex::encode([0; 32]);
        format!(
            "{line}\nhost: h\nx-amz-date: {TIME}\n{more}authorization: {ALGORITHM} \
             Credential=KEY/20260102/r/{service}/aws4_request, SignedHeaders=host;x-amz-date;x-note, \
             Signature={signature}\n\n{{}}"
        )
    };
    let declared = format!("x-amz-content-sha256: {}\n", hex::encode(Sha256::digest("{}")));
    let samples = [
        request("GET /a//b%3A?z=1&a=%20+&a", SERVICE, "x-note: two   words\n"),
        request("POST /", "sts", &declared),
    ];
    samples.map(Vec::from).into()
}

fn parse(bytes: &[u8]) -> Option<(Parts, &[u8])> {
    let (head, body) = str::from_utf8(bytes).ok()?.split_once("\n\n")?;
    let mut lines = head.lines();
    let (method, uri) = lines.next()?.split_once(' ')?;
    let headers = lines.filter_map(|line| line.split_once(": "));
    let request = Request::builder().method(method).uri(uri);
    let request = headers.fold(request, |request, (name, value)| request.header(name, value));
    Some((request.body(()).ok()?.into_parts().0, body.as_bytes()))
}
