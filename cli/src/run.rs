//! `quickmatch run`: one program in a microVM, with no server.

mod interruption;
mod outcome;
mod root;

use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use quickmatch_abi::frame::{self, ExitCause, Stream};
use quickmatch_api_server::channel::{self, Channel};
use quickmatch_api_server::microvm::{Sandbox, Size};
use quickmatch_image::{Addition, Runtime, RuntimeStore};
use quickmatch_protocol::{Boot, Carrier, Request, blob};
use signal_hook::consts::SIGPIPE;

use self::interruption::Closer;
use self::outcome::Outcome;
use self::root::Root;
use crate::data_dir::DataDir;
use crate::{doctor, host, serve, terminal};

#[derive(clap::Args)]
pub struct Options {
    /// The root file system [default: the host's Python]
    #[arg(long, value_name = "NAME")]
    runtime: Option<Runtime>,
    /// Put a copy of a file or folder in the guest, read-only; repeat it for more
    #[arg(long, value_name = "HOST_PATH:GUEST_PATH", value_parser = root::addition)]
    add: Vec<Addition>,
    /// What the program may use, with its files in /tmp
    #[arg(long, value_name = "MIB", default_value_t = 512)]
    #[arg(value_parser = clap::value_parser!(u32).range(128..=10_240))]
    memory: u32,
    /// Print each system call on standard error
    #[arg(long)]
    trace: bool,
    #[command(flatten)]
    network: serve::Network,
    /// A path in the guest, or a name on its PATH, and then the arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    argv: Vec<String>,
}

pub fn run(options: Options, data_dir: &DataDir) -> Result<ExitCode> {
    let vmm = host::vmm_path()?;
    doctor::require_kvm()?;
    host::allow_many_files()?;
    let data_dir = data_dir.create()?;
    let store = RuntimeStore::new(data_dir.join("runtimes"));
    let runtime = options.runtime.or_else(|| default_runtime(&store));
    let runtime = store.image(runtime.context("this host has no runtime")?)?;
    let root = Root::new(&runtime, &options.add, &data_dir)?;
    let env = runtime.environment();

    let program = frame::Boot {
        refresh: channel::refresh()?,
        mounts: vec![frame::Mount::ROOT],
        argv: options.argv.iter().map(String::as_str).collect(),
        env: env.iter().map(String::as_str).collect(),
        cwd: "/tmp",
        memory_mib: options.memory,
        is_function: false,
        service_port: None,
        gates: frame::Gates::On,
        trace: options.trace,
    };
    let jails = Arc::new(host::jails(&data_dir, 0)?);
    let closer = Closer::new(jails.clone())?;
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let cause = executor.block_on(async {
        let size = Size::of_program(options.memory);
        let sandbox = Sandbox::spawn(&vmm, &jails, size).await?;
        let kernel = blob::seal("quickmatch-kernel", quickmatch_guest::KERNEL)?;
        let (channel, theirs) = Channel::pair()?;
        sandbox.send(Request::Boot(Boot {
            kernel: kernel.as_fd(),
            ram_mib: size.ram_mib,
            images: root.lend(),
            carrier: Carrier::Rings(theirs.as_fd()),
        }))?;
        drop(theirs);
        let mut channel = channel.with_network(options.network.egress().policy(None));
        let mut unread = false;
        let output = |stream, bytes: &[u8]| {
            pass_on(stream, bytes).inspect_err(|it| unread = it.kind() == ErrorKind::BrokenPipe)
        };
        match channel.run(program, tokio::io::stdin(), output).await {
            Ok(cause) => Ok(cause),
            // As in `quickmatch run yes | head`.
            Err(_) if unread => Ok(ExitCause::Signal(SIGPIPE as u8)),
            Err(ended) => anyhow::bail!(sandbox.explain(ended)),
        }
    });
    // A read of standard input may never return.
    executor.shutdown_background();
    drop(closer);

    let Outcome { status, complaint } = Outcome::of(cause?, &options.argv[0], options.memory);
    if let Some(complaint) = complaint {
        _ = writeln!(io::stderr(), "quickmatch: {}", terminal::escape(complaint.as_bytes()));
    }
    Ok(ExitCode::from(status))
}

/// Searching the host runs every interpreter on it, so the usual answer is tried first.
fn default_runtime(store: &RuntimeStore) -> Option<Runtime> {
    let python = Path::new("/usr/bin/python3").canonicalize().ok();
    let usual = python.and_then(|python| python.file_name()?.to_str()?.parse().ok());
    usual.or_else(|| store.available().into_iter().next())
}

/// The program's bytes pass as they are, as they would if it ran on the host.
fn pass_on(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    match stream {
        Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
        Stream::Kernel => io::stderr().write_all(terminal::escape(bytes).as_bytes()),
    }
}
