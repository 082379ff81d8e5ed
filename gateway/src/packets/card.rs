//! A Linux guest's card, which the path has borrowed from the guest's [`Link`](crate::Link).
//!
//! Packets for a published port are readdressed and go straight to the card. The guest's answers are
//! picked out, and all its other frames pass between it and the link as they are.

use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;

use quickmatch_protocol::GUEST_MAC;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use smoltcp::wire::{EthernetFrame, EthernetProtocol};

use super::desk::{Desk, Token};
use super::ether::{self, Mac};
use super::orders::Id;
use super::packet::{Packet, Way};
use crate::link::{GUEST, MAX_FRAME, ROUTER_MAC, is_closed};

/// The most frames that are read from each side in a turn.
const BURST: usize = 64;

const SENDING: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub struct Card {
    /// The guest's, and the link's.
    sockets: [OwnedFd; 2],
    /// A frame from each, for which the other has had no room.
    stalled: [Option<Vec<u8>>; 2],
    /// It may have something to do.
    pub is_lively: bool,
}

impl Card {
    pub fn new(id: Id, sockets: [OwnedFd; 2], desk: &Desk) -> io::Result<Self> {
        sockets.iter().try_for_each(|socket| desk.watch(socket, Token::Card(id)))?;
        Ok(Self { sockets, stalled: [None, None], is_lively: true })
    }

    pub fn close(self, desk: &Desk) {
        self.sockets.iter().for_each(|socket| desk.forget(socket));
    }

    /// Gives a packet to the guest's `port`, if it has room.
    pub fn deliver(&self, packet: Packet, port: u16) {
        if let Some(packet) = packet.readdress(SocketAddrV4::new(GUEST, port)) {
            let header = ether::header(GUEST_MAC, ROUTER_MAC.0, EthernetProtocol::Ipv4);
            _ = send(&self.sockets[0], &[&header, packet.bytes()].concat(), SENDING);
        }
    }

    /// Moves frames, until either side has gone. `published` gives the address at which a packet's
    /// client knows its service, and that client's neighbour, if it is one of the path's.
    pub fn run(
        &mut self,
        published: impl Fn(&Packet) -> Option<(SocketAddr, Mac)>,
        answers: &mut Vec<Packet>,
    ) -> io::Result<()> {
        let answer = |frame: &[u8]| {
            let frame = EthernetFrame::new_checked(frame).ok()?;
            let mut packet = Packet::parse(frame.payload().into(), Way::ToNet)?;
            // A connection of the guest's own is for the link's policy to judge.
            (packet.flow.service.ip() == GUEST && !packet.opens()).then_some(())?;
            let (SocketAddr::V4(service), neighbour) = published(&packet)? else { return None };
            packet.neighbour = Some(neighbour);
            packet.readdress(service)
        };
        let from_guest =
            self.pump(0, |frame| answer(frame).map(|it| answers.push(it)).is_some())?;
        self.is_lively = from_guest | self.pump(1, |_| false)?;
        Ok(())
    }

    /// Passes one side's frames to the other, unless they are `taken`. Says whether there may be more.
    fn pump(&mut self, side: usize, mut taken: impl FnMut(&[u8]) -> bool) -> io::Result<bool> {
        let (from, to, mut room) = (&self.sockets[side], &self.sockets[1 - side], [0; MAX_FRAME]);
        for _ in 0..BURST {
            let stalled = self.stalled[side].take();
            let frame = match &stalled {
                Some(frame) => frame,
                None => match recv(from, &mut room, RecvFlags::DONTWAIT) {
                    Ok((0, _)) if is_closed(from)? => return Err(Errno::PIPE.into()),
                    Ok((len, _)) if len == 0 || taken(&room[..len]) => continue,
                    Err(Errno::AGAIN) => return Ok(false),
                    received => &room[..received?.0],
                },
            };
            match send(to, frame, SENDING) {
                Err(Errno::AGAIN) => {
                    self.stalled[side] = Some(frame.into());
                    return Ok(false);
                }
                sent => _ = sent?,
            }
        }
        Ok(true)
    }
}
