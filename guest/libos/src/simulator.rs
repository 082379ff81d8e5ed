//! A [`Machine`] in software, for tests.
//!
//! Its MMU walks the real page tables and caches what it finds until they are loaded again, so
//! a missing flush shows here as it would on hardware.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use proptest::test_runner::{Config, RngSeed};
use quickmatch_abi::frame::{self, Boot, Gates, Refresh, ToHost};
use quickmatch_abi::shm::device::{APERTURE, CHUNK};

use crate::kernel::Kernel;
use crate::machine::*;
use crate::memory::{PAGE_SIZE, Physical};

const KERNEL_ROOT: Frame = Frame(1);
const TABLES: Range<u32> = 2..512;
const VDSO: Frame = Frame(600);
const FRAMES: Range<u32> = 1024..1024 + 4096;
const IMAGE: Frame = Frame(1 << 20);

pub const MEMORY_MIB: u32 = 16;
pub const REFRESH: Refresh = Refresh { entropy: [1; 32], unix_ns: 1 << 60, tsc_khz: 1_000_000 };

/// The entries of `/many` in the test image, which take several blocks.
pub const MANY: usize = 700;

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        cases: 64,
        failure_persistence: None,
        ..Config::default()
    }
}

/// The byte at an offset of `/data` in the test image.
pub fn data_byte(offset: usize) -> u8 {
    (offset % 253) as u8
}

/// A program of one readable segment, which the simulator never runs.
pub fn program() -> Vec<u8> {
    let words: [u64; 15] = [
        0x0001_0102_464c_457f,
        0,
        0x0000_0001_003e_0002,
        0x40_0078,
        64,
        0,
        0x0038_0040_0000_0000,
        1,
        0x0000_0005_0000_0001,
        0,
        0x40_0000,
        0,
        120,
        120,
        4096,
    ];
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// An image made by erofs-utils, so that the reader is checked against another's writer.
static TEST_IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let (root, image) = (folder.path().join("root"), folder.path().join("image"));
    std::fs::create_dir_all(root.join("many")).unwrap();
    for n in 0..MANY {
        std::fs::write(root.join(format!("many/file-{n}")), "").unwrap();
    }
    std::fs::write(root.join("data"), (0..20_000).map(data_byte).collect::<Vec<_>>()).unwrap();
    // syscall; cmp rax, -4096; then the same with a second `syscall` too close behind.
    std::fs::write(root.join("code"), b"\x0f\x05\x48\x3d\x00\xf0\x0f\x05\x90\x0f\x05\xc3").unwrap();
    std::fs::write(root.join("program"), program()).unwrap();
    std::fs::set_permissions(root.join("program"), PermissionsExt::from_mode(0o755)).unwrap();
    for (link, target) in [("link", "many/../data"), ("loop", "loop")] {
        std::os::unix::fs::symlink(Path::new(target), root.join(link)).unwrap();
    }
    let made =
        Command::new("mkfs.erofs").args(["-Enoinline_data", "-x-1"]).args([&image, &root]).output();
    assert!(made.expect("erofs-utils is installed").status.success());
    std::fs::read(image).unwrap()
});

pub fn image() -> Image {
    Image { bytes: &TEST_IMAGE, first: IMAGE }
}

#[derive(Default)]
pub struct Simulator {
    pub timestamp: Cell<u64>,
    /// The registers, and one line.
    pub aperture: &'static [AtomicU64],
    sent: RefCell<Vec<u8>>,
    ram: RefCell<HashMap<u32, Box<[u8; PAGE_SIZE]>>>,
    root: Cell<u32>,
    translations: RefCell<HashMap<usize, u64>>,
}

impl Simulator {
    pub fn new() -> &'static Self {
        Box::leak(Box::default())
    }

    /// Two machines with protection keys, which have the same aperture.
    pub fn peers() -> [&'static Self; 2] {
        let aperture = &*Vec::from_iter((0..2 * CHUNK / 8).map(|_| AtomicU64::new(0))).leak();
        [(); 2].map(|()| {
            let machine = &*Box::leak(Box::new(Self { aperture, ..Self::default() }));
            let link = Frame(TABLES.end - 1).address() | 0x67;
            machine.store(KERNEL_ROOT, 8 * (USER_END >> 39), &link.to_le_bytes());
            machine
        })
    }

    fn resources(&self) -> Resources {
        let (frames, images) = (vec![FRAMES], vec![image()]);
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

    pub fn physical(&'static self) -> Rc<Physical> {
        self.physical_with(Gates::On)
    }

    pub fn physical_with(&'static self, gates: Gates) -> Rc<Physical> {
        Rc::new(Physical::new(self, self.resources(), MEMORY_MIB, gates))
    }

    /// A kernel whose first process has been loaded.
    pub fn boot(&'static self) -> Rc<Kernel> {
        let boot = Boot {
            refresh: REFRESH,
            mounts: vec![quickmatch_abi::frame::Mount::ROOT],
            argv: vec!["/program"],
            env: vec![],
            cwd: "/tmp",
            memory_mib: MEMORY_MIB,
            is_function: true,
            service_port: None,
            gates: Gates::On,
            trace: false,
        };
        let kernel = Kernel::new(self, self.resources(), &boot).unwrap();
        kernel.start(&boot).unwrap();
        kernel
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

    /// Whether any page table or frame that the library OS was given holds anything.
    pub fn holds_data(&self) -> bool {
        self.ram.borrow().values().any(|page| page.iter().any(|&byte| byte != 0))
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
            Some(page) => &TEST_IMAGE[page as usize * PAGE_SIZE..],
            None => ram.get(&frame.0).map_or(&[0; PAGE_SIZE], |page| &**page),
        };
        bytes.copy_from_slice(&page[offset..][..bytes.len()]);
    }
}

impl Machine for Simulator {
    fn seal(&self, _: Gates) -> bool {
        !self.aperture.is_empty()
    }

    fn run(&self, _: &mut Context) -> Trap {
        unreachable!("tests make a thread's system calls for it")
    }

    fn save_extended(&self, _: &mut Context) {}

    fn load_extended(&self, _: &Context) {}

    fn publish_stale(&self, _: &[Cell<u64>]) {}

    fn extended_components(&self) -> u8 {
        0b111
    }

    fn set_ticking(&self, _: Option<u32>) {}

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

    fn receive(&self, _: &mut Vec<u8>) -> usize {
        unreachable!("tests hand frames over themselves")
    }

    fn wait(&self, _: Option<u64>) {}
}
