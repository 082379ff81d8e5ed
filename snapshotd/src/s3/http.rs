//! S3's protocol.

use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Credentials, S3Action, UrlStyle};
use ureq::http::{Method, Request, StatusCode, Uri, header};
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Proxy};

use super::bucket::{Bucket, Listing, Object, PARALLEL};

/// How long the store may be silent.
const SILENCE: Duration = Duration::from_secs(4);

/// The same, when it has a large object to make durable.
const UPLOAD_SILENCE: Duration = Duration::from_secs(20);

/// The most that one request may take, however steadily it goes.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// How long a signature is good for. It allows for clocks that differ, as S3 does.
const VALIDITY: Duration = Duration::from_mins(15);

/// The longest waits before a request is made again, after a failure that tends to pass.
pub const RETRIES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(500)];

/// More than any error, or a page of a listing.
const MAX_XML: u64 = 4 << 20;

/// The most keys in a listing, and the most pages. A page has up to 1,000 keys, but may have none.
const MAX_KEYS: usize = 256_000;
const MAX_PAGES: usize = 2560;

/// With two names after it, a key is still within S3's 1,024 bytes.
const MAX_PREFIX: usize = 512;

/// Where an S3 tier is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct S3Settings {
    /// It must exist.
    pub bucket: String,
    /// What every key begins with, before a slash. It may be empty.
    pub prefix: String,
    /// The URL of a store other than AWS's.
    pub endpoint: Option<String>,
    /// By default, `us-east-1`.
    pub region: Option<String>,
}

pub struct Http {
    agent: Agent,
    bucket: rusty_s3::Bucket,
    /// Empty, or ending with a slash.
    prefix: String,
    credentials: Credentials,
    pub(super) silence: Duration,
    received: AtomicU64,
}

struct Reply {
    status: StatusCode,
    /// Where the store says that the bucket is.
    region: Option<String>,
    body: Vec<u8>,
}

/// What the body of a good answer is.
#[derive(Clone, Copy)]
enum Body {
    /// An object's own bytes, of which so many are wanted.
    Object(u64),
    /// XML, or nothing.
    Report,
}

/// The first whole pair of keys. Ours come first, since `quickmatch env` sets the usual ones.
pub fn credentials(variable: impl Fn(&str) -> Option<String>) -> io::Result<Credentials> {
    for family in ["QUICKMATCH_S3", "AWS"] {
        let [id, secret, token] = ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"]
            .map(|name| variable(&format!("{family}_{name}")).filter(|it| !it.is_empty()));
        return match (id, secret, token) {
            (None, None, _) => continue,
            (Some(id), Some(secret), None) => Ok(Credentials::new(id, secret)),
            (Some(id), Some(secret), Some(token)) => {
                Ok(Credentials::new_with_token(id, secret, token))
            }
            _ => Err(invalid(format!(
                "set both of {family}_ACCESS_KEY_ID and {family}_SECRET_ACCESS_KEY, or neither"
            ))),
        };
    }
    Err(invalid("S3 needs QUICKMATCH_S3_ACCESS_KEY_ID and QUICKMATCH_S3_SECRET_ACCESS_KEY".into()))
}

impl Http {
    pub fn new(settings: S3Settings, credentials: Credentials) -> io::Result<Self> {
        let S3Settings { bucket, prefix, endpoint, region } = settings;
        let region = region.unwrap_or_else(|| "us-east-1".into());
        let steps = Vec::from_iter(prefix.split('/').filter(|step| !step.is_empty()));
        check_word("bucket", &bucket)?;
        check_word("region", &region)?;
        steps.iter().try_for_each(|step| check_word("step of a prefix", step))?;
        let prefix = String::from_iter(steps.iter().flat_map(|step| [step, "/"]));
        if prefix.len() > MAX_PREFIX {
            return Err(invalid(format!("a prefix has under {MAX_PREFIX} characters")));
        }

        let (endpoint, style) =
            endpoint.map_or_else(|| at_aws(&bucket, &region), |url| (url, UrlStyle::Path));
        let bucket = (endpoint.parse().ok())
            .and_then(|url| rusty_s3::Bucket::new(url, style, bucket, region).ok())
            .ok_or_else(|| {
                invalid(format!("an endpoint is an http or https URL, unlike {endpoint:.200?}"))
            })?;
        let agent = agent(&bucket.base_url().as_str().parse().map_err(io::Error::other)?)?;
        Ok(Self { agent, bucket, prefix, credentials, silence: SILENCE, received: 0.into() })
    }

