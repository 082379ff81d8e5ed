//! The far end of a guest's network card.
//!
//! Every guest is alone on a network of two addresses, which are the same for all of them. Its TCP
//! and UDP end here, and go on as the flows of a [`Gateway`](crate::Gateway). No packet is ever
//! forwarded, so a guest can reach only what the policy opens, and be reached only by
//! what is admitted.

mod connection;
mod dhcp;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod inbound;
mod outbound;
mod router;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io;
use std::io::ErrorKind::{UnexpectedEof, WouldBlock};
use std::mem::replace;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use quickmatch_abi::flow::RESOLVER;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use smoltcp::wire::EthernetAddress;
use tokio::io::Interest;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, Sleep, sleep};

use self::router::Router;
use crate::engine::Outbox;
use crate::{Denial, Held, Policy};

pub(crate) const ROUTER: Ipv4Addr = *RESOLVER.ip();
pub(crate) const GUEST: Ipv4Addr = Ipv4Addr::new(169, 254, 100, 6);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
pub(crate) const ROUTER_MAC: EthernetAddress = EthernetAddress([0x06, 0, 0, 0, 0, 1]);

const MTU: usize = 1500;
pub(crate) const MAX_FRAME: usize = MTU + smoltcp::wire::ETHERNET_HEADER_LEN;

/// How many frames are read before other tasks get a turn.
const BATCH: usize = 64;

/// One guest's network. Dropping it closes all of the guest's connections.
pub struct Link {
    /// It is no stream, but this is Tokio's safe way to learn that a socket is ready.
    socket: UnixStream,
    /// The card itself, while it is lent and `socket` leads to the borrower.
    lent: Option<UnixStream>,
    router: Router,
    epoch: Instant,
}

impl Link {
    /// A link to wherever `policy` allows for a card whose address is `mac`, and the card's end: a
    /// `SOCK_SEQPACKET` socket of Ethernet frames. Call it inside a Tokio runtime.
    pub fn pair(policy: Arc<Policy>, mac: [u8; 6]) -> io::Result<(Self, OwnedFd)> {
        let ((socket, theirs), router) = (frames()?, Router::new(policy, EthernetAddress(mac)));
        Ok((Self { socket, lent: None, router, epoch: Instant::now() }, theirs))
    }

    /// Puts a borrower between the card and this. It is given the card, and a socket for the frames
    /// that it does not want. Closing that gives the card back.
    pub fn lend(&mut self) -> io::Result<[OwnedFd; 2]> {
        let card = self.lent.as_ref().unwrap_or(&self.socket).as_fd().try_clone_to_owned()?;
        let (ours, theirs) = frames()?;
        self.lent.get_or_insert(replace(&mut self.socket, ours));
        Ok([card, theirs])
    }

    /// The guest's TCP connections. The id of each is its port in the guest.
    pub fn held(&self) -> Vec<Held> {
        self.router.held().collect()
    }

    /// Resets the connections that a restored guest's template [held](Self::held).
    pub fn sever(&mut self, connections: &[Held]) {
        connections.iter().for_each(|held| self.router.sever(held));
    }

    /// Carries `stream` to the guest's `port`, from the next [`Self::run`] on.
    pub fn admit(&mut self, stream: TcpStream, port: u16) {
        self.router.admit(stream, port);
    }

    /// Carries traffic until the card's end is closed, telling `denied` of denials that are worth a
    /// line in a log. Dropping the future loses nothing.
    pub async fn run(&mut self, mut denied: impl FnMut(Denial)) -> io::Error {
        let mut alarm = pin!(sleep(Default::default()));
        loop {
            let ended = poll_fn(|cx| match self.turn(cx, alarm.as_mut(), &mut denied) {
                Ok(()) => Poll::Pending,
                Err(error) => Poll::Ready(error),
            });
            match (ended.await, self.lent.take()) {
                (_, Some(card)) => self.socket = card,
                (error, None) => return error,
            }
        }
    }

    /// Does a bounded amount of work, and arranges for `cx` to be woken when there is more.
    fn turn(
        &mut self,
        cx: &mut Context,
        mut alarm: Pin<&mut Sleep>,
        denied: &mut impl FnMut(Denial),
    ) -> io::Result<()> {
        self.router.set_time(self.epoch.elapsed());
        let mut has_more = self.poll_read(cx, denied)?.is_ready();
        let due = self.router.advance(cx);
        let was_full = !self.router.outbound.has_room();
        _ = self.poll_write(cx)?;
        // With no room nothing that is due can be sent, and it is the socket that wakes us.
        if self.router.outbound.has_room() {
            has_more |= was_full;
            if let Some(due) = due.map(|due| self.epoch + due) {
                alarm.as_mut().reset(due);
                has_more |= due <= Instant::now() || alarm.poll(cx).is_ready();
            }
        }
        if has_more {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    /// It is ready once it has read a whole batch.
    fn poll_read(
        &mut self,
        cx: &mut Context,
        denied: &mut impl FnMut(Denial),
    ) -> Poll<io::Result<()>> {
        let mut frame = [0; MAX_FRAME];
        for _ in 0..BATCH {
            ready!(self.socket.poll_read_ready(cx))?;
            let receive =
                || Ok(rustix::net::recv(&self.socket, &mut frame, RecvFlags::DONTWAIT)?.0);
            match self.socket.try_io(Interest::READABLE, receive) {
                Ok(0) if is_closed(&self.socket)? => return Poll::Ready(Err(UnexpectedEof.into())),
                Err(error) if error.kind() == WouldBlock => {}
                len => self.router.receive(&frame[..len?]).into_iter().for_each(&mut *denied),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let frames = &mut self.router.outbound.frames;
        while let Some(frame) = frames.front() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            ready!(self.socket.poll_write_ready(cx))?;
            let send = || Ok(rustix::net::send(&self.socket, frame, flags)?);
            match self.socket.try_io(Interest::WRITABLE, send) {
                Ok(_) => _ = frames.pop_front(),
                Err(error) if error.kind() == WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

fn frames() -> io::Result<(UnixStream, OwnedFd)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (ours, theirs) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    Ok((UnixStream::from_std(ours.into())?, theirs))
}

/// Reading cannot tell the end from an empty frame.
pub(crate) fn is_closed(socket: impl AsFd) -> io::Result<bool> {
    Ok(poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default()))? > 0)
}
