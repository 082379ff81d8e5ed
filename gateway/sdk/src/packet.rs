//! A view of one IP packet. Its lengths are checked once, and then kept here.

use std::array;
use std::net::{IpAddr, SocketAddr};

use crate::{Error, MAX_PACKET, Right};

pub const IPV4_HEADER: usize = 20;
pub const IPV6_HEADER: usize = 40;
pub const TCP_HEADER: usize = 20;
pub const UDP_HEADER: usize = 8;

/// Which way a packet is going.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the network to the VM.
    ToVm,
    /// From the VM to the network.
    ToNet,
}

/// What an IP packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// A TCP segment.
    Tcp = 6,
    /// A UDP datagram.
    Udp = 17,
}

/// Some of a TCP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tcp {
    /// The sequence number.
    pub seq: u32,
    /// The acknowledgement number.
    pub ack: u32,
    /// [`Tcp::SYN`] and the like.
    pub flags: u8,
}

/// The room that a packet is in.
#[derive(Debug)]
pub enum Bytes<'a> {
    ReadOnly(&'a [u8]),
    Writable(&'a mut [u8]),
}

/// A whole TCP or UDP packet, over IPv4 or IPv6.
///
/// To change it needs its direction's xform right. The gateway then fills in its checksums.
#[derive(Debug)]
pub struct Packet<'a> {
    room: Bytes<'a>,
    direction: Direction,
    protocol: Protocol,
    /// Where the TCP or UDP header starts.
    transport: usize,
    /// Where the payload does.
    payload: usize,
    len: usize,
    pub(crate) changed: bool,
}

impl Direction {
    pub(crate) fn rx(self) -> Right {
        [Right::RxNet, Right::RxVm][self as usize]
    }

    pub(crate) fn tx(self) -> Right {
        [Right::TxVm, Right::TxNet][self as usize]
    }

    pub(crate) fn xform(self) -> Right {
        [Right::XformVm, Right::XformNet][self as usize]
    }

    pub(crate) fn filter(self) -> Right {
        [Right::FilterVm, Right::FilterNet][self as usize]
    }
}

impl Tcp {
    /// The sender has no more to send.
    pub const FIN: u8 = 0x01;
    /// It opens a connection.
    pub const SYN: u8 = 0x02;
    /// It abandons one.
    pub const RST: u8 = 0x04;
    /// The data should not wait for more.
    pub const PSH: u8 = 0x08;
    /// The acknowledgement number counts.
    pub const ACK: u8 = 0x10;
    /// The urgent pointer does.
    pub const URG: u8 = 0x20;

    /// Whether any of these flags is set.
    #[inline]
    pub fn has(self, flags: u8) -> bool {
        self.flags & flags != 0
    }
}

impl<'a> Packet<'a> {
    /// Views the first `len` bytes of `room`, in which the packet may grow. It is for tests.
    pub fn new(direction: Direction, room: &'a mut [u8], len: usize) -> Result<Self, Error> {
        Self::parse(direction, Bytes::Writable(room), len)
    }

    #[inline]
    pub(crate) fn parse(direction: Direction, room: Bytes<'a>, len: usize) -> Result<Self, Error> {
        match room.get().get(..len).and_then(measure) {
            Some((protocol, transport, payload)) => {
                Ok(Self { room, direction, protocol, transport, payload, len, changed: false })
            }
            None => Err(Error::Unsuitable),
        }
    }

    /// Which way it is going.
    #[inline]
    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// What it carries.
    #[inline]
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// Who sent it.
    #[inline]
    pub fn source(&self) -> SocketAddr {
        self.end(0)
    }

    /// Whom it is for.
    #[inline]
    pub fn destination(&self) -> SocketAddr {
        self.end(1)
    }

    /// Its TCP header, if it has one.
    #[inline]
    pub fn tcp(&self) -> Option<Tcp> {
        (self.protocol == Protocol::Tcp).then(|| Tcp {
            seq: u32::from_be_bytes(self.field(self.transport + 4)),
            ack: u32::from_be_bytes(self.field(self.transport + 8)),
            flags: self.bytes()[self.transport + 13],
        })
    }

