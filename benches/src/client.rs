//! An authenticated client of the front end, on one kept connection.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use quickmatch_image::Runtime;
use serde_json::{Value, json};

use crate::http;
use crate::systems::System;
use crate::workload::{Function, Greeting};

const FUNCTIONS: &str = "/2015-03-31/functions";

/// Longer than any call should take, the building of a runtime image included.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Client {
    stream: TcpStream,
    headers: String,
}

impl Client {
    pub fn connect(address: SocketAddr, token: &str) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { stream, headers: format!("Host: {address}\r\nAuthorization: Bearer {token}") })
    }

    /// Deploys `function` with default settings, except that it may be tagged `fresh`.
    pub fn create(&self, name: &str, runtime: Runtime, code: Function, fresh: bool) -> Result<()> {
        let body = json!({
            "FunctionName": name,
            "Runtime": runtime,
            "Handler": Function::HANDLER,
            "Role": "arn:aws:iam::000000000000:role/bench",
            "Code": { "ZipFile": BASE64_STANDARD.encode(code.zip()?) },
            "Tags": if fresh { json!({ "quickmatch:isolation": "fresh" }) } else { json!({}) },
        });
        let request = self.request("POST", FUNCTIONS, body.to_string().as_bytes());
        http::exchange(&self.stream, &request).with_context(|| format!("cannot deploy {name}"))?;
        Ok(())
    }

    /// Invokes `name`, which waits for its template, and returns the reply.
    pub fn call(&self, name: &str, event: &[u8]) -> Result<Vec<u8>> {
        Ok(http::exchange(&self.stream, &self.invocation(name, event))?.body)
    }

    /// Times an invocation, and checks its reply. Also returns the kind of start that it had.
    pub fn invoke(&self, system: System, greeting: &Greeting) -> Result<(Duration, String)> {
        let request = self.invocation(system.name(), &greeting.event);
        let sent = Instant::now();
        let response = http::exchange(&self.stream, &request)?;
        let elapsed = sent.elapsed();
        greeting.check(&response.body)?;
        let start = response.header("X-Quickmatch-Start").context("the reply names no start")?;
        Ok((elapsed, start.to_owned()))
    }

    /// Ends every instance, so that the next start is cold.
    pub fn end_instances(&self, system: System) -> Result<()> {
        self.instances("DELETE", system).map(drop)
    }

    /// The process id of the first instance's VMM.
    pub fn first_instance(&self, system: System) -> Result<u64> {
        let list: Value = serde_json::from_slice(&self.instances("GET", system)?)?;
        list["instances"][0]["pid"].as_u64().context("there is no instance")
    }

    fn instances(&self, method: &str, system: System) -> Result<Vec<u8>> {
        let path = format!("/v1/functions/{}/instances", system.name());
        Ok(http::exchange(&self.stream, &self.request(method, &path, b""))?.body)
    }

    fn invocation(&self, name: &str, event: &[u8]) -> Vec<u8> {
        self.request("POST", &format!("{FUNCTIONS}/{name}/invocations"), event)
    }

    fn request(&self, method: &str, path: &str, body: &[u8]) -> Vec<u8> {
        http::encode(&format!("{method} {path} HTTP/1.1\r\n{}", self.headers), body)
    }
}
