//! What the vCPUs' threads share: every device, by its port or address.
//!
//! A vCPU only reads and writes registers. The work that they call for is done by the VM's own
//! thread, which hears of it through one `epoll` set.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use kvm_ioctls::{IoEventAddress, VcpuExit};
use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::Console;
use crate::devices::virtio::{Interrupts, Mmio, Named, Written};
use crate::devices::{Counts, Fault, I8042, Uart, Watch};
use crate::host::{Attempt, HostError};
use crate::kvm::Vm;
use crate::map::*;
use crate::memory::{Ram, Window};

/// An event's number is its device's, times this, plus that of the queue that was notified.
const CUES: u64 = 8;
/// In place of a queue: there may be work of any kind.
const NEWS: u64 = CUES - 1;
/// The number of an event that is only to wake the thread.
pub const WAKE: u64 = u64::MAX;

const SERIAL: u16 = SERIAL_PORTS.start;
const SERIAL_END: u16 = SERIAL_PORTS.end;
/// The enable bit, with the sleep type that the ACPI tables give for S5.
const TURN_OFF: u8 = 1 << 5 | 5 << 2;
const BOOTED: u8 = 123;

const EXITS: [&str; 4] = ["exit_io_in", "exit_io_out", "exit_mmio_read", "exit_mmio_write"];

/// An eventfd in an `epoll` set. Each ring is one event, so it is never read.
pub struct Bell(pub EventFd);

impl Bell {
    #[allow(unsafe_code)]
    pub fn new(set: &OwnedFd, number: u64) -> io::Result<Self> {
        let bell = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?;
        // SAFETY: `bell` keeps its descriptor open.
        let fd = unsafe { BorrowedFd::borrow_raw(bell.as_raw_fd()) };
        epoll::add(set, fd, EventData::new_u64(number), EventFlags::IN | EventFlags::ET)?;
        Ok(Self(bell))
    }

    pub fn ring(&self) {
        // It fails only after 2^64 rings.
        let _ = self.0.write(1);
    }
}

/// A virtio device in its place.
pub struct Attached {
    pub name: String,
    pub mmio: Mutex<Mmio>,
    interrupts: Arc<Interrupts>,
    news: Bell,
    /// KVM rings these, so that to notify a queue takes no exit.
    _queues: Vec<Bell>,
}

pub struct Bus {
    pub events: Arc<OwnedFd>,
    pub uart: Mutex<Uart>,
    pub keyboard: Mutex<I8042>,
    pub devices: Vec<Attached>,
    wake: Arc<Bell>,
    boot_timer: Mutex<Option<Instant>>,
    end: Mutex<Option<Result<(), Fault>>>,
    exits: [AtomicU64; EXITS.len()],
}

