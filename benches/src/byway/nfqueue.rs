//! The baseline: iptables queues a port's packets to a process, which accepts them all.

use std::fs;
use std::io::{self, BufRead, BufReader, IoSliceMut, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc::{
    NF_ACCEPT, NFNL_SUBSYS_QUEUE, NFQA_CFG_CMD, NFQA_CFG_F_GSO, NFQA_CFG_FLAGS, NFQA_CFG_MASK,
    NFQA_CFG_PARAMS, NFQA_CFG_QUEUE_MAXLEN, NFQA_PACKET_HDR, NFQA_VERDICT_HDR, NFQNL_CFG_CMD_BIND,
    NFQNL_COPY_PACKET, NFQNL_MSG_CONFIG, NFQNL_MSG_PACKET, NFQNL_MSG_VERDICT_BATCH, NLM_F_ACK,
    NLM_F_REQUEST, c_int,
};
use nix::sys::socket::{
    AddressFamily, MsgFlags, MultiHeaders, SockFlag, SockProtocol, SockType, recvmmsg, setsockopt,
    socket, sockopt,
};
use rustix::io::{read, write};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::host::{Leashed, find};

const QUEUE: u16 = 0;
const QUEUE_LENGTH: u32 = 1 << 16;
const SOCKET_BUFFER: usize = 64 << 20;

/// The most packets for one system call, and for one verdict.
const BATCH: usize = 128;

/// A packet that was never cut into segments, with what the kernel says of it.
const MAX_MESSAGE: usize = (64 << 10) + 1024;

/// The sizes of `nlmsghdr`, of that with `nfgenmsg`, and of `nlattr`.
const NETLINK_HEADER: usize = 16;
const HEADERS: usize = NETLINK_HEADER + 4;
const ATTRIBUTE_HEADER: usize = 4;

/// The process, and the rules that lead to it in this thread's network namespace.
pub struct Queue(Leashed);

impl Queue {
    pub fn add(port: u16) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut queue =
            Self(Leashed(command.args(["peer", "--", "nfqueue"]).stdout(Stdio::piped()).spawn()?));
        let output = queue.0.0.stdout.take().context("the queue's process has no pipe")?;
        let is_ready = BufReader::new(output).read_line(&mut String::new())? > 0;
        ensure!(is_ready, "the queue's process has failed");
        set_rules(&format!(
            "-A INPUT -p tcp --dport {port} -j NFQUEUE --queue-num {QUEUE}\n\
             -A OUTPUT -p tcp --sport {port} -j NFQUEUE --queue-num {QUEUE}\n"
        ))?;
        Ok(queue)
    }

    /// Fails if it saw fewer than `packets`, or lost any.
    pub fn remove_having_passed(self, packets: u64) -> Result<()> {
        let line = fs::read_to_string("/proc/thread-self/net/netfilter/nfnetlink_queue")?;
        let counts = line.split_whitespace().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        ensure!(
            matches!(counts[..], [_, _, _, _, _, 0, 0, queued, ..] if queued >= packets),
            "NFQUEUE should have passed {packets} packets and lost none, and counts {counts:?}"
        );
        set_rules("")
    }
}

/// Replaces the whole table. Deleting rules would leave their chains hooked in.
fn set_rules(rules: &str) -> Result<()> {
    let mut restore = Command::new(find("iptables-restore")?).stdin(Stdio::piped()).spawn()?;
    let written = restore.stdin.take().map(|mut input| write!(input, "*filter\n{rules}COMMIT\n"));
    ensure!(restore.wait()?.success(), "iptables-restore failed; does this kernel have NFQUEUE?");
    Ok(written.context("iptables-restore has no pipe")??)
}

/// The process. It prints a line once it has the queue.
pub fn main() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let socket = bind().context("cannot bind an NFQUEUE")?;
    writeln!(io::stdout())?;

    let mut room = vec![0; BATCH * MAX_MESSAGE];
    let mut headers = MultiHeaders::<()>::preallocate(BATCH, None);
    loop {
        let buffers = room.chunks_mut(MAX_MESSAGE).map(|it| [IoSliceMut::new(it)]);
        let (mut buffers, flags) = (Vec::from_iter(buffers), MsgFlags::MSG_WAITFORONE);
        let batch = match recvmmsg(socket.as_raw_fd(), &mut headers, &mut buffers, flags, None) {
            Err(Errno::EINTR) => continue,
            batch => batch?,
        };
        // A verdict covers every packet up to the one that it names.
        if let Some(id) = batch.filter_map(|it| packet_id(it.iovs().next()?)).last() {
            let verdict = [NF_ACCEPT.to_be_bytes(), id];
            let attributes = [(NFQA_VERDICT_HDR, verdict.as_flattened())];
            write(&socket, &message(NFQNL_MSG_VERDICT_BATCH, 0, &attributes))?;
        }
    }
}

fn bind() -> Result<OwnedFd> {
    let protocol = SockProtocol::NetlinkNetFilter;
    let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER)?;
    // With this flag, the kernel neither segments a packet nor finishes its checksum first.
    let gso = NFQA_CFG_F_GSO.to_be_bytes();
    let settings: [(_, &[u8]); _] = [
        (NFQA_CFG_CMD, &[NFQNL_CFG_CMD_BIND as u8, 0, 0, 0]),
        (NFQA_CFG_PARAMS, &[0, 0, 0xff, 0xff, NFQNL_COPY_PACKET as u8]),
        (NFQA_CFG_QUEUE_MAXLEN, &QUEUE_LENGTH.to_be_bytes()),
        (NFQA_CFG_MASK, &gso),
        (NFQA_CFG_FLAGS, &gso),
    ];
    write(&socket, &message(NFQNL_MSG_CONFIG, NLM_F_ACK, &settings))?;
    let mut answer = [0; NETLINK_HEADER + 4];
    read(&socket, &mut answer)?;
    match i32::from_ne_bytes(answer[NETLINK_HEADER..].try_into()?) {
        0 => Ok(socket),
        error => Err(io::Error::from_raw_os_error(-error).into()),
    }
}

fn message_type(kind: c_int) -> [u8; 2] {
    ((NFNL_SUBSYS_QUEUE << 8 | kind) as u16).to_ne_bytes()
}

fn message(kind: c_int, flags: c_int, attributes: &[(c_int, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; HEADERS];
    bytes[4..6].copy_from_slice(&message_type(kind));
    bytes[6..8].copy_from_slice(&((NLM_F_REQUEST | flags) as u16).to_ne_bytes());
    bytes[HEADERS - 2..].copy_from_slice(&QUEUE.to_be_bytes());
    for &(kind, value) in attributes {
        bytes.extend(((ATTRIBUTE_HEADER + value.len()) as u16).to_ne_bytes());
        bytes.extend((kind as u16).to_ne_bytes());
        bytes.extend(value);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    let len = bytes.len() as u32;
    bytes[..4].copy_from_slice(&len.to_ne_bytes());
    bytes
}

/// `None` unless the message is a packet.
fn packet_id(message: &[u8]) -> Option<[u8; 4]> {
    message.get(4..6).filter(|&kind| kind == message_type(NFQNL_MSG_PACKET))?;
    let mut rest = message.get(HEADERS..)?;
    loop {
        let (&[a, b, c, d], value) = rest.split_first_chunk()?;
        if c_int::from(u16::from_ne_bytes([c, d])) == NFQA_PACKET_HDR {
            return value.first_chunk().copied();
        }
        let len = usize::from(u16::from_ne_bytes([a, b])).max(ATTRIBUTE_HEADER);
        rest = rest.get(len.next_multiple_of(4)..)?;
    }
}
