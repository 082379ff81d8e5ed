//! A real server on the puppet backend, and a client of it.

use std::io::{Cursor, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::*;
use quickmatch_api_server::{Config, Server};
use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::http::{HeaderMap, Request};

use crate::puppet::{Puppet, Strings};

pub const FUNCTIONS: &str = "/2015-03-31/functions";

pub struct Rig {
    pub server: Server,
    pub strings: Arc<Strings>,
    pub dir: TempDir,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: Value,
    headers: HeaderMap,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(tempfile::tempdir().unwrap(), |_| {})
    }

    pub fn with(dir: TempDir, adjust: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::new(dir.path());
        config.listen.set_port(0);
        adjust(&mut config);
        let puppet = Puppet::new();
        let strings = puppet.0.clone();
        Self { server: Server::start(config, |_| Ok(Arc::new(puppet))).unwrap(), strings, dir }
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let access = self.server.access();
        let mut request = Request::builder().method(method).uri(access.endpoint.clone() + path);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        if headers.iter().all(|(name, _)| *name != "authorization") {
            request = request.header("authorization", format!("Bearer {}", access.token));
        }
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(Duration::from_secs(120))).build().new_agent();
        let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
        let body = serde_json::from_slice(&body.read_to_vec().unwrap()).unwrap_or_default();
        Answer { status: head.status.as_u16(), body, headers: head.headers }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], "")
    }

    pub fn create(&self, name: &str, changes: Value) -> Answer {
        self.send("POST", FUNCTIONS, &[], &creation(name, changes))
    }

    pub fn invoke(&self, name: &str, event: &str) -> Answer {
        let path = format!("{FUNCTIONS}/{name}/invocations");
        self.send("POST", &path, &[("x-amz-log-type", "Tail")], event)
    }

    /// A connection on which a call has been sent.
    pub fn begin_call(&self, name: &str, event: &str) -> TcpStream {
        let mut client = TcpStream::connect(self.server.address()).unwrap();
        let (token, length) = (&self.server.access().token, event.len());
        let head = format!("authorization: Bearer {token}\r\ncontent-length: {length}\r\n\r\n");
        write!(client, "POST {FUNCTIONS}/{name}/invocations HTTP/1.1\r\n{head}{event}").unwrap();
        client
    }

    pub fn configuration(&self, name: &str) -> Value {
        self.get(&format!("{FUNCTIONS}/{name}/configuration")).body
    }

    pub fn states(&self, name: &str) -> Vec<String> {
        let listed = self.get(&format!("/v1/functions/{name}/instances")).body;
        let instances = listed["instances"].as_array().unwrap();
        instances.iter().map(|it| it["state"].as_str().unwrap().to_owned()).collect()
    }

    pub fn code_files(&self) -> Vec<std::path::PathBuf> {
        let entries = self.dir.path().join("code/000000000000").read_dir().unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }
}

impl Answer {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn start(&self) -> &str {
        self.header("x-quickmatch-start")
    }

    pub fn refusal(&self) -> (u16, &str) {
        (self.status, self.header("x-amzn-errortype"))
    }

    pub fn log(&self) -> String {
        String::from_utf8(BASE64_STANDARD.decode(self.header("x-amz-log-result")).unwrap()).unwrap()
    }
}

/// The body of a good CreateFunction, with `changes` made to it.
pub fn creation(name: &str, changes: Value) -> String {
    let mut body = json!({
        "FunctionName": name,
        "Runtime": "provided.al2023",
        "Handler": "plain",
        "Timeout": 100,
        "Role": "arn:aws:iam::000000000000:role/any",
        "Code": code("bootstrap"),
    });
    body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    body.to_string()
}

/// `Code` with one file in it.
pub fn code(file: &str) -> Value {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(file, zip::write::SimpleFileOptions::DEFAULT).unwrap();
    zip.write_all(b"content").unwrap();
    json!({"ZipFile": BASE64_STANDARD.encode(zip.finish().unwrap().into_inner())})
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let held = (0..6000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        holds()
    });
    assert!(held, "it never came to hold");
}
