//! Sending and receiving through io_uring. The ring can do nothing else, since no filter sees into it.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;
use std::task::{Poll, Waker};

use io_uring::register::Restriction;
use io_uring::types::Fd;
use io_uring::{IoUring, cqueue, opcode, squeue};
use quickmatch_ivshmem_device::Mapping;
use tokio::io::Interest;
use tokio::task::spawn_local;

use super::STEP;
use crate::span::Span;
use crate::watched::watch;

/// How many connections may have their buffers registered. The kernel keeps those in memory.
const REGISTRATIONS: u16 = 128;

const COMPLETIONS: u32 = 4096;

/// How often an entry is offered to a kernel that has no memory for it.
const TRIES: usize = 100;

// From `linux/io_uring.h`.
const REGISTER_BUFFERS_UPDATE: u8 = 16;
const SEND_ZC_REPORT_USAGE: u16 = 1 << 3;
const NOTIF_USAGE_ZC_COPIED: u32 = 1 << 31;

pub struct Uring {
    ring: RefCell<IoUring>,
    slots: RefCell<HashMap<u64, Slot>>,
    last_id: Cell<u64>,
    unregistered: RefCell<Vec<u16>>,
}

/// An operation that the kernel has been given.
struct Slot {
    results: VecDeque<i32>,
    /// What the kernel may still read or write.
    memory: Option<Rc<Mapping>>,
    waker: Option<Waker>,
    is_abandoned: bool,
}

/// Dropping it cancels it.
pub struct Operation {
    uring: Rc<Uring>,
    id: u64,
}

/// Memory that the kernel has pinned, until this is dropped.
pub struct Registration {
    uring: Rc<Uring>,
    index: u16,
}

/// Some of a mapping, with its registration if it has one.
pub struct Piece<'a> {
    pub memory: &'a Rc<Mapping>,
    pub offsets: Range<usize>,
    pub registered: Option<u16>,
}

impl Uring {
    /// It fails before Linux 6.0, and where io_uring is forbidden. Call it inside a `LocalSet`.
    pub fn open() -> io::Result<Rc<Self>> {
        let ring = IoUring::builder().setup_r_disabled().setup_cqsize(COMPLETIONS).build(8)?;
        let codes = [
            opcode::SendZc::CODE,
            opcode::ReadFixed::CODE,
            opcode::Recv::CODE,
            opcode::AsyncCancel::CODE,
        ];
        let mut allowed = Vec::from(codes.map(Restriction::sqe_op));
        allowed.push(Restriction::register_op(REGISTER_BUFFERS_UPDATE));
        ring.submitter().register_buffers_sparse(REGISTRATIONS.into())?;
        ring.submitter().register_restrictions(&mut allowed)?;
        ring.submitter().register_enable_rings()?;

        // SAFETY: the ring has the descriptor open.
        let descriptor =
            unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }.try_clone_to_owned()?;
        let watched = watch(descriptor, Interest::READABLE)?;
        let (slots, last_id) = Default::default();
        let unregistered = Vec::from_iter(0..REGISTRATIONS).into();
        let uring = Rc::new(Self { ring: ring.into(), slots, last_id, unregistered });
        let own = uring.clone();
        spawn_local(async move {
            while let Ok(mut ready) = watched.readable().await {
                ready.clear_ready();
                own.reap();
            }
        });
        Ok(uring)
    }

    pub fn register(self: &Rc<Self>, span: Span) -> io::Result<Registration> {
        let index = self.unregistered.borrow_mut().pop().ok_or(io::ErrorKind::OutOfMemory)?;
        let registration = Registration { uring: self.clone(), index };
        self.update(index, span.start(), span.len()).and(Ok(registration))
    }

    /// Begins to send some of `piece` with no copy. The first result is how much. Its memory must
    /// then be left alone until [`Operation::was_copied`].
    pub fn send(self: &Rc<Self>, socket: BorrowedFd, piece: &Piece) -> Operation {
        let (start, len) = piece.step();
        let entry = opcode::SendZc::new(Fd(socket.as_raw_fd()), start, len)
            .buf_index(piece.registered)
            .flags(libc::MSG_NOSIGNAL | libc::MSG_WAITALL)
            .zc_flags(SEND_ZC_REPORT_USAGE);
        self.begin(entry.build(), piece)
    }

    /// Begins to fill some of `piece`. The result is how much.
    pub fn receive(self: &Rc<Self>, socket: BorrowedFd, piece: &Piece) -> Operation {
        let ((start, len), socket) = (piece.step(), Fd(socket.as_raw_fd()));
        let entry = match piece.registered {
            Some(index) => opcode::ReadFixed::new(socket, start, len, index).build(),
            None => opcode::Recv::new(socket, start, len).build(),
        };
        self.begin(entry, piece)
    }

    fn begin(self: &Rc<Self>, entry: squeue::Entry, piece: &Piece) -> Operation {
        let (id, memory) = (self.last_id.get() + 1, Some(piece.memory.clone()));
        self.last_id.set(id);
        let slot = Slot { results: VecDeque::new(), memory, waker: None, is_abandoned: false };
        self.slots.borrow_mut().insert(id, slot);
        self.submit(entry.user_data(id));
        Operation { uring: self.clone(), id }
    }

    fn submit(&self, entry: squeue::Entry) {
        // SAFETY: any memory that it names is its slot's, until the kernel has said its last of it.
        let pushed = unsafe { self.ring.borrow_mut().submission().push(&entry) };
        // After `EAGAIN` or `EBUSY`, the kernel wants completions taken and then another try.
        let is_taken = |_| {
            _ = self.ring.borrow().submit();
            self.reap();
            self.ring.borrow_mut().submission().is_empty()
        };
        // One that stayed in the queue would later act on whichever socket then had its number.
        assert!(pushed.is_ok() && (0..TRIES).any(is_taken), "io_uring took no entry");
    }

    fn reap(&self) {
        let (mut ring, mut slots) = (self.ring.borrow_mut(), self.slots.borrow_mut());
        loop {
            for completion in ring.completion() {
                let Some(slot) = slots.get_mut(&completion.user_data()) else { continue };
                slot.results.push_back(completion.result());
                slot.memory.take_if(|_| !cqueue::more(completion.flags()));
                slot.waker.take().into_iter().for_each(Waker::wake);
                if slot.is_abandoned && slot.memory.is_none() {
                    slots.remove(&completion.user_data());
                }
            }
            // The kernel keeps what did not fit until it is next entered. `EBUSY` means that it has more.
            let is_stuck = |error: io::Error| error.raw_os_error() != Some(libc::EBUSY);
            if !ring.submission().cq_overflow() || ring.submit().is_err_and(is_stuck) {
                return;
            }
        }
    }

    fn update(&self, index: u16, start: *mut u8, len: usize) -> io::Result<()> {
        let vector = libc::iovec { iov_base: start.cast(), iov_len: len };
        // SAFETY: the kernel pins the pages, so it never reaches others at the same addresses.
        unsafe {
            self.ring.borrow().submitter().register_buffers_update(index.into(), &[vector], None)
        }
    }
}

