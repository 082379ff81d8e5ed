//! `quickmatch node`.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::Method;

use crate::client::Client;
use crate::data_dir::DataDir;
use crate::{table, terminal};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List nodes
    Ls,
    /// Give a node no new work, and end its instances as they finish
    Drain { name: String },
    /// Give it work again
    Undrain { name: String },
}

pub fn run(command: Command, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let client = Client::find(data_dir)?;
    let change = |name: &str, drained| {
        client.call(Method::PATCH, "/v1/nodes/{name}", name, Some(json!({"drained": drained})))
    };
    let list = match command {
        Command::Ls => client.call(Method::GET, "/v1/nodes", "", None),
        Command::Drain { name } => change(&name, true),
        Command::Undrain { name } => change(&name, false),
    };
    terminal::print_reply(&list?, json, show)?;
    Ok(ExitCode::SUCCESS)
}

fn show(list: &Value) -> String {
    let Some(answerer) = list["answered_by"].as_str() else {
        return "The server runs alone.\n".into();
    };
    let rows = table::items(&list["nodes"]).iter().map(|node| {
        let mut row = node["load"].clone();
        row["state"] = match (row.is_null(), node["drained"] == true) {
            (true, _) => "silent",
            (false, true) => "drained",
            (false, false) => "ready",
        }
        .into();
        ["name", "endpoint", "address"].into_iter().for_each(|key| row[key] = node[key].clone());
        row
    });
    let columns = ["name", "state", "calls", "instances", "events", "vms", "endpoint", "address"];
    let warning = (list["has_etcd"] != true)
        .then(|| format!("{answerer} cannot reach etcd, so this may be old.\n"));
    table::rows(&rows.collect(), &columns) + &warning.unwrap_or_default()
}
