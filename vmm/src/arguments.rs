//! The command line: Firecracker's flags, or the one that a server uses.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::str::FromStr;

use quickmatch_protocol::Socket;
use rustix::net::SocketType;

use crate::api::{LoggerConfig, Options};
use crate::seccomp::Confinement;

/// Each flag: its name, what its value is if it takes one, and what it does.
const FLAGS: &[(&str, &str, &str)] = &[
    ("api-sock", "PATH", "Where to serve the API [default: /run/firecracker.socket]"),
    ("id", "ID", "The VM's name in logs and in the API [default: anonymous-instance]"),
    ("config-file", "PATH", "Start the VM that this JSON file describes"),
    ("no-api", "", "Serve no API. It needs --config-file"),
    ("metadata", "PATH", "A JSON file with the metadata service's first document"),
    ("no-seccomp", "", "Filter no system calls"),
    ("seccomp-filter", "PATH", "Not supported: the filters are built in"),
    ("enable-pci", "", "Not supported: devices use virtio-mmio"),
    ("log-path", "PATH", "The file or pipe to log to [default: standard output]"),
    ("level", "LEVEL", "Off, Error, Warn, Info, Debug or Trace [default: Info]"),
    ("module", "PREFIX", "Log only from modules whose path starts with this"),
    ("show-level", "", "Give each line's level"),
    ("show-log-origin", "", "Give each line's source file"),
    ("metrics-path", "PATH", "The file or pipe to write metrics to"),
    ("boot-timer", "", "Log when the guest says that it has booted"),
    ("http-api-max-payload-size", "BYTES", "The largest request body [default: 51200]"),
    ("mmds-size-limit", "BYTES", "The largest metadata document [default: the largest body]"),
    ("start-time-us", "N", "When a launcher began, for the metrics"),
    ("start-time-cpu-us", "N", "This process's CPU time then"),
    ("parent-cpu-time-us", "N", "The CPU time of the launcher's other processes"),
    ("control-fd", "N", "For `quickmatch serve`: take requests on this inherited socket"),
    ("describe-snapshot", "PATH", "Print the version of a snapshot's format"),
    ("snapshot-version", "", "Print the version of the format that is written"),
    ("version", "", "Print the version"),
    ("help", "", "Print this text"),
];

pub fn usage() -> String {
    let line =
        |(name, value, help): &(_, _, _)| format!("\n  --{:<32} {help}", format!("{name} {value}"));
    let head = "Usage: quickmatch-vmm [FLAGS]\n\nRuns one microVM, as Firecracker does.\n\nFlags:";
    head.to_owned() + &String::from_iter(FLAGS.iter().map(line))
}

/// What the program has been asked to do.
pub enum Command {
    Api(Box<Options>),
    Pooled(Socket, Confinement),
    DescribeSnapshot(PathBuf),
    SnapshotVersion,
    Version,
    Help,
}

impl Command {
    /// Call it once, as it takes ownership of the descriptor that `arguments` name.
    pub fn parse(arguments: impl Iterator<Item = OsString>) -> Result<Self, String> {
        let flags = Flags::parse(arguments)?;
        let confinement = if flags.has("no-seccomp") { Confinement::Off } else { Confinement::On };
        match () {
            () if flags.has("help") => return Ok(Self::Help),
            () if flags.has("version") => return Ok(Self::Version),
            () if flags.has("snapshot-version") => return Ok(Self::SnapshotVersion),
            () if flags.has("enable-pci") => {
                return Err("--enable-pci: PCI is not supported".into());
            }
            () if flags.has("seccomp-filter") => {
                return Err("--seccomp-filter is not supported: the filters are built in".into());
            }
            () if flags.has("no-api") && !flags.has("config-file") => {
                return Err("--no-api needs --config-file".into());
            }
            () => {}
        }
        if let Some(path) = flags.path("describe-snapshot") {
            return Ok(Self::DescribeSnapshot(path));
        }
        if let Some(fd) = flags.value("control-fd")? {
            return Ok(Self::Pooled(inherit(fd)?, confinement));
        }
        flags.options(confinement).map(|options| Self::Api(options.into()))
    }
}

