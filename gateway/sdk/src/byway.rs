//! The loop that takes packets in batches, and sleeps when there are none.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use crate::layout::{CONTROL_FD, Control, MAX_RECORD, PACKET_FDS, SLOTS, VERSION, verdict};
use crate::shared::{Shared, Slots, unbuffered};
use crate::{Direction, Error, Outbox, Packet, Rights};

const BELL_FD: RawFd = 0;
const OUTPUT_FD: RawFd = 1;
/// The most packets of one lane that wait for each other's verdicts.
const BATCH: u32 = 32;

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It goes on, with any changes.
    Pass,
    /// It goes no further. This needs that direction's filter right.
    Drop,
}

/// A network function. An error from it ends [`Byway::serve`].
pub trait Function {
    /// Decides on a packet.
    fn packet(&mut self, packet: &mut Packet<'_>, outbox: &mut Outbox) -> Result<Verdict, Error>;

    /// Follows each batch of up to 64 packets, before the gateway has their verdicts.
    fn end_of_batch(&mut self, _outbox: &mut Outbox) -> Result<(), Error> {
        Ok(())
    }
}

/// A function's end of its byway.
pub struct Byway {
    bell: RawFd,
    control: &'static Control,
    lanes: [Option<Slots>; 2],
    answered: [u32; 2],
    outbox: Outbox,
}

impl Byway {
    /// Maps what the gateway started this process with. It works once.
    pub fn open() -> Result<Self, Error> {
        static OPENED: AtomicBool = AtomicBool::new(false);
        if OPENED.swap(true, Relaxed) {
            return Err(Error::NoByway);
        }
        Ok(Self::new(BELL_FD, Shared::map(CONTROL_FD, PACKET_FDS)?))
    }

    pub(crate) fn new(bell: RawFd, Shared { control, rights, requests, lanes }: Shared) -> Self {
        let answered = control.lanes.each_ref().map(|lane| lane.answered.0.load(Relaxed));
        let outbox = Outbox::new(&control.requests, requests, rights);
        Self { bell, control, lanes, answered, outbox }
    }

    /// What the function may do.
    pub fn rights(&self) -> Rights {
        self.outbox.rights
    }

    /// Like [`serve`](Self::serve), for a function with nothing to do at the end of a batch.
    pub fn run<F>(self, decide: F) -> Result<(), Error>
    where
        F: FnMut(&mut Packet<'_>, &mut Outbox) -> Result<Verdict, Error>,
    {
        self.serve(&mut Closure(decide))
    }

    /// Tells the gateway that the function is ready, and gives it packets until the byway ends.
    pub fn serve(mut self, function: &mut impl Function) -> Result<(), Error> {
        match self.work(function) {
            Err(Error::Io(error)) if is_the_end(&error) => Ok(()),
            other => other,
        }
    }

    fn work(&mut self, function: &mut impl Function) -> Result<(), Error> {
        self.control.version.0.store(VERSION, Release);
        self.ring()?;
        loop {
            let [to_vm, to_net] = self.waiting();
            if [to_vm, to_net] == [0, 0] {
                self.sleep()?;
                continue;
            }
            // A client's packet may answer one of the VM's, so those come first.
            self.answer(Direction::ToNet, to_net.min(BATCH), function)?;
            self.answer(Direction::ToVm, to_vm.min(BATCH), function)?;
            function.end_of_batch(&mut self.outbox)?;
            self.publish()?;
        }
    }

    fn waiting(&self) -> [u32; 2] {
        let offered = |lane: usize| self.control.lanes[lane].offered.0.load(Acquire);
        [0, 1].map(|lane| match self.lanes[lane] {
            Some(_) => offered(lane).wrapping_sub(self.answered[lane]),
            None => 0,
        })
    }

    fn answer(
        &mut self,
        direction: Direction,
        count: u32,
        function: &mut impl Function,
    ) -> Result<(), Error> {
        let lane = direction as usize;
        let (Some(slots), next) = (&mut self.lanes[lane], &mut self.answered[lane]) else {
            return Ok(());
        };
        for _ in 0..count {
            let label = &self.control.lanes[lane].labels[*next as usize % SLOTS];
            let len = label.load(Relaxed) & 0xffff;
            let mut packet = Packet::parse(direction, slots.get(*next), len as usize)?;
            let answer = match function.packet(&mut packet, &mut self.outbox)? {
                Verdict::Pass if packet.changed => verdict::CHANGED,
                Verdict::Pass => verdict::PASS,
                Verdict::Drop => {
                    self.outbox.rights.require(direction.filter())?;
                    verdict::DROP
                }
            };
            // The label already says PASS, and a store would take its cache line from the gateway.
            if answer != verdict::PASS {
                label.store(answer << 16 | packet.bytes().len() as u32, Relaxed);
            }
            *next = next.wrapping_add(1);
        }
        Ok(())
    }

    fn publish(&self) -> io::Result<()> {
        self.outbox.publish();
        for (lane, answered) in self.control.lanes.iter().zip(self.answered) {
            if lane.answered.0.load(Relaxed) != answered {
                lane.answered.0.store(answered, Release);
            }
        }
        fence(SeqCst);
        if self.control.gateway_sleeps.0.swap(0, Relaxed) == 0 { Ok(()) } else { self.ring() }
    }

    fn ring(&self) -> io::Result<()> {
        unbuffered(self.bell).write_all(&[0])
    }

    fn sleep(&self) -> io::Result<()> {
        self.control.function_sleeps.0.store(1, Relaxed);
        fence(SeqCst);
        if self.waiting() == [0, 0] {
            unbuffered(self.bell).read_exact(&mut [0])?;
        }
        self.control.function_sleeps.0.store(0, Relaxed);
        Ok(())
    }
}

/// Writes one record to the function's output, with one system call.
pub fn record(bytes: &[u8]) -> Result<(), Error> {
    if bytes.len() > MAX_RECORD {
        return Err(Error::TooLong);
    }
    Ok(unbuffered(OUTPUT_FD).write_all(bytes)?)
}

/// Whether the gateway has closed its end of a socket.
fn is_the_end(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

struct Closure<F>(F);

impl<F: FnMut(&mut Packet<'_>, &mut Outbox) -> Result<Verdict, Error>> Function for Closure<F> {
    fn packet(&mut self, packet: &mut Packet<'_>, outbox: &mut Outbox) -> Result<Verdict, Error> {
        self.0(packet, outbox)
    }
}
