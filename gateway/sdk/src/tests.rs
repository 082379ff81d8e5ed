//! Packets on their own, and both SDKs against a stand-in for the gateway.

mod gateway;
mod packets;
mod serving;

use std::net::SocketAddr;

use crate::build;
use crate::layout::SLOT;

/// A client's address and a service's, in each family.
fn ends() -> [[SocketAddr; 2]; 2] {
    [["192.0.2.1:5000", "10.0.0.5:80"], ["[2001:db8::1]:5000", "[fd00::5]:80"]]
        .map(|ends| ends.map(|end| end.parse().unwrap()))
}

fn datagram(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let mut room = [0xff; SLOT];
    let len = build::udp(&mut room, from, to, payload).unwrap();
    room[..len].to_vec()
}

/// From 192.0.2.1:5000 to 10.0.0.5:80, with seq 256, ack 512, four bytes of options and `hi`.
fn segment(flags: u8) -> Vec<u8> {
    let ip = [0x45, 0, 0, 46, 0, 0, 0x40, 0, 64, 6, 0, 0, 192, 0, 2, 1, 10, 0, 0, 5];
    let tcp = [0x13, 0x88, 0, 80, 0, 0, 1, 0, 0, 0, 2, 0, 0x60, flags, 1, 0, 0, 0, 0, 0];
    [&ip[..], &tcp, &[2, 4, 5, 0xb4], b"hi"].concat()
}
