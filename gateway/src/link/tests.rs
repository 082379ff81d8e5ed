//! A second smoltcp stack as the guest. Its only peers are the loopback servers that each test
//! starts, and every other address that it names is one that the policy closes.

use std::collections::VecDeque;
use std::net::{SocketAddr, SocketAddrV4};
use std::task::Waker;
use std::time::Duration;

use proptest::prelude::*;
use quickmatch_abi::flow::{MAX_FLOWS, WINDOW};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities};
use smoltcp::socket::{dhcpv4, tcp};
use smoltcp::wire::{
    EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket, TcpSeqNumber, UdpPacket,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::outbound::Outbound;
use super::*;
use crate::Egress;

const MAC: [u8; 6] = [6, 0, 0, 0, 0, 2];

fn policy(open: &[SocketAddr]) -> Arc<Policy> {
    let rules = open.iter().map(|address| address.to_string().parse().unwrap()).collect();
    Egress { rules, resolver: open.first().copied(), is_sealed: false }.policy(None)
}

fn v4(address: SocketAddr) -> SocketAddrV4 {
    let SocketAddr::V4(address) = address else { panic!("not IPv4") };
    address
}

async fn server() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

struct Card {
    socket: OwnedFd,
    unsent: VecDeque<Vec<u8>>,
}

struct Frame(Vec<u8>);

impl phy::Device for Card {
    type RxToken<'a> = Frame;
    type TxToken<'a> = &'a mut Card;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Frame, &mut Card)> {
        let mut frame = [0; 2 * MAX_FRAME];
        let (len, _) = rustix::net::recv(&self.socket, &mut frame, RecvFlags::empty()).ok()?;
        assert!(len <= MAX_FRAME);
        Some((Frame(frame[..len].into()), self))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&mut Card> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = MAX_FRAME;
        capabilities
    }
}

impl phy::RxToken for Frame {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &mut Card {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.unsent.push_back(vec![0; len]);
        fill(self.unsent.back_mut().unwrap())
    }
}

struct Guest {
    link: Link,
    card: Card,
    interface: Interface,
    sockets: SocketSet<'static>,
    denials: Vec<Denial>,
    epoch: Instant,
}

impl Guest {
    /// A guest that has taken its settings from DHCP.
    async fn new(open: &[SocketAddr]) -> Self {
        let (link, socket) = Link::pair(policy(open), MAC).unwrap();
        let mut card = Card { socket, unsent: VecDeque::new() };
        let config = Config::new(EthernetAddress(MAC).into());
        let interface = Interface::new(config, &mut card, smoltcp::time::Instant::ZERO);
        let (mut sockets, epoch) = (SocketSet::new(Vec::new()), Instant::now());
        let client = sockets.add(dhcpv4::Socket::new());
        let mut guest = Self { link, card, interface, sockets, denials: Vec::new(), epoch };
        let (address, router, resolvers) = guest
            .until(|sockets| match sockets.get_mut::<dhcpv4::Socket>(client).poll()? {
                dhcpv4::Event::Configured(it) => Some((it.address, it.router, it.dns_servers)),
                dhcpv4::Event::Deconfigured => None,
            })
            .await;
        assert_eq!((&*address.to_string(), &resolvers[..]), ("169.254.100.6/30", &[ROUTER][..]));
        guest.interface.update_ip_addrs(|all| all.push(address.into()).unwrap());
        guest.interface.routes_mut().add_default_ipv4_route(router.unwrap()).unwrap();
        guest
    }

