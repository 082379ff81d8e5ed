//! memcached and nginx: how each is deployed, what it is asked, and what it must answer.

use std::io::Write;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use httparse::{EMPTY_HEADER, Status};
use serde_json::{Value, json};

use super::links::{KERNEL_ADDRESS, PACKET_ADDRESS};
use crate::client::Client;
use crate::host::find;
use crate::pair::Pair;

const PORT: u16 = 8080;
const GETS_FOR_A_SET: u64 = 10;

const PAGE: [u8; 1024] = {
    let (mut page, mut index) = ([0; 1024], 0);
    while index < page.len() {
        page[index] = b'!' + (index % 89) as u8;
        index += 1;
    }
    page
};

#[derive(Clone, Copy, PartialEq)]
pub enum Server {
    Memcached,
    Nginx,
}

impl Server {
    pub const ALL: [Self; 2] = [Self::Memcached, Self::Nginx];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memcached => "memcached",
            Self::Nginx => "nginx",
        }
    }

    pub fn kernel_port(self) -> SocketAddr {
        (KERNEL_ADDRESS, 30_000 + self as u16).into()
    }

    pub fn packet_port(self) -> SocketAddr {
        (PACKET_ADDRESS, 31_000 + self as u16).into()
    }

    /// Both ports lead to one function, so every system has the very same server.
    pub fn deploy(self, node: &Pair) -> Result<()> {
        let (name, program) = (self.name(), find(self.name())?);
        match self {
            Self::Memcached => {
                let arguments = ["--threads=1", "--listen=0.0.0.0", &format!("--port={PORT}")];
                node.deploy(name, &program, Some((PORT, &arguments)))?;
            }
            Self::Nginx => {
                let arguments = ["-e", "stderr", "-p", "/tmp", "-c", "/var/task/nginx.conf"];
                let settings = nginx_settings();
                let files = [("nginx.conf", settings.as_bytes()), ("page", &PAGE)];
                node.deploy_with(name, &program, Some((PORT, &arguments)), &files)?;
            }
        }
        let ports = json!({"ports": [
            {"port": PORT, "node_port": self.kernel_port().port()},
            {"port": PORT, "node_port": self.packet_port().port(), "address": PACKET_ADDRESS},
        ]});
        node.client.ask(&format!("PUT /v1/functions/{name}/ports"), ports).map(drop)
    }

    pub fn ensure_one_instance(self, client: &Client) -> Result<()> {
        let route = format!("GET /v1/functions/{}/instances", self.name());
        let count = client.ask(&route, Value::Null)?["instances"].as_array().map_or(0, Vec::len);
        ensure!(count == 1, "the server has {count} instances, and should have one");
        Ok(())
    }
}

/// One process, which logs nothing and keeps its connections.
fn nginx_settings() -> String {
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path .;"))
        .concat();
    format!(
        "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 1000; }}
         http {{ access_log off; keepalive_requests 1000000000; keepalive_timeout 1h; {folders}
           open_file_cache max=16; server {{ listen {PORT}; root /var/task; }} }}"
    )
}

/// What one connection says, and expects to hear.
pub enum Dialogue {
    Memcached(Item),
    Nginx,
}

/// A key that one connection has to itself. Each `set` changes its value, so a stale reply is wrong.
#[derive(Default)]
pub struct Item {
    connection: usize,
    asked: u64,
    get: Vec<u8>,
    set: Vec<u8>,
    /// The reply to a `get`.
    found: Vec<u8>,
    is_setting: bool,
}

impl Dialogue {
    pub fn new(server: Server, connection: usize) -> Self {
        match server {
            Server::Memcached => {
                let get = format!("get key-{connection}\r\n").into();
                Self::Memcached(Item { connection, get, ..Item::default() })
            }
            Server::Nginx => Self::Nginx,
        }
    }

    pub fn next_request(&mut self) -> Result<&[u8]> {
        let Self::Memcached(item) = self else {
            return Ok(b"GET /page HTTP/1.1\r\nHost: bench\r\n\r\n");
        };
        item.is_setting = item.asked.is_multiple_of(GETS_FOR_A_SET + 1);
        item.asked += 1;
        if !item.is_setting {
            return Ok(&item.get);
        }
        let (key, value) = (item.connection, fastrand::u128(..));
        item.set.clear();
        item.found.clear();
        write!(item.set, "set key-{key} 0 0 32\r\n{value:032x}\r\n")?;
        write!(item.found, "VALUE key-{key} 0 32\r\n{value:032x}\r\nEND\r\n")?;
        Ok(&item.set)
    }

    /// Whether `received` is all of the reply to the last request. It fails if that is wrong.
    pub fn is_answered(&self, received: &[u8]) -> Result<bool> {
        let (content, expected): (_, &[u8]) = match self {
            Self::Memcached(item) if item.is_setting => (received, b"STORED\r\n"),
            Self::Memcached(item) => (received, &item.found),
            Self::Nginx => {
                let mut headers = [EMPTY_HEADER; 16];
                let mut response = httparse::Response::new(&mut headers);
                let Status::Complete(head) = response.parse(received)? else { return Ok(false) };
                ensure!(response.code == Some(200), "a reply failed: {}", received.escape_ascii());
                (&received[head..], &PAGE)
            }
        };
        ensure!(expected.starts_with(content), "a reply is wrong: {}", received.escape_ascii());
        Ok(content.len() == expected.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_counts_only_when_it_is_whole_and_right() {
        let dialogue = Dialogue::new(Server::Nginx, 0);
        let reply = |status| [format!("HTTP/1.1 {status}\r\n\r\n").as_bytes(), &PAGE].concat();
        let mut right = reply("200 OK");
        assert!((0..right.len()).all(|cut| !dialogue.is_answered(&right[..cut]).unwrap()));
        assert!(dialogue.is_answered(&right).unwrap());
        assert!(dialogue.is_answered(&reply("404 Not Found")).is_err());
        right[500] ^= 1;
        assert!(dialogue.is_answered(&right).is_err());
    }

    #[test]
    fn ten_gets_follow_each_set_and_must_find_its_value() {
        let (mut dialogue, mut stale) = (Dialogue::new(Server::Memcached, 7), "END\r\n".to_owned());
        for _ in 0..2 {
            let set = String::from_utf8(dialogue.next_request().unwrap().into()).unwrap();
            let value = set.strip_prefix("set key-7 0 0 32\r\n").unwrap();
            assert!(dialogue.is_answered(b"STORED\r\n").unwrap());
            let found = format!("VALUE key-7 0 32\r\n{value}END\r\n");
            for _ in 0..10 {
                assert_eq!(dialogue.next_request().unwrap(), b"get key-7\r\n");
                assert!(dialogue.is_answered(found.as_bytes()).unwrap());
                assert!(dialogue.is_answered(stale.as_bytes()).is_err());
            }
            stale = found;
        }
    }
}
