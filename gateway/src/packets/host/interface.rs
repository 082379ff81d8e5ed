//! The interface that the packet path shares with the host.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};

use quickmatch_byway::layout::MAX_PACKET;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, ipproto, netdevice};

use super::super::orders::Setup;
use super::super::xsk;
use super::steering::Steering;

/// The most addresses that a path may have.
const MAX_ADDRESSES: usize = 16;

/// Each takes 8 MiB, and two descriptors of one message.
const MAX_QUEUES: u32 = 64;

const ETHTOOL_GCHANNELS: u32 = 0x3c;

/// An interface whose frames for some addresses go to the packet path. Dropping it undoes that.
pub struct Interface {
    setup: Setup,
    queues: u32,
    steering: Steering,
    /// A raw socket for each family that the path has.
    raw: [Option<OwnedFd>; 2],
    /// It has the card listen where IPv6 neighbours ask for addresses.
    _groups: Option<UdpSocket>,
}

impl Interface {
    /// Takes `addresses`, which must not be the host's own, on the interface called `name`.
    pub fn attach(name: &str, addresses: &[IpAddr]) -> io::Result<Self> {
        check(addresses)?;
        let probe =
            net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let index = netdevice::name_to_index(&probe, name)?;
        let ask = |request, data| ask(&probe, name, request, data);
        let ([family, _, mac @ ..], [low, high, ..]) =
            (ask(libc::SIOCGIFHWADDR, None)?, ask(libc::SIOCGIFMTU, None)?);
        if u16::from(family) != libc::ARPHRD_ETHER {
            return Err(io::Error::other("it is not Ethernet"));
        }
        let mut channels = [ETHTOOL_GCHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
        // A driver that does not say has one.
        _ = self::ask(&probe, name, libc::SIOCETHTOOL, Some(&mut channels));
        let [.., receiving, _, _, combined] = channels;
        let queues = (receiving + combined).max(1);
        if queues > MAX_QUEUES {
            return Err(io::Error::other(format!(
                "it has {queues} queues, and may have {MAX_QUEUES}"
            )));
        }
        let raw = |family, is_used: bool| {
            let open = || {
                net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))
            };
            is_used.then(open).transpose().map_err(unprivileged)
        };
        let raw = [
            raw(AddressFamily::INET, addresses.iter().any(IpAddr::is_ipv4))?,
            raw(AddressFamily::INET6, addresses.iter().any(IpAddr::is_ipv6))?,
        ];
        let mtu = MAX_PACKET.min(u16::from_le_bytes([low, high]).into());
        let _groups = raw[1].as_ref().map(|_| join_groups(index, addresses)).transpose()?;
        let steering = Steering::attach(index, queues, addresses).map_err(unprivileged)?;
        let (addresses, must_copy) = (addresses.into(), steering.is_generic);
        let setup = Setup { index, mac, mtu, addresses, must_copy };
        Ok(Self { setup, queues, steering, raw, _groups })
    }

    /// The path's.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.setup.addresses
    }

    /// Has the host's kernel route a whole IP packet, if it has room.
    pub fn send(&self, packet: &[u8], to: IpAddr) {
        if let Some(socket) = &self.raw[usize::from(to.is_ipv6())] {
            _ = net::sendto(socket, packet, SendFlags::DONTWAIT, &SocketAddr::new(to, 0));
        }
    }

    /// What a new path is given.
    pub(super) fn sockets(&self) -> io::Result<(&Setup, Vec<[OwnedFd; 2]>)> {
        Ok((&self.setup, (0..self.queues).map(|_| xsk::prepare()).collect::<io::Result<_>>()?))
    }

    /// Once it has bound those. Frames are dropped whenever there is no path.
    pub(super) fn steer_to(&self, sockets: Vec<[OwnedFd; 2]>) -> io::Result<()> {
        (0..)
            .zip(sockets)
            .try_for_each(|(queue, [socket, _])| Ok(self.steering.insert(queue, &socket)?))
    }
}

fn check(addresses: &[IpAddr]) -> io::Result<()> {
    let refuse = |why: String| Err(io::Error::new(ErrorKind::InvalidInput, why));
    if !(1..=MAX_ADDRESSES).contains(&addresses.len()) {
        return refuse(format!("it must have from 1 to {MAX_ADDRESSES} addresses"));
    }
    let own = if_addrs::get_if_addrs()?;
    for &ip in addresses {
        if ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || ip != ip.to_canonical() {
            return refuse(format!("{ip} is not an address that a client could reach"));
        }
        if let Some(holder) = own.iter().find(|it| it.ip() == ip) {
            return refuse(format!(
                "{ip} is the host's own, on {}. Give one that is spare",
                holder.name
            ));
        }
    }
    Ok(())
}

fn join_groups(index: u32, addresses: &[IpAddr]) -> io::Result<UdpSocket> {
    let socket = UdpSocket::from(net::socket_with(
        AddressFamily::INET6,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?);
    for address in addresses {
        let IpAddr::V6(address) = address else { continue };
        let solicited = 0xff02_0000_0000_0000_0000_0001_ff00_0000 | address.to_bits() & 0xff_ffff;
        match socket.join_multicast_v6(&Ipv6Addr::from_bits(solicited), index) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            joined => joined?,
        }
    }
    Ok(socket)
}

/// Makes a request of an interface, and gives the start of its answer.
fn ask(
    socket: &OwnedFd,
    name: &str,
    request: libc::Ioctl,
    ethtool: Option<&mut [u32; 9]>,
) -> io::Result<[u8; 8]> {
    /// `struct ifreq`.
    #[repr(C)]
    struct Request([u8; libc::IFNAMSIZ], usize, [u8; 16]);

    let data = ethtool.map_or(0, |it| it.as_mut_ptr().expose_provenance());
    let mut message = Request([0; _], data, [0; _]);
    message.0[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(name.bytes())
        .for_each(|(place, it)| *place = it);
    // SAFETY: each of our requests writes only the message, or the `ethtool_channels` that it names.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut message) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(message.1.to_ne_bytes()),
    }
}

fn unprivileged(error: Errno) -> io::Error {
    match error {
        Errno::PERM | Errno::ACCESS => io::Error::other(
            "that needs root, or CAP_BPF, CAP_IPC_LOCK, CAP_NET_ADMIN and CAP_NET_RAW",
        ),
        Errno::BUSY | Errno::EXIST => io::Error::other("it already has an XDP program"),
        error => error.into(),
    }
}
