//! The command line.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use quickmatch_protocol::Socket;
use rustix::net::SocketType;

pub const USAGE: &str = "\
Usage: quickmatch-vmm --control-fd N

Runs one microVM for `quickmatch serve`, which starts it.

Options:
  --control-fd N  The inherited SOCK_SEQPACKET socket on which requests arrive
  --help          Print this text
  --version       Print the version";

/// What the program has been asked to do.
pub enum Command {
    Serve(Socket),
    Help,
    Version,
}

impl Command {
    /// Call it once, as it takes ownership of the descriptor that `arguments` name.
    pub fn parse(arguments: impl Iterator<Item = OsString>) -> Result<Self, String> {
        let arguments: Vec<_> = arguments.map(|word| word.to_string_lossy().into_owned()).collect();
        match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
            ["--control-fd", number] => inherit(number).map(Self::Serve),
            ["--help" | "-h"] => Ok(Self::Help),
            ["--version"] => Ok(Self::Version),
            [] | ["--control-fd"] => Err("--control-fd N is required".to_owned()),
            _ => Err(format!("unexpected arguments {arguments:?}")),
        }
    }
}

fn inherit(number: &str) -> Result<Socket, String> {
    let fd: RawFd = number.parse().map_err(|_| format!("{number:?} is not a descriptor"))?;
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
        assert!(matches!(command, Ok(Command::Serve(control)) if control.as_raw_fd() == fd));
    }

    #[test]
    fn bad_arguments_are_refused_by_name() {
        let pipe = std::io::pipe().unwrap().0;
        for (arguments, why) in [
            (&[][..], "--control-fd N is required"),
            (&["--control-fd", "three"], "\"three\" is not a descriptor"),
            (&["--control-fd", "-1"], "descriptor -1 is not open"),
            (&["--control-fd", &pipe.as_raw_fd().to_string()], "is not a SOCK_SEQPACKET socket"),
            (&["--fast\x1b"], "unexpected arguments [\"--fast\\u{1b}\"]"),
        ] {
            let refusal = parse(arguments).err().unwrap();
            assert!(refusal.ends_with(why), "{refusal}");
        }
    }
}
