//! As much of HTTP/1.1 as runtime clients speak.

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use base64::prelude::*;
use httparse::Header;
use httparse::Status::{Complete, Partial};
use quickmatch_abi::frame::MAX_PAYLOAD;

/// The longest head, chunk line or trailer. A client may put 1 MiB of stack trace in a header.
const MAX_LINES: usize = 1088 * 1024;
const MAX_HEADERS: usize = 32;
const MAX_CONTENT_TYPE: usize = 256;

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

#[derive(Clone, Copy)]
pub struct Status(&'static str);

impl Status {
    pub const OK: Self = Self("200 OK");
    pub const ACCEPTED: Self = Self("202 Accepted");
    pub const BAD_REQUEST: Self = Self("400 Bad Request");
    pub const FORBIDDEN: Self = Self("403 Forbidden");
    pub const NOT_FOUND: Self = Self("404 Not Found");
    pub const TOO_LARGE: Self = Self("413 Content Too Large");
}

/// A whole response. Empty headers are left out, and no value can end its line.
pub fn response(status: Status, headers: &[(&str, &str)], body: &[u8]) -> Vec<u8> {
    let len = body.len().to_string();
    let fixed = [("Content-Type", "application/json"), ("Content-Length", &len)];
    let headers = fixed.iter().chain(headers).filter(|(_, value)| !value.is_empty());
    let head: usize = headers.clone().map(|(name, value)| name.len() + value.len() + 4).sum();
    let mut out = Vec::with_capacity(64 + head + body.len());
    out.extend_from_slice(b"HTTP/1.1 ");
    out.extend_from_slice(status.0.as_bytes());
    for (name, value) in headers {
        out.extend_from_slice(b"\r\n");
        out.extend_from_slice(name.as_bytes());
        out.extend_from_slice(b": ");
        out.extend(value.bytes().map(|byte| if byte.is_ascii_control() { b' ' } else { byte }));
    }
    out.extend_from_slice(b"\r\n\r\n");
    out.extend_from_slice(body);
    out
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub is_post: bool,
    pub path: String,
    /// Whether the client wants the connection closed after the answer.
    pub close: bool,
    pub content_type: String,
    /// Absent if it grew over [`MAX_PAYLOAD`].
    pub body: Option<Vec<u8>>,
    /// The error that its trailers carry.
    pub error: Option<Vec<u8>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// The client wants leave to send its body.
    Continue,
    Request(Request),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Head,
    /// This many bytes of a body or of a chunk are still to come.
    Data {
        left: usize,
        chunked: bool,
    },
    ChunkSize,
    ChunkEnd,
    Trailers,
    Done,
}

#[derive(Default)]
pub struct Parser {
    /// What has arrived and is not yet parsed.
    pub input: Vec<u8>,
    stage: Stage,
    request: Request,
    wants_continue: bool,
}

impl Parser {
    /// The next event, or `None` if it needs more input.
    pub fn next(&mut self) -> Result<Option<Event>, Malformed> {
        let mut input = core::mem::take(&mut self.input);
        let mut parsed = 0;
        let event = loop {
            if core::mem::take(&mut self.wants_continue) {
                break Some(Event::Continue);
            }
            if let Stage::Done = self.stage {
                self.stage = Stage::Head;
                break Some(Event::Request(core::mem::take(&mut self.request)));
            }
            match self.step(&input[parsed..])? {
                Some(len) => parsed += len,
                None if input.len() - parsed > MAX_LINES => return Err(Malformed),
                None => break None,
            }
        };
        input.drain(..parsed);
        self.input = input;
        Ok(event)
    }

    /// The request whose body is arriving. What is taken from that makes room for more.
    pub fn partial(&mut self) -> Option<&mut Request> {
        (!matches!(self.stage, Stage::Head)).then_some(&mut self.request)
    }

    /// Parses one part of a request, and says how long it was.
    fn step(&mut self, input: &[u8]) -> Result<Option<usize>, Malformed> {
        let (len, stage) = match self.stage {
            Stage::Data { left: 0, chunked } => {
                (0, if chunked { Stage::ChunkEnd } else { Stage::Done })
            }
            _ if input.is_empty() => return Ok(None),
            Stage::Head => return self.head(input),
            Stage::Data { left, chunked } => {
                let len = left.min(input.len());
                self.request.body.take_if(|body| len > MAX_PAYLOAD - body.len());
                self.request.body.iter_mut().for_each(|body| body.extend_from_slice(&input[..len]));
                (len, Stage::Data { left: left - len, chunked })
            }
            Stage::ChunkSize => match httparse::parse_chunk_size(input).or(Err(Malformed))? {
                Complete((len, 0)) => (len, Stage::Trailers),
                Complete((len, size)) => (len, self.expect(size as usize, true)),
                Partial => return Ok(None),
            },
            Stage::ChunkEnd => match input {
                [b'\r', b'\n', ..] => (2, Stage::ChunkSize),
                [b'\r'] => return Ok(None),
                _ => return Err(Malformed),
            },
            Stage::Trailers => {
                let mut trailers = [httparse::EMPTY_HEADER; MAX_HEADERS];
                match httparse::parse_headers(input, &mut trailers).or(Err(Malformed))? {
                    Complete((len, trailers)) => {
                        self.request.error = error_in(trailers);
                        (len, Stage::Done)
                    }
                    Partial => return Ok(None),
                }
            }
            Stage::Done => return Ok(None),
        };
        self.stage = stage;
        Ok(Some(len))
    }

    fn head(&mut self, input: &[u8]) -> Result<Option<usize>, Malformed> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let Complete(len) = head.parse(input).or(Err(Malformed))? else { return Ok(None) };
        let header = |name| find(head.headers, name);
        let says = |name, value: &str| {
            header(name).is_some_and(|found| found.eq_ignore_ascii_case(value.as_bytes()))
        };
        const MODE: &str = "lambda-runtime-function-response-mode";
        if header(MODE).is_some() && !says(MODE, "streaming") {
            return Err(Malformed);
        }
        let content_type = header("content-type").filter(|it| it.len() <= MAX_CONTENT_TYPE);
        self.wants_continue = says("expect", "100-continue");
        self.request = Request {
            is_post: head.method != Some("GET"),
            path: head.path.unwrap_or_default().into(),
            close: head.version == Some(0) || says("connection", "close"),
            content_type: String::from_utf8_lossy(content_type.unwrap_or_default()).into(),
            body: Some(Vec::new()),
            error: None,
        };
        self.stage = if says("transfer-encoding", "chunked") {
            Stage::ChunkSize
        } else {
            let size = str::from_utf8(header("content-length").unwrap_or(b"0")).ok();
            self.expect(size.and_then(|size| size.parse().ok()).ok_or(Malformed)?, false)
        };
        Ok(Some(len))
    }

    /// Makes room for `size` more bytes of body, unless they can only be streamed.
    fn expect(&mut self, size: usize, chunked: bool) -> Stage {
        let body = self.request.body.iter_mut().filter(|body| size <= MAX_PAYLOAD - body.len());
        body.for_each(|body| body.reserve(size));
        Stage::Data { left: size, chunked }
    }
}

fn find<'a>(headers: &[Header<'a>], name: &str) -> Option<&'a [u8]> {
    let found = headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    found.map(|header| header.value.trim_ascii())
}

/// Go's client sends both trailers, empty, when all is well.
fn error_in(trailers: &[Header]) -> Option<Vec<u8>> {
    find(trailers, "lambda-runtime-function-error-type").filter(|kind| !kind.is_empty())?;
    let body = find(trailers, "lambda-runtime-function-error-body").unwrap_or_default();
    Some(BASE64_STANDARD.decode(body).unwrap_or_else(|_| body.into()))
}
