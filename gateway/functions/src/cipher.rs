//! Decrypts the TCP that goes to the VM, and encrypts what comes from it. It does not authenticate.
//!
//! On the network each direction is 16 random bytes, and then AES-256-CTR with those as its first
//! counter block. The VM sees neither nonce. Room is made for them by moving each side's SYN, so
//! every byte of data has the same sequence number on both sides, and SACK needs no translation.

mod connection;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod keystream;
#[cfg(test)]
mod tests;

use std::env;

use connection::Connection;
use keystream::{Keystream, NONCE, Nonces};
use quickmatch_byway::Right::{FilterNet, FilterVm, RxNet, RxVm, XformNet, XformVm};
use quickmatch_byway::{Direction, Error, MAX_PACKET, Packet, Tcp, Verdict};

use crate::flows::{Flows, Key};
use crate::{Failure, open};

const CONNECTIONS: usize = 32768;

/// The kinds of TCP option that matter here.
const END: u8 = 0;
const NOTHING: u8 = 1;
const MSS: u8 = 2;
const FAST_OPEN: u8 = 34;

struct Cipher {
    keystream: Keystream,
    nonces: Nonces,
    connections: Flows<Connection>,
}

pub fn run() -> Result<(), Failure> {
    let mut key = [0; 32];
    hex::decode_to_slice(env::var("KEY").unwrap_or_default(), &mut key)
        .map_err(|_| "cipher needs KEY in its environment, as 64 hex digits")?;
    let mut cipher = Cipher::new(key)?;
    let byway = open(&[RxNet, RxVm, XformVm, XformNet, FilterVm, FilterNet])?;
    Ok(byway.run(|packet, _| cipher.convert(packet))?)
}

impl Cipher {
    fn new(key: [u8; 32]) -> std::io::Result<Self> {
        let connections = Flows::new(CONNECTIONS);
        Ok(Self { keystream: Keystream::new(key), nonces: Nonces::new()?, connections })
    }

    fn convert(&mut self, packet: &mut Packet<'_>) -> Result<Verdict, Error> {
        let Some(mut tcp) = packet.tcp() else { return Ok(Verdict::Drop) };
        let key = Key::of(packet);
        // An urgent byte would leave the stream, and put the keystream out of step.
        tcp.flags &= !Tcp::URG;
        if tcp.has(Tcp::SYN | Tcp::RST) {
            packet.set_payload_len(0)?;
        }
        let verdict = if tcp.has(Tcp::SYN) {
            self.syn(key, packet, &mut tcp)?
        } else if let Some(connection) = self.connections.get(&key) {
            let was = connection.is_established();
            let verdict = match packet.direction() {
                Direction::ToVm => connection.decrypt(&self.keystream, packet, &mut tcp)?,
                Direction::ToNet => connection.encrypt(&self.keystream, packet, &mut tcp)?,
            };
            if connection.is_established() != was {
                self.connections.set_established(key, !was);
            }
            verdict
        } else if packet.payload().is_empty() {
            // This lets a forgotten connection close.
            Verdict::Pass
        } else {
            Verdict::Drop
        };
        // A reset's acknowledgement counts only as the answer to a SYN.
        if packet.direction() == Direction::ToNet && tcp.has(Tcp::SYN | Tcp::RST) {
            tcp.ack = tcp.ack.wrapping_sub(NONCE as u32);
        }
        packet.set_tcp(tcp)?;
        Ok(verdict)
    }

    /// Only the VM's answer begins a connection here, so a forged SYN disturbs none.
    fn syn(&mut self, key: Key, packet: &mut Packet<'_>, tcp: &mut Tcp) -> Result<Verdict, Error> {
        match (packet.direction(), tcp.has(Tcp::ACK)) {
            (Direction::ToVm, false) => {
                let headers = if key.client.is_ipv4() { 40 } else { 60 };
                // A SYN has lost its payload, so the rest is options.
                edit_options(&mut packet.bytes_mut()?[headers..], (MAX_PACKET - headers) as u16);
                tcp.seq = tcp.seq.wrapping_add(NONCE as u32);
            }
            (Direction::ToNet, true) => {
                if !self.connections.get(&key).is_some_and(|known| known.is_opened_by(*tcp)) {
                    self.connections.insert(key, Connection::new(*tcp, self.nonces.draw()));
                }
                tcp.seq = tcp.seq.wrapping_sub(NONCE as u32);
            }
            _ => return Ok(Verdict::Drop),
        }
        Ok(Verdict::Pass)
    }
}

/// Has the VM leave room for a nonce in its segments, and send none before the handshake ends.
fn edit_options(mut options: &mut [u8], most: u16) {
    loop {
        let len = match *options {
            [NOTHING, ..] => 1,
            [kind, len @ 2..=u8::MAX, ..] if kind != END => len.into(),
            _ => return,
        };
        let Some((option, rest)) = options.split_at_mut_checked(len) else { return };
        match option {
            [MSS, _, high, low] => {
                let size = u16::from_be_bytes([*high, *low]).min(most);
                [*high, *low] = size.saturating_sub(NONCE as u16).max(1).to_be_bytes();
            }
            [FAST_OPEN, ..] => option.fill(NOTHING),
            _ => {}
        }
        options = rest;
    }
}
