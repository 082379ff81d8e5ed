//! `quickmatch ivshmem`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use quickmatch_abi::shm::device::{CHUNK, MAX_REGION};
use quickmatch_ivshmem_device::Lobby;
use quickmatch_protocol::Socket;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::terminal;

const CHUNK_MIB: u16 = (CHUNK >> 20) as u16;

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen; whoever can connect there can read and write the region
    #[arg(value_name = "SOCKET")]
    path: PathBuf,
    /// The size of the region, which is rounded up to an even number
    #[arg(long, value_name = "MIB", default_value_t = CHUNK_MIB)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_REGION * CHUNK_MIB)))]
    size: u16,
}

pub fn run(Options { path, size }: Options, json: bool) -> Result<ExitCode> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let mut lobby = Lobby::new(size.div_ceil(CHUNK_MIB)).context("cannot make the region")?;
    let listener = Socket::listen(&path).with_context(|| format!("cannot listen at {path:?}"))?;
    thread::spawn(move || {
        loop {
            let peer = rustix::net::accept(&listener).map_err(io::Error::from);
            if let Err(error) = peer.and_then(|peer| lobby.admit(peer.into())) {
                _ = writeln!(io::stderr(), "quickmatch: a peer could not join: {error}");
                // Out of descriptors, it would only spin.
                thread::sleep(Duration::from_millis(100));
            }
        }
    });
    match json {
        true => terminal::print_json(&serde_json::json!({"uds_path": path.to_string_lossy()}))?,
        false => writeln!(io::stdout(), "Listening at {path:?}")?,
    }
    signals.forever().next();
    fs::remove_file(&path)?;
    Ok(ExitCode::SUCCESS)
}
