//! Devices that are driven as a guest would drive them.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use quickmatch_abi::shm::device::*;
use quickmatch_protocol::{Grant, Request, Socket};
use rustix::io::Errno;

use super::*;

const FIRST: u16 = REGIONS.start;
const AT: usize = FIRST as usize * CHUNK;

struct Guest(Device);

impl Guest {
    fn new() -> Self {
        Self(Device::new().unwrap())
    }

    fn pair(monitor: &Monitor) -> [Self; 2] {
        monitor.connect().unwrap().map(|end| {
            let mut guest = Self::new();
            guest.0.accept(end.grant(7)).unwrap();
            guest.forget_first_ring(7);
            guest
        })
    }

    /// Linux does the copy, and so says whether a guest would have faulted.
    #[allow(unsafe_code)]
    fn copy(&self, offset: usize, word: &mut u64, writes: bool) -> bool {
        let piece = |start: *mut u8| libc::iovec { iov_base: start.cast(), iov_len: 8 };
        let (ours, theirs) =
            (piece((&raw mut *word).cast()), piece(self.0.aperture().wrapping_add(offset)));
        let call = if writes { libc::process_vm_writev } else { libc::process_vm_readv };
        // SAFETY: one range is `word`, and nothing refers to the other.
        unsafe { call(libc::getpid(), &ours, 1, &theirs, 1, 0) == 8 }
    }

    fn read(&self, offset: usize) -> Option<u64> {
        let mut word = 0;
        self.copy(offset, &mut word, false).then_some(word)
    }

    fn write(&self, offset: usize, mut word: u64) -> bool {
        self.copy(offset, &mut word, true)
    }

    fn has(&mut self, register: usize, line: Line) -> bool {
        self.0.listen().unwrap();
        let (offset, bit) = bit_of(register, line);
        self.read(offset).unwrap() & bit != 0
    }

    fn forget_first_ring(&mut self, line: Line) {
        assert!(self.has(RUNG, line) && self.0.take_news());
        self.write(bit_of(RUNG, line).0, 0);
    }

    fn command(&mut self, command: Command) -> Result<i64, Errno> {
        self.write(COMMAND, command.encode());
        self.0.attend().unwrap();
        assert_eq!(self.read(COMMAND), Some(0));
        let result = self.read(RESULT).unwrap().cast_signed();
        if result < 0 { Err(Errno::from_raw_os_error(-result as i32)) } else { Ok(result) }
    }

    fn take(&mut self, from: Line) -> Result<i64, Errno> {
        self.command(Command::Take { from, first: FIRST, chunks: 1 })
    }

    fn allocate(&mut self, monitor: &Monitor, word: u64) {
        self.0.accept(Grant::Region(monitor.allocate(1).unwrap())).unwrap();
        assert_eq!((self.take(MONITOR), self.read(AT)), (Ok(0), Some(0)));
        assert!(self.write(AT, word));
    }
}

fn monitor() -> Monitor {
    Monitor::new(32 * CHUNK as u64).unwrap()
}

#[test]
fn a_connection_is_seen_by_its_two_ends_alone_and_outlives_either() {
    let monitor = monitor();
    let ([caller, mut callee], [other, _]) = (Guest::pair(&monitor), Guest::pair(&monitor));
    caller.write(memory_of(7), 42);
    assert_eq!([&callee, &other].map(|it| it.read(memory_of(7))), [Some(42), Some(0)]);
    assert_eq!(callee.read(memory_of(8)), None);

    drop((caller, other));
    assert!(!callee.has(PRESENT, 7));
    assert_eq!((callee.read(memory_of(7)), monitor.usage().ends), (Some(42), 1));
    callee.command(Command::Release(7)).unwrap();
    assert_eq!((callee.read(memory_of(7)), monitor.usage()), (None, Usage::default()));
}

#[test]
fn a_region_that_is_given_is_lost_to_its_sender_even_before_it_is_taken() {
    let monitor = monitor();
    let [mut sender, mut receiver] = Guest::pair(&monitor);
    sender.allocate(&monitor, 42);
    assert_eq!(sender.command(Command::Give(7, FIRST)), Ok(0));
    assert_eq!((sender.read(AT), sender.write(AT, 1)), (None, false));
    drop(sender);
    assert_eq!(
        (receiver.take(7), receiver.read(AT), receiver.write(AT, 1)),
        (Ok(0), Some(42), true)
    );
    assert_eq!(monitor.usage().region_bytes, CHUNK as u64);

    assert_eq!(receiver.command(Command::Give(7, FIRST)), Err(Errno::PIPE));
    assert_eq!(receiver.read(AT), Some(1));
    receiver.command(Command::Destroy(FIRST)).unwrap();
    assert_eq!(monitor.usage().region_bytes, 0);
}

#[test]
fn a_region_that_is_shared_can_be_read_by_all_and_written_by_none() {
    let monitor = monitor();
    let [mut sender, mut receiver] = Guest::pair(&monitor);
    sender.allocate(&monitor, 42);
    assert_eq!((sender.command(Command::Share(7, FIRST)), receiver.take(7)), (Ok(0), Ok(SHARED)));
    for guest in [&sender, &receiver] {
        assert_eq!((guest.write(AT, 1), guest.read(AT)), (false, Some(42)));
    }
    sender.command(Command::Destroy(FIRST)).unwrap();
    assert_eq!((receiver.command(Command::Give(7, FIRST)), sender.take(7)), (Ok(0), Ok(SHARED)));
}

