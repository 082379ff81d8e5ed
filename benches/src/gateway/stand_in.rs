//! A host thread in a guest's place, at one end of a connection.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, ensure};
use quickmatch_abi::shm::connection::{Broken, End, Record, Side, Wake};
use quickmatch_ivshmem_device::{self as device, Mapping, Wire};
use quickmatch_protocol as protocol;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

type Words<'a> = &'a [AtomicU64];

const BELL: u64 = 0;
const GONE: u64 = 1;

/// Each message begins with its number. As with iperf3, the rest of it is left as it was.
pub struct StandIn<'a> {
    end: End<Words<'a>>,
    words: Words<'a>,
    wire: Wire,
    /// Its bell, and its peer's hang-up.
    events: OwnedFd,
}

/// Has `work` done at `end`, which is closed afterwards.
pub fn at<T>(
    end: device::End,
    side: Side,
    work: impl FnOnce(&mut StandIn) -> Result<T>,
) -> Result<T> {
    let (wire, share): (protocol::Wire<OwnedFd>, _) = end.into_parts();
    let memory = Mapping::new(share, 1)?;
    // SAFETY: the mapping is aligned, outlasts `work`, and is reached only by atomics here.
    #[expect(unsafe_code)]
    let words = unsafe { std::slice::from_raw_parts(memory.start().cast(), memory.size() / 8) };
    let events = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&events, &wire.own_bell, EventData::new_u64(BELL), EventFlags::IN | EventFlags::ET)?;
    epoll::add(&events, &wire.socket, EventData::new_u64(GONE), EventFlags::IN)?;
    work(&mut StandIn { end: End::new(words, side), words, wire: Wire(wire), events })
}

impl<'a> StandIn<'a> {
    /// What is too long for the ring goes in a buffer.
    pub fn send(&mut self, number: u64, len: u32) -> Result<()> {
        let record = match len as usize > End::<Words>::MAX_BYTES {
            true => Record::Buffer(self.until(|end| Ok(end.get()))?, len),
            false => Record::Bytes(len),
        };
        let [first, _] = self.until(|end| end.reserve(record))?;
        self.word(first.start)?.store(number, Relaxed);
        let wake = self.end.send(record);
        self.ring(wake);
        Ok(())
    }

    pub fn expect(&mut self, number: u64) -> Result<()> {
        let entry = self.until(|end| end.peek(None))?;
        ensure!(self.word(entry.pieces[0].start)?.load(Relaxed) == number, "a message is wrong");
        let wake = self.end.consume(&entry);
        self.ring(wake);
        if let Record::Buffer(index, _) = entry.record {
            let wake = self.end.put(index);
            self.ring(wake);
        }
        Ok(())
    }

    fn word(&self, offset: usize) -> Result<&AtomicU64> {
        self.words.get(offset / 8).context("a message is outside its connection")
    }

    fn ring(&self, Wake(is_asleep): Wake) {
        is_asleep.then(|| self.wire.ring());
    }

    fn until<T>(
        &mut self,
        attempt: impl Fn(&mut End<Words<'a>>) -> Result<Option<T>, Broken>,
    ) -> Result<T> {
        let mut is_gone = false;
        loop {
            self.end.has_news();
            if let Some(done) =
                attempt(&mut self.end).map_err(|_| anyhow!("the worker broke the rules"))?
            {
                return Ok(done);
            }
            ensure!(!is_gone, "the connection was reset");
            self.end.doze();
            if !self.end.has_news() {
                let mut both = [MaybeUninit::uninit(); 2];
                let (events, _) = epoll::wait(&self.events, &mut both, None)?;
                is_gone = events.iter().any(|it| { it.data }.u64() == GONE);
            }
            self.end.rouse();
        }
    }
}
