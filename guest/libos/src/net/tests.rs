use quickmatch_abi::flow::{Flow, Transport, WINDOW};
use quickmatch_abi::frame::ToHost;

use super::*;
use crate::Errno;
use crate::file::{File, READABLE};
use crate::simulator::Simulator;

const OUTSIDE: &str = "192.0.2.1:80";

fn inet(address: &str) -> Address {
    Address::Inet(address.parse().unwrap())
}

fn network() -> (&'static Simulator, std::rc::Rc<Network>) {
    let machine = Simulator::new();
    (machine, machine.boot().network.clone())
}

fn assert_sent(machine: &Simulator, network: &Network, expected: &[Flow]) {
    network.flows.serve();
    let expected: Vec<_> = expected.iter().map(|&flow| ToHost::Flow(1, flow)).collect();
    machine.with_sent(|sent| assert!(sent == expected, "{:.300}", format!("{sent:?}")));
}

#[test]
fn a_flow_sends_only_under_credit_and_closes_after_its_last_byte() {
    let (machine, network) = network();
    let socket = Socket::new(&network, Family::Inet, Style::Stream);
    assert_eq!(socket.connect(inet(OUTSIDE)), Err(Errno::EINPROGRESS));
    assert_eq!((socket.readiness(), socket.connection()), (0, Err(Errno::EALREADY)));
    assert_sent(machine, &network, &[Flow::Connect(Transport::Tcp, OUTSIDE.parse().unwrap())]);

    network.flows.receive(1, Flow::Connected);
    socket.write(&mut &[7; WINDOW + 3][..]).unwrap();
    drop(socket);
    assert_sent(machine, &network, &[Flow::Data(&[7; WINDOW / 2]); 2]);
    network.flows.receive(1, Flow::Credit(9));
    assert_sent(machine, &network, &[Flow::Data(&[7; 3]), Flow::Finish, Flow::Close(0)]);
    assert!(!network.flows.are_open());
}

#[test]
fn credit_goes_back_when_the_program_has_read_and_a_reset_comes_after_the_data() {
    let (machine, network) = network();
    let socket = Socket::new(&network, Family::Inet, Style::Stream);
    let _ = socket.connect(inet(OUTSIDE));
    machine.with_sent(|_| ());
    network.flows.receive(1, Flow::Connected);
    network.flows.receive(1, Flow::Data(&[1; 50_000]));
    assert_sent(machine, &network, &[]);
    socket.read(&mut Vec::new()).unwrap();
    assert_sent(machine, &network, &[Flow::Credit(50_000)]);

    network.flows.receive(1, Flow::Data(b"last"));
    network.flows.receive(1, Flow::Close(Errno::ECONNRESET.into_raw() as u16));
    let mut bytes = Vec::new();
    let reads = [(); 3].map(|()| socket.read(&mut bytes));
    assert_eq!((reads, &bytes[..]), ([Ok(()), Err(Errno::ECONNRESET), Ok(())], &b"last"[..]));
}

#[test]
fn a_udp_socket_hears_back_from_where_it_sent_and_its_flow_ends_with_it() {
    let (machine, network) = network();
    let socket = Socket::new(&network, Family::Inet, Style::Datagrams);
    socket.send(&mut &b"ask"[..], Some(inet(OUTSIDE)), Ancillary::default()).unwrap();
    let connect = Flow::Connect(Transport::Udp, OUTSIDE.parse().unwrap());
    assert_sent(machine, &network, &[connect, Flow::Data(b"ask")]);

    network.flows.receive(1, Flow::Data(b"answer"));
    assert_eq!(socket.readiness() & READABLE, READABLE);
    let mut start = [0; 2];
    let received = socket.receive(&mut &mut start[..], false).unwrap();
    assert_eq!((received.from, received.cut, &start), (Some(inet(OUTSIDE)), 4, b"an"));
    assert_sent(machine, &network, &[]);
    drop(socket);
    assert_sent(machine, &network, &[Flow::Close(0)]);
}

#[test]
fn a_port_is_taken_until_its_socket_closes_and_tcp_and_udp_have_their_own() {
    let (_, network) = network();
    let bind = |style| {
        let socket = Socket::new(&network, Family::Inet, style);
        socket.bind(inet("127.0.0.1:80")).and(Ok(socket))
    };
    let (first, _udp) = (bind(Style::Stream).unwrap(), bind(Style::Datagrams).unwrap());
    assert_eq!(bind(Style::Stream).err(), Some(Errno::EADDRINUSE));
    drop(first);
    assert!(bind(Style::Stream).is_ok());
}

#[test]
fn a_listener_on_every_ipv6_address_takes_ipv4_too_unless_told_not_to() {
    for (v6_only, outcome) in [(0, Ok(())), (1, Err(Errno::ECONNREFUSED))] {
        let (_, network) = network();
        let listener = Socket::new(&network, Family::Inet6, Style::Stream);
        listener.options.borrow_mut().insert((41, 26), v6_only);
        listener.bind(inet("[::]:80")).and(listener.listen()).unwrap();
        let connect = |family, to| Socket::new(&network, family, Style::Stream).connect(inet(to));
        assert_eq!(connect(Family::Inet6, "[::1]:80"), Ok(()));
        assert_eq!(connect(Family::Inet, "127.0.0.1:80"), outcome);
    }
}

#[test]
fn an_ipv4_address_is_mapped_for_an_ipv6_socket_and_read_back_as_itself() {
    let bytes = inet(OUTSIDE).to_bytes(Family::Inet6);
    assert_eq!((bytes.len(), &bytes[18..24]), (28, &[255, 255, 192, 0, 2, 1][..]));
    assert_eq!(Address::parse(&bytes, Family::Inet6), Ok(inet(OUTSIDE)));
    assert_eq!(Address::parse(&bytes, Family::Inet), Err(Errno::EAFNOSUPPORT));
}
