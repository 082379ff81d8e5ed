//! As much of HTTP/1.1 as Firecracker's API and its metadata service speak.

use std::fmt::Write;

const MAX_HEADERS: usize = 64;
const MAX_HEAD: usize = 8 << 10;

pub struct Request {
    pub method: String,
    pub path: String,
    /// With their names in lower case.
    headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// Whether the connection ends after the answer.
    pub is_last: bool,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0 == name).map(|header| &*header.1)
    }
}

pub enum Parsed {
    Whole(Request),
    /// More must come. The client may be waiting for leave to send the body.
    Partial {
        awaits_leave: bool,
    },
}

/// Takes the first request out of `bytes`, if it is all there. An error is for the client.
pub fn parse(bytes: &mut Vec<u8>, max_body: usize) -> Result<Parsed, String> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let start = match head.parse(&bytes[..bytes.len().min(MAX_HEAD)]) {
        Ok(httparse::Status::Complete(len)) => len,
        Ok(_) if bytes.len() < MAX_HEAD => return Ok(Parsed::Partial { awaits_leave: false }),
        Ok(_) => return Err(format!("The request's head is over {MAX_HEAD} bytes.")),
        Err(error) => return Err(format!("The request is not HTTP/1.1: {error}.")),
    };
    let text = |header: &httparse::Header| {
        (header.name.to_ascii_lowercase(), String::from_utf8_lossy(header.value).into_owned())
    };
    let target = head.path.unwrap_or_default();
    // A client that believes in a proxy names the host too.
    let path =
        target.strip_prefix("http://").map(|rest| rest.find('/').map_or("/", |at| &rest[at..]));
    let mut request = Request {
        method: head.method.unwrap_or_default().into(),
        path: path.unwrap_or(target).into(),
        headers: head.headers.iter().map(text).collect(),
        body: Vec::new(),
        is_last: head.version == Some(0),
    };
    let is =
        |name, value: &str| request.header(name).is_some_and(|it| it.eq_ignore_ascii_case(value));
    let (closes, expects) = (is("connection", "close"), is("expect", "100-continue"));
    if request.header("transfer-encoding").is_some() && !is("transfer-encoding", "identity") {
        return Err("A body must come with a Content-Length, and not in chunks.".into());
    }
    let len = body_len(&request)?;
    if len > max_body {
        return Err(format!(
            "Request payload with size {len} is larger than the limit of {max_body} allowed by server."
        ));
    }
    if bytes.len() - start < len {
        return Ok(Parsed::Partial { awaits_leave: expects });
    }
    request.is_last |= closes;
    request.body = bytes.drain(..start + len).skip(start).collect();
    Ok(Parsed::Whole(request))
}

/// Lengths that differ are refused, since a proxy in front may have believed another.
fn body_len(request: &Request) -> Result<usize, &'static str> {
    let mut lengths = request.headers.iter().filter(|it| it.0 == "content-length").map(|it| &it.1);
    let Some(first) = lengths.next() else { return Ok(0) };
    if lengths.any(|other| other != first) {
        return Err("The request has more than one Content-Length.");
    }
    first
        .parse()
        .ok()
        .filter(|_| !first.starts_with('+'))
        .ok_or("The Content-Length is not a number.")
}

pub struct Response {
    pub status: u16,
    /// Never text from a request.
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Response {
    pub const NO_CONTENT: Self = Self { status: 204, headers: Vec::new(), body: String::new() };

    pub fn json(status: u16, body: &serde_json::Value) -> Self {
        let headers = vec![("Content-Type", "application/json".into())];
        Self { status, headers, body: body.to_string() }
    }

    pub fn text(status: u16, body: impl Into<String>) -> Self {
        Self { status, headers: vec![("Content-Type", "text/plain".into())], body: body.into() }
    }

    pub fn encode(&self, is_last: bool) -> Vec<u8> {
        let connection = if is_last { "close" } else { "keep-alive" };
        let mut text = format!(
            "HTTP/1.1 {} \r\nServer: Firecracker API\r\nConnection: {connection}\r\n",
            self.status
        );
        let length = (self.status != 204).then(|| ("Content-Length", self.body.len().to_string()));
        for (name, value) in self.headers.iter().chain(&length) {
            let _ = write!(text, "{name}: {value}\r\n");
        }
        (text + "\r\n" + &self.body).into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_length_that_could_be_read_in_two_ways_is_refused() {
        let is_taken = |lengths: &[&str]| {
            let headers =
                String::from_iter(lengths.iter().map(|it| format!("Content-Length: {it}\r\n")));
            parse(&mut format!("PUT / HTTP/1.1\r\n{headers}\r\nab").into_bytes(), 9).is_ok()
        };
        assert_eq!([&["2", "2"][..], &["2", "1"], &["+2"]].map(is_taken), [true, false, false]);
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(256))]

        #[test]
        fn requests_come_out_whole_however_their_bytes_arrive(
            bodies in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..40), 1..4),
            step in 1..50_usize,
        ) {
            let head = |len| format!("PUT /x HTTP/1.1\r\ncontent-LENGTH: {len}\r\n\r\n").into_bytes();
            let stream = Vec::from_iter(bodies.iter().flat_map(|it| [head(it.len()), it.clone()].concat()));
            let (mut unread, mut seen) = (Vec::new(), Vec::new());
            for piece in stream.chunks(step) {
                unread.extend(piece);
                while let Parsed::Whole(request) = parse(&mut unread, 40).unwrap() {
                    seen.push(request.body);
                }
            }
            prop_assert_eq!((seen, unread.len()), (bodies, 0));
        }
    }
}
