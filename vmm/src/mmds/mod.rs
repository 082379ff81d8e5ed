//! The metadata service: a JSON document that the host writes through the API, and that the guest
//! reads over HTTP as it would EC2's.

mod stack;
#[cfg(test)]
mod tests;
mod token;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::stack::Stack;
use self::token::Tokens;
use crate::host::HostError;
use crate::http::{Request, Response};

const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN_HEADERS: [&str; 2] = ["x-metadata-token", "x-aws-ec2-metadata-token"];
const LIFE_HEADERS: [&str; 2] =
    ["x-metadata-token-ttl-seconds", "x-aws-ec2-metadata-token-ttl-seconds"];
const MAX_TOKEN_SECONDS: u32 = 21_600;

/// The second demands a token with each read.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    #[default]
    V1,
    V2,
}

/// Why the document is as it was.
#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error("MMDS limit exceeded error: the document would be over {0} bytes.")]
    TooLarge(usize),
    #[error("MMDS error: The MMDS data store is not initialized.")]
    Empty,
}

pub struct Mmds {
    pub version: Version,
    /// Whether answers are plain text, whatever is asked for.
    pub always_plain: bool,
    document: Option<Value>,
    limit: usize,
    tokens: Tokens,
}

impl Mmds {
    pub fn new(limit: usize) -> Result<Self, HostError> {
        Ok(Self {
            version: Version::V1,
            always_plain: false,
            document: None,
            limit,
            tokens: Tokens::new()?,
        })
    }

    pub fn get(&self) -> Value {
        self.document.clone().filter(|it| !it.is_null()).unwrap_or(Map::new().into())
    }

    pub fn put(&mut self, document: Value) -> Result<(), Refused> {
        if document.to_string().len() > self.limit {
            return Err(Refused::TooLarge(self.limit));
        }
        self.document = Some(document);
        Ok(())
    }

    /// Applies a merge patch, as RFC 7396 defines it.
    pub fn patch(&mut self, patch: Value) -> Result<(), Refused> {
        self.put(merge(self.document.clone().ok_or(Refused::Empty)?, patch))
    }

    /// Answers a guest.
    pub fn answer(&self, request: &Request, now: Instant) -> Response {
        let names = request.path.split('/').filter(|name| !name.is_empty());
        let path = String::from_iter(names.flat_map(|name| ["/", name]));
        let token = TOKEN_HEADERS.iter().find_map(|name| request.header(name));
        let missing = || Response::text(404, format!("Resource not found: {}.", request.path));
        match (&*request.method, self.version, token) {
            ("GET", Version::V2, None) => {
                Response::text(401, "No MMDS token provided. Give one in `X-metadata-token`.")
            }
            ("GET", Version::V2, Some(token)) if !self.tokens.honours(token, now) => {
                Response::text(401, "MMDS token not valid.")
            }
            ("GET", ..) => match self.document.as_ref().and_then(|it| it.pointer(&path)) {
                Some(value) => self.present(value, request),
                None => missing(),
            },
            // A request that a proxy in the guest has passed on must not earn a token.
            ("PUT", ..) if request.header("x-forwarded-for").is_some() => {
                Response::text(400, "A request for a token must not have `X-Forwarded-For`.")
            }
            ("PUT", ..) if path == TOKEN_PATH => self.grant(request, now),
            ("PUT", ..) => missing(),
            _ => {
                let mut refusal = Response::text(405, "Not allowed HTTP method.");
                refusal.headers.push(("Allow", "GET, PUT".into()));
                refusal
            }
        }
    }

    fn present(&self, value: &Value, request: &Request) -> Response {
        let wants_json = request.header("accept").is_some_and(|it| it.trim() == "application/json");
        match value {
            _ if wants_json && !self.always_plain => Response::json(200, value),
            Value::String(text) => Response::text(200, text),
            Value::Object(members) => {
                let line = |(name, it): (&String, &Value)| {
                    name.clone() + if it.is_object() { "/" } else { "" }
                };
                Response::text(200, Vec::from_iter(members.iter().map(line)).join("\n"))
            }
            _ => Response::text(501, "Cannot retrieve value. The value has an unsupported type."),
        }
    }

    fn grant(&self, request: &Request, now: Instant) -> Response {
        let life =
            LIFE_HEADERS.iter().find_map(|&name| Some((name, request.header(name)?.parse().ok()?)));
        let Some((header, seconds @ 1..=MAX_TOKEN_SECONDS)) = life else {
            let rule =
                format!("Give `X-metadata-token-ttl-seconds`, from 1 to {MAX_TOKEN_SECONDS}.");
            return Response::text(400, rule);
        };
        let mut grant =
            Response::text(200, self.tokens.issue(now + Duration::from_secs(seconds.into())));
        grant.headers.push((header, seconds.to_string()));
        grant
    }
}

/// It recurses as deep as `patch`, which the JSON parser has bounded.
fn merge(target: Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else { return patch };
    let mut members = if let Value::Object(members) = target { members } else { Map::new() };
    for (name, change) in changes {
        let old = members.remove(&name).unwrap_or_default();
        if !change.is_null() {
            members.insert(name, merge(old, change));
        }
    }
    members.into()
}
