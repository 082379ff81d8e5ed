//! The server's side of a VMM, as much as the tests need.

use std::fs::File;
use std::io::{PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use quickmatch_mmtemplate::{Pools, Stored, Wire};
use quickmatch_protocol::{
    Attach, Boot, Carrier, Difference, Memory, Report, Request, Socket, Stats, WorkingSet, blob,
};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::puppet::{Command, Puppet};
use crate::seccomp::Confinement;

/// Turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const RAM_MIB: u32 = 32;

pub fn kvm() -> OwnedFd {
    File::open("/dev/kvm").unwrap().into()
}

/// Regions in a pool.
pub struct Pooled {
    regions: Vec<Arc<Stored>>,
    layout: OwnedFd,
}

impl Pooled {
    pub fn images(images: &[&[u8]]) -> Self {
        Self::new(images.iter().map(|bytes| intern(blob::seal("image", bytes).unwrap())).collect())
    }

    pub fn new(regions: Vec<Arc<Stored>>) -> Self {
        let mut first = 0;
        let layouts = Vec::from_iter(regions.iter().map(|region| {
            let mut layout = region.layout().clone();
            layout.extents.iter_mut().for_each(|extent| extent.segment += first);
            first += region.segments().len() as u32;
            layout
        }));
        Self { regions, layout: blob::seal("layout", &layouts.encode()).unwrap() }
    }

    pub fn lend(&self) -> Memory<BorrowedFd<'_>> {
        let segments = self.regions.iter().flat_map(|region| region.segments());
        Memory {
            layout: self.layout.as_fd(),
            segments: segments.map(AsFd::as_fd).collect(),
            tether: None,
        }
    }
}

pub fn intern(file: OwnedFd) -> Arc<Stored> {
    Pools::default().public().intern(&file.into(), 64).unwrap()
}

/// A snapshot, with its memory in a pool.
pub struct Template {
    pub memory: Pooled,
    pub state: OwnedFd,
}

impl Template {
    /// The puppet once it has run its script.
    pub fn of(puppet: &Puppet, images: &[&[u8]]) -> Self {
        let images = Pooled::images(images);
        let (vmm, mut channel) = Vmm::boot(puppet, RAM_MIB, &images);
        channel.sync();
        vmm.snapshot(images)
    }

    pub fn attach<'a>(&'a self, carrier: Carrier<BorrowedFd<'a>>) -> Attach<BorrowedFd<'a>> {
        let (memory, state) = (self.memory.lend(), self.state.as_fd());
        Attach {
            memory,
            state,
            working_set: WorkingSet::Ignore,
            rewindable: true,
            lean: false,
            carrier,
        }
    }

    pub fn start(&self) -> (Vmm, Channel) {
        self.start_with(WorkingSet::Ignore, true)
    }

    pub fn start_with(
        &self,
        working_set: WorkingSet<BorrowedFd<'_>>,
        rewindable: bool,
    ) -> (Vmm, Channel) {
        let (vmm, (channel, theirs)) = (Vmm::spawn(), Channel::pair());
        let attach = self.attach(Carrier::Rings(theirs.as_fd()));
        vmm.send(Request::Attach(Attach { working_set, rewindable, ..attach }));
        (vmm, channel)
    }
}

/// A VMM, which ends when this is dropped.
pub struct Vmm {
    pub control: Socket,
    pub console: PipeReader,
    thread: JoinHandle<bool>,
}

impl Vmm {
    pub fn spawn() -> Self {
        let (control, theirs) = Socket::pair().unwrap();
        set_socket_timeout(&control, Timeout::Recv, Some(PATIENCE)).unwrap();
        let (console, output) = std::io::pipe().unwrap();
        let output = File::from(OwnedFd::from(output));
        let thread =
            thread::spawn(move || crate::control::serve(theirs, output, Confinement::Off).is_ok());
        let vmm = Self { control, console, thread };
        let pagemap = File::open("/proc/self/pagemap").unwrap();
        let first = vmm.ask(Request::Equip { kvm: kvm().as_fd(), pagemap: pagemap.as_fd() });
        assert!(matches!(first, Report::Ready), "{first:?}");
        vmm
    }

