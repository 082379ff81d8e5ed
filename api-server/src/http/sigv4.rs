//! Checking AWS Signature Version 4, in the `Authorization` header.

#[cfg(feature = "fuzz")]
pub mod fuzz;

use axum::http::HeaderMap;
use axum::http::request::Parts;
use hmac::{Hmac, Mac};
use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use sha2::{Digest, Sha256};

use crate::error::{ApiError, Kind};

/// The scheme in the header.
pub const ALGORITHM: &str = "AWS4-HMAC-SHA256";

const SERVICE: &str = "lambda";
const MAX_SKEW: SignedDuration = SignedDuration::from_mins(15);

/// Each is looked up and hashed, so their number bounds the work that one request can cause.
const MAX_SIGNED_HEADERS: usize = 64;

/// Headers that say what a request does, and so must be signed if they are sent.
const MUST_SIGN: [&str; 4] =
    ["host", "x-amz-client-context", "x-amz-invocation-type", "x-amz-log-type"];

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

/// What an `Authorization` header says.
pub struct Claim<'a> {
    pub access_key_id: &'a str,
    /// `date/region/service/aws4_request`. Any region will do.
    scope: &'a str,
    signed_headers: &'a str,
    signature: [u8; 32],
}

/// A claim that is sound as far as the headers show.
pub struct Signature<'a> {
    claim: Claim<'a>,
    secret: String,
    time: &'a str,
    /// The canonical request, fed in up to the hash of the body.
    request: Sha256,
}

impl<'a> Claim<'a> {
    /// Reads what follows [`ALGORITHM`].
    pub fn parse(fields: &'a str) -> Result<Self, ApiError> {
        let field = |name: &str| {
            fields.split(',').find_map(|field| field.trim().strip_prefix(name)?.strip_prefix('='))
        };
        let read = || {
            let (access_key_id, scope) = field("Credential")?.split_once('/')?;
            let mut signature = [0; 32];
            hex::decode_to_slice(field("Signature")?, &mut signature).ok()?;
            Some(Self { access_key_id, scope, signed_headers: field("SignedHeaders")?, signature })
        };
        read().ok_or_else(|| {
            incomplete("Authorization header requires Credential, SignedHeaders and Signature")
        })
    }

    /// Checks the time and the scope. If the request declares its body's hash, checks the
    /// signature too.
    pub fn begin(
        self,
        secret: String,
        request: &'a Parts,
        now: Timestamp,
    ) -> Result<Signature<'a>, ApiError> {
        let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
        let time = header("x-amz-date").unwrap_or_default();
        let signed_at = DateTime::strptime("%Y%m%dT%H%M%SZ", time)
            .and_then(|time| Offset::UTC.to_timestamp(time))
            .map_err(|_| incomplete("X-Amz-Date must be a time such as 20260102T030405Z"))?;
        if now.duration_since(signed_at).abs() > MAX_SKEW {
            return Err(Kind::InvalidSignature.because(format!(
                "Signature expired: {signed_at} is more than 15 minutes from the server's {now:.0}"
            )));
        }
        let scope: Vec<&str> = self.scope.splitn(4, '/').collect();
        let is_ours = |service| service == SERVICE || (service, request.uri.path()) == ("sts", "/");
        if !matches!(scope[..], [day, _, it, "aws4_request"] if time.get(..8) == Some(day) && is_ours(it))
        {
            return Err(Kind::InvalidSignature.because(format!(
                "Credential should be scoped to the day of X-Amz-Date and the service '{SERVICE}'"
            )));
        }
        let canonical = Sha256::new_with_prefix(self.canonical_request(request)?);
        let signature = Signature { claim: self, secret, time, request: canonical };
        if let Some(declared) = declared_hash(&request.headers) {
            signature.verify(declared)?;
        }
        Ok(signature)
    }

    fn canonical_request(&self, request: &Parts) -> Result<Vec<u8>, ApiError> {
        let names: Vec<&str> = self.signed_headers.split(';').collect();
        if names.len() > MAX_SIGNED_HEADERS || !names.is_sorted_by(|a, b| a < b) {
            return Err(incomplete("SignedHeaders must be at most 64 names, in order"));
        }
        let unsigned = |name: &&&str| request.headers.contains_key(**name) && !names.contains(name);
        if let Some(name) = MUST_SIGN.iter().find(unsigned) {
            return Err(incomplete(&format!("'{name}' must be a 'SignedHeader'")));
        }

        // The path loses its empty segments and is encoded again, as for every service but S3.
        let mut path = request.uri.path().as_bytes().to_vec();
        path.dedup_by(|next, last| [*next, *last] == *b"//");
        let path = percent_encode(&path, RESERVED_IN_PATH);
        let query = canonical_query(request.uri.query().unwrap_or_default());
        let mut text = format!("{}\n{path}\n{query}\n", request.method).into_bytes();
        for name in names {
            let values: Vec<_> =
                request.headers.get_all(name).iter().map(|it| squeeze(it.as_bytes())).collect();
            text.extend([name.as_bytes(), b":", &values.join(&b','), b"\n"].concat());
        }
        text.extend([b"\n", self.signed_headers.as_bytes(), b"\n"].concat());
        Ok(text)
    }
}

impl Signature<'_> {
    /// Checks the signature against the body that really came.
    pub fn finish(self, body: &[u8]) -> Result<(), ApiError> {
        self.verify(&hex::encode(Sha256::digest(body)))
    }

    /// What the signature should be.
    fn mac(&self, body_hash: &str) -> Hmac<Sha256> {
        let Self { claim, secret, time, request } = self;
        let request_hash = hex::encode(request.clone().chain_update(body_hash).finalize());
        let key =
            claim.scope.split('/').fold(["AWS4", secret].concat().into_bytes(), |key, part| {
                hmac(&key, part).finalize().into_bytes().to_vec()
            });
        hmac(&key, &[ALGORITHM, time, claim.scope, &request_hash].join("\n"))
    }

    fn verify(&self, body_hash: &str) -> Result<(), ApiError> {
        // This comparison takes constant time.
        self.mac(body_hash).verify_slice(&self.claim.signature).map_err(|_| {
            Kind::InvalidSignature.because(
                "The request signature we calculated does not match the signature you provided. \
                 Check your AWS Secret Access Key and signing method.",
            )
        })
    }
}

/// What a request says that the SHA-256 of its body is, in hexadecimal.
pub fn declared_hash(headers: &HeaderMap) -> Option<&str> {
    headers.get("x-amz-content-sha256")?.to_str().ok()
}

fn canonical_query(query: &str) -> String {
    let normal =
        |text| percent_encode(&percent_decode_str(text).collect::<Vec<u8>>(), RESERVED).to_string();
    let mut pairs: Vec<[String; 2]> = (query.split('&').filter(|pair| !pair.is_empty()))
        .map(|pair| <[&str; 2]>::from(pair.split_once('=').unwrap_or((pair, ""))).map(normal))
        .collect();
    pairs.sort();
    pairs.iter().map(|pair| pair.join("=")).collect::<Vec<_>>().join("&")
}

/// Trims a header's value, and makes each run of spaces in it one.
fn squeeze(value: &[u8]) -> Vec<u8> {
    let words = value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(&b' ')
}

fn hmac(key: &[u8], text: &str) -> Hmac<Sha256> {
    Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length").chain_update(text)
}

fn incomplete(why: &str) -> ApiError {
    Kind::IncompleteSignature.because(why)
}
