//! A [`Machine`] in software, for tests and fuzzing.
//!
//! Its MMU walks the real page tables and caches what it finds until they are loaded again, so
//! a missing flush shows here as it would on hardware.

#[cfg(test)]
mod testing;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use quickmatch_abi::frame::{self, Boot, Gates, Invoke, Mount, Refresh, ToHost};
use quickmatch_abi::shm::device::{APERTURE, CHUNK};

#[cfg(test)]
pub use self::testing::*;
use crate::kernel::Kernel;
use crate::machine::*;
use crate::memory::PAGE_SIZE;

const KERNEL_ROOT: Frame = Frame(1);
const TABLES: Range<u32> = 2..512;
const VDSO: Frame = Frame(600);
const FRAMES: Range<u32> = 1024..1024 + 4096;
const IMAGE: Frame = Frame(1 << 20);

pub const MEMORY_MIB: u32 = 16;
pub const REFRESH: Refresh = Refresh { entropy: [1; 32], unix_ns: 1 << 60, tsc_khz: 1_000_000 };

/// Written by `quickmatch-image`, less the zeros at its end.
pub static STORED_IMAGE: &[u8] = include_bytes!("../fixtures/v1/code.erofs");

/// An ELF file's two headers. Each segment is its kind and its flags, its offset and its address,
/// and its sizes in the file and in memory.
pub fn elf(kind: u64, entry: u64, segments: &[[u64; 6]]) -> Vec<u8> {
    let (identity, machine, sizes) = (0x0001_0102_464c_457f, 0x1_003e_0000, 0x0038_0040 << 32);
    let header = [identity, 0, machine | kind, entry, 64, 0, sizes, segments.len() as u64];
    let segments = segments.iter().flat_map(|&[kind, flags, offset, address, file, memory]| {
        [flags << 32 | kind, offset, address, 0, file, memory, 4096]
    });
    header.into_iter().chain(segments).flat_map(u64::to_le_bytes).collect()
}

/// A program of one readable segment.
pub fn program() -> Vec<u8> {
    elf(2, 0x40_0078, &[[1, 5, 0, 0x40_0000, 120, 120]])
}

/// The frame that starts `/program` as a function.
pub fn function() -> Boot<'static> {
    Boot {
        refresh: REFRESH,
        mounts: vec![Mount::ROOT],
        argv: vec!["/program"],
        env: vec![],
        cwd: "/tmp",
        memory_mib: MEMORY_MIB,
        is_function: true,
        service_port: None,
        gates: Gates::On,
        trace: false,
    }
}

/// An invocation with the id `id`.
pub fn invocation() -> Invoke<'static> {
    Invoke {
        refresh: REFRESH,
        request_id: "id",
        deadline_ms: 5,
        function_arn: "arn",
        trace_id: "",
        client_context: "",
        last: false,
        streams: false,
        payload: b"[1]",
    }
}

/// What a thread does, in place of its instructions, until it traps.
pub type Step = Box<dyn FnOnce(&mut Registers) -> Trap>;

#[derive(Default)]
pub struct Simulator {
    pub timestamp: Cell<u64>,
    pub tick_ns: Cell<Option<u32>>,
    /// The registers, and one line.
    pub aperture: &'static [AtomicU64],
    /// Whichever thread runs takes the next.
    pub steps: RefCell<VecDeque<Step>>,
    /// The host sends the next each time that the guest waits with no time limit.
    pub frames: RefCell<VecDeque<Vec<u8>>>,
    image: &'static [u8],
    arrived: RefCell<Vec<u8>>,
    sent: RefCell<Vec<u8>>,
    ram: RefCell<HashMap<u32, Box<[u8; PAGE_SIZE]>>>,
    root: Cell<u32>,
    translations: RefCell<HashMap<usize, u64>>,
}

