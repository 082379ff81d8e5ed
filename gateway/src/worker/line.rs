//! The worker's end of a connection, whose other end is a hostile guest's.
//!
//! All its futures must be polled by one task, since a ring of the bell wakes only one.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};

use quickmatch_abi::shm::connection::{self, *};
use quickmatch_ivshmem_device::{Heard, Mapping, Wire};
use quickmatch_protocol::{self as protocol, Share};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::yield_now;

use super::frame::{Head, Kind, Label, MAX_MESSAGES, STATES, nonsense};
use super::office::Office;
use super::uring::Registration;
use crate::orders::Lender;
use crate::span::{Shared, Span};
use crate::watched::watch;

type End = connection::End<Shared>;

pub const MAX_BYTES: usize = End::MAX_BYTES;

/// With its header, it has room only once the guest has taken all that came before.
const WHOLE_RING: Record = Record::Bytes(RING_SIZE - 8);

/// Half of an end's buffers, so that the guest can fill the others while these are sent.
const FULL_BATCH: usize = BUFFERS as usize / 4 * BUFFER_SIZE;

pub struct Line {
    pub office: Rc<Office>,
    lender: Lender,
    end: RefCell<End>,
    memory: Rc<Mapping>,
    /// Of its buffers, from when io_uring first needs them.
    registration: OnceCell<Option<Registration>>,
    bell: AsyncFd<OwnedFd>,
    socket: AsyncFd<OwnedFd>,
    wire: Wire,
    /// The guest has left, or has broken the rules.
    is_gone: Cell<bool>,
    /// Who waits for room. A buffer that this end puts back rings no bell.
    starving: Cell<Option<Waker>>,
    /// What [`Self::collect`] has given of the guest's state.
    told: Cell<u64>,
}

/// A message in shared memory. If it is a buffer from the guest, dropping it puts that back.
pub struct Parcel {
    pub label: Label,
    pub memory: Rc<Mapping>,
    pub pieces: Pieces,
    loan: Option<(Weak<Line>, u8)>,
}

/// Messages from the guest, which stay in its ring until they are [released](Line::release).
pub struct Batch {
    pub head: Head,
    pub parcels: Vec<Rc<Parcel>>,
    entries: Vec<Entry>,
}

impl Line {
    pub fn new(
        (wire, share): (protocol::Wire<OwnedFd>, Share<OwnedFd>),
        side: Side,
        lender: Lender,
        office: Rc<Office>,
    ) -> io::Result<Rc<Self>> {
        let memory = Rc::new(Mapping::new(share, 1)?);
        let follow = |it: &OwnedFd| watch(it.try_clone()?, Interest::READABLE);
        Ok(Rc::new(Self {
            office,
            lender,
            end: End::new(Shared(memory.clone()), side).into(),
            memory,
            registration: OnceCell::new(),
            bell: follow(&wire.own_bell)?,
            socket: follow(&wire.socket)?,
            wire: Wire(wire),
            is_gone: false.into(),
            starving: None.into(),
            told: 0.into(),
        }))
    }

    /// The next that the guest has sent, or has to say of its state. `None` once it has gone.
    pub async fn collect(self: &Rc<Self>) -> io::Result<Option<Batch>> {
        let batch = self.until(|end, _| {
            // These come first: whatever was sent before them can then be seen.
            let (is_gone, state) = (self.is_gone.get(), end.states()[1] & STATES);
            let (mut entries, mut bytes, mut is_all) = (Vec::<Entry>::new(), 0, true);
            while let Some(entry) =
                end.peek(entries.last().map(|it| it.next)).map_err(|_| nonsense())?
            {
                is_all = entries.len() < MAX_MESSAGES && bytes < FULL_BATCH;
                if !is_all {
                    break;
                }
                bytes += entry.record.bytes();
                entries.push(entry);
            }
            let state =
                self.told.get() | end.states()[1] & ACCEPTED | if is_all { state } else { 0 };
            let has_news = self.told.replace(state) != state || !entries.is_empty();
            Ok(if has_news { Some(Some((entries, state))) } else { is_gone.then_some(None) })
        });
        let pack = |(entries, state): (Vec<Entry>, _)| {
            let parcels = entries.iter().map(|entry| self.parcel(entry).map(Rc::new));
            let parcels = parcels.collect::<io::Result<Vec<_>>>()?;
            let head = Head { labels: parcels.iter().map(|it| it.label).collect(), state };
            Ok(Batch { head, parcels, entries })
        };
        batch.await.and_then(|it| it.map(pack).transpose()).inspect_err(|_| self.is_gone.set(true))
    }

