//! One UDP flow. Nothing waits to be sent: the socket's own buffer is the only one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{io, net};

use quickmatch_abi::flow::MAX_DATA;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use crate::news::{News, Reporter};

#[derive(Debug)]
pub struct Socket(UdpSocket);

impl Socket {
    /// A socket that hears only from `peer`.
    pub fn connect(peer: SocketAddr) -> io::Result<Self> {
        let any: IpAddr = match peer {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = net::UdpSocket::bind((any, 0))?;
        socket.connect(peer)?;
        socket.set_nonblocking(true)?;
        // What came between the bind and the connect could be from anyone.
        while socket.recv(&mut []).is_ok() {}
        UdpSocket::from_std(socket).map(Self)
    }

    /// Sends `datagram`, or drops it if there is no room.
    pub fn send(&self, datagram: &[u8]) -> io::Result<()> {
        // Tokio would take a new socket to be full until its reactor had turned.
        match rustix::net::send(&self.0, datagram, SendFlags::empty()) {
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Reports what arrives, until the socket fails.
    pub async fn listen(&self, reporter: &Reporter) -> io::Result<()> {
        let receive = || {
            let mut buffer = [0; MAX_DATA];
            let (len, _) = rustix::net::recv(&self.0, &mut buffer, RecvFlags::empty())?;
            Ok(buffer[..len].into())
        };
        loop {
            let datagram = self.0.async_io(Interest::READABLE | Interest::ERROR, receive).await?;
            reporter.tell(News::Data(datagram)).await;
        }
    }
}
