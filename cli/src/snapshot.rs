//! `quickmatch snapshot`.

mod files;
mod report;
mod restore;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::Method;

use crate::client::{Client, encode};
use crate::data_dir::DataDir;
use crate::{table, terminal};

const TEMPLATE: &str = "/v1/templates/{name}";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Save a running or paused VM as a template
    Create {
        #[arg(long)]
        name: String,
        /// The VM's id
        #[arg(long, value_name = "ID")]
        vm: String,
    },
    /// List templates: of VMs, of functions, and imported
    Ls(Place),
    /// Show a template's shared, unique, zero and hot bytes, by part and by tier
    Inspect { name: String },
    /// Show where two templates differ
    Diff { first: String, second: String },
    /// Hash stored pages and mend what can be; the status is 1 if anything was damaged
    Verify {
        /// [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
    /// Start clones of a VM, deploy a function, or load an import into Firecracker
    Restore(restore::Options),
    /// Delete templates; their clones go on
    Rm {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
        #[command(flatten)]
        place: Place,
    },
    /// Free the pages that no template and no running VM needs
    Gc(Place),
    /// Copy a template to a tier
    Push {
        name: String,
        #[arg(long, value_name = "TIER")]
        to: String,
        /// Replace another template of that name
        #[arg(long)]
        force: bool,
    },
    /// Copy a template from a tier; a function's also deploys the function
    Pull {
        name: String,
        #[arg(long, value_name = "TIER")]
        from: String,
        /// Leave its pages there, to be mapped or fetched as they are needed
        #[arg(long)]
        lazy: bool,
        /// Replace another template of that name
        #[arg(long)]
        force: bool,
    },
    /// Store a snapshot: Firecracker's, or one that was exported
    Import {
        #[arg(long)]
        name: String,
        #[command(flatten)]
        files: Files,
    },
    /// Write a template out as two files
    Export {
        name: String,
        #[command(flatten)]
        files: Files,
    },
}

#[derive(clap::Args)]
pub struct Place {
    /// In this tier, and not on the server's own disk
    #[arg(long)]
    tier: Option<String>,
}

#[derive(clap::Args)]
pub struct Files {
    /// The memory file
    #[arg(long, value_name = "FILE")]
    mem: PathBuf,
    /// The state file
    #[arg(long, value_name = "FILE")]
    state: PathBuf,
}

impl Place {
    fn route(&self, route: &str) -> String {
        self.tier.as_ref().map_or(route.into(), |tier| format!("{route}?tier={}", encode(tier)))
    }
}

pub fn run(command: Command, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let client = &Client::find(data_dir)?;
    let get = |route: &str, name: &str| client.call(Method::GET, route, name, None);
    let post = |route, name: &str, body| client.call(Method::POST, route, name, Some(body));
    let (reply, text): (Value, terminal::Layout) = match command {
        Command::Create { name, vm } => {
            (post("/v1/vms/{name}/snapshot", &vm, json!({"name": name}))?, report::stored)
        }
        Command::Ls(place) => (get(&place.route("/v1/templates"), "")?, |all| {
            table::rows(
                &all["templates"],
                &["name", "kind", "memory_mib", "created_at", "lender", "error"],
            )
        }),
        Command::Inspect { name } => (get("/v1/templates/{name}/pages", &name)?, report::census),
        Command::Diff { first, second } => {
            (get(&format!("{TEMPLATE}/diff/{}", encode(&second)), &first)?, report::difference)
        }
        Command::Verify { names } => {
            let verdict = post("/v1/templates/-/verify", "", json!({"names": names}))?;
            terminal::print_reply(&verdict, json, report::verdict)?;
            let is_sound = verdict["damaged_pages"] == 0 && verdict["damaged"] == json!([]);
            return Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::Restore(options) => restore::run(client, options)?,
        Command::Rm { names, place } => {
            (client.delete_all(&place.route(TEMPLATE), names)?, terminal::silence)
        }
        Command::Gc(Place { tier }) => {
            (post("/v1/templates/-/gc", "", json!({"tier": tier}))?, report::collected)
        }
        Command::Push { name, to, force } => (
            post("/v1/templates/{name}/push", &name, json!({"tier": to, "force": force}))?,
            report::transfer,
        ),
        Command::Pull { name, from, lazy, force } => {
            let request = json!({"tier": from, "lazy": lazy, "force": force});
            (post("/v1/templates/{name}/pull", &name, request)?, report::transfer)
        }
        Command::Import { name, files } => (files::import(client, &name, &files)?, report::stored),
        Command::Export { name, files } => {
            (files::export(client, &name, &files)?, report::exported)
        }
    };
    terminal::print_reply(&reply, json, text)?;
    Ok(ExitCode::SUCCESS)
}