#[test]
fn regions_that_were_on_their_way_come_back_when_a_device_leaves() {
    let monitor = monitor();
    let [mut sender, mut receiver] = Guest::pair(&monitor);
    for word in 0..3 {
        sender.allocate(&monitor, word);
        sender.command(Command::Give(7, FIRST)).unwrap();
    }
    receiver.take(7).unwrap();
    assert_eq!(monitor.allocate(30).unwrap_err().raw_os_error(), Some(libc::ENOMEM));
    receiver.0.leave().unwrap();
    assert_eq!(
        (receiver.read(AT), receiver.has(RUNG, 7), sender.has(PRESENT, 7)),
        (None, false, false)
    );
    assert_eq!(monitor.usage(), Usage { ends: 1, region_bytes: 0 });
}

#[test]
fn a_peer_that_floods_its_line_with_regions_is_cut_off() {
    let monitor = monitor();
    let [mut sender, mut receiver] = Guest::pair(&monitor);
    sender.allocate(&monitor, 0);
    for _ in 0..=MAX_WAITING {
        assert!(receiver.has(PRESENT, 7));
        sender.command(Command::Share(7, FIRST)).unwrap();
    }
    assert!(!receiver.has(PRESENT, 7));
}

#[test]
fn a_peer_that_sends_more_than_a_region_is_cut_off() {
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

    for (len, count, is_taken) in [(1, 2, true), (2, 2, false), (1, 9, false)] {
        let [ours, theirs] = Wire::pair().unwrap();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(9))];
        let (rights, mut ancillary) =
            ([theirs.own_bell.as_fd(); 9], SendAncillaryBuffer::new(&mut space));
        ancillary.push(SendAncillaryMessage::ScmRights(&rights[..count]));
        sendmsg(
            &theirs.socket,
            &[IoSlice::new(&[0; 2][..len])],
            &mut ancillary,
            SendFlags::empty(),
        )
        .unwrap();
        assert_eq!(matches!(Wire(ours).hear(), Heard::Region(_)), is_taken);
    }
}

#[test]
fn memory_that_could_shrink_under_a_guest_is_refused() {
    let (mut guest, mut share) = (Guest::new(), monitor().allocate(1).unwrap());
    let file = File::from(rustix::fs::memfd_create("", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(&[1], CHUNK as u64 - 1).unwrap();
    share.memory = file.into();
    guest.0.accept(Grant::Region(share)).unwrap();
    assert_eq!(guest.take(MONITOR), Err(Errno::PROTO));
}

#[test]
fn peers_in_a_lobby_share_its_region_ring_each_other_and_never_get_the_last_ones_id() {
    let mut lobby = Lobby::new(1).unwrap();
    let mut join = || {
        let (ours, theirs) = Socket::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        lobby.admit(theirs).unwrap();
        (Guest::new(), ours)
    };
    let greet = |(guest, socket): &mut (Guest, Socket)| {
        while let Ok(Request::Grant(grant)) = socket.recv_request() {
            guest.0.accept(grant).unwrap();
        }
        guest.read(PEER).unwrap()
    };
    let (mut first, mut second) = (join(), join());
    assert_eq!([&mut first, &mut second].map(greet), [1, 2]);
    second.0.forget_first_ring(1);
    first.0.write(AT, 42);
    first.0.write(RING, bit_of(RING, 2).1);
    assert!(!second.0.has(RUNG, 1));
    first.0.0.attend().unwrap();
    assert!(second.0.has(RUNG, 1) && second.0.0.take_news());
    assert_eq!([AT, COMMON].map(|at| second.0.read(at).unwrap()), [42, CHUNK as u64]);

    drop(first);
    assert_eq!([&mut join(), &mut second].map(greet), [3, 2]);
    assert!(!second.0.has(PRESENT, 1));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_command_ends_the_device_or_leaks_memory(
        commands in prop::collection::vec((0..7u64, prop::sample::select(vec![0, 7, 500, MONITOR]), prop::sample::select(vec![0, FIRST, FIRST + 1, 2047, u16::MAX]), prop::sample::select(vec![0, 0, 1, 2, u16::MAX])), 0..100),
    ) {
        let monitor = monitor();
        let mut guests = Guest::pair(&monitor);
        for guest in &mut guests {
            guest.allocate(&monitor, 0);
            guest.0.accept(Grant::Region(monitor.allocate(2).unwrap())).unwrap();
        }
        for (turn, (kind, line, first, chunks)) in commands.into_iter().enumerate() {
            let guest = &mut guests[turn % 2];
            guest.write(COMMAND, kind | u64::from(line) << 16 | u64::from(first) << 32 | u64::from(chunks) << 48);
            guest.write(RING + turn % 7 * 8, u64::MAX);
            prop_assert!(guest.0.attend().is_ok() && guest.read(COMMAND) == Some(0));
        }
        guests.iter_mut().for_each(|guest| guest.0.leave().unwrap());
        prop_assert_eq!(monitor.usage(), Usage::default());
    }
}
