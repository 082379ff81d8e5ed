//! `quickmatch publish`.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::Method;

use crate::client::Client;
use crate::data_dir::DataDir;
use crate::{table, terminal};

#[derive(clap::Args)]
pub struct Options {
    /// A function's name, with any qualifier
    name: String,
    /// Those given replace all. With none, they are only shown
    #[arg(value_name = "[NODE_PORT:]PORT", value_parser = port)]
    ports: Vec<Value>,
    /// Publish none
    #[arg(long, conflicts_with = "ports")]
    none: bool,
    /// The name is the id of a VM
    #[arg(long)]
    vm: bool,
}

fn port(text: &str) -> Result<Value, &'static str> {
    let (node_port, port) = text.split_once(':').unwrap_or(("0", text));
    let numbers = node_port.parse::<u16>().ok().zip(port.parse::<u16>().ok());
    let port = numbers.map(|(node_port, port)| json!({"node_port": node_port, "port": port}));
    port.ok_or("expected a port such as 8080, or two such as 30080:8080")
}

pub fn run(
    Options { name, mut ports, none, vm }: Options,
    data_dir: &DataDir,
    json: bool,
) -> Result<ExitCode> {
    let route = if vm { "/v1/vms/{name}/ports" } else { "/v1/functions/{name}/ports" };
    let (name, qualifier) = match name.split_once(':') {
        Some((name, qualifier)) if !qualifier.contains(':') => (name, Some(qualifier)),
        _ => (name.as_str(), None),
    };
    ports.iter_mut().for_each(|port| port["qualifier"] = qualifier.into());
    let request = (none || !ports.is_empty()).then(|| json!({ "ports": ports }));
    let method = if request.is_some() { Method::PUT } else { Method::GET };
    let reply = Client::find(data_dir)?.call(method, route, name, request)?;
    terminal::print_reply(&reply, json, |it| {
        table::rows(&it["ports"], &["node_port", "port", "qualifier"])
    })?;
    Ok(ExitCode::SUCCESS)
}
