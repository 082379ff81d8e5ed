//! `quickmatch-jailer`: one jail, with the flags and the layout of Firecracker's.

mod cgroups;
mod options;
mod root;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use clap::Parser;
use rustix::process::{Resource, Rlimit, getpid, getsid, setrlimit};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use rustix::time::{ClockId, clock_gettime};

use self::options::Options;
use self::root::Root;
use crate::attempt::AttemptOn;
use crate::process;

/// The limit on descriptors, unless another is given.
const FILES: u64 = 2048;

/// The whole of the `quickmatch-jailer` program. Call it while the process has one thread.
pub fn main() -> ExitCode {
    let began = [ClockId::Monotonic, ClockId::ProcessCPUTime].map(microseconds);
    let failed = match Options::try_parse().map(|options| run(&options, began)) {
        Ok(Ok(())) => false,
        Ok(Err(error)) => {
            _ = writeln!(io::stderr(), "quickmatch-jailer: {error}");
            true
        }
        Err(usage) => usage.print().is_err() || usage.use_stderr(),
    };
    ExitCode::from(u8::from(failed))
}

/// Becomes the program, or returns once that runs as another process.
fn run(options: &Options, [began, cpu_at_first]: [u64; 2]) -> io::Result<()> {
    // All that can be checked is checked before anything is made.
    let root = Root::plan(options)?;
    let cgroups = cgroups::plan(options, root.program_name())?;
    let network = options.netns.as_ref().map(|path| File::open(path).on("open", path));
    let network = network.transpose()?.zip(options.netns.as_ref());
    if !rustix::process::geteuid().is_root() {
        return Err(io::Error::other("only root can make a jail"));
    }
    if let Some((network, path)) = network {
        let joined = move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network));
        joined.on("join the network namespace", path)?;
    }

    process::forget_descriptors()?;
    root.create()?;
    cgroups.join()?;
    let program = Path::new("/").join(root.program_name());
    let mut command = Command::new(&program);
    if options.daemonize {
        let null = || File::options().read(true).write(true).open("/dev/null");
        let null = || null().on("open", "/dev/null");
        command.stdin(null()?).stdout(null()?).stderr(null()?);
    }
    root.enter()?;
    limit(options)?;

    let forks = options.daemonize || options.new_pid_ns;
    let cpu = microseconds(ClockId::ProcessCPUTime);
    command.env_clear().uid(options.uid).gid(options.gid).args(["--id", &options.id]);
    for (flag, time) in [
        ("--start-time-us", began),
        // A new process's clock starts again.
        ("--start-time-cpu-us", if forks { 0 } else { cpu }),
        ("--parent-cpu-time-us", cpu - cpu_at_first),
    ] {
        command.args([flag, &time.to_string()]);
    }
    command.args(&options.arguments);
    if !forks {
        root.record(std::process::id())?;
        return Err(explain(command.exec())).on("run", program);
    }

    // The end of a session's leader hangs up on those who stay in it.
    if options.daemonize || getsid(None) == Ok(getpid()) {
        process::in_new_session(&mut command);
    }
    if options.new_pid_ns {
        process::unshare_pids()?;
    }
    let mut child = command.spawn().map_err(explain).on("run", program)?;
    root.record(child.id()).inspect_err(|_| _ = child.kill())
}

fn limit(options: &Options) -> io::Result<()> {
    for (resource, default) in [(Resource::Fsize, None), (Resource::Nofile, Some(FILES))] {
        let given = options.resource_limit.iter().rfind(|(limited, _)| *limited == resource);
        if let most @ Some(value) = given.map(|(_, value)| *value).or(default) {
            setrlimit(resource, Rlimit { current: most, maximum: most }).map_err(|cause| {
                io::Error::other(format!("cannot set the {resource:?} limit to {value}: {cause}"))
            })?;
        }
    }
    Ok(())
}

/// The program was just copied in, so what is missing is its loader.
fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::NotFound => io::Error::other("it is not statically linked"),
        _ => error,
    }
}

fn microseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000).cast_unsigned()
}