impl Piece<'_> {
    fn step(&self) -> (*mut u8, u32) {
        let span = Span::of(self.memory, self.offsets.clone());
        (span.start(), span.len().min(STEP) as u32)
    }
}

impl Operation {
    /// How many bytes it moved.
    pub async fn moved(&self) -> io::Result<usize> {
        let result = self.next().await.unwrap_or(0);
        result.try_into().map_err(|_| io::Error::from_raw_os_error(-result))
    }

    /// Waits until the kernel is done with what was sent, and says whether it copied that after all.
    pub async fn was_copied(&self) -> bool {
        self.next().await.is_none_or(|usage| usage.cast_unsigned() & NOTIF_USAGE_ZC_COPIED != 0)
    }

    async fn next(&self) -> Option<i32> {
        poll_fn(|cx| {
            let mut slots = self.uring.slots.borrow_mut();
            match slots.get_mut(&self.id) {
                Some(slot) if slot.results.is_empty() && slot.memory.is_some() => {
                    slot.waker = Some(cx.waker().clone());
                    Poll::Pending
                }
                slot => Poll::Ready(slot.and_then(|it| it.results.pop_front())),
            }
        })
        .await
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let mut slots = self.uring.slots.borrow_mut();
        if let Some(slot) = slots.remove(&self.id).filter(|slot| slot.memory.is_some()) {
            slots.insert(self.id, Slot { is_abandoned: true, ..slot });
            drop(slots);
            self.uring.submit(opcode::AsyncCancel::new(self.id).build());
        }
    }
}

impl Registration {
    pub fn index(&self) -> u16 {
        self.index
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        _ = self.uring.update(self.index, std::ptr::null_mut(), 0);
        self.uring.unregistered.borrow_mut().push(self.index);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use quickmatch_ivshmem_device::Monitor;

    use super::super::tests::{eventually, test};
    use super::*;

    fn memory() -> Rc<Mapping> {
        Mapping::new(Monitor::new(64 << 20).unwrap().allocate(1).unwrap(), 1).unwrap().into()
    }

    #[test]
    fn more_completions_than_the_ring_holds_all_arrive() {
        test(async {
            let (uring, (ours, mut theirs)) = (Uring::open().unwrap(), UnixStream::pair().unwrap());
            let piece = Piece { memory: &memory(), offsets: 0..1, registered: None };
            let count = 2 * COMPLETIONS as usize + 1;
            let all = Vec::from_iter((0..count).map(|_| uring.receive(ours.as_fd(), &piece)));
            theirs.write_all(&vec![7; count]).unwrap();
            for operation in all {
                assert_eq!(operation.moved().await.unwrap(), 1);
            }
        });
    }

    #[test]
    fn an_operation_that_is_dropped_lets_go_of_its_socket_and_its_memory() {
        test(async {
            let (uring, (ours, mut theirs)) = (Uring::open().unwrap(), UnixStream::pair().unwrap());
            let memory = memory();
            let piece = Piece { memory: &memory, offsets: 0..1, registered: None };
            let operation = uring.receive(ours.as_fd(), &piece);
            drop(ours);
            assert_eq!(Rc::strong_count(&memory), 2);
            drop(operation);
            eventually(|| (Rc::strong_count(&memory) == 1).then_some(())).await;
            assert_eq!(theirs.read(&mut [0]).unwrap(), 0);
        });
    }
}