impl Bus {
    pub fn new(
        vm: &Vm,
        ram: &Ram,
        windows: &[Window],
        devices: Vec<Named>,
        console: &Console,
        boot_timer: Option<Instant>,
    ) -> Result<Self, Fault> {
        let events = Arc::new(epoll::create(CreateFlags::CLOEXEC).to("create an epoll set")?);
        let bell = |number| Bell::new(&events, number).to("create an eventfd");
        let places = virtio_places(devices.len()).zip((0..).step_by(CUES as usize));
        let attach = |((name, device), ((address, irq), first)): (_, ((u64, u32), u64))| {
            let watch = Watch::Event(events.clone(), first + NEWS);
            let mut mmio = Mmio::new(device, ram.clone(), vm.irq(irq), watch)?;
            mmio.windows = windows.into();
            let register = IoEventAddress::Mmio(address + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY));
            let queues = (0..mmio.queue_count() as u32).map(|queue| {
                let bell = bell(first + u64::from(queue))?;
                vm.fd().register_ioevent(&bell.0, &register, queue).to("wire a queue").and(Ok(bell))
            });
            let (_queues, interrupts) =
                (queues.collect::<Result<_, _>>()?, mmio.interrupts.clone());
            Ok(Attached { name, mmio: mmio.into(), interrupts, news: bell(first + NEWS)?, _queues })
        };
        let wake = Arc::new(bell(WAKE)?);
        Ok(Self {
            devices: devices.into_iter().zip(places).map(attach).collect::<Result<_, Fault>>()?,
            uart: Uart::new(vm.irq(SERIAL_IRQ), console.writer(wake.clone())).into(),
            keyboard: I8042::new(vm.irq(KEYBOARD_IRQ)).into(),
            events,
            wake,
            boot_timer: boot_timer.into(),
            end: None.into(),
            exits: Default::default(),
        })
    }

    /// The devices that have work, each with the queue that was notified.
    pub fn take_events(&self) -> Result<Vec<(usize, Option<usize>)>, HostError> {
        let mut room = [MaybeUninit::uninit(); 64];
        let (events, _) =
            epoll::wait(&self.events, &mut room, Some(&Timespec::default())).to("read events")?;
        let numbers = events.iter().map(|event| { event.data }.u64()).filter(|&it| it != WAKE);
        let queue = |cue| Some(cue as usize).filter(|_| cue != NEWS);
        Ok(numbers.map(|number| ((number / CUES) as usize, queue(number % CUES))).collect())
    }

    /// Ends the VM. The first reason stands.
    pub fn end(&self, how: Result<(), Fault>) {
        self.end.lock().get_or_insert(how);
        self.wake.ring();
    }

    pub fn has_ended(&self) -> bool {
        self.end.lock().is_some()
    }

    pub fn take_end(&self) -> Option<Result<(), Fault>> {
        self.end.lock().take()
    }

    pub fn exits(&self) -> u64 {
        self.exits.iter().map(|count| count.load(Relaxed)).sum()
    }

    pub fn take_exits(&self) -> Counts {
        let mut counts = Counts::default();
        for (name, count) in EXITS.into_iter().zip(&self.exits) {
            counts.add(name, count.swap(0, Relaxed) as usize);
        }
        counts
    }

    /// Serves an exit, and says whether the guest goes on. Where there is no device, writes are
    /// ignored and reads give all ones.
    pub fn serve(&self, exit: VcpuExit<'_>) -> Result<bool, Fault> {
        let count = |kind: usize| self.exits[kind].fetch_add(1, Relaxed);
        match exit {
            VcpuExit::IoOut(I8042_COMMAND, [I8042::RESET])
            | VcpuExit::IoOut(SLEEP_PORT, [TURN_OFF]) => {
                return Ok(false);
            }
            VcpuExit::IoIn(port, data) => self.port_read(port, data).map(|()| count(0))?,
            VcpuExit::IoOut(port, data) => self.port_write(port, data).map(|()| count(1))?,
            VcpuExit::MmioRead(address, data) => {
                self.mmio_read(address, data);
                count(2)
            }
            VcpuExit::MmioWrite(address, data) => {
                self.mmio_write(address, data);
                count(3)
            }
            exit => return Err(Fault::of(&exit)),
        };
        Ok(true)
    }

    fn port_read(&self, port: u16, data: &mut [u8]) -> Result<(), HostError> {
        match (port, data) {
            (SERIAL..SERIAL_END, [byte]) => {
                let mut uart = self.uart.lock();
                let was_full = uart.room() == 0;
                *byte = uart.read((port - SERIAL) as u8);
                if was_full && uart.room() > 0 {
                    self.wake.ring();
                }
            }
            (I8042_DATA, [byte]) => *byte = self.keyboard.lock().read()?,
            (I8042_COMMAND, [byte]) => *byte = self.keyboard.lock().status(),
            (SLEEP_PORT, [byte]) => *byte = 0,
            (_, data) => data.fill(0xff),
        }
        Ok(())
    }

    fn port_write(&self, port: u16, data: &[u8]) -> Result<(), HostError> {
        match (port, data) {
            (SERIAL..SERIAL_END, &[byte]) => self.uart.lock().write((port - SERIAL) as u8, byte)?,
            (I8042_DATA, &[byte]) => self.keyboard.lock().write(byte)?,
            (I8042_COMMAND, &[byte]) => self.keyboard.lock().command(byte),
            _ => {}
        }
        Ok(())
    }

    fn device(&self, address: u64) -> Option<&Attached> {
        self.devices.get((address.checked_sub(VIRTIO_START)? / PAGE) as usize)
    }

    fn mmio_read(&self, address: u64, data: &mut [u8]) {
        match self.device(address) {
            Some(device) if device.interrupts.read(address % PAGE, data) => {}
            Some(device) => device.mmio.lock().read(address % PAGE, data),
            None => data.fill(0xff),
        }
    }

    fn mmio_write(&self, address: u64, data: &[u8]) {
        if let Some(device) = self.device(address)
            && !device.interrupts.write(address % PAGE, data)
            && let Written::Turn(_) = device.mmio.lock().write(address % PAGE, data)
        {
            device.news.ring();
        } else if (address, data) == (BOOT_TIMER, &[BOOTED])
            && let Some(began) = self.boot_timer.lock().take()
        {
            let taken = began.elapsed();
            log::info!("Guest-boot-time = {:>6} us {} ms", taken.as_micros(), taken.as_millis());
        }
    }
}