    /// Makes a request, again if that may help.
    fn call(&self, request: &Request<&[u8]>, expected: Body) -> io::Result<Reply> {
        let mut outcome = self.call_once(request, expected);
        for wait in RETRIES {
            let may_pass = match &outcome {
                Ok(reply) => reply.may_pass(),
                Err(error) => matches!(
                    error.kind(),
                    ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof
                ),
            };
            if may_pass {
                // So that requests that were refused together do not come back together.
                std::thread::sleep(wait / 2 + wait / 512 * (getrandom::u32()? % 256));
                outcome = self.call_once(request, expected);
            }
        }
        outcome.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => self.blame(ErrorKind::TimedOut, "does not answer in time"),
            kind => self.blame(kind, &format!("cannot be reached: {error}")),
        })
    }

    fn call_once(&self, request: &Request<&[u8]>, expected: Body) -> io::Result<Reply> {
        let silence = if request.body().len() > 1 << 20 { UPLOAD_SILENCE } else { self.silence };
        let config = self.agent.configure_request(request.clone());
        let request =
            config.timeout_per_read(Some(silence)).timeout_per_write(Some(silence)).build();
        let response = match *request.method() {
            Method::PUT => self.agent.run(request),
            _ => self.agent.run(request.map(drop)),
        };
        let (head, body) = response.map_err(plainly)?.into_parts();
        let limit = match expected {
            Body::Object(len) if head.status.is_success() => len,
            _ => MAX_XML,
        };
        let mut bytes = Vec::new();
        // To ask for a byte more finds the end, which lets the connection be used again.
        let read = body.into_reader().take(limit + 1).read_to_end(&mut bytes);
        read.map_err(|error| plainly(error.into()))?;
        let headers =
            head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4);
        self.received.fetch_add((headers.sum::<usize>() + bytes.len()) as u64, Relaxed);
        bytes.truncate(limit as usize);
        let region = head.headers.get("x-amz-bucket-region").and_then(|it| it.to_str().ok());
        let mut reply = Reply { status: head.status, region: region.map(Into::into), body: bytes };
        // S3 may send its status before it finds that it has failed.
        if matches!(expected, Body::Report) && reply.status.is_success() && reply.is_error() {
            reply.status = StatusCode::INTERNAL_SERVER_ERROR;
        }
        Ok(reply)
    }

    /// The body of an answer that must be good.
    fn expect_success(&self, reply: Reply) -> io::Result<Vec<u8>> {
        if reply.status.is_success() {
            return Ok(reply.body);
        }
        let kind = match reply.status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => ErrorKind::PermissionDenied,
            _ if reply.has_code(&["ExpiredToken", "InvalidToken"]) => ErrorKind::PermissionDenied,
            StatusCode::CONFLICT => ErrorKind::ResourceBusy,
            StatusCode::INSUFFICIENT_STORAGE => ErrorKind::StorageFull,
            _ => ErrorKind::Other,
        };
        let said = ["Code", "Message"].into_iter().filter_map(|tag| reply.element(tag));
        let mut said = String::from_iter(said.map(|text| format!(": {text}")));
        if let Some(region) = reply.region.filter(|it| it != self.bucket.region()) {
            said += &format!(". Its URL needs region={region:.64}");
        }
        Err(self.blame(kind, &format!("answers {}{said}", reply.status)))
    }

    fn blame(&self, kind: ErrorKind, what: &str) -> io::Error {
        io::Error::new(kind, format!("the bucket at {} {what}", self.bucket.base_url()))
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }
}

