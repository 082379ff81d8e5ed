//! Entry points for fuzzing. Each sends its bytes through a real socket.

use std::fmt::Debug;
use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::greeting::Area;
use crate::message::Mark;
use crate::*;

/// The most descriptors that come with an input.
const FILES: usize = 15;

/// A count of descriptors, and a packet. A request has each of them once and in order.
pub fn control_request(bytes: &[u8]) -> Option<()> {
    control(bytes, |socket, number| socket.recv_request()?.map(&mut |fd| number(fd)))
}

/// The requests that have the most parts, and one with none.
pub fn control_request_samples() -> Vec<Vec<u8>> {
    let tether = Some(Tether { socket: 0, paged: Some((vec![0, 2], 0)) });
    let memory = Memory { layout: 0, segments: vec![0; 2], tether };
    let origin = Origin::Kernel {
        kernel: 0,
        initrd: Some(0),
        cmdline: "console=ttyS0".into(),
        vcpus: 2,
        ram_mib: 256,
        images: memory.clone(),
    };
    let disk = Some(Disk { base: 0, inherited: None, own: 0 });
    let wire = Wire { socket: 0, own_bell: 0, peer_bell: 0 };
    let requests: [Request<Mark>; _] = [
        Request::Freeze { written: 1 << 40 },
        Request::Attach(Attach {
            memory,
            state: 0,
            working_set: WorkingSet::Refine(0),
            rewindable: true,
            lean: false,
            carrier: Carrier::Rings(0),
        }),
        Request::Start(MicroVm { origin, disk, frames: Some(0), vsock: 0, console: 0 }),
        Request::Save(Saving { state: 0, ram: 0, disk: None }),
        Request::Grant(Grant::Line { line: 3, wire, memory: Some(Share { memory: 0, lease: 0 }) }),
    ];
    requests.map(|it| sample(|mut count| it.map(&mut count))).into()
}

/// The same for a report.
pub fn control_report(bytes: &[u8]) -> Option<()> {
    control(bytes, |socket, number| socket.recv_report()?.map(&mut |fd| number(fd)))
}

/// Those that have any parts.
pub fn control_report_samples() -> Vec<Vec<u8>> {
    let reports: [Report<Mark>; _] = [
        Report::Snapshot { state: 0, ram: 0 },
        Report::Learnt(0),
        Report::Stats(Stats { exits: 300, guest_us: u64::MAX, ..Stats::default() }),
        Report::Verified(Difference { count: 2, pages: vec![1, 1 << 20] }),
        Report::Failed("why".into()),
    ];
    reports.map(|it| sample(|mut count| it.map(&mut count))).into()
}

/// A count of descriptors, and a greeting. What is accepted has the first, and can be sent again.
pub fn greeting(bytes: &[u8]) -> Option<()> {
    let ((vmm, server), files) = (UnixStream::pair().unwrap(), Input::of(bytes)?);
    files.send(&vmm);
    let (areas, faults) = greeting::receive(&server).map_err(assert_is_invalid).ok()?;
    assert_eq!(blob::read(&faults, 1).unwrap(), [0]);
    let (vmm, server) = UnixStream::pair().unwrap();
    match greeting::send(&vmm, &areas, faults.as_fd()) {
        Ok(()) => assert_eq!(greeting::receive(&server).unwrap().0, areas),
        // We write fields that it may have left out.
        Err(error) => assert!(error.kind() == ErrorKind::InvalidInput && areas.len() > 80),
    }
    Some(())
}

/// Ours, and an old Firecracker's.
pub fn greeting_samples() -> Vec<Vec<u8>> {
    let ((vmm, server), mut ours) = (UnixStream::pair().unwrap(), vec![1; 1024]);
    let area = Area { address: 1 << 40, size: 1 << 28, offset: 0, page_size: 4096 };
    greeting::send(&vmm, &[area, Area { offset: 1 << 28, ..area }], vmm.as_fd()).unwrap();
    let len = rustix::io::read(&server, &mut ours[1..]).unwrap();
    ours.truncate(1 + len);
    vec![ours, b"\x01[{\"base_host_virt_addr\":4096,\"size\":8192,\"offset\":0}]".into()]
}

type Convert<'a, F> = &'a mut dyn FnMut(F) -> io::Result<Mark>;

/// A packet, and descriptors that each hold their own number.
struct Input<'a>(&'a [u8], Vec<OwnedFd>);

impl<'a> Input<'a> {
    /// An empty packet is the end, and a very long one would fill the socket.
    fn of(bytes: &'a [u8]) -> Option<Self> {
        let (count, packet) =
            bytes.split_first().filter(|it| (1..1 << 16).contains(&it.1.len()))?;
        let numbers = 0..count % (FILES as u8 + 1);
        Some(Self(packet, numbers.map(|it| blob::seal("fuzz", &[it]).unwrap()).collect()))
    }

    fn send(&self, socket: impl AsFd) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES))];
        let fds = Vec::from_iter(self.1.iter().map(AsFd::as_fd));
        let mut rights = SendAncillaryBuffer::new(&mut space);
        assert!(rights.push(SendAncillaryMessage::ScmRights(&fds)));
        rustix::net::sendmsg(socket, &[IoSlice::new(self.0)], &mut rights, SendFlags::empty())
            .unwrap();
    }
}

fn control<M: Debug + PartialEq + Serialize + DeserializeOwned>(
    bytes: &[u8],
    receive: impl Fn(&Socket, Convert<OwnedFd>) -> io::Result<M>,
) -> Option<()> {
    let ((near, far), input) = (Socket::pair().unwrap(), Input::of(bytes)?);
    input.send(&near);
    let mut numbers = Vec::new();
    let mut note = |fd| blob::read(fd, 1).map(|number| numbers.extend(number)).and(Ok(0));
    let message = receive(&far, &mut note).map_err(assert_is_invalid).ok()?;
    assert!(input.0.len() <= MAX_MESSAGE);
    assert_eq!(numbers, Vec::from_iter(0..input.1.len() as u8));
    near.send(&message, &input.1).unwrap();
    assert_eq!(receive(&far, &mut |_| Ok(0)).unwrap(), message);
    Some(())
}

fn assert_is_invalid(error: io::Error) {
    assert_eq!(error.kind(), ErrorKind::InvalidData);
}

fn sample<M: Serialize>(map: impl FnOnce(Convert<Mark>) -> io::Result<M>) -> Vec<u8> {
    let mut count = 0;
    let message = map(&mut |mark| {
        count += 1;
        Ok(mark)
    });
    postcard::to_extend(&message.unwrap(), vec![count]).unwrap()
}
