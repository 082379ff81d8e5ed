//! Just enough HTTP/1.1, on one connection and with no threads, to add nothing to a measurement.

use std::io::{self, ErrorKind, Read, Write};

use httparse::{EMPTY_HEADER, Header, Status};

const MAX_HEADERS: usize = 32;

/// A whole message. Bodies are delimited by `Content-Length`.
#[derive(Debug)]
pub struct Message<T> {
    /// A request's path, or a response's status.
    pub line: T,
    headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

pub type Request = Message<String>;
pub type Response = Message<u16>;

impl<T> Message<T> {
    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    /// The message and its size, if all of the body that follows `head` bytes has come.
    fn finish(line: T, headers: &[Header], head: usize, bytes: &[u8]) -> Parsed<Self> {
        let own = |it: &Header| (it.name.into(), String::from_utf8_lossy(it.value).into());
        let mut message = Self { line, headers: headers.iter().map(own).collect(), body: vec![] };
        let len = message.header("content-length").map_or(Ok(0), str::parse);
        let Some(body) = bytes[head..].get(..len.map_err(io::Error::other)?) else {
            return Ok(None);
        };
        message.body = body.to_vec();
        Ok(Some((message, head + body.len())))
    }
}

type Parsed<T> = io::Result<Option<(T, usize)>>;

/// The request that starts `bytes`, and its size.
pub fn parse_request(bytes: &[u8]) -> Parsed<Request> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let Status::Complete(head) = request.parse(bytes).map_err(io::Error::other)? else {
        return Ok(None);
    };
    Message::finish(request.path.unwrap_or_default().into(), request.headers, head, bytes)
}

pub fn parse_response(bytes: &[u8]) -> Parsed<Response> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let Status::Complete(head) = response.parse(bytes).map_err(io::Error::other)? else {
        return Ok(None);
    };
    Message::finish(response.code.unwrap_or_default(), response.headers, head, bytes)
}

/// A message with a JSON body. `head` is its first line, and any other headers.
pub fn encode(head: &str, body: &[u8]) -> Vec<u8> {
    let len = body.len();
    let head = format!("{head}\r\nContent-Type: application/json\r\nContent-Length: {len}\r\n\r\n");
    [head.as_bytes(), body].concat()
}

/// Sends a request, and reads to the last byte of its response. Only a 2xx is a success.
pub fn exchange(mut stream: impl Read + Write, request: &[u8]) -> io::Result<Response> {
    stream.write_all(request)?;
    let (mut inbox, mut chunk) = (Vec::new(), [0; 4096]);
    let response = loop {
        let count = read(&mut stream, &mut chunk)?;
        inbox.extend_from_slice(&chunk[..count]);
        if let Some((response, _)) = parse_response(&inbox)? {
            break response;
        }
    };
    match response.line {
        200..300 => Ok(response),
        status => {
            let body = String::from_utf8_lossy(&response.body);
            Err(io::Error::other(format!("status {status}: {}", body.escape_debug())))
        }
    }
}

/// Reads at least a byte. A socket with a timeout is interrupted whenever a child process ends.
pub fn read(mut stream: impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match stream.read(buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_parses_only_once_its_last_byte_has_come() {
        let bytes = encode("POST /a HTTP/1.1\r\nX-Name: value", b"{}");
        assert!((0..bytes.len()).all(|cut| parse_request(&bytes[..cut]).unwrap().is_none()));
        let (request, size) = parse_request(&bytes.repeat(2)).unwrap().unwrap();
        assert_eq!((request.line.as_str(), request.header("x-name")), ("/a", Some("value")));
        assert_eq!((request.body.as_slice(), size), (&b"{}"[..], bytes.len()));
    }
}