    /// Gives the guest back the room that a batch took.
    pub async fn release(&self, batch: Batch) {
        batch.entries.iter().for_each(|entry| self.ring(self.end.borrow_mut().consume(entry)));
        let is_bulk = batch.head.labels.iter().any(|it| it.len as usize >= MAX_BYTES);
        drop(batch);
        // Or a stream that never had to wait would keep the thread from the others.
        if is_bulk {
            yield_now().await;
        }
    }

    /// Gives the guest what `head` lists, as it has room. `fill` writes the bytes, in order.
    pub async fn deliver(
        &self,
        head: &Head,
        mut fill: impl AsyncFnMut(&[Parcel]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.announce(head.state & ACCEPTED);
        let mut labels = head.labels.iter().copied().peekable();
        while let Some(label) = labels.next() {
            if let Kind::Region | Kind::SharedRegion = label.kind {
                // One at a time, or a reader that stalls would take all of its domain's room.
                self.room(|end| end.reserve(WHOLE_RING)).await?;
                let record = Record::Region(label.chunks, label.len);
                let memory = Rc::new(self.office.allocate(self.lender, label.chunks).await?);
                let pieces = [0..label.len as usize, 0..0];
                let parcel = [Parcel { label, memory, pieces, loan: None }];
                fill(&parcel).await?;
                self.wire.give(parcel[0].memory.share(label.kind == Kind::SharedRegion)?)?;
                self.ring(self.end.borrow_mut().send(record));
                continue;
            }
            let mut parcels = vec![self.room(|end| self.place(end, label)).await?];
            while let Some(&label @ Label { kind: Kind::Bytes | Kind::Buffer, .. }) = labels.peek()
                && let Ok(Some(parcel)) = self.place(&mut self.end.borrow_mut(), label)
            {
                parcels.push(parcel);
                labels.next();
            }
            fill(&parcels).await?;
            self.ring(self.end.borrow_mut().publish());
        }
        self.announce(head.state);
        if head.labels.iter().any(|it| it.len as usize >= MAX_BYTES) {
            yield_now().await;
        }
        Ok(())
    }

    /// The same for plain bytes, of which `fill` says how many it wrote.
    pub async fn deliver_some(
        &self,
        fill: impl FnOnce(&Parcel) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let label = Label::new(Kind::Bytes, MAX_BYTES as u32, 0)?;
        let pieces = self.room(|end| end.reserve(Record::Bytes(label.len))).await?;
        let len = fill(&Parcel { label, memory: self.memory.clone(), pieces, loan: None })?;
        if len > 0 {
            self.ring(self.end.borrow_mut().send(Record::Bytes(len as u32)));
        }
        Ok(len)
    }

    /// Adds to this end's state.
    pub fn announce(&self, bits: u64) {
        let mut end = self.end.borrow_mut();
        if bits & !end.states()[0] != 0 {
            self.ring(end.announce(bits));
        }
    }

    pub async fn gone(&self) {
        poll_fn(|cx| if self.listen(cx) { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// The number by which io_uring knows the memory of `parcel`, if it does.
    pub fn registered(&self, parcel: &Parcel) -> Option<u16> {
        let buffers = Span::of(&self.memory, buffer_at(0)..buffer_at(BUFFERS));
        let register = || self.office.uring.as_ref()?.register(buffers).ok();
        (parcel.label.kind == Kind::Buffer).then_some(())?;
        self.registration.get_or_init(register).as_ref().map(Registration::index)
    }

    fn parcel(self: &Rc<Self>, entry: &Entry) -> io::Result<Parcel> {
        let (mut memory, mut pieces, mut loan) = (self.memory.clone(), entry.pieces.clone(), None);
        let (kind, chunks) = match entry.record {
            Record::Bytes(_) => (Kind::Bytes, 0),
            Record::Buffer(index, _) => {
                loan = Some((Rc::downgrade(self), index));
                (Kind::Buffer, 0)
            }
            Record::Region(chunks, len) => {
                // A guest passes a region before it says so.
                let Heard::Region(share) = self.wire.hear() else { return Err(nonsense()) };
                (memory, pieces) = (Mapping::new(share, chunks)?.into(), [0..len as usize, 0..0]);
                (if memory.is_shared() { Kind::SharedRegion } else { Kind::Region }, chunks)
            }
        };
        let label = Label::new(kind, entry.record.bytes() as u32, chunks)?;
        Ok(Parcel { label, memory, pieces, loan })
    }

    /// Pushes the record of a message that is not a region, if there is room.
    fn place(&self, end: &mut End, label: Label) -> Result<Option<Parcel>, Broken> {
        let mut record = Record::Bytes(label.len);
        if label.kind == Kind::Buffer {
            let Some(index) = end.reserve(Record::Buffer(0, label.len))?.and_then(|_| end.get())
            else {
                return Ok(None);
            };
            record = Record::Buffer(index, label.len);
        }
        let pieces = end.reserve(record)?.inspect(|_| end.push(record));
        Ok(pieces.map(|pieces| Parcel { label, memory: self.memory.clone(), pieces, loan: None }))
    }

    /// Waits until `take` finds room. It fails with [`ErrorKind::BrokenPipe`] once the guest has gone.
    async fn room<T>(&self, take: impl Fn(&mut End) -> Result<Option<T>, Broken>) -> io::Result<T> {
        let attempt = |end: &mut End, cx: &mut Context| {
            // This forgets what was lacking last time, which nobody else may do.
            end.has_news();
            let taken = take(end).ok().filter(|_| !self.is_gone.get());
            self.is_gone.set(taken.is_none());
            self.starving.set(matches!(taken, Some(None)).then(|| cx.waker().clone()));
            Ok(taken.ok_or(ErrorKind::BrokenPipe)?)
        };
        self.until(attempt).await
    }

    async fn until<T>(
        &self,
        mut attempt: impl FnMut(&mut End, &mut Context) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        poll_fn(|cx| {
            self.listen(cx);
            let end = &mut *self.end.borrow_mut();
            let outcome = attempt(end, cx).transpose().or_else(|| {
                end.doze();
                attempt(end, cx).transpose()
            });
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Has the task woken when the guest rings or goes, and says whether it has gone.
    fn listen(&self, cx: &mut Context) -> bool {
        for watched in [&self.bell, &self.socket] {
            while !self.is_gone.get()
                && let Poll::Ready(ready) = watched.poll_read_ready(cx)
            {
                match ready {
                    Ok(mut ready) if !ready.ready().is_read_closed() => ready.clear_ready(),
                    _ => self.is_gone.set(true),
                }
            }
        }
        self.is_gone.get()
    }

    fn ring(&self, Wake(is_asleep): Wake) {
        if is_asleep {
            self.wire.ring();
        }
    }
}

impl Parcel {
    pub fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        self.pieces.iter().map(|piece| Span::of(&self.memory, piece.clone()))
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if let Some((line, index)) = &self.loan
            && let Some(line) = line.upgrade()
        {
            line.ring(line.end.borrow_mut().put(*index));
            line.starving.take().into_iter().for_each(Waker::wake);
        }
    }
}
