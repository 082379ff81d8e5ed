//! The XDP program that sends the path's frames to its sockets, and leaves all others to the host.
//!
//! It only compares bytes, so it is assembled here and the build needs no compiler for BPF.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};

/// Linux's verifier gives up whenever a signal comes, as one does for each child that ends.
const RETRIES: usize = 100;

// From `linux/bpf.h`.
const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
const FUNC_REDIRECT_MAP: i32 = 51;
const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
const XDP_FLAGS_SKB_MODE: u32 = 2;

const ADD: u8 = 0x07;
const LOAD_WIDE: u8 = 0x18;
const IF_ABOVE: u8 = 0x2d;
const IF_NOT_32: u8 = 0x56;
const LOAD_32: u8 = 0x61;
const LOAD_16: u8 = 0x69;
const LOAD_8: u8 = 0x71;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const SET: u8 = 0xb7;
const COPY: u8 = 0xbf;

type Instruction = [u8; 8];

/// The bytes that a frame must have at each of some offsets, which rise.
type Pattern = Vec<(usize, Vec<u8>)>;

/// The program stays attached until this is dropped, or the server dies.
pub struct Steering {
    sockets: OwnedFd,
    /// The driver refused the program, and the kernel runs it instead.
    pub is_generic: bool,
    _link: OwnedFd,
}

impl Steering {
    pub fn attach(interface: u32, queues: u32, addresses: &[IpAddr]) -> Result<Self> {
        // SAFETY: it names no memory.
        let sockets = unsafe { create(MAP_CREATE, &[MAP_TYPE_XSKMAP, 4, 4, queues]) }?;
        let code = assemble(addresses.iter().flat_map(patterns), sockets.as_raw_fd());
        let mut load = [0; 18];
        (load[0], load[1], load[17]) = (PROG_TYPE_XDP, code.len() as u32, ATTACH_XDP);
        load[2..6].copy_from_slice(
            [halves(code.as_ptr()), halves(c"Apache-2.0".as_ptr())].as_flattened(),
        );
        // SAFETY: the code and its licence are alive, and are only read.
        let program = unsafe { create(PROG_LOAD, &load) }?;
        // SAFETY: it names no memory.
        let link = |flags| unsafe {
            create(
                LINK_CREATE,
                &[program.as_raw_fd().cast_unsigned(), interface, ATTACH_XDP, flags],
            )
        };
        // A driver may refuse for its own reasons, such as its MTU. The kernel can then stand in.
        let native = link(0);
        let is_generic = native.is_err();
        Ok(Self { sockets, is_generic, _link: native.or_else(|_| link(XDP_FLAGS_SKB_MODE))? })
    }

    pub fn insert(&self, queue: u32, socket: &OwnedFd) -> Result<()> {
        let (map, socket) = ([self.sockets.as_raw_fd().cast_unsigned(), 0], socket.as_raw_fd());
        let update = [map, halves(&raw const queue), halves(&raw const socket)];
        // SAFETY: the key and the value are alive, are as long as the map's, and are only read.
        unsafe { bpf(MAP_UPDATE_ELEM, update.as_flattened()) }.map(drop)
    }
}

/// A packet for the address, and a neighbour's question about it.
fn patterns(address: &IpAddr) -> [Pattern; 2] {
    let kind = |kind: u16| (12, kind.to_be_bytes().to_vec());
    match address {
        IpAddr::V4(ip) => {
            [(0x0800, 30), (0x0806, 38)].map(|(it, at)| vec![kind(it), (at, ip.octets().into())])
        }
        IpAddr::V6(ip) => [
            vec![kind(0x86dd), (38, ip.octets().into())],
            vec![kind(0x86dd), (20, vec![58]), (54, vec![135]), (62, ip.octets().into())],
        ],
    }
}

fn assemble(patterns: impl Iterator<Item = Pattern>, sockets: i32) -> Vec<Instruction> {
    // Register 1 has the context. 2 and 3 are given the frame's start and end.
    let mut code = vec![op(LOAD_32, 2, 1, 0, 0), op(LOAD_32, 3, 1, 4, 0)];
    for pattern in patterns {
        let end = pattern.last().map_or(0, |(at, bytes)| at + bytes.len());
        let mut block =
            vec![op(COPY, 4, 2, 0, 0), op(ADD, 4, 0, 0, end as i32), op(IF_ABOVE, 4, 3, 0, 0)];
        for (at, piece) in
            pattern.iter().flat_map(|(at, bytes)| (*at..).step_by(4).zip(bytes.chunks(4)))
        {
            let load = [LOAD_8, LOAD_16, LOAD_32][piece.len() / 2];
            let value = piece.iter().rfold(0, |value, &byte| value << 8 | i32::from(byte));
            block.extend([op(load, 4, 2, at as i16, 0), op(IF_NOT_32, 4, 0, 0, value)]);
        }
        block.extend([
            // To the socket of the frame's own queue.
            op(LOAD_32, 2, 1, 16, 0),
            op(LOAD_WIDE, 1, 1, 0, sockets),
            [0; 8],
            op(SET, 3, 0, 0, XDP_DROP),
            op(CALL, 0, 0, 0, FUNC_REDIRECT_MAP),
            op(EXIT, 0, 0, 0, 0),
        ]);
        // Each jump is to the next block.
        for (after, instruction) in (0i16..).zip(block.iter_mut().rev()) {
            if [IF_ABOVE, IF_NOT_32].contains(&instruction[0]) {
                instruction[2..4].copy_from_slice(&after.to_le_bytes());
            }
        }
        code.extend(block);
    }
    code.extend([op(SET, 0, 0, 0, XDP_PASS), op(EXIT, 0, 0, 0, 0)]);
    code
}

fn op(code: u8, to: u8, from: u8, offset: i16, value: i32) -> Instruction {
    let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), value.to_le_bytes());
    [code, from << 4 | to, a, b, c, d, e, f]
}

fn halves<T>(pointer: *const T) -> [u32; 2] {
    let address = pointer.expose_provenance() as u64;
    [address as u32, (address >> 32) as u32]
}

/// # Safety
///
/// As for [`bpf`], with a command that makes a descriptor.
unsafe fn create(command: u32, attributes: &[u32]) -> Result<OwnedFd> {
    // SAFETY: the kernel has just made it.
    unsafe { bpf(command, attributes).map(|it| OwnedFd::from_raw_fd(it)) }
}

/// `attributes` is the start of `union bpf_attr`, whose rest the kernel takes for zeros.
///
/// # Safety
///
/// Each address in it must be good for what the command does there.
unsafe fn bpf(command: u32, attributes: &[u32]) -> Result<i32> {
    let mut retries = 0..RETRIES;
    loop {
        // SAFETY: our commands only read the attributes.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes))
        };
        match Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO) {
            _ if result >= 0 => return Ok(result as i32),
            Errno::AGAIN if retries.next().is_some() => {}
            errno => return Err(errno),
        }
    }
}
