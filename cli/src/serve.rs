//! `quickmatch serve`, and `quickmatch snapshotd`.

mod cluster;
mod flags;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use quickmatch_api_server::Server;
use quickmatch_api_server::microvm::MicroVms;
use rustix::fs::FsWord;
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing_subscriber::filter::LevelFilter;

pub use self::flags::{Network, Options, Storage};
use crate::config::Tables;
use crate::data_dir::DataDir;
use crate::{doctor, host, terminal};

/// `TMPFS_MAGIC`.
const TMPFS: FsWord = 0x0102_1994;

pub fn run(options: Options, tables: Tables, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let vmm = host::vmm_path()?;
    doctor::require_kvm()?;
    serve(data_dir, json, Duration::from_secs(options.drain.into()), |data_dir| {
        Server::start(options.config(tables, data_dir), |store| {
            if rustix::fs::statfs(data_dir).is_ok_and(|it| it.f_type == TMPFS) {
                tracing::warn!(
                    "The data folder is in memory, so what a VM writes to its disk counts against its limit"
                );
            }
            let jails = host::jails(data_dir, MicroVms::SPARE_JAILS)?;
            jails.gaps().iter().for_each(|gap| tracing::warn!("Could not apply {gap}"));
            Ok(Arc::new(MicroVms::new(store, &vmm, jails, quickmatch_guest::KERNEL)?))
        })
    })
}

pub fn snapshotd(storage: Storage, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    serve(data_dir, json, Duration::ZERO, |data_dir| {
        Server::start_snapshotd(storage.config(data_dir))
    })
}

/// Runs a server until a signal comes, and then lets its calls `drain` for so long.
fn serve(
    data_dir: &DataDir,
    json: bool,
    drain: Duration,
    start: impl FnOnce(&Path) -> io::Result<Server>,
) -> Result<ExitCode> {
    start_log()?;
    host::allow_many_files()?;
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let data_dir = std::path::absolute(data_dir.path()?)?;
    let server = start(&data_dir)?;
    announce(&server, &data_dir.to_string_lossy(), json)?;
    signals.forever().next();
    let signalled = Instant::now();
    server.drain(|| signalled.elapsed() < drain && signals.pending().next().is_none());
    Ok(ExitCode::SUCCESS)
}

fn start_log() -> Result<()> {
    let level = match std::env::var("QUICKMATCH_LOG") {
        Ok(level) => level.parse().context("QUICKMATCH_LOG")?,
        Err(_) => LevelFilter::INFO,
    };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        .with_target(false)
        // It would panic if it could not write, as when the log's disk is full.
        .log_internal_errors(false)
        .init();
    Ok(())
}

fn announce(server: &Server, data_dir: &str, json: bool) -> io::Result<()> {
    let (endpoint, shared_at) = (&server.access().endpoint, server.shared_at());
    if json {
        let shared_at = shared_at.map(|address| address.to_string());
        return terminal::print_json(
            &json!({"endpoint": endpoint, "data_dir": data_dir, "shared_at": shared_at}),
        );
    }
    let peers = shared_at.map(|at| format!(", and for peers on {at},")).unwrap_or_default();
    writeln!(io::stdout(), "Listening on {endpoint}{peers} with data in {data_dir}")
}
