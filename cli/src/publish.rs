//! `quickmatch publish`.

use std::net::SocketAddr;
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
    /// Those given replace all. With none, they are only shown. An address is one of the packet path's
    #[arg(value_name = "[[ADDRESS:]NODE_PORT:]PORT", value_parser = port)]
    ports: Vec<Value>,
    /// Publish none
    #[arg(long, conflicts_with = "ports")]
    none: bool,
    /// The name is the id of a VM
    #[arg(long)]
    vm: bool,
}

fn port(text: &str) -> Result<Value, &'static str> {
    let (place, port) = text.rsplit_once(':').unwrap_or(("0", text));
    let place = match place.parse::<SocketAddr>() {
        Ok(place) => Some((Some(place.ip()), place.port())),
        Err(_) => place.parse().ok().map(|node_port| (None, node_port)),
    };
    let port = place.zip(port.parse::<u16>().ok()).map(|((address, node_port), port)| {
        json!({"address": address, "node_port": node_port, "port": port})
    });
    port.ok_or("expected a port such as 8080, 30080:8080 or 10.0.0.5:30080:8080")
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
        table::rows(&it["ports"], &["node_port", "port", "qualifier", "address"])
    })?;
    Ok(ExitCode::SUCCESS)
}
