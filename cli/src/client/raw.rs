//! The requests that ureq cannot make: one that changes protocol, and one that copies no file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use rustix::event::{PollFd, PollFlags};
use serde_json::Value;
use ureq::http::{Method, Uri};

use super::{Client, MAX_REPLY, Refusal};
use crate::terminal;

/// More than the status line and headers of any reply.
const MAX_HEAD: u64 = 16 * 1024;

/// How much of a file is sent between two looks for a refusal.
const CHUNK: u64 = 8 << 20;

/// A connection that carries plain HTTP: to the server, or to the thread that encrypts it.
type Socket = File;

impl Client {
    /// Turns a new connection into one that speaks `protocol`.
    pub fn upgrade(&self, uri: &Uri, protocol: &str) -> Result<BufReader<Socket>> {
        let stream =
            self.begin(Method::GET, uri, &format!("connection: upgrade\r\nupgrade: {protocol}"))?;
        let mut stream = BufReader::new(stream);
        self.finish(&mut stream, 101).and(Ok(stream))
    }

    /// Creates something from `files`, each with its length if it is a regular one.
    pub fn put_files(
        &self,
        route: &str,
        name: &str,
        files: &[(File, Option<u64>)],
    ) -> Result<Value> {
        let uri = self.request(Method::PUT, route, name).body(())?.into_parts().0.uri;
        let stream =
            self.begin(Method::PUT, &uri, "transfer-encoding: chunked\r\nconnection: close")?;
        let progress = terminal::progress(files.iter().filter_map(|file| file.1).sum());
        let sent = files.iter().try_for_each(|(file, len)| send(file, *len, &stream, &progress));
        match sent.and_then(|()| (&stream).write_all(b"0\r\n\r\n")) {
            // The server will say why.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
                ) => {}
            sent => sent.context("cannot send a file")?,
        }
        Ok(serde_json::from_slice(&self.finish(&mut BufReader::new(stream), 201)?)?)
    }

    fn begin(&self, method: Method, uri: &Uri, headers: &str) -> Result<Socket> {
        let host = uri.authority().with_context(|| format!("{} names no host", self.endpoint))?;
        let connect = || {
            let Some(tls) = &self.tls else {
                let stream = dial(&format!("{}:{}", host.host(), host.port_u16().unwrap_or(80)))?;
                return stream.set_nodelay(true).map(|()| OwnedFd::from(stream));
            };
            tls.open(uri).map(OwnedFd::from)
        };
        let mut stream =
            Socket::from(connect().with_context(|| format!("no reply from {}", self.endpoint))?);
        let (path, token) = (uri.path_and_query().map_or("/", |it| it.as_str()), &self.token);
        let node =
            self.node.as_ref().map(|it| format!("{}: {it}\r\n", super::NODE)).unwrap_or_default();
        let head = format!(
            "{method} {path} HTTP/1.1\r\nhost: {host}\r\n{node}authorization: Bearer {token}\r\n{headers}\r\n\r\n"
        );
        Ok(stream.write_all(head.as_bytes()).and(Ok(stream))?)
    }

    fn finish(&self, stream: &mut impl BufRead, expected: u16) -> Result<Vec<u8>> {
        let (status, body) =
            read_reply(stream).with_context(|| format!("no reply from {}", self.endpoint))?;
        if status != expected {
            bail!(Refusal::new(status, &body));
        }
        Ok(body)
    }
}

/// A status and a body.
pub fn read_reply(stream: &mut impl BufRead) -> Option<(u16, Vec<u8>)> {
    let lines = stream.take(MAX_HEAD).lines().map_while(Result::ok);
    let head =
        Vec::from_iter(lines.take_while(|line| !line.is_empty()).map(|it| it.to_ascii_lowercase()));
    let status = head.first()?.split(' ').nth(1)?.parse().ok()?;
    let len = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = Vec::new();
    stream.take(len.unwrap_or(0).min(MAX_REPLY)).read_to_end(&mut body).ok()?;
    Some((status, body))
}

/// Sends a file as chunks. Once the server has answered, that is a broken pipe.
fn send(
    file: &File,
    mut left: Option<u64>,
    mut stream: &Socket,
    progress: &ProgressBar,
) -> io::Result<()> {
    loop {
        let mut copy = Vec::new();
        let len = match &mut left {
            Some(left) => std::mem::replace(left, left.saturating_sub(CHUNK)).min(CHUNK),
            None => file.take(CHUNK).read_to_end(&mut copy)? as u64,
        };
        if len == 0 {
            return Ok(());
        }
        let at_once = Duration::ZERO.try_into().ok();
        if rustix::event::poll(&mut [PollFd::new(stream, PollFlags::IN)], at_once.as_ref())? > 0 {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        stream.write_all(format!("{len:x}\r\n").as_bytes())?;
        stream.write_all(&copy)?;
        let mut rest = len as usize - copy.len();
        while rest > 0 {
            match rustix::io::retry_on_intr(|| rustix::fs::sendfile(stream, file, None, rest))? {
                0 => return Err(io::Error::other("it became shorter")),
                sent => rest -= sent,
            }
        }
        stream.write_all(b"\r\n")?;
        progress.inc(len);
    }
}

/// Tries each address of `host` in turn.
fn dial(host: &str) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in host.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, super::CONNECT_LIMIT));
    }
    outcome
}
