//! `quickmatch byway`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use ureq::http::Method;

use crate::client::Client;
use crate::data_dir::DataDir;
use crate::request::{given, variable};
use crate::table::{self, items};
use crate::{terminal, text};

const ALL: &str = "/v1/byways";
const ONE: &str = "/v1/byways/{name}";

/// Twice what the server takes, so that it is the server that says so.
const MAX_FILE: u64 = 256 << 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Put a network function, or a chain of them, on some ports
    Add(Box<Definition>),
    /// Put others in its place, while traffic flows
    Replace(Box<Definition>),
    /// List the byways' functions, with their counts
    #[command(visible_alias = "ls")]
    List,
    /// Describe a byway, with each function's log
    Get { name: String },
    /// Print what a function has written, such as a monitor's pcap
    Output {
        name: String,
        /// Its place in the chain, from 0
        #[arg(default_value_t = 0)]
        position: usize,
    },
    /// Remove byways; their ports stay published
    #[command(visible_alias = "rm")]
    Remove {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct Definition {
    name: String,
    /// The whole byway, as JSON; a chain needs this
    #[arg(long, value_name = "FILE", conflicts_with = "Flags")]
    file: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args)]
struct Flags {
    /// A port on the packet path; repeat it for more
    #[arg(long, value_name = "ADDRESS:NODE_PORT", required_unless_present = "file")]
    port: Vec<SocketAddr>,
    /// Pass the packets that the function cannot judge, and do not drop them
    #[arg(long)]
    fail_open: bool,
    /// The function is the name of an upload
    #[arg(long, requires = "rights")]
    upload: bool,
    /// Any of rx-net, rx-vm, tx-net, tx-vm, xform-net, xform-vm, filter-net, filter-vm and vm-status
    /// [default: a built-in function's usual ones]
    #[arg(long, value_name = "RIGHT,...", value_delimiter = ',')]
    rights: Option<Vec<String>>,
    /// The only networks that tx-net reaches
    #[arg(long, value_name = "ADDRESS/BITS,...", value_delimiter = ',')]
    tx_net_to: Vec<String>,
    /// An environment variable; repeat it for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, Value)>,
    /// Its share of one core [default: 25]
    #[arg(long, value_name = "PERCENT")]
    cpu: Option<u32>,
    /// Its memory [default: 64]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// How many packets of its own it may send [default: 1000]
    #[arg(long, value_name = "N")]
    packets_per_second: Option<u32>,
    /// firewall, scanner, cipher, monitor or pass, and then its arguments
    #[arg(value_name = "FUNCTION", required_unless_present = "file", last = true)]
    function: Vec<String>,
}

pub fn run(command: Command, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let client = Client::find(data_dir)?;
    let one: terminal::Layout = |it| rows(std::slice::from_ref(it));
    let (reply, layout): (_, terminal::Layout) = match command {
        Command::Add(it) => (client.call(Method::POST, ALL, "", Some(it.request()?))?, one),
        Command::Replace(it) => {
            (client.call(Method::PUT, ONE, &it.name, Some(it.request()?))?, one)
        }
        Command::List => {
            (client.call(Method::GET, ALL, "", None)?, |it| rows(items(&it["byways"])))
        }
        Command::Get { name } => {
            (client.call(Method::GET, ONE, &name, None)?, |it| format!("{it:#}\n"))
        }
        Command::Remove { names } => (client.delete_all(ONE, names)?, terminal::silence),
        Command::Output { name, position } => {
            let route = format!("{ONE}/functions/{position}/output");
            let output = client.send(client.request(Method::GET, &route, &name), ())??.body;
            match io::stdout() {
                _ if json => {
                    terminal::print_json(&json!({"output": String::from_utf8_lossy(&output)}))?
                }
                mut out if out.is_terminal() => {
                    out.write_all(terminal::escape(&output).as_bytes())?
                }
                mut out => out.write_all(&output)?,
            }
            return Ok(ExitCode::SUCCESS);
        }
    };
    terminal::print_reply(&reply, json, layout)?;
    Ok(ExitCode::SUCCESS)
}

impl Definition {
    fn request(&self) -> Result<Value> {
        let mut byway = match &self.file {
            Some(path) => read(File::open(path)).with_context(|| path.display().to_string())?,
            None => self.flags.request(),
        };
        byway["name"] = self.name.clone().into();
        Ok(byway)
    }
}

impl Flags {
    fn request(&self) -> Value {
        let function = given(json!({
            if self.upload { "upload" } else { "builtin" }: self.function.first(),
            "arguments": self.function.get(1..),
            "env": Map::from_iter(self.env.clone()),
            "rights": self.rights,
            "tx_net_to": self.tx_net_to,
            "cpu_percent": self.cpu,
            "memory_mib": self.memory,
            "packets_per_second": self.packets_per_second,
        }));
        let on_failure = if self.fail_open { "open" } else { "closed" };
        json!({"ports": self.port, "on_failure": on_failure, "functions": [function]})
    }
}

/// It may be what `get` printed.
fn read(file: io::Result<File>) -> Result<Value> {
    let mut bytes = Vec::new();
    file?.take(MAX_FILE).read_to_end(&mut bytes)?;
    let mut byway: Value = serde_json::from_slice(&text::without_mark(bytes)?)?;
    ensure!(byway.is_object(), "expected a JSON object");
    byway.as_object_mut().and_then(|it| it.remove("status"));
    Ok(byway)
}

/// A line for each function.
fn rows(byways: &[Value]) -> String {
    let mut rows = Vec::new();
    for byway in byways {
        let ports = table::joined(&byway["ports"], ",");
        for (position, function) in items(&byway["functions"]).iter().enumerate() {
            let mut row = byway["status"][position].clone();
            (row["name"], row["ports"]) = (byway["name"].clone(), ports.clone().into());
            row["function"] = function.get("builtin").unwrap_or(&function["upload"]).clone();
            rows.push(row);
        }
    }
    let columns = [
        "name", "ports", "function", "state", "restarts", "offered", "dropped", "changed", "sent",
        "refused", "missed",
    ];
    table::rows(&rows.into(), &columns)
}
