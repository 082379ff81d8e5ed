//! The same interpreter, wrapper, client and handler as a host process, with no isolation.
//!
//! The task that holds the request speaks the Runtime API itself, so the baseline pays for no
//! hand-over between tasks.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use quickmatch_api_server::backend::{
    Ended, Instance, Invocation, Log, Outcome, Reply, Template, async_trait,
};
use quickmatch_image::FunctionSpec;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::http;
use crate::workload::Workload;

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Native(pub Arc<Workload>);

struct Process {
    child: Child,
    /// The runtime client keeps one connection.
    stream: TcpStream,
    inbox: Vec<u8>,
}

/// What one process answers to each of `events`.
pub fn answers(workload: &Workload, events: &[Vec<u8>]) -> io::Result<Vec<Vec<u8>>> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut process, mut replies) = (Process::start(workload).await?, Vec::new());
        for event in events {
            replies.push(timeout(PATIENCE, process.run(&super::invocation(event))).await??);
            timeout(PATIENCE, process.expect("/invocation/next")).await??;
        }
        process.child.kill().await.and(Ok(replies))
    })
}

#[async_trait]
impl Template for Native {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        Ok(Box::new(Process::start(&self.0).await?))
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

impl Process {
    async fn start(workload: &Workload) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let function = FunctionSpec {
            name: "bench",
            version: "$LATEST",
            handler: &workload.handler,
            region: "us-east-1",
            memory_mib: workload.memory_mib,
            variables: &BTreeMap::new(),
        };
        let address = listener.local_addr()?.to_string();
        let mut child = Command::from(workload.image.native(&function, &workload.folder, &address))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let (stream, _) = tokio::select! {
            biased;
            accepted = timeout(PATIENCE, listener.accept()) => accepted??,
            status = child.wait() => return Err(io::Error::other(format!("it ended: {}", status?))),
        };
        stream.set_nodelay(true)?;
        let mut process = Self { child, stream, inbox: Vec::new() };
        timeout(PATIENCE, process.expect("/invocation/next")).await?.and(Ok(process))
    }

    /// Reads a request, whose path must have this ending, and returns its body.
    async fn expect(&mut self, ending: &str) -> io::Result<Vec<u8>> {
        loop {
            if let Some((request, size)) = http::parse_request(&self.inbox)? {
                self.inbox.drain(..size);
                if !request.line.ends_with(ending) {
                    let body = String::from_utf8_lossy(&request.body);
                    let (path, body) = (&request.line, body.escape_debug());
                    return Err(io::Error::other(format!("the runtime posted to {path}: {body}")));
                }
                return Ok(request.body);
            }
            self.inbox.reserve(4096);
            if self.stream.read_buf(&mut self.inbox).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }

    async fn run(&mut self, invocation: &Invocation<'_>) -> io::Result<Vec<u8>> {
        let Invocation { request_id, deadline_ms, function_arn, trace_id, .. } = invocation;
        let mut head = format!(
            "HTTP/1.1 200 OK\r\n\
             Lambda-Runtime-Aws-Request-Id: {request_id}\r\n\
             Lambda-Runtime-Deadline-Ms: {deadline_ms}\r\n\
             Lambda-Runtime-Invoked-Function-Arn: {function_arn}"
        );
        if !trace_id.is_empty() {
            head += &format!("\r\nLambda-Runtime-Trace-Id: {trace_id}");
        }
        self.stream.write_all(&http::encode(&head, invocation.payload)).await?;
        let result = self.expect("/response").await?;
        let accepted = http::encode("HTTP/1.1 202 Accepted", br#"{"status":"OK"}"#);
        self.stream.write_all(&accepted).await?;
        Ok(result)
    }
}

#[async_trait]
impl Instance for Process {
    async fn invoke(&mut self, invocation: &Invocation<'_>, _: &mut Log) -> Result<Reply, Ended> {
        let body = self.run(invocation).await.map_err(Ended::Lost)?.into();
        Ok(Reply { outcome: Outcome::Result, body, peak_mib: 0 })
    }

    async fn ready(&mut self, _: &mut Log) -> Result<(), Ended> {
        self.expect("/invocation/next").await.map(drop).map_err(Ended::Lost)
    }

    fn rewind(&mut self) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    /// The process is asleep in a read.
    fn freeze(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// A process that has ended shows in the next invocation, so the baseline saves a system call.
    fn is_alive(&mut self) -> bool {
        true
    }

    fn pid(&self) -> u32 {
        self.child.id().unwrap_or_default()
    }
}
