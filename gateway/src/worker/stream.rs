//! A TCP socket, whose payloads go straight from shared memory and come straight into it.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::task::spawn_local;

use super::frame::Kind;
use super::give_way;
use super::line::{Line, Parcel};
use super::office::Office;
use super::span::{Span, Spans};
use super::uring::{Piece, Uring};

/// A shorter message costs less to copy than to pin, and shares a system call with its neighbours.
const LARGE: u32 = 16 << 10;

/// The most that is read and thrown away, for a guest that has gone.
const MAX_DRAINED: usize = 64 << 20;

pub struct Stream {
    pub socket: TcpStream,
    pub office: Rc<Office>,
    /// Until the kernel has refused that, or has copied all the same, which costs it more.
    sends_in_place: Rc<Cell<bool>>,
}

impl Stream {
    pub fn new(socket: OwnedFd, office: Rc<Office>) -> io::Result<Self> {
        let socket = TcpStream::from_std(socket.into())?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, office, sends_in_place: Rc::new(true.into()) })
    }

    /// Sends `first`, and then `parcels`.
    pub async fn send<'a>(
        &self,
        line: &Line,
        mut first: Spans<'a>,
        parcels: &'a [Rc<Parcel>],
    ) -> io::Result<()> {
        for parcel in parcels {
            let copied = match self.large(line, parcel).filter(|_| self.sends_in_place.get()) {
                Some((uring, mut piece)) => {
                    self.write(&mut first, true).await?;
                    self.send_in_place(uring, &mut piece, parcel).await;
                    first.extend([Span::of(&parcel.memory, piece.offsets.clone())]);
                    piece.offsets.len() as u64
                }
                None => {
                    first.extend(parcel.spans());
                    parcel.label.len.into()
                }
            };
            self.office.count(|it| it.copied_to_send += copied);
        }
        self.write(&mut first, false).await
    }

    /// Fills `parcels`.
    pub async fn receive(&self, line: &Line, parcels: &[Parcel]) -> io::Result<()> {
        let mut small = Spans::default();
        for parcel in parcels {
            match self.large(line, parcel) {
                Some((uring, mut piece)) => {
                    self.read(&mut small).await?;
                    self.receive_in_place(uring, &mut piece).await?;
                    small.extend([Span::of(&parcel.memory, piece.offsets)]);
                }
                None => small.extend(parcel.spans()),
            }
        }
        self.read(&mut small).await
    }

    pub async fn write(&self, spans: &mut Spans<'_>, has_more: bool) -> io::Result<()> {
        while !spans.is_empty() {
            let send = || spans.send(self.socket.as_fd(), has_more);
            self.socket.async_io(Interest::WRITABLE, send).await?;
        }
        Ok(())
    }

    pub async fn read(&self, spans: &mut Spans<'_>) -> io::Result<()> {
        while !spans.is_empty() {
            let receive = || spans.receive(self.socket.as_fd());
            if self.socket.async_io(Interest::READABLE, receive).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    /// Says that nothing more will be sent.
    pub fn finish(&self) {
        _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
    }

    /// Reads to the end. To close a socket with bytes unread would lose those still to be sent.
    pub async fn drain(&self) {
        let mut scrap = vec![0; 64 << 10];
        for _ in 0..MAX_DRAINED / scrap.len() {
            if self.read(&mut scrap.as_mut_slice().into()).await.is_err() {
                return;
            }
        }
    }

    /// Waits until the peer is known to be lost.
    pub async fn failed(&self) {
        _ = self.socket.ready(Interest::ERROR).await;
    }

    fn large<'a>(&self, line: &Line, parcel: &'a Parcel) -> Option<(&Rc<Uring>, Piece<'a>)> {
        let is_large = parcel.label.kind != Kind::Bytes && parcel.label.len >= LARGE;
        let uring = self.office.uring.as_ref().filter(|_| is_large)?;
        let (offsets, registered) = (parcel.pieces[0].clone(), line.registered(parcel));
        Some((uring, Piece { memory: &parcel.memory, offsets, registered }))
    }

    /// What is left of `piece` must be sent plainly, which also finds any fault of the socket's.
    async fn send_in_place(&self, uring: &Rc<Uring>, piece: &mut Piece<'_>, parcel: &Rc<Parcel>) {
        while !piece.offsets.is_empty() && self.sends_in_place.get() {
            let operation = uring.send(self.socket.as_fd(), piece);
            let Ok(len @ 1..) = operation.moved().await else {
                return self.sends_in_place.set(false);
            };
            piece.offsets.start += len;
            self.office.count(|it| it.by_io_uring += len as u64);
            // The guest has its buffer back once the peer has acknowledged it. No later one waits.
            let (parcel, office, goes_on) =
                (parcel.clone(), self.office.clone(), self.sends_in_place.clone());
            spawn_local(async move {
                if operation.was_copied().await {
                    goes_on.set(false);
                    office.count(|it| it.copied_to_send += len as u64);
                }
                drop(parcel);
            });
            give_way(piece.offsets.len()).await;
        }
    }

    /// Likewise.
    async fn receive_in_place(&self, uring: &Rc<Uring>, piece: &mut Piece<'_>) -> io::Result<()> {
        while !piece.offsets.is_empty() {
            let len = match uring.receive(self.socket.as_fd(), piece).moved().await {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => len,
                Err(_) => break,
            };
            piece.offsets.start += len;
            self.office.count(|it| it.by_io_uring += len as u64);
            give_way(piece.offsets.len()).await;
        }
        Ok(())
    }
}