impl Bucket for Http {
    fn get(&self, key: &str, range: Range<u64>) -> io::Result<Option<Vec<u8>>> {
        let key = self.full_key(key);
        let url = self.bucket.get_object(Some(&self.credentials), &key).sign(VALIDITY);
        let bytes = format!("bytes={}-{}", range.start, range.end - 1);
        let request = Request::get(url.as_str()).header(header::RANGE, bytes).body(&[][..]);
        let expected = Body::Object(range.end - range.start);
        let reply = self.call(&request.map_err(io::Error::other)?, expected)?;
        match reply.status {
            StatusCode::NOT_FOUND if reply.has_code(&["NoSuchKey"]) => Ok(None),
            StatusCode::RANGE_NOT_SATISFIABLE => Ok(Some(Vec::new())),
            StatusCode::OK if range.start > 0 => {
                Err(self.blame(ErrorKind::Unsupported, "does not read ranges"))
            }
            _ => self.expect_success(reply).map(Some),
        }
    }

    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let key = self.full_key(key);
        let url = self.bucket.put_object(Some(&self.credentials), &key).sign(VALIDITY);
        let request = Request::put(url.as_str()).body(bytes).map_err(io::Error::other)?;
        self.expect_success(self.call(&request, Body::Report)?).map(drop)
    }

    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<bool> {
        let full_key = self.full_key(key);
        let mut action = self.bucket.put_object(Some(&self.credentials), &full_key);
        action.headers_mut().insert(header::IF_NONE_MATCH.as_str(), "*");
        let request =
            Request::put(action.sign(VALIDITY).as_str()).header(header::IF_NONE_MATCH, "*");
        let reply = self.call(&request.body(bytes).map_err(io::Error::other)?, Body::Report)?;
        match reply.status {
            StatusCode::PRECONDITION_FAILED => Ok(false),
            StatusCode::NOT_IMPLEMENTED => self.put(key, bytes).and(Ok(true)),
            _ => self.expect_success(reply).and(Ok(true)),
        }
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        let key = self.full_key(key);
        let url = self.bucket.delete_object(Some(&self.credentials), &key).sign(VALIDITY);
        let request = Request::delete(url.as_str()).body(&[][..]).map_err(io::Error::other)?;
        self.expect_success(self.call(&request, Body::Report)?).map(drop)
    }

    fn list(&self, folder: &str) -> io::Result<Listing> {
        let nonsense = || self.blame(ErrorKind::InvalidData, "gives a listing that is not S3's");
        let (folder, mut listing) = (self.full_key(folder), Listing::default());
        let mut action = self.bucket.list_objects_v2(Some(&self.credentials));
        action.with_prefix(&folder);
        action.with_delimiter("/");
        for _ in 0..MAX_PAGES {
            let request = Request::get(action.sign(VALIDITY).as_str()).body(&[][..]);
            let xml =
                self.expect_success(self.call(&request.map_err(io::Error::other)?, Body::Report)?)?;
            let page = ListObjectsV2::parse_response(&String::from_utf8_lossy(&xml));
            let page = page.map_err(|_| nonsense())?;
            for it in page.contents {
                let object = || {
                    let (name, written) = (it.key.strip_prefix(&folder)?, it.last_modified?);
                    Some(Object {
                        name: name.into(),
                        bytes: it.size?,
                        written: written.parse().ok()?,
                    })
                };
                listing.objects.push(object().ok_or_else(nonsense)?);
            }
            for it in page.common_prefixes {
                let name = it.prefix.strip_prefix(&folder).ok_or_else(nonsense)?;
                listing.folders.push(name.trim_end_matches('/').into());
            }
            if listing.objects.len() + listing.folders.len() > MAX_KEYS {
                break;
            }
            match page.next_continuation_token.filter(|token| !token.is_empty()) {
                Some(token) => action.with_continuation_token(token),
                None => return Ok(listing),
            }
        }
        let why = format!("lists over {MAX_KEYS} keys or {MAX_PAGES} pages in {folder}");
        Err(self.blame(ErrorKind::Other, &why))
    }

    fn received_bytes(&self) -> u64 {
        self.received.load(Relaxed)
    }
}

