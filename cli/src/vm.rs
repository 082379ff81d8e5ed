//! `quickmatch vm`.

mod console;
mod create;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use ureq::SendBody;
use ureq::http::Method;

use crate::client::Client;
use crate::data_dir::DataDir;
use crate::table;
use crate::terminal::{self, silence};

const VM: &str = "/v1/vms/{name}";
const TEMPLATE: &str = "/v1/templates/{name}";
const UPLOAD: &str = "/v1/uploads/{name}";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Boot a Linux kernel, or a program on the unikernel, and print the VM's id
    Create(create::Options),
    /// List VMs
    #[command(visible_alias = "ls")]
    List,
    /// Describe a VM
    Get { id: String },
    /// Print what a VM has printed
    Console(console::Options),
    /// Type a line, or else standard input, on a VM's console
    Send { id: String, line: Option<String> },
    /// Join standard input and output to a vsock port of a Linux guest
    Connect { id: String, port: u32 },
    /// Stop a VM's CPUs
    Pause { id: String },
    /// Let a paused VM go on
    Resume { id: String },
    /// Save a VM as a template
    Snapshot { id: String, template: String },
    /// Start clones of a template, and print their ids
    Restore {
        template: String,
        /// How many
        #[arg(long, short = 'n', value_name = "N", default_value_t = 1)]
        count: u32,
        /// Delete them after this long
        #[arg(long, value_name = "SECONDS")]
        ttl: Option<u32>,
    },
    /// End VMs, and delete all that they wrote
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// List templates
    Templates,
    /// Delete templates; their clones go on
    DeleteTemplate {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
    /// Store a kernel, an initrd, a disk or a zip under a name
    Upload { name: String, file: PathBuf },
    /// List uploads
    Uploads,
    /// Delete uploads; what was made from them is not changed
    DeleteUpload {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

pub fn run(command: Command, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let client = &Client::find(data_dir)?;
    let get = |route, name: &str| client.call(Method::GET, route, name, None);
    let post = |route, name: &str, body| client.call(Method::POST, route, name, Some(body));
    let (reply, text): (Value, terminal::Layout) = match command {
        Command::Create(options) => {
            (post("/v1/vms", "", options.request())?, |vm| table::cell(&vm["id"]))
        }
        Command::List => (get("/v1/vms", "")?, |all| {
            table::rows(
                &all["vms"],
                &["id", "kind", "state", "memory_mib", "template", "created_at"],
            )
        }),
        Command::Get { id } => (get(VM, &id)?, table::fields),
        Command::Console(options) => return console::show(client, options, json),
        Command::Send { id, line } => {
            let sent = match line {
                Some(line) => console::send(client, &id, format!("{line}\n").as_bytes())?,
                None => console::send(client, &id, io::stdin())?,
            };
            (json!({"bytes": sent}), silence)
        }
        Command::Connect { id, port } => return console::connect(client, &id, port, json),
        Command::Pause { id } => (post("/v1/vms/{name}/pause", &id, json!({}))?, silence),
        Command::Resume { id } => (post("/v1/vms/{name}/resume", &id, json!({}))?, silence),
        Command::Snapshot { id, template } => {
            (post("/v1/vms/{name}/snapshot", &id, json!({"name": template}))?, silence)
        }
        Command::Restore { template, count, ttl } => {
            let request = json!({"count": count, "ttl_seconds": ttl});
            (post("/v1/templates/{name}/clones", &template, request)?, ids)
        }
        Command::Delete { ids: all } => (client.delete_all(VM, all)?, silence),
        Command::Templates => (get("/v1/templates", "")?, |all| {
            table::rows(&all["templates"], &["name", "kind", "memory_mib", "created_at", "error"])
        }),
        Command::DeleteTemplate { names } => (client.delete_all(TEMPLATE, names)?, silence),
        Command::Upload { name, file } => (upload(client, &name, &file)?, silence),
        Command::Uploads => (get("/v1/uploads", "")?, |all| {
            table::rows(&all["uploads"], &["name", "bytes", "uploaded_at"])
        }),
        Command::DeleteUpload { names } => (client.delete_all(UPLOAD, names)?, silence),
    };
    terminal::print_reply(&reply, json, text)?;
    Ok(ExitCode::SUCCESS)
}

/// A line for each VM in a list.
pub fn ids(list: &Value) -> String {
    let vms = table::items(&list["vms"]).iter();
    Vec::from_iter(vms.map(|vm| table::cell(&vm["id"]))).join("\n")
}

fn upload(client: &Client, name: &str, path: &Path) -> Result<Value> {
    let open = || File::open(path).and_then(|file| Ok((file.metadata()?, file)));
    let (metadata, file) = open().with_context(|| format!("cannot read {}", path.display()))?;
    if metadata.is_dir() {
        bail!("{} is a folder; upload a disk image or a zip of it", path.display());
    }
    // The server can then refuse before it is sent anything.
    let mut request = client.request(Method::PUT, UPLOAD, name).header("expect", "100-continue");
    if metadata.is_file() {
        request = request.header("content-length", metadata.len());
    }
    let mut file = terminal::progress(metadata.len()).wrap_read(file);
    let reply = client.stream(request, SendBody::from_reader(&mut file));
    Ok(serde_json::from_slice(&reply?.body_mut().read_to_vec()?)?)
}