    /// All of it, from the IP header on.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.room.get()[..self.len]
    }

    /// What follows its headers.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.bytes()[self.payload..]
    }

    /// All of it. The gateway refuses a change to its protocol, addresses or ports.
    #[inline]
    pub fn bytes_mut(&mut self) -> Result<&mut [u8], Error> {
        let Bytes::Writable(room) = &mut self.room else {
            return Err(Error::Lacks(self.direction.xform()));
        };
        self.changed = true;
        Ok(&mut room[..self.len])
    }

    /// What follows its headers.
    #[inline]
    pub fn payload_mut(&mut self) -> Result<&mut [u8], Error> {
        let start = self.payload;
        Ok(&mut self.bytes_mut()?[start..])
    }

    /// Cuts the payload or adds zeros to it, and sets the IP and UDP lengths.
    ///
    /// With TCP, keeping both ends' sequence numbers in step is up to the function.
    pub fn set_payload_len(&mut self, len: usize) -> Result<(), Error> {
        let Bytes::Writable(room) = &mut self.room else {
            return Err(Error::Lacks(self.direction.xform()));
        };
        let len = self.payload.saturating_add(len);
        if len > room.len().min(MAX_PACKET) {
            return Err(Error::TooLong);
        }
        room[self.len.min(len)..len].fill(0);
        set_lengths(&mut room[..len], self.protocol, self.transport);
        (self.len, self.changed) = (len, true);
        Ok(())
    }

    /// Writes back what [`tcp`](Self::tcp) gave.
    pub fn set_tcp(&mut self, tcp: Tcp) -> Result<(), Error> {
        if self.protocol != Protocol::Tcp {
            return Err(Error::Unsuitable);
        }
        let start = self.transport;
        tcp.write(&mut self.bytes_mut()?[start..]);
        Ok(())
    }

    #[inline]
    fn end(&self, which: usize) -> SocketAddr {
        let address = match self.transport {
            IPV4_HEADER => IpAddr::from(self.field::<4>(12 + 4 * which)),
            _ => IpAddr::from(self.field::<16>(8 + 16 * which)),
        };
        SocketAddr::new(address, u16::from_be_bytes(self.field(self.transport + 2 * which)))
    }

    #[inline]
    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        let field = &self.bytes()[at..at + N];
        array::from_fn(|index| field[index])
    }
}

impl Tcp {
    pub(crate) fn write(self, header: &mut [u8]) {
        header[4..8].copy_from_slice(&self.seq.to_be_bytes());
        header[8..12].copy_from_slice(&self.ack.to_be_bytes());
        header[13] = self.flags;
    }
}

impl Bytes<'_> {
    #[inline]
    fn get(&self) -> &[u8] {
        match self {
            Self::ReadOnly(bytes) => bytes,
            Self::Writable(bytes) => bytes,
        }
    }
}

/// A packet's protocol, and where its TCP or UDP header and its payload start.
#[inline]
pub fn measure(packet: &[u8]) -> Option<(Protocol, usize, usize)> {
    let (transport, protocol) = match packet.first()? {
        0x45 => (IPV4_HEADER, packet.get(9)?),
        0x60..=0x6f => (IPV6_HEADER, packet.get(6)?),
        _ => return None,
    };
    let (protocol, header) = match protocol {
        6 => match usize::from(packet.get(transport + 12)? >> 4) * 4 {
            ..TCP_HEADER => return None,
            header => (Protocol::Tcp, header),
        },
        17 => (Protocol::Udp, UDP_HEADER),
        _ => return None,
    };
    let payload = transport + header;
    (payload..=MAX_PACKET).contains(&packet.len()).then_some((protocol, transport, payload))
}

/// Makes a packet's headers agree with its length.
pub fn set_lengths(packet: &mut [u8], protocol: Protocol, transport: usize) {
    let [whole, carried] = [0, transport].map(|from| ((packet.len() - from) as u16).to_be_bytes());
    match transport {
        IPV4_HEADER => packet[2..4].copy_from_slice(&whole),
        _ => packet[4..6].copy_from_slice(&carried),
    }
    if protocol == Protocol::Udp {
        packet[transport + 4..][..2].copy_from_slice(&carried);
    }
}
