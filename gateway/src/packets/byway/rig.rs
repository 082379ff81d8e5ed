//! A byway whose functions are played through their memory's descriptors.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use quickmatch_byway::layout::{Control, Lane, VERSION};
use quickmatch_protocol::Socket;

use super::super::packet::datagram;
use super::*;

const CLIENT: &str = "10.0.0.1:9";
const PORT: &str = "10.0.0.5:80";
pub const NOW: Duration = Duration::ZERO;

pub struct Rig {
    pub byway: Byway,
    pub desk: Desk,
    /// Each function's bell, and its control and its lanes.
    pub functions: Vec<(Socket, Vec<File>)>,
    _server: Socket,
}

impl Rig {
    pub fn new(rights: &[u32], fails_open: bool) -> Self {
        let (control, _server) = Socket::pair().unwrap();
        let terms =
            |&rights| Terms { rights, fails_open, packets_per_second: 1000, ..Terms::default() };
        let terms = rights.iter().map(terms).collect();
        let mut byway = Byway::new(1, "a".into(), vec![PORT.parse().unwrap()], terms);
        let mut desk = Desk::open(control).unwrap();
        let start = |position| {
            let (ours, theirs) = Socket::pair().unwrap();
            byway.start(position, Some(theirs.into()), NOW, &mut desk);
            let files =
                Vec::from_iter(ours.recv_any::<u8>().unwrap().1.into_iter().map(File::from));
            files[0].write_all_at(&VERSION.to_le_bytes(), 0).unwrap();
            (ours, files)
        };
        let functions = (0..rights.len()).map(start).collect();
        byway.collect(NOW, &mut desk, &mut Yield::default());
        Self { byway, desk, functions, _server }
    }

    pub fn write(&self, position: usize, at: usize, word: u32) {
        self.functions[position].1[0].write_all_at(&word.to_le_bytes(), at as u64).unwrap();
    }

    pub fn collect(&mut self, now: Duration) -> Vec<Packet> {
        let mut out = Yield::default();
        self.byway.collect(now, &mut self.desk, &mut out);
        out.packets
    }
}

pub fn lane(way: Way) -> usize {
    offset_of!(Control, lanes) + way as usize * size_of::<Lane>()
}

pub fn packet(way: Way, number: usize) -> Packet {
    let (from, to) = if way == Way::ToVm { (CLIENT, PORT) } else { (PORT, CLIENT) };
    Packet::parse(datagram(from, to, &number.to_le_bytes()), way).unwrap()
}
