//! The `quickmatch` command.
//!
//! This crate owns flags, progress and exit statuses. It trusts its user, but not what a function
//! prints or a server says: that is escaped on its way to a terminal. Except to start a server or
//! to `run` a lone program, it reaches guests only through the HTTP API.

mod account;
mod byway;
mod client;
mod config;
mod data_dir;
mod deploy;
mod doctor;
mod env;
mod host;
mod invoke;
mod ivshmem;
mod logs;
mod node;
mod publish;
mod request;
mod run;
mod runtime;
mod serve;
mod snapshot;
mod table;
mod terminal;
mod text;
mod top;
mod vm;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::data_dir::DataDir;

/// Runs AWS Lambda functions in microVMs that start in milliseconds
#[derive(Parser)]
#[command(name = "quickmatch", version)]
struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    data_dir: DataDir,
    /// Print JSON
    #[arg(long, global = true, display_order = 101)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server
    Serve(Box<serve::Options>),
    /// Run a server that only keeps and shares templates, and needs no KVM
    Snapshotd(serve::Storage),
    /// Print the server's address and credentials, for `eval "$(quickmatch env)"`
    Env,
    /// Create a function from a folder, a zip or an image, or replace one
    Deploy(deploy::Options),
    /// Call a function
    Invoke(invoke::Options),
    /// Show what a function has printed
    Logs(logs::Options),
    /// Watch what functions are doing
    Top(top::Options),
    /// Add, change, list and remove accounts
    #[command(subcommand)]
    Account(account::Command),
    /// List and drain the nodes of a cluster
    #[command(subcommand)]
    Node(node::Command),
    /// Show or set the ports on which anyone can reach a function or a VM
    Publish(publish::Options),
    /// Put network functions on the packets of published ports
    #[command(subcommand)]
    Byway(byway::Command),
    /// Run one program in a microVM, with no server
    Run(run::Options),
    /// Create, snapshot and clone microVMs
    #[command(subcommand)]
    Vm(vm::Command),
    /// Inspect, verify, move, import and export templates
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Run a monitor, through which lone VMMs share memory
    Ivshmem(ivshmem::Options),
    /// Add, list and remove runtimes
    #[command(subcommand)]
    Runtime(runtime::Command),
    /// Check what this host has and lacks
    Doctor,
    /// Print a script that completes these commands in a shell
    Completions { shell: Shell },
}

fn main() -> ExitCode {
    let mut words = Vec::from_iter(std::env::args_os());
    let tables = config::complete(Options::command(), &mut words);
    let Options { command, data_dir, json } = Options::parse_from(words);
    let outcome = tables.and_then(|tables| match command {
        Command::Serve(options) => serve::run(*options, tables, &data_dir, json),
        Command::Snapshotd(options) => serve::snapshotd(options, &data_dir, json),
        Command::Env => env::run(&data_dir, json),
        Command::Deploy(options) => deploy::run(options, &data_dir, json),
        Command::Invoke(options) => invoke::run(options, &data_dir, json),
        Command::Logs(options) => logs::run(options, &data_dir, json),
        Command::Top(options) => top::run(options, &data_dir, json),
        Command::Account(command) => account::run(command, &data_dir, json),
        Command::Node(command) => node::run(command, &data_dir, json),
        Command::Publish(options) => publish::run(options, &data_dir, json),
        Command::Byway(command) => byway::run(command, &data_dir, json),
        Command::Run(options) => run::run(options, &data_dir),
        Command::Runtime(command) => runtime::run(command, &data_dir, json),
        Command::Vm(command) => vm::run(command, &data_dir, json),
        Command::Snapshot(command) => snapshot::run(command, &data_dir, json),
        Command::Ivshmem(options) => ivshmem::run(options, json),
        Command::Doctor => doctor::run(&data_dir, json),
        Command::Completions { shell } => completions(shell),
    });
    outcome.unwrap_or_else(|error| {
        let message = format!("{error:#}");
        if json {
            _ = terminal::print_json(&serde_json::json!({"error": message}));
        }
        _ = writeln!(io::stderr(), "quickmatch: {}", terminal::escape(message.as_bytes()));
        ExitCode::FAILURE
    })
}

fn completions(shell: Shell) -> anyhow::Result<ExitCode> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Options::command(), "quickmatch", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

/// Property tests are seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
