//! Restoring each kind of template in its own way.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use ureq::http::Method;

use super::TEMPLATE;
use crate::client::{Client, read_reply};
use crate::table::cell;
use crate::terminal::Layout;
use crate::vm;

/// How long Firecracker has to load a snapshot.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// How many clones of a VM [default: 1]
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u32>,
    /// Delete them after this long
    #[arg(long, value_name = "SECONDS")]
    ttl: Option<u32>,
    /// For an import: the API socket of a new Firecracker on the server's host
    #[arg(long, value_name = "SOCKET", conflicts_with_all = ["count", "ttl"])]
    api_sock: Option<PathBuf>,
}

/// Gives a reply, and the way to show it.
pub fn run(
    client: &Client,
    Options { name, count, ttl, api_sock }: Options,
) -> Result<(Value, Layout)> {
    let post = |route, body| client.call(Method::POST, route, &name, Some(body));
    let kind = client.call(Method::GET, TEMPLATE, &name, None)?["kind"].take();
    Ok(match (kind.as_str(), api_sock) {
        (_, Some(socket)) => {
            let paths = post("/v1/templates/{name}/page-server", json!({}))?;
            load(&socket, &paths)
                .with_context(|| format!("the VMM at {} did not load {name}", socket.display()))?;
            (paths, |_| {
                "It is running on Firecracker, with its memory from Quickmatch's page server".into()
            })
        }
        (Some("firecracker"), None) if count.or(ttl).is_none() => {
            (post("/v1/templates/{name}/page-server", json!({}))?, |paths| {
                format!(
                    "Its state file is opaque, so it restores on stock Firecracker, through Quickmatch's page \
                     server.\nGive --api-sock, or send a new Firecracker PUT /snapshot/load with:\n{}",
                    request(paths)
                )
            })
        }
        (Some("function"), None) if count.or(ttl).is_none() => {
            (post("/v1/templates/{name}/function", json!({}))?, |it| {
                format!("Deployed {}", cell(&it["FunctionName"]))
            })
        }
        _ => (
            post(
                "/v1/templates/{name}/clones",
                json!({"count": count.unwrap_or(1), "ttl_seconds": ttl}),
            )?,
            vm::ids,
        ),
    })
}

fn request(paths: &Value) -> Value {
    let backend = json!({"backend_type": "Uffd", "backend_path": paths["backend_path"]});
    json!({"snapshot_path": paths["snapshot_path"], "mem_backend": backend, "resume_vm": true})
}

fn load(socket: &Path, paths: &Value) -> Result<()> {
    let (mut stream, body) = (UnixStream::connect(socket)?, request(paths).to_string());
    stream.set_read_timeout(Some(PATIENCE))?;
    let head = format!(
        "PUT /snapshot/load HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {}",
        body.len()
    );
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    let Some((status, body)) = read_reply(&mut BufReader::new(stream)) else {
        bail!("it did not answer")
    };
    let fault: Value = serde_json::from_slice(&body).unwrap_or_default();
    ensure!(status == 204, "status {status}: {}", cell(&fault["fault_message"]));
    Ok(())
}