struct Flags(BTreeMap<&'static str, OsString>);

impl Flags {
    fn parse(mut arguments: impl Iterator<Item = OsString>) -> Result<Self, String> {
        let mut flags = BTreeMap::new();
        while let Some(word) = arguments.next().filter(|word| word != "--") {
            let name = if word == "-h" {
                Some("help")
            } else {
                word.to_str().and_then(|it| it.strip_prefix("--"))
            };
            let Some(&(name, takes, _)) = FLAGS.iter().find(|flag| Some(flag.0) == name) else {
                return Err(format!("unexpected argument {word:?}"));
            };
            let is_value = |word: &OsString| !word.as_encoded_bytes().starts_with(b"--");
            let value =
                if takes.is_empty() { Some(word) } else { arguments.next().filter(is_value) };
            if flags.insert(name, value.ok_or(format!("--{name} needs a value"))?).is_some() {
                return Err(format!("--{name} is given twice"));
            }
        }
        Ok(Self(flags))
    }

    fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        self.0.get(name).map(PathBuf::from)
    }

    fn value<T: FromStr>(&self, name: &str) -> Result<Option<T>, String> {
        let parse = |text: &OsString| {
            text.to_str()
                .and_then(|it| it.parse().ok())
                .ok_or(format!("--{name} cannot be {text:?}"))
        };
        self.0.get(name).map(parse).transpose()
    }

    fn options(&self, confinement: Confinement) -> Result<Options, String> {
        let id: String = self.value("id")?.unwrap_or("anonymous-instance".into());
        if !(1..=64).contains(&id.len())
            || !id.chars().all(|it| it.is_ascii_alphanumeric() || it == '-')
        {
            return Err("--id must be 1 to 64 letters, digits and hyphens".into());
        }
        let socket = self.path("api-sock").unwrap_or("/run/firecracker.socket".into());
        let max_body = self.value("http-api-max-payload-size")?.unwrap_or(51_200);
        Ok(Options {
            id,
            socket: Some(socket).filter(|_| !self.has("no-api")),
            config_file: self.path("config-file"),
            metadata: self.path("metadata"),
            metrics: self.path("metrics-path"),
            logger: LoggerConfig {
                log_path: self.path("log-path"),
                level: self.value("level")?,
                module: self.value("module")?,
                show_level: Some(self.has("show-level")),
                show_log_origin: Some(self.has("show-log-origin")),
            },
            boot_timer: self.has("boot-timer"),
            max_body,
            max_metadata: self.value("mmds-size-limit")?.unwrap_or(max_body),
            launched_us: self.value("start-time-us")?,
            launched_cpu_us: self.value("start-time-cpu-us")?,
            launcher_cpu_us: self.value("parent-cpu-time-us")?.unwrap_or(0),
            confinement,
        })
    }
}

fn inherit(fd: RawFd) -> Result<Socket, String> {
    // SAFETY: asking for a descriptor's flags is harmless, whether or not it is open.
    if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
        return Err(format!("descriptor {fd} is not open"));
    }
    // SAFETY: it is open, and the program has yet to open anything, so it was inherited.
    let socket = unsafe { OwnedFd::from_raw_fd(fd) };
    if rustix::net::sockopt::socket_type(&socket) != Ok(SocketType::SEQPACKET) {
        // It may be the standard error on which we are about to complain.
        std::mem::forget(socket);
        return Err(format!("descriptor {fd} is not a SOCK_SEQPACKET socket"));
    }
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsRawFd, IntoRawFd};

    use super::*;

    fn parse(arguments: &[&str]) -> Result<Command, String> {
        Command::parse(arguments.iter().map(OsString::from))
    }

    #[test]
    fn the_named_socket_becomes_the_control_socket() {
        let fd = OwnedFd::from(Socket::pair().unwrap().0).into_raw_fd();
        let command = parse(&["--control-fd", &fd.to_string()]);
        assert!(matches!(command, Ok(Command::Pooled(control, _)) if control.as_raw_fd() == fd));
    }

    #[test]
    fn bad_arguments_are_refused_by_name() {
        let pipe = std::io::pipe().unwrap().0;
        for (arguments, why) in [
            (&["--control-fd"][..], "--control-fd needs a value"),
            (&["--id", "a", "--id", "b"], "--id is given twice"),
            (&["--id", "a_b"], "letters, digits and hyphens"),
            (&["--level", "loud"], "--level cannot be \"loud\""),
            (&["--control-fd", "three"], "cannot be \"three\""),
            (&["--control-fd", "-1"], "descriptor -1 is not open"),
            (&["--control-fd", &pipe.as_raw_fd().to_string()], "is not a SOCK_SEQPACKET socket"),
            (&["--fast\x1b"], "unexpected argument \"--fast\\u{1b}\""),
        ] {
            let refusal = parse(arguments).err().unwrap();
            assert!(refusal.ends_with(why), "{refusal}");
        }
    }
}
