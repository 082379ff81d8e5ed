//! A TCP client that follows a script. Its numbers count from what it has heard, so that its lies
//! reach every state.

use std::net::SocketAddrV4;
use std::time::Duration;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
};

use super::mend;

const FIN: u8 = 1;
const SYN: u8 = 2;
const ACK: u8 = 16;

/// A segment's flags, the errors in its two numbers, its window, its length and its options. Then
/// the wait after it, and a byte for the target's own use.
pub type Step = [u8; 8];

pub struct Client {
    from: SocketAddrV4,
    to: SocketAddrV4,
    /// What the server expects next.
    seq: TcpSeqNumber,
    /// The end of what the server has sent, and its start.
    ack: TcpSeqNumber,
    origin: TcpSeqNumber,
    /// Whether the server has sent it any data.
    pub is_served: bool,
}

impl Client {
    pub fn new(from: SocketAddrV4, to: SocketAddrV4) -> Self {
        let (ack, origin) = Default::default();
        // Its numbers soon wrap.
        Self { from, to, seq: TcpSeqNumber(i32::MAX - 100), ack, origin, is_served: false }
    }

    /// An IP packet. Each byte of its payload is the low byte of its own sequence number.
    pub fn segment(&self, &[flags, seq, ack, window, len, options, ..]: &Step) -> Vec<u8> {
        let seq = self.seq.0.wrapping_add(error(seq));
        // A segment size, and a scale for windows.
        let options = &[2, 4, 0, options, 3, 3, options % 16, 1][..if options > 0 { 8 } else { 0 }];
        let len = if len < 128 { len.into() } else { i32::from(len - 127) * 11 };
        let mut bytes = [&[0; 40], options].concat();
        bytes.extend((0..len).map(|at| seq.wrapping_add(at) as u8));
        let (src_addr, dst_addr, payload_len) = (*self.from.ip(), *self.to.ip(), bytes.len() - 20);
        Ipv4Repr { src_addr, dst_addr, next_header: IpProtocol::Tcp, payload_len, hop_limit: 64 }
            .emit(&mut Ipv4Packet::new_unchecked(&mut bytes), &ChecksumCapabilities::ignored());
        bytes[33] = flags;
        let mut tcp = TcpPacket::new_unchecked(&mut bytes[20..]);
        tcp.set_src_port(self.from.port());
        tcp.set_dst_port(self.to.port());
        tcp.set_seq_number(TcpSeqNumber(seq));
        tcp.set_ack_number(TcpSeqNumber(self.ack.0.wrapping_add(error(ack))));
        tcp.set_header_len(20 + options.len() as u8);
        tcp.set_window_len(u16::from(window).pow(2));
        mend(&mut bytes);
        bytes
    }

    /// Checks an answer from a server whose bytes count up from zero.
    pub fn hear(&mut self, packet: &[u8]) {
        let (ip, checks) = (Ipv4Packet::new_checked(packet).unwrap(), Default::default());
        let Ipv4Repr { src_addr, dst_addr, .. } = Ipv4Repr::parse(&ip, &checks).unwrap();
        let tcp = TcpPacket::new_checked(ip.payload()).unwrap();
        let tcp = TcpRepr::parse(&tcp, &src_addr.into(), &dst_addr.into(), &checks).unwrap();
        assert_eq!(SocketAddrV4::new(src_addr, tcp.src_port), self.to);
        assert_eq!(SocketAddrV4::new(dst_addr, tcp.dst_port), self.from);
        match tcp.control {
            TcpControl::Rst => return,
            TcpControl::Syn => (self.origin, self.ack) = (tcp.seq_number + 1, tcp.seq_number),
            _ => {}
        }
        let first = tcp.seq_number.0.wrapping_sub(self.origin.0);
        let is_keep_alive = tcp.payload == [0];
        assert!(is_keep_alive || (first..).zip(tcp.payload).all(|(at, &byte)| at as u8 == byte));
        self.is_served |= !is_keep_alive && !tcp.payload.is_empty();
        self.seq = tcp.ack_number.unwrap();
        self.ack = self.ack.max(tcp.seq_number + tcp.segment_len());
    }
}

/// The time before each of the server's turns after a step. That is up to four minutes, and there may
/// be no turn before the next segment.
pub fn waits(&[.., wait, _]: &Step) -> impl Iterator<Item = Duration> {
    let waits = [Duration::ZERO, Duration::from_millis(4 * u64::from(wait).pow(2))];
    waits.into_iter().filter(move |_| wait != 1)
}

/// Mostly a few bytes, and sometimes many segments or half of all the numbers.
fn error(byte: u8) -> i32 {
    match i32::from(byte.cast_signed()) {
        few @ -64..64 => few,
        far @ 120.. => i32::MAX - (127 - far),
        far @ ..-120 => i32::MIN + (128 + far),
        many => (many - 63 * many.signum()) * 2816,
    }
}

/// An exchange, a window that closes, a buffer that fills, bytes after a FIN, and bytes beyond the
/// buffer. Each step ends with `own`.
pub fn scripts(own: u8) -> [Vec<u8>; 5] {
    let step = |flags, [seq, ack]: [i8; 2], window, len, wait| {
        let options = if flags == SYN { 247 } else { 0 };
        [flags, seq.cast_unsigned(), ack.cast_unsigned(), window, len, options, wait, own]
    };
    let data = |flags, seq, len| step(flags, [seq, 0], 255, len, 2);
    let closed = |ack, wait| step(ACK, [0, ack], 0, 0, wait);
    let (idle, last) = (data(ACK, 0, 0), data(ACK | FIN, 0, 5));
    [
        &[idle, data(ACK, 0, 20), idle, last, idle, idle][..],
        &[idle, closed(-6, 0), closed(0, 20), closed(0, 200)],
        &[&[data(ACK, 0, 255); 60][..], &[last]].concat(),
        &[data(ACK, 0, 20), last, data(ACK, 0, 20), idle],
        &[step(ACK, [0, 0], 255, 0, 1), step(ACK, [90, 0], 255, 9, 1), data(ACK, 115, 9)],
    ]
    .map(|rest| [&[data(SYN, 0, 0)], rest].concat().concat())
}