    async fn until<T>(&mut self, mut done: impl FnMut(&mut SocketSet<'static>) -> Option<T>) -> T {
        let began = Instant::now();
        loop {
            let now = smoltcp::time::Instant::ZERO + self.epoch.elapsed().into();
            self.interface.poll(now, &mut self.card, &mut self.sockets);
            let Card { socket, unsent } = &mut self.card;
            let send = |it: &mut Vec<u8>| rustix::net::send(&*socket, it, SendFlags::empty());
            while unsent.pop_front_if(|frame| send(frame).is_ok()).is_some() {}
            tokio::select! {
                biased;
                error = self.link.run(|denial| self.denials.push(denial)) => panic!("{error}"),
                () = sleep(Duration::from_millis(1)) => {}
            }
            if let Some(result) = done(&mut self.sockets) {
                return result;
            }
            assert!(began.elapsed() < Duration::from_secs(60), "it never happened");
        }
    }

    async fn wait(&mut self, handle: SocketHandle, mut done: impl FnMut(&mut tcp::Socket) -> bool) {
        self.until(|sockets| done(sockets.get_mut(handle)).then_some(())).await;
    }

    /// Returns once the connection is made or refused.
    async fn connect(&mut self, to: SocketAddr) -> Option<SocketHandle> {
        let buffer = || tcp::SocketBuffer::new(vec![0; WINDOW]);
        let mut socket = tcp::Socket::new(buffer(), buffer());
        socket.connect(self.interface.context(), v4(to), 40_000).unwrap();
        let handle = self.sockets.add(socket);
        self.wait(handle, |socket| socket.state() != tcp::State::SynSent).await;
        self.sockets.get::<tcp::Socket>(handle).is_open().then_some(handle)
    }

    async fn connected() -> (Self, SocketHandle, TcpStream) {
        let (listener, address) = server().await;
        let mut guest = Self::new(&[address]).await;
        let handle = guest.connect(address).await.unwrap();
        (guest, handle, listener.accept().await.unwrap().0)
    }

    /// Sends `bytes` and the end, and returns all that comes back.
    async fn exchange(&mut self, handle: SocketHandle, mut bytes: &[u8]) -> Vec<u8> {
        let mut heard = Vec::new();
        self.wait(handle, |socket| {
            bytes = &bytes[socket.send_slice(bytes).unwrap_or(0)..];
            if bytes.is_empty() {
                socket.close();
            }
            while socket.can_recv() {
                socket.recv(|bytes| (bytes.len(), heard.extend_from_slice(bytes))).unwrap();
            }
            !socket.is_active()
        })
        .await;
        heard
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[tokio::test]
async fn guests_with_one_address_and_port_each_get_their_own_bytes_back() {
    let (listener, address) = server().await;
    let mut guests = Vec::new();
    for _ in 0..3 {
        let mut guest = Guest::new(&[address]).await;
        guests.push((guest.connect(address).await.unwrap(), guest));
        let (mut reader, mut writer) = listener.accept().await.unwrap().0.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
    }
    for (index, (handle, guest)) in guests.iter_mut().enumerate() {
        let bytes = pattern(5 * WINDOW + index);
        assert!(guest.exchange(*handle, &bytes).await == bytes);
    }
}

#[tokio::test]
async fn a_peer_that_speaks_first_and_hangs_up_is_heard_and_then_hears_the_guest() {
    let (listener, address) = server().await;
    let peer = tokio::spawn(async move {
        let (mut stream, mut heard) = (listener.accept().await.unwrap().0, Vec::new());
        stream.write_all(b"hello").await.unwrap();
        stream.shutdown().await.unwrap();
        stream.read_to_end(&mut heard).await.map(|_| heard).unwrap()
    });
    let mut guest = Guest::new(&[address]).await;
    let handle = guest.connect(address).await.unwrap();
    assert_eq!(guest.exchange(handle, &pattern(3 * WINDOW)).await, b"hello");
    guest.until(|_| peer.is_finished().then_some(())).await;
    assert!(peer.await.unwrap() == pattern(3 * WINDOW));
    assert_eq!(guest.link.held(), []);
}

#[tokio::test]
async fn a_guest_that_does_not_read_holds_its_peer_back_and_loses_nothing() {
    let (mut guest, handle, mut peer) = Guest::connected().await;
    rustix::net::sockopt::set_socket_send_buffer_size(&peer, WINDOW).unwrap();
    let (bytes, mut sent, mut stalls) = (pattern(64 << 20), 0, 0);
    guest
        .wait(handle, |socket| {
            match peer.try_write(&bytes[sent..]) {
                Ok(len) => (sent, stalls) = (sent + len, 0),
                Err(_) => stalls += 1,
            }
            stalls > 50 && socket.recv_queue() == WINDOW
        })
        .await;
    assert!(sent < bytes.len() / 4);
    peer.shutdown().await.unwrap();
    assert!(guest.exchange(handle, b"").await == bytes[..sent]);
}

#[tokio::test]
async fn a_connection_is_refused_if_it_is_denied_or_nobody_listens() {
    let ((_listening, denied), (listener, vacant)) = (server().await, server().await);
    drop(listener);
    let mut guest = Guest::new(&[vacant]).await;
    assert_eq!((guest.connect(vacant).await, guest.denials.len()), (None, 0));
    assert_eq!(guest.connect(denied).await, None);
    assert_eq!(Vec::from_iter(guest.denials.iter().map(|denial| denial.to)), [denied]);
    assert_eq!(guest.link.held(), []);
}

#[tokio::test]
async fn a_client_that_is_admitted_reaches_a_listener_and_is_closed_if_there_is_none() {
    let (mut guest, (listener, address)) = (Guest::new(&[]).await, server().await);
    let buffer = || tcp::SocketBuffer::new(vec![0; WINDOW]);
    let handle = guest.sockets.add(tcp::Socket::new(buffer(), buffer()));
    guest.sockets.get_mut::<tcp::Socket>(handle).listen(80).unwrap();
    let mut clients = Vec::new();
    for port in [81, 80] {
        let mut client = TcpStream::connect(address).await.unwrap();
        guest.link.admit(listener.accept().await.unwrap().0, port);
        clients.push(tokio::spawn(async move {
            let mut heard = Vec::new();
            _ = client.write_all(b"question").await;
            _ = client.read_to_end(&mut heard).await;
            heard
        }));
    }
    guest.wait(handle, |socket| socket.may_send()).await;
    assert_eq!(guest.exchange(handle, &pattern(300_000)).await, b"question");
    guest.until(|_| clients.iter().all(|it| it.is_finished()).then_some(())).await;
    assert_eq!(clients.pop().unwrap().await.unwrap(), pattern(300_000));
    assert_eq!(clients.pop().unwrap().await.unwrap(), b"");
}

#[tokio::test]
async fn a_reset_passes_in_either_direction() {
    let (mut guest, handle, peer) = Guest::connected().await;
    rustix::net::sockopt::set_socket_linger(&peer, Some(Duration::ZERO)).unwrap();
    drop(peer);
    guest.wait(handle, |socket| socket.state() == tcp::State::Closed).await;

    let (mut guest, handle, peer) = Guest::connected().await;
    guest.sockets.get_mut::<tcp::Socket>(handle).abort();
    guest.wait(handle, |_| matches!(peer.try_read(&mut [0]), Ok(0))).await;
    assert_eq!(guest.link.held(), []);
}

#[tokio::test]
async fn a_clone_that_writes_to_its_templates_connection_is_reset() {
    let (mut guest, handle, peer) = Guest::connected().await;
    let held = guest.link.held();
    assert_eq!((held[0].id, held[0].peer), (40_000, peer.local_addr().unwrap()));
    (guest.link, guest.card.socket) = Link::pair(policy(&[]), MAC).unwrap();
    guest.sockets.get_mut::<tcp::Socket>(handle).send_slice(b"still there?").unwrap();
    guest.wait(handle, |socket| socket.state() == tcp::State::Closed).await;
}

#[tokio::test]
async fn a_link_ends_with_its_card_and_not_with_an_empty_frame() {
    let mut guest = Guest::new(&[]).await;
    guest.card.unsent.push_back(Vec::new());
    guest.until(|_| Some(())).await;
    drop(guest.card);
    assert_eq!(guest.link.run(drop).await.kind(), io::ErrorKind::UnexpectedEof);
}

/// A datagram's frames, as a guest would send them.
fn datagram(port: u16, to: SocketAddrV4, payload: &[u8]) -> VecDeque<Vec<u8>> {
    let mut outbound = Outbound::new(ROUTER_MAC);
    outbound.datagram(SocketAddrV4::new(GUEST, port), to, payload);
    outbound.frames
}

/// The payloads of the IP packets that the router has next for its guest.
async fn answers(router: &mut Router) -> (IpProtocol, Vec<u8>) {
    poll_fn(|cx| {
        router.advance(cx);
        if router.outbound.frames.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    })
    .await;
    let frames = Vec::from_iter(router.outbound.frames.drain(..));
    let packets = frames.iter().map(|frame| Ipv4Packet::new_checked(&frame[14..]).unwrap());
    let packets = Vec::from_iter(packets);
    (packets[0].next_header(), packets.iter().flat_map(|it| it.payload()).copied().collect())
}

#[tokio::test]
async fn datagrams_of_any_size_reach_the_resolver_and_come_back() {
    let resolver = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let mut router = Router::new(policy(&[resolver.local_addr().unwrap()]), EthernetAddress(MAC));
    for len in [0, 1472, 1473, 65_507] {
        for frame in datagram(5000, RESOLVER, &pattern(len)) {
            assert_eq!(router.receive(&frame), None);
        }
        let mut heard = vec![0; 1 << 16];
        let (heard_len, from) = resolver.recv_from(&mut heard).await.unwrap();
        resolver.send_to(&heard[..heard_len], from).await.unwrap();
        let (_, answer) = answers(&mut router).await;
        let answer = UdpPacket::new_checked(&answer[..]).unwrap();
        assert!(answer.verify_checksum(&ROUTER.into(), &GUEST.into()));
        assert!((answer.dst_port(), answer.payload()) == (5000, &pattern(len)[..]));
    }
}

#[tokio::test]
async fn a_denied_datagram_is_answered_as_unreachable() {
    let peer = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let mut router = Router::new(policy(&[]), EthernetAddress(MAC));
    assert!(router.receive(&datagram(5000, v4(peer.local_addr().unwrap()), b"x")[0]).is_some());
    let (protocol, icmp) = answers(&mut router).await;
    assert_eq!((protocol, &icmp[..2]), (IpProtocol::Icmp, &[3, 3][..]));
}

#[tokio::test]
async fn datagram_flows_give_way_to_new_flows_and_end_when_idle() {
    let peer = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let peer = v4(peer.local_addr().unwrap());
    let mut router = Router::new(policy(&[]), EthernetAddress(MAC));
    for port in 1..=MAX_FLOWS as u16 {
        router.receive(&datagram(port, peer, b"")[0]);
    }
    for port in 1..=MAX_FLOWS as u16 + 1 {
        router.receive(&segment(port, peer, SYN, 0, 0, b""));
    }
    assert_eq!((router.held().count(), router.outbound.frames.len()), (MAX_FLOWS, 1));

    let mut router = Router::new(policy(&[peer.into()]), EthernetAddress(MAC));
    let mut cx = Context::from_waker(Waker::noop());
    router.receive(&datagram(1, peer, b"")[0]);
    let due = router.advance(&mut cx).unwrap();
    router.set_time(due);
    assert_eq!(router.advance(&mut cx), None);
}

#[tokio::test]
async fn a_window_that_stays_closed_past_the_last_byte_costs_one_segment_a_second() {
    let (listener, address) = server().await;
    let (mut router, to) = (Router::new(policy(&[address]), EthernetAddress(MAC)), v4(address));
    router.receive(&segment(1, to, SYN, 0, 0, b""));
    let origin = TcpPacket::new_unchecked(answers(&mut router).await.1).seq_number();
    let acknowledging = |bytes, window: u16| {
        let mut frame = segment(1, to, ACK, 1, (origin + bytes).0, b"");
        (48..).zip(window.to_be_bytes()).for_each(|(at, byte)| corrupt(&mut frame, at, byte));
        frame
    };
    router.receive(&acknowledging(1, 1000));
    listener.accept().await.unwrap().0.write_all(&[0; 10]).await.unwrap();
    // The bytes and the FIN may share a segment. Either way, each has 20 bytes of header.
    let has_fin = |all: Vec<u8>| all[13] & 1 != 0 || all.len() > 30;
    while !has_fin(answers(&mut router).await.1) {}
    router.receive(&acknowledging(6, 0));
    router.receive(&acknowledging(12, 0));
    for second in 10..13 {
        router.set_time(Duration::from_secs(second));
        let due = router.advance(&mut Context::from_waker(Waker::noop()));
        assert_eq!(router.outbound.frames.drain(..).count(), 1);
        assert_eq!(due, Some(Duration::from_secs(second + 1)));
    }
}

#[tokio::test]
async fn bytes_beyond_a_connections_buffer_are_refused() {
    let (_listener, address) = server().await;
    let (mut router, to) = (Router::new(policy(&[address]), EthernetAddress(MAC)), v4(address));
    // The payload becomes an option that asks for scaled windows.
    let mut syn = segment(1, to, SYN, 0, 0, &[3, 3, 7, 1]);
    corrupt(&mut syn, 46, 6 << 4);
    router.receive(&syn);
    let ack = (TcpPacket::new_unchecked(answers(&mut router).await.1).seq_number() + 1).0;
    router.receive(&segment(1, to, ACK, 1, ack, b""));
    router.receive(&segment(1, to, ACK, 100_000, ack, b"far"));
    assert_eq!((router.held().count(), router.outbound.frames.len()), (1, 1));
}

const SYN: u8 = 2;
const ACK: u8 = 16;

fn segment(port: u16, to: SocketAddrV4, flags: u8, seq: i32, ack: i32, data: &[u8]) -> Vec<u8> {
    let mut outbound = Outbound::new(ROUTER_MAC);
    outbound.push(EthernetProtocol::Ipv4, 40 + data.len(), |bytes| {
        let mut ip = Ipv4Packet::new_unchecked(bytes);
        let header = smoltcp::wire::Ipv4Repr {
            src_addr: GUEST,
            dst_addr: *to.ip(),
            next_header: IpProtocol::Tcp,
            payload_len: 20 + data.len(),
            hop_limit: 64,
        };
        header.emit(&mut ip, &ChecksumCapabilities::default());
        ip.payload_mut()[13] = flags;
        let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
        tcp.set_src_port(port);
        tcp.set_dst_port(to.port());
        tcp.set_seq_number(TcpSeqNumber(seq));
        tcp.set_ack_number(TcpSeqNumber(ack));
        tcp.set_header_len(20);
        tcp.set_window_len(1000);
        tcp.payload_mut().copy_from_slice(data);
        tcp.fill_checksum(&GUEST.into(), &(*to.ip()).into());
    });
    outbound.frames.remove(0).unwrap()
}

/// Changes a byte of a frame, other than its destination, and makes the checksums agree.
fn corrupt(frame: &mut [u8], at: usize, with: u8) {
    if !(30..34).contains(&at) && !(36..38).contains(&at) && at != 14 {
        frame[at] = with;
    }
    let mut ip = Ipv4Packet::new_unchecked(&mut frame[14..]);
    ip.fill_checksum();
    let (from, to, protocol) = (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header());
    match protocol {
        IpProtocol::Tcp if frame.len() >= 54 => {
            TcpPacket::new_unchecked(&mut frame[34..]).fill_checksum(&from, &to);
        }
        _ => UdpPacket::new_unchecked(&mut frame[34..]).set_checksum(0),
    }
}

fn offset() -> impl Strategy<Value = i32> {
    prop_oneof![4 => Just(0), 2 => -3..2000, 1 => any::<i32>(), 1 => Just(i32::MIN), 1 => Just(i32::MAX)]
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// The guest follows the router's sequence numbers, so that its lies reach every state.
    #[test]
    fn hostile_frames_cause_no_panic_and_only_sound_answers(
        steps in prop::collection::vec((
            prop_oneof![4 => Just(0x10), 1 => Just(0x11), 1 => Just(SYN), 1 => 0..0x40u8],
            (offset(), offset()),
            prop::collection::vec(any::<u8>(), 0..300),
            prop::option::weighted(0.3, any::<(prop::sample::Index, u8)>()),
            0..12u8,
        ), 1..40),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let (listener, address) = server().await;
            let (mut router, to) = (Router::new(policy(&[address]), EthernetAddress(MAC)), v4(address));
            router.receive(&segment(1, to, SYN, 0, 0, b""));
            let (_, syn) = answers(&mut router).await;
            let (mut seq, mut ack) = (1i32, (TcpPacket::new_unchecked(&syn).seq_number() + 1).0);
            let (mut peer, _) = listener.accept().await.unwrap();
            peer.write_all(&pattern(3000)).await.unwrap();
            peer.shutdown().await.unwrap();

            for (second, (flags, (early, late), data, damage, kind)) in (0..).zip(steps) {
                let dhcp = [&[1, 1, 6][..], &[0; 233], &[99, 130, 83, 99], &data].concat();
                let mut frame = match kind {
                    0 => datagram(68, SocketAddrV4::new(ROUTER, 67), &dhcp).remove(0).unwrap(),
                    1 => datagram(1, to, &pattern(4000)).remove(data.len() % 3).unwrap(),
                    _ => segment(1, to, flags, seq.wrapping_add(early), ack.wrapping_add(late), &data),
                };
                if let Some((at, with)) = damage {
                    let at = at.index(frame.len().min(60));
                    corrupt(&mut frame, at, with);
                }
                router.set_time(Duration::from_millis(300 * second));
                router.receive(&frame);
                router.receive(&frame[..data.len().min(frame.len() - 1)]);
                tokio::task::yield_now().await;
                router.advance(&mut Context::from_waker(Waker::noop()));
                for frame in router.outbound.frames.drain(..) {
                    assert!(frame.len() <= MAX_FRAME);
                    let frame = EthernetFrame::new_checked(&frame[..]).unwrap();
                    let ip = Ipv4Packet::new_checked(frame.payload()).unwrap();
                    assert!(ip.verify_checksum());
                    if ip.next_header() == IpProtocol::Tcp {
                        let tcp = TcpPacket::new_checked(ip.payload()).unwrap();
                        if !tcp.rst() {
                            (seq, ack) = (tcp.ack_number().0, (tcp.seq_number() + tcp.segment_len()).0);
                        }
                    }
                }
            }
        });
    }
}
