//! Streams whose host is slow or silent.

use std::io::Read;
use std::mem::MaybeUninit;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use rustix::event::epoll;
use zerocopy::FromZeros;

use super::*;

const PORTS: Ports = Ports { host: 80, guest: 52 };

/// A device with one stream, and the host's end of that.
fn connected() -> (Vsock, UnixStream) {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join("v")).unwrap();
    let mut vsock = Vsock::pooled(listener.into()).unwrap();
    let (ours, host) = UnixStream::pair().unwrap();
    vsock.connections.insert(PORTS, Connection::open(ours.into()));
    (vsock, host)
}

fn send(vsock: &mut Vsock, op: u16, flags: u32) {
    let (kind, op, flags) = (STREAM.into(), op.into(), flags.into());
    let packet = Header { kind, op, flags, ..Header::new_zeroed() };
    assert!(vsock.take_packet(PORTS, &packet, &Buffers::default()).is_ok());
}

#[test]
fn what_a_guest_sent_before_its_reset_reaches_a_slow_host() {
    let (mut vsock, mut host) = connected();
    let stream = vsock.connections.get_mut(&PORTS).unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&stream.socket, 4096).unwrap();
    assert!(stream.write(&[7; MAX_DATA]).is_ok());
    send(&mut vsock, op::RESET, 0);

    let mut total = 0;
    while let len @ 1.. = host.read(&mut [0; MAX_DATA]).unwrap() {
        total += len;
        vsock.poll_streams().unwrap();
    }
    assert_eq!((total, vsock.connections.len()), (MAX_DATA, 0));
}

#[test]
fn a_stream_that_neither_side_writes_to_does_not_keep_the_device_awake() {
    let (mut vsock, host) = connected();
    let set = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
    Watch::Event(set.clone(), 0).add(&vsock.connections[&PORTS].socket).unwrap();
    let has_news = || {
        let mut room = [MaybeUninit::uninit()];
        !epoll::wait(&set, &mut room, Some(&Timespec::default())).unwrap().0.is_empty()
    };
    send(&mut vsock, op::SHUTDOWN, NO_SEND);
    host.shutdown(std::net::Shutdown::Both).unwrap();
    assert!(has_news());
    vsock.poll_streams().unwrap();
    assert!(!has_news());
}