    pub fn boot(puppet: &Puppet, ram_mib: u32, images: &Pooled) -> (Self, Channel) {
        let (channel, theirs) = Channel::pair();
        (Self::boot_on(&puppet.elf(), ram_mib, images, Carrier::Rings(theirs.as_fd())), channel)
    }

    pub fn boot_on(elf: &[u8], ram_mib: u32, images: &Pooled, on: Carrier<BorrowedFd<'_>>) -> Self {
        let (vmm, kernel) = (Self::spawn(), blob::seal("kernel", elf).unwrap());
        let (kernel, images) = (kernel.as_fd(), images.lend());
        vmm.send(Request::Boot(Boot { kernel, ram_mib, images, carrier: on }));
        vmm
    }

    /// A VM with no images.
    pub fn run(puppet: &Puppet) -> (Self, Channel) {
        Self::boot(puppet, RAM_MIB, &Pooled::images(&[]))
    }

    pub fn send(&self, request: Request<BorrowedFd<'_>>) {
        self.control.send_request(request).unwrap();
    }

    pub fn report(&self) -> Report<OwnedFd> {
        self.control.recv_report().unwrap()
    }

    pub fn ask(&self, request: Request<BorrowedFd<'_>>) -> Report<OwnedFd> {
        self.send(request);
        self.report()
    }

    pub fn snapshot(&self, images: Pooled) -> Template {
        match self.ask(Request::Snapshot) {
            Report::Snapshot { state, ram } => {
                let regions = [intern(ram)].into_iter().chain(images.regions).collect();
                Template { memory: Pooled::new(regions), state }
            }
            other => panic!("{other:?}"),
        }
    }

    pub fn rewind(&self) -> Channel {
        let (channel, theirs) = Channel::pair();
        self.send(Request::Rewind(Carrier::Rings(theirs.as_fd())));
        channel
    }

    pub fn freeze(&self, channel: &Channel) {
        let report = self.ask(Request::Freeze { written: channel.written });
        assert!(matches!(report, Report::Frozen), "{report:?}");
    }

    pub fn verify(&self) -> Difference {
        match self.ask(Request::Verify) {
            Report::Verified(difference) => difference,
            other => panic!("{other:?}"),
        }
    }

    pub fn stats(&self) -> Stats {
        match self.ask(Request::Stats) {
            Report::Stats(stats) => stats,
            other => panic!("{other:?}"),
        }
    }

    /// Waits for the VMM to fail, and says why it did.
    pub fn failure(self) -> String {
        let report = self.report();
        let Report::Failed(why) = report else { panic!("{report:?}") };
        assert!(!self.thread.join().unwrap());
        why
    }

    /// Waits for the guest to exit, and gives its serial output.
    pub fn output(mut self) -> String {
        let report = self.report();
        assert!(matches!(report, Report::Exited), "{report:?}");
        assert!(self.thread.join().unwrap());
        let mut output = String::new();
        self.console.read_to_string(&mut output).unwrap();
        output
    }

    /// Closes the control socket, and says whether the VMM ended without a failure.
    pub fn hang_up(self) -> bool {
        drop(self.control);
        self.thread.join().unwrap()
    }
}

/// The server's end of a puppet's channel.
pub struct Channel {
    pub stream: UnixStream,
    written: u64,
}

impl Channel {
    pub fn pair() -> (Self, UnixStream) {
        let (stream, theirs) = UnixStream::pair().unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        (Self { stream, written: 0 }, theirs)
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
        self.written += bytes.len() as u64;
    }

    pub fn tell(&mut self, commands: &[Command]) {
        self.write(&commands.iter().flat_map(|command| command.bytes()).collect::<Vec<_>>());
    }

    pub fn word(&mut self) -> u64 {
        let mut word = [0; 8];
        self.stream.read_exact(&mut word).unwrap();
        u64::from_le_bytes(word)
    }

    pub fn ask(&mut self, command: Command) -> u64 {
        self.tell(&[command]);
        self.word()
    }

    /// Waits until the puppet has obeyed every command so far.
    pub fn sync(&mut self) {
        self.ask(Command::Load(super::puppet::DATA));
    }

    /// All that is left before the VMM closes the channel.
    pub fn rest(mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        self.stream.read_to_end(&mut rest).unwrap();
        rest
    }
}
