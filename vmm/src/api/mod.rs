//! Firecracker's interface: its configuration file, and its API on a Unix socket.
//!
//! `server` reads requests, `routes` leads each to a method of the `monitor`, and the monitor holds
//! the `config` and, once it has started, the VM. One thread does all that, between devices' turns.

mod config;
mod files;
mod logger;
mod metrics;
mod monitor;
mod routes;
mod server;
mod snapshots;
mod start;
mod terminal;
mod updates;

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde::de::DeserializeOwned;

pub use self::logger::LoggerConfig;
use self::monitor::Monitor;
use self::server::Server;
use crate::microvm::Turn;
use crate::seccomp::Confinement;
use crate::{BAD_CONFIGURATION, FAILED, Failure, complain, host, process};

/// The version of Firecracker whose API this is.
pub const VERSION: &str = "1.17.0";

/// The largest file of configuration or of metadata, in bytes.
const MAX_FILE: usize = 64 << 20;

/// What the flags say.
pub struct Options {
    pub id: String,
    pub socket: Option<PathBuf>,
    pub config_file: Option<PathBuf>,
    pub metadata: Option<PathBuf>,
    pub metrics: Option<PathBuf>,
    pub logger: LoggerConfig,
    pub boot_timer: bool,
    pub max_body: usize,
    pub max_metadata: usize,
    /// The monotonic clock and this process's CPU time as a launcher began, and the CPU time of the
    /// launcher's other processes.
    pub launched_us: Option<u64>,
    pub launched_cpu_us: Option<u64>,
    pub launcher_cpu_us: u64,
    pub confinement: Confinement,
}

/// Why a request changed nothing.
#[derive(Debug)]
struct Refusal {
    status: u16,
    message: String,
}

impl<E: Display> From<E> for Refusal {
    fn from(why: E) -> Self {
        Self { status: 400, message: why.to_string() }
    }
}

type Result<T = ()> = std::result::Result<T, Refusal>;

/// Refuses with `why`, unless `holds`.
fn require(holds: bool, why: impl Display) -> Result {
    if holds { Ok(()) } else { Err(why.into()) }
}

/// Runs until the guest ends.
pub fn run(options: Options) -> ExitCode {
    let fail = |why: &dyn Display, status| {
        log::error!("{why}");
        complain(why, status)
    };
    let (mut monitor, mut server) = match set_up(&options) {
        Ok(parts) => parts,
        Err(refusal) => return fail(&refusal.message, FAILED),
    };
    if let Some(path) = &options.config_file
        && let Err(refusal) = read_json(path).and_then(|file| monitor.start_from(file))
    {
        return fail(&refusal.message, BAD_CONFIGURATION);
    }
    let outcome = serve(&mut monitor, &mut server);
    let _ = monitor.flush_metrics();
    outcome.map_or_else(|failure| fail(&failure, FAILED), |()| ExitCode::SUCCESS)
}

fn set_up(options: &Options) -> Result<(Monitor, Server)> {
    process::catch_all()?;
    logger::start(&options.id, &options.logger)?;
    log::info!(
        "Running quickmatch-vmm {}, with the API of Firecracker v{VERSION}",
        env!("CARGO_PKG_VERSION")
    );
    let monitor = Monitor::new(options)?;
    if let Some(path) = &options.metadata {
        monitor.mmds.lock().put(read_json(path)?)?;
    }
    Ok((monitor, Server::new(options.socket.as_deref(), options.max_body)?))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    let read = |file: File| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes);
    let len = File::open(path).and_then(read).map_err(files::at(path))?;
    require(len <= MAX_FILE, format_args!("{path:?}: it is over {MAX_FILE} bytes"))?;
    // Some editors begin a file with a byte-order mark.
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(json).map_err(files::at(path))
}

fn serve(monitor: &mut Monitor, server: &mut Server) -> std::result::Result<(), Failure> {
    loop {
        let (mut sockets, deadline) = (server.interest(), monitor.metrics.due());
        let turn = match &mut monitor.vm {
            Some(vm) => vm.turn(&sockets, deadline)?,
            None => host::wait(&mut sockets, deadline).and(Ok(Turn::News))?,
        };
        match turn {
            Turn::Nothing => {}
            Turn::News => server.serve(|request| routes::answer(monitor, request)),
            Turn::Ended => return Ok(()),
        }
        if deadline.is_some_and(|deadline| deadline <= std::time::Instant::now()) {
            let _ = monitor.flush_metrics();
        }
    }
}
