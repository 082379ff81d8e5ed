//! Entry points for fuzzing. Each panics if what is accepted breaks a promise.

use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use quickmatch_abi::shm::device::*;
use quickmatch_protocol::Grant;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::{Device, Heard, Wire};

const LINE: Line = 7;
const STEPS: usize = 64;

/// Steps of nine bytes, for a device with one line. A first byte of zero makes the rest a command of
/// its guest's. Any other makes them a message of its peer's: a length, a number of descriptors, and
/// the chunks, spare bytes and seals of the file that those lead to.
///
/// The device lives on, maps only whole files that cannot shrink, and never two at one place.
pub fn ivshmem_line(bytes: &[u8]) -> Option<()> {
    let ([ours, theirs], mut device) = (Wire::pair().unwrap(), Device::new().unwrap());
    device.accept(Grant::Line { line: LINE, wire: ours, memory: None }).unwrap();
    let (peer, mut model) = (Wire(theirs), Model { is_present: true, ..Model::default() });
    let mut has_mapped = false;
    for &[kind, step @ ..] in bytes.as_chunks::<9>().0.iter().take(STEPS) {
        if kind == 0 {
            let word = u64::from_le_bytes(step);
            device.aperture.register(COMMAND).store(word, SeqCst);
            device.attend().unwrap();
            assert_eq!(device.aperture.register(COMMAND).load(SeqCst), 0);
            let result = device.aperture.register(RESULT).load(SeqCst).cast_signed();
            match Command::decode(word) {
                Some(command) => model.check(command, result >= 0, &peer),
                None => assert!(word == 0 || result < 0),
            }
        } else {
            model.send(&peer, step);
            device.listen().unwrap();
        }
        let (offset, bit) = bit_of(PRESENT, LINE);
        assert_eq!(device.aperture.register(offset).load(SeqCst) & bit != 0, model.is_present);
        has_mapped |= !model.mapped.is_empty();
    }
    has_mapped.then_some(())
}

/// Inputs for [`ivshmem_line`].
pub fn ivshmem_line_samples() -> Vec<Vec<u8>> {
    let (first, seals) = (REGIONS.start, SealFlags::SHRINK.bits() as u8);
    let region = |chunks| vec![1, 1, 2, chunks, 0, seals, 0, 0, 0];
    let ask = |command: Command| [&[0][..], &command.encode().to_le_bytes()].concat();
    let take = |first, chunks| ask(Command::Take { from: LINE, first, chunks });
    let passing = [ask(Command::Share(LINE, first)), ask(Command::Give(LINE, first + 1))];
    vec![
        [region(1), region(2), take(first, 1), take(first + 1, 2), passing.concat()].concat(),
        [region(1), take(first, 1), ask(Command::Destroy(first)), ask(Command::Release(LINE))]
            .concat(),
    ]
}

#[derive(Default)]
struct Model {
    is_present: bool,
    /// The chunks of each region on the line, if it is one that may be mapped.
    waiting: VecDeque<Option<u16>>,
    /// The chunks of each that is mapped, by its first.
    mapped: BTreeMap<u16, u16>,
}

impl Model {
    fn send(&mut self, peer: &Wire, [len, count, chunks, spare, seals, ..]: [u8; 8]) {
        let (len, count) = (usize::from(len % 3), usize::from(count % 4));
        let seals = SealFlags::from_bits_retain(u32::from(seals) & 0x1f);
        let file = memory(usize::from(chunks) * CHUNK + usize::from(spare), seals);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let (rights, mut ancillary) = ([file.as_fd(); 3], SendAncillaryBuffer::new(&mut space));
        ancillary.push(SendAncillaryMessage::ScmRights(&rights[..count]));
        let (message, flags) = ([IoSlice::new(&[0; 2][..len])], SendFlags::NOSIGNAL);
        let sent = rustix::net::sendmsg(&peer.0.socket, &message, &mut ancillary, flags);
        assert!(sent.is_ok() || !self.is_present);

        self.is_present &= len == 1 && count == 2 && self.waiting.len() < MAX_WAITING;
        if self.is_present {
            let is_sound = spare == 0 && seals.contains(SealFlags::SHRINK);
            self.waiting.push_back(is_sound.then_some(chunks.into()));
        }
    }

    fn check(&mut self, command: Command, succeeded: bool, peer: &Wire) {
        match command {
            Command::Release(LINE) => (self.is_present, self.waiting) = Default::default(),
            Command::Release(_) => {}
            Command::Take { from, first, chunks } => {
                let next = (from == LINE).then(|| self.waiting.pop_front()).flatten().flatten();
                if succeeded {
                    assert_eq!(next, Some(chunks));
                    assert!(REGIONS.start <= first && first + chunks <= REGIONS.end);
                    let is_apart =
                        |(&at, &len): (&u16, &u16)| at + len <= first || first + chunks <= at;
                    assert!(self.mapped.iter().all(is_apart));
                    self.mapped.insert(first, chunks);
                }
            }
            Command::Give(line, first) | Command::Share(line, first) if succeeded => {
                assert!(line == LINE && self.mapped.contains_key(&first));
                assert!(matches!(peer.hear(), Heard::Region(_)));
                self.mapped.retain(|&at, _| command != Command::Give(line, at));
            }
            Command::Give(..) | Command::Share(..) => {}
            Command::Destroy(first) => assert_eq!(self.mapped.remove(&first).is_some(), succeeded),
        }
    }
}

fn memory(len: usize, seals: SealFlags) -> OwnedFd {
    let file = memfd_create("region", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&file, len as u64).and_then(|()| fcntl_add_seals(&file, seals)).unwrap();
    file
}
