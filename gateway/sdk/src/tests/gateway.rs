//! A stand-in for the gateway. It reaches the shared memory through files.

use std::fs::File;
use std::io::{Read, Write};
use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tempfile::TempDir;

use crate::layout::{
    CONTROL_SIZE, Control, Lane, Packets, REQUESTS, Requests, SLOT, SLOTS, VERSION,
};
use crate::shared::Shared;
use crate::{Byway, Direction, Error};

/// Counters start here, so that they wrap.
const START: u32 = u32::MAX - 1;

/// The upper half of a label, and its packet.
pub type Labelled = (u32, Vec<u8>);

/// How a function's process or thread ended: well, or with this message.
type Ending = JoinHandle<Result<(), String>>;

pub struct Gateway {
    folder: TempDir,
    /// The control memory, and each lane's.
    files: [File; 3],
    bell: UnixStream,
    function: Option<Ending>,
}

impl Gateway {
    pub fn with_rust(rights: u32, function: fn(Byway) -> Result<(), Error>) -> Self {
        let (gateway, bell) = Self::new(rights);
        let [control, packets @ ..] = gateway.files.each_ref().map(File::as_raw_fd);
        gateway.start(thread::spawn(move || {
            let byway = Byway::new(bell.as_raw_fd(), Shared::map(control, packets).unwrap());
            function(byway).map_err(|error| error.to_string())
        }))
    }

    pub fn with_c(rights: u32, source: &str) -> Self {
        let (gateway, bell) = Self::new(rights);
        let (here, folder) = (env!("CARGO_MANIFEST_DIR"), gateway.folder.path());
        let mut cc = Command::new("cc");
        cc.args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I.", source, "-o"]);
        assert!(cc.arg(folder.join("function")).current_dir(here).status().unwrap().success());
        let mut shell = Command::new("sh");
        shell.args(["-c", "exec ./function 3<>0 4<>1 5<>2"]).current_dir(folder);
        gateway.start(thread::spawn(move || {
            let output = shell.stdin(OwnedFd::from(bell)).output().unwrap();
            output.status.success().then_some(()).ok_or(String::from_utf8(output.stderr).unwrap())
        }))
    }

    fn new(rights: u32) -> (Self, UnixStream) {
        let (folder, (bell, theirs)) = (TempDir::new().unwrap(), UnixStream::pair().unwrap());
        let files = [0, 1, 2].map(|name| {
            let file = File::create_new(folder.path().join(name.to_string())).unwrap();
            file.set_len(if name == 0 { CONTROL_SIZE } else { size_of::<Packets>() } as u64)
                .unwrap();
            file
        });
        bell.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let gateway = Self { folder, files, bell, function: None };
        gateway.store(offset_of!(Control, rights), rights);
        for counter in [offset_of!(Lane, offered), offset_of!(Lane, answered)] {
            gateway.store(offset_of!(Control, lanes) + counter, START);
        }
        (gateway, theirs)
    }

    fn start(mut self, function: Ending) -> Self {
        self.function = Some(function);
        self.bell.read_exact(&mut [0]).unwrap();
        assert_eq!(self.load(offset_of!(Control, version)), VERSION);
        self
    }

    /// Gives each packet's answer, or nothing if the function ended.
    pub fn offer(&mut self, direction: Direction, packets: &[Vec<u8>]) -> Option<Vec<Labelled>> {
        let lane = offset_of!(Control, lanes) + direction as usize * size_of::<Lane>();
        let first = self.load(lane + offset_of!(Lane, offered));
        let index = |nth: usize| (first as usize + nth) % SLOTS;
        let label = |nth| lane + offset_of!(Lane, labels) + 4 * index(nth);
        let file = 1 + direction as usize;
        for (nth, packet) in packets.iter().enumerate() {
            self.files[file].write_all_at(packet, (index(nth) * SLOT) as u64).unwrap();
            self.store(label(nth), packet.len() as u32);
        }
        // A write to a file is not atomic, so the function must be asleep for this one.
        while self.load(offset_of!(Control, function_sleeps)) == 0 {
            thread::yield_now();
        }
        let offered = first.wrapping_add(packets.len() as u32);
        self.store(lane + offset_of!(Lane, offered), offered);
        self.store(offset_of!(Control, gateway_sleeps), 1);
        self.bell.write_all(&[0]).unwrap();
        self.bell.read_exact(&mut [0]).ok()?;
        while self.load(lane + offset_of!(Lane, answered)) != offered {
            assert!(!self.function.as_ref()?.is_finished());
            thread::yield_now();
        }
        Some((0..packets.len()).map(|nth| self.read(label(nth), file, index(nth) * SLOT)).collect())
    }

    pub fn take_requests(&self) -> Vec<Labelled> {
        let at = offset_of!(Control, requests);
        let [made, taken] = [offset_of!(Requests, made), offset_of!(Requests, taken)];
        let numbers = self.load(at + taken)..self.load(at + made);
        self.store(at + taken, numbers.end);
        let read = |index| {
            let label = at + offset_of!(Requests, labels) + 4 * index;
            self.read(label, 0, size_of::<Control>() + index * SLOT)
        };
        numbers.map(|number| read(number as usize % REQUESTS)).collect()
    }

    pub fn end(self) -> Result<(), String> {
        drop(self.bell);
        self.function.unwrap().join().unwrap()
    }

    fn read(&self, label: usize, file: usize, at: usize) -> Labelled {
        let label = self.load(label);
        let mut packet = vec![0; label as usize & 0xffff];
        self.files[file].read_exact_at(&mut packet, at as u64).unwrap();
        (label >> 16, packet)
    }

    fn load(&self, at: usize) -> u32 {
        let mut word = [0; 4];
        self.files[0].read_exact_at(&mut word, at as u64).unwrap();
        u32::from_ne_bytes(word)
    }

    fn store(&self, at: usize, word: u32) {
        self.files[0].write_all_at(&word.to_ne_bytes(), at as u64).unwrap();
    }
}
