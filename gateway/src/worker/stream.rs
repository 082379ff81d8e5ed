//! A TCP socket, whose payloads go straight from shared memory and come straight into it.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::task::spawn_local;

use super::frame::Kind;
use super::give_way;
use super::line::{Line, Parcel};
use super::office::Office;
use super::uring::{Piece, Uring};
use crate::span::{Span, Spans};

/// A shorter message costs less to copy than to pin, and shares a system call with its neighbours.
const LARGE: usize = 16 << 10;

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
        // It fails only for a socket that is not TCP's, and so has no delay.
        _ = socket.set_nodelay(true);
        Ok(Self { socket, office, sends_in_place: Rc::new(true.into()) })
    }

    /// Sends `first`, and then `parcels`.
    pub async fn send<'a>(
        &self,
        line: &Line,
        mut first: Spans<'a>,
        parcels: &'a [Rc<Parcel>],
    ) -> io::Result<()> {
        for run in parcels.chunk_by(|a, b| adjoin(a, b)) {
            let (head, tail) = (&run[0], &run[run.len() - 1]);
            let mut offsets = head.pieces[0].start..tail.pieces[0].end;
            if let Some((uring, mut piece)) = self.large(line, head, &offsets)
                && self.sends_in_place.get()
            {
                self.write(&mut first, true).await?;
                self.send_in_place(uring, &mut piece, run).await;
                offsets = piece.offsets;
            }
            let left = [offsets, head.pieces[1].clone()].map(|it| Span::of(&head.memory, it));
            self.office.count(|it| it.copied_to_send += (left[0].len() + left[1].len()) as u64);
            first.extend(left);
        }
        self.write(&mut first, false).await
    }

    /// Fills `parcels`.
    pub async fn receive(&self, line: &Line, parcels: &[Parcel]) -> io::Result<()> {
        let mut small = Spans::default();
        for run in parcels.chunk_by(adjoin) {
            let (head, tail) = (&run[0], &run[run.len() - 1]);
            let mut offsets = head.pieces[0].start..tail.pieces[0].end;
            if let Some((uring, mut piece)) = self.large(line, head, &offsets) {
                self.read(&mut small).await?;
                self.receive_in_place(uring, &mut piece).await?;
                offsets = piece.offsets;
            }
            small.extend([offsets, head.pieces[1].clone()].map(|it| Span::of(&head.memory, it)));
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

    /// The `offsets` of a run that begins with `head`, if io_uring is to move them.
    fn large<'a>(
        &self,
        line: &Line,
        head: &'a Parcel,
        offsets: &Range<usize>,
    ) -> Option<(&Rc<Uring>, Piece<'a>)> {
        let is_large = head.label.kind != Kind::Bytes && offsets.len() >= LARGE;
        let uring = self.office.uring.as_ref().filter(|_| is_large)?;
        Some((
            uring,
            Piece {
                memory: &head.memory,
                offsets: offsets.clone(),
                registered: line.registered(head),
            },
        ))
    }

    /// What is left of `piece` must be sent plainly, which also finds any fault of the socket's.
    async fn send_in_place(&self, uring: &Rc<Uring>, piece: &mut Piece<'_>, run: &[Rc<Parcel>]) {
        while !piece.offsets.is_empty() && self.sends_in_place.get() {
            let operation = uring.send(self.socket.as_fd(), piece);
            let Ok(len @ 1..) = operation.moved().await else {
                return self.sends_in_place.set(false);
            };
            piece.offsets.start += len;
            self.office.count(|it| it.by_io_uring += len as u64);
            // The guest has its buffers back once the peer has acknowledged them. No later one waits.
            let (run, office, goes_on) =
                (run.to_vec(), self.office.clone(), self.sends_in_place.clone());
            spawn_local(async move {
                if operation.was_copied().await {
                    goes_on.set(false);
                    office.count(|it| it.copied_to_send += len as u64);
                }
                drop(run);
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

/// Whether one buffer ends where the next begins. One operation then moves both, and the kernel
/// acknowledges them once.
fn adjoin(a: &Parcel, b: &Parcel) -> bool {
    [a.label.kind, b.label.kind] == [Kind::Buffer; 2] && a.pieces[0].end == b.pieces[0].start
}