impl Reply {
    /// Whether the same request may fare better soon. A conflict is with a request under way, and
    /// does not say that the key exists.
    fn may_pass(&self) -> bool {
        match self.status.as_u16() {
            400 => self.has_code(&["RequestTimeout"]),
            status => matches!(status, 409 | 429 | 500 | 502..=504),
        }
    }

    /// Whether its XML is that of an error. No key can pose as one, since a listing escapes them.
    fn is_error(&self) -> bool {
        self.element("Error").is_some()
    }

    fn has_code(&self, codes: &[&str]) -> bool {
        self.element("Code").is_some_and(|code| codes.contains(&code.as_str()))
    }

    /// The text of an element of an error, fit for a log.
    fn element(&self, tag: &str) -> Option<String> {
        let xml = String::from_utf8_lossy(&self.body);
        let text = xml.split_once(&format!("<{tag}>"))?.1.split_once('<')?.0;
        Some(text.chars().filter(|it| !it.is_control()).take(200).collect())
    }
}

/// AWS's endpoint for `region`, and where the bucket's name goes in a URL.
pub(super) fn at_aws(bucket: &str, region: &str) -> (String, UrlStyle) {
    let suffix = match region.split('-').next() {
        Some("cn") => "amazonaws.com.cn",
        Some("eusc") => "amazonaws.eu",
        _ => "amazonaws.com",
    };
    // The certificates do not cover a name with a dot, and the oldest buckets' names fit no host.
    let is_label = (3..=63).contains(&bucket.len())
        && bucket.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && bucket.trim_matches('-') == bucket;
    let style = if is_label { UrlStyle::VirtualHost } else { UrlStyle::Path };
    (format!("https://s3.{region}.{suffix}"), style)
}

fn agent(base: &Uri) -> io::Result<Agent> {
    let mut roots = Vec::new();
    if base.scheme_str() == Some("https") {
        let found = rustls_native_certs::load_native_certs().certs;
        roots.extend(found.iter().map(|der| Certificate::from_der(der).to_owned()));
        if roots.is_empty() {
            return Err(invalid("https needs the host's CA certificates, or SSL_CERT_FILE".into()));
        }
    }
    #[expect(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
    let host = base.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    let config = Agent::config_builder()
        .tls_config(tls.root_certs(roots.into()).build())
        .proxy(Proxy::try_from_env().filter(|_| !is_local))
        // A signed URL is for this store alone.
        .max_redirects(0)
        .http_status_as_error(false)
        .max_idle_connections(2 * PARALLEL)
        .max_idle_connections_per_host(2 * PARALLEL)
        .timeout_resolve(Some(SILENCE))
        .timeout_connect(Some(SILENCE))
        .timeout_global(Some(PATIENCE));
    Ok(config.build().new_agent())
}

/// An error whose kind says what happened, and whose text has no signed URL in it.
fn plainly(error: ureq::Error) -> io::Error {
    match error {
        ureq::Error::Timeout(_) => ErrorKind::TimedOut.into(),
        ureq::Error::BadUri(_) => ErrorKind::InvalidInput.into(),
        other => other.into_io(),
    }
}

fn check_word(what: &str, text: &str) -> io::Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if text.len() <= 128 && text.bytes().all(is_allowed) && text.bytes().any(|it| it != b'.') {
        return Ok(());
    }
    Err(invalid(format!(
        "a {what} has 1 to 128 letters, digits, dots, hyphens and underscores, unlike {text:.200?}"
    )))
}

fn invalid(why: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, why)
}
