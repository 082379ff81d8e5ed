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
    Ended, Instance, Invocation, Log, Outcome, Reply, Spec, Template, async_trait,
};
use quickmatch_image::{FunctionSpec, RuntimeImage};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};

use crate::http;
use crate::workload::{Function, HELLO};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);

pub struct NativeTemplate {
    python: Arc<RuntimeImage>,
    spec: Spec,
    task_root: TempDir,
}

struct Process {
    child: Child,
    /// The runtime client keeps one connection.
    stream: TcpStream,
    inbox: Vec<u8>,
}

pub fn prepare(python: Arc<RuntimeImage>, spec: &Spec) -> io::Result<NativeTemplate> {
    let task_root = tempfile::tempdir()?;
    std::fs::write(task_root.path().join(Function::FILE), HELLO.0)?;
    Ok(NativeTemplate { python, spec: spec.clone(), task_root })
}

#[async_trait]
impl Template for NativeTemplate {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let function = FunctionSpec {
            name: &self.spec.name,
            version: &self.spec.version,
            handler: Function::HANDLER,
            region: "us-east-1",
            memory_mib: self.spec.memory_mib,
            variables: &BTreeMap::new(),
        };
        let address = listener.local_addr()?.to_string();
        let child = Command::from(self.python.native(&function, self.task_root.path(), &address))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let (stream, _) = tokio::time::timeout(CONNECT_LIMIT, listener.accept()).await??;
        stream.set_nodelay(true)?;
        let mut process = Process { child, stream, inbox: Vec::new() };
        process.expect("/invocation/next").await?;
        Ok(Box::new(process))
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

impl Process {
    /// Reads a request, whose path must have this ending, and returns its body.
    async fn expect(&mut self, ending: &str) -> io::Result<Vec<u8>> {
        loop {
            if let Some((request, size)) = http::parse_request(&self.inbox)? {
                self.inbox.drain(..size);
                if !request.line.ends_with(ending) {
                    return Err(io::Error::other(format!("the runtime called {}", request.line)));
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

    /// The process is asleep in a read, and `hello` has no other thread.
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