impl Simulator {
    /// One with protection keys, if it is given an aperture.
    pub fn with(image: &'static [u8], aperture: &'static [AtomicU64]) -> &'static Self {
        let machine = &*Box::leak(Box::new(Self { image, aperture, ..Self::default() }));
        machine.reset();
        machine
    }

    /// Two machines with protection keys, which have the same aperture.
    pub fn peers(image: &'static [u8]) -> [&'static Self; 2] {
        let aperture = &*Vec::from_iter((0..2 * CHUNK / 8).map(|_| AtomicU64::new(0))).leak();
        [(); 2].map(|()| Self::with(image, aperture))
    }

    /// Readies it for another kernel. A machine is never freed, so fuzzing must reuse one.
    pub fn reset(&self) {
        _ = (self.sent.take(), self.ram.take(), self.translations.take());
        if !self.aperture.is_empty() {
            let link = Frame(TABLES.end - 1).address() | 0x67;
            self.store(KERNEL_ROOT, 8 * (USER_END >> 39), &link.to_le_bytes());
        }
    }

    /// A kernel whose first process has been loaded.
    pub fn boot(&'static self) -> Rc<Kernel> {
        let kernel = Kernel::new(self, self.resources(), &function()).unwrap();
        kernel.start(&function()).unwrap();
        kernel
    }

    pub fn resources(&self) -> Resources {
        let (frames, images) = (vec![FRAMES], vec![Image { bytes: self.image, first: IMAGE }]);
        Resources {
            frames,
            tables: TABLES,
            kernel_root: KERNEL_ROOT,
            images,
            vdso: VDSO,
            gate: USER_END,
            aperture: self.aperture,
        }
    }

    /// Shows `check` the frames sent to the host since the last call.
    pub fn with_sent<T>(&self, check: impl FnOnce(&[ToHost]) -> T) -> T {
        let sent = self.sent.take();
        let (mut messages, mut rest) = (Vec::new(), &sent[..]);
        while let Some((message, size)) = frame::decode(rest).unwrap() {
            messages.push(message);
            rest = &rest[size..];
        }
        check(&messages)
    }

    /// The entry that maps an address, as it would be for a small page, and whether it is huge.
    pub fn leaf(&self, address: usize) -> Option<(u64, bool)> {
        let mut table = Frame(self.root.get());
        for shift in [39, 30, 21, 12] {
            let entry = Some(self.entry(table, address >> shift & 511)).filter(|e| e & 1 == 1)?;
            if shift == 12 || entry & 0x80 != 0 {
                let within = (address as u64 % (1 << shift)) & !0xfff;
                return Some((entry + within, shift == 21));
            }
            table = Frame::at(entry << 12 >> 12);
        }
        None
    }

    /// Calls `access` on each page of a range with its frame, the offset there, and the part.
    fn translate(
        &self,
        address: usize,
        len: usize,
        needed: u64,
        mut access: impl FnMut(Frame, usize, Range<usize>),
    ) -> Result<(), Fault> {
        let mut done = 0;
        while done < len {
            let (at, mut cache) = (address + done, self.translations.borrow_mut());
            let entry = cache.remove(&(at / PAGE_SIZE)).or_else(|| Some(self.leaf(at)?.0));
            let entry = entry.filter(|entry| entry & needed == needed).ok_or(Fault(at))?;
            cache.insert(at / PAGE_SIZE, entry);
            let end = len.min(done + PAGE_SIZE - at % PAGE_SIZE);
            access(Frame::at(entry << 12 >> 12), at % PAGE_SIZE, done..end);
            done = end;
        }
        Ok(())
    }

    fn store(&self, frame: Frame, offset: usize, bytes: &[u8]) {
        if let Some(shared) = frame.address().checked_sub(APERTURE) {
            for (at, &byte) in (shared as usize + offset..).zip(bytes) {
                let mut word = self.aperture[at / 8].load(Relaxed).to_le_bytes();
                word[at % 8] = byte;
                self.aperture[at / 8].store(u64::from_le_bytes(word), Relaxed);
            }
            return;
        }
        let mut ram = self.ram.borrow_mut();
        let page = ram.entry(frame.0).or_insert_with(|| Box::new([0; PAGE_SIZE]));
        page[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn load(&self, frame: Frame, offset: usize, bytes: &mut [u8]) {
        if let Some(shared) = frame.address().checked_sub(APERTURE) {
            let byte = |at: usize| self.aperture[at / 8].load(Relaxed).to_le_bytes()[at % 8];
            return (shared as usize + offset..).zip(bytes).for_each(|(at, out)| *out = byte(at));
        }
        let ram = self.ram.borrow();
        let page = match frame.0.checked_sub(IMAGE.0) {
            Some(page) => &self.image[page as usize * PAGE_SIZE..],
            None => ram.get(&frame.0).map_or(&[0; PAGE_SIZE], |page| &**page),
        };
        bytes.copy_from_slice(&page[offset..][..bytes.len()]);
    }
}

impl Machine for Simulator {
    fn seal(&self, _: Gates) -> bool {
        !self.aperture.is_empty()
    }

    fn run(&self, context: &mut Context) -> Trap {
        let step = self.steps.borrow_mut().pop_front().expect("a thread has nothing left to do");
        step(&mut context.registers)
    }

    fn save_extended(&self, _: &mut Context) {}

    fn load_extended(&self, _: &Context) {}

    fn publish_stale(&self, _: &[Cell<u64>]) {}

    fn extended_components(&self) -> u8 {
        0b111
    }

    fn set_ticking(&self, period_ns: Option<u32>) {
        self.tick_ns.set(period_ns);
    }

    fn timestamp(&self) -> u64 {
        self.timestamp.get()
    }

    fn publish_time(&self, _: TimeBase) {}

    fn read_frame(&self, frame: Frame, offset: usize, bytes: &mut [u8]) {
        assert!(FRAMES.contains(&frame.0));
        self.load(frame, offset, bytes);
    }

    fn write_frame(&self, frame: Frame, offset: usize, bytes: &[u8]) {
        assert!(FRAMES.contains(&frame.0));
        self.store(frame, offset, bytes);
    }

    fn entry(&self, table: Frame, index: usize) -> u64 {
        let mut bytes = [0; 8];
        self.load(table, 8 * index, &mut bytes);
        u64::from_le_bytes(bytes)
    }

    fn set_entry(&self, table: Frame, index: usize, entry: u64) {
        assert!(TABLES.contains(&table.0));
        self.store(table, 8 * index, &entry.to_le_bytes());
    }

    fn load_tables(&self, root: Frame) {
        self.root.set(root.0);
        self.translations.take();
    }

    fn flush(&self, addresses: Range<usize>) {
        self.translations.borrow_mut().retain(|page, _| !addresses.contains(&(page * PAGE_SIZE)));
    }

    fn read_user(&self, address: usize, bytes: &mut [u8]) -> Result<(), Fault> {
        self.translate(address, bytes.len(), 0b101, |frame, offset, part| {
            self.load(frame, offset, &mut bytes[part]);
        })
    }

    fn write_user(&self, address: usize, bytes: &[u8]) -> Result<(), Fault> {
        self.translate(address, bytes.len(), 0b111, |frame, offset, part| {
            assert!(FRAMES.contains(&frame.0) || LENT.contains(&address));
            self.store(frame, offset, &bytes[part]);
        })
    }

    fn ring(&self) {}

    fn read_shared(
        &self,
        offsets: Range<usize>,
        copy: &mut dyn FnMut(&[u8]) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let mut bytes = vec![0; offsets.len()];
        self.load(Frame::at(APERTURE), offsets.start, &mut bytes);
        copy(&bytes)
    }

    fn write_shared(
        &self,
        offsets: Range<usize>,
        copy: &mut dyn FnMut(&mut [u8]) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let mut bytes = vec![0; offsets.len()];
        copy(&mut bytes).map(|()| self.store(Frame::at(APERTURE), offsets.start, &bytes))
    }

    fn send(&self, bytes: &[u8]) {
        self.sent.borrow_mut().extend(bytes);
    }

    fn receive(&self, bytes: &mut Vec<u8>) -> usize {
        let arrived = self.arrived.take();
        bytes.extend(&arrived);
        arrived.len()
    }

    fn wait(&self, timeout_ns: Option<u64>) {
        let frame = || self.frames.borrow_mut().pop_front().expect("the guest waits for ever");
        match timeout_ns {
            Some(ns) => self.timestamp.update(|now| now + ns),
            None => self.arrived.borrow_mut().extend(frame()),
        }
    }
}
