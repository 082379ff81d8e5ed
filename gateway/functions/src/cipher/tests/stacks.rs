//! The cipher between two real TCP stacks, on a path that loses, repeats and reorders packets.

use std::collections::VecDeque;

use aes::cipher::{KeyIvInit, StreamCipher};
use proptest::prelude::*;
use proptest::test_runner::TestRng;
use quickmatch_byway::Direction::{ToNet, ToVm};
use quickmatch_byway::{MAX_PACKET, Packet, Verdict};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpAddress, IpCidr};

use super::{Cipher, KEY, NONCE};

#[derive(Default)]
struct Wire {
    arriving: VecDeque<Vec<u8>>,
    leaving: Vec<Vec<u8>>,
}

struct Arriving(Vec<u8>);
struct Leaving<'a>(&'a mut Vec<Vec<u8>>);

impl phy::Device for Wire {
    type RxToken<'a> = Arriving;
    type TxToken<'a> = Leaving<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Arriving, Leaving<'_>)> {
        Some((Arriving(self.arriving.pop_front()?), Leaving(&mut self.leaving)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Leaving<'_>> {
        Some(Leaving(&mut self.leaving))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut wire = DeviceCapabilities::default();
        (wire.medium, wire.max_transmission_unit) = (Medium::Ip, MAX_PACKET);
        // They are the gateway's job.
        wire.checksum = ChecksumCapabilities::ignored();
        wire
    }
}

impl phy::RxToken for Arriving {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Leaving<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        write(self.0.push_mut(vec![0; len]))
    }
}

struct Host {
    wire: Wire,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
    unsent: Vec<u8>,
    received: Vec<u8>,
}

impl Host {
    fn new(address: IpAddress, unsent: Vec<u8>, random_seed: u64) -> Self {
        let (mut wire, mut config) = (Wire::default(), Config::new(HardwareAddress::Ip));
        config.random_seed = random_seed;
        let mut interface = Interface::new(config, &mut wire, Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.push(IpCidr::new(address, 8)).unwrap());
        let (mut sockets, buffer) = (SocketSet::new(vec![]), || SocketBuffer::new(vec![0; 8192]));
        let socket = sockets.add(Socket::new(buffer(), buffer()));
        Self { wire, interface, sockets, socket, unsent, received: Vec::new() }
    }

    /// Writes up to `most` bytes, closes after the last, and gives the packets that leave.
    fn step(&mut self, now: Instant, most: usize) -> Vec<Vec<u8>> {
        let socket = self.sockets.get_mut::<Socket>(self.socket);
        if let Ok(sent) = socket.send_slice(&self.unsent[..most.min(self.unsent.len())]) {
            self.unsent.drain(..sent);
            if self.unsent.is_empty() && most > 0 {
                socket.close();
            }
        }
        while socket.can_recv() {
            socket.recv(|bytes| (bytes.len(), self.received.extend_from_slice(bytes))).unwrap();
        }
        self.interface.poll(now, &mut self.wire, &mut self.sockets);
        std::mem::take(&mut self.wire.leaving)
    }

    fn is_done(&self) -> bool {
        let socket = self.sockets.get::<Socket>(self.socket);
        matches!(socket.state(), State::Closed | State::TimeWait) && !socket.can_recv()
    }
}

/// What a client does with its own AES library.
fn crypt(nonce: &[u8], bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    ctr::Ctr128BE::<aes::Aes256>::new_from_slices(&KEY, nonce).unwrap().apply_keystream(&mut bytes);
    bytes
}

fn text(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

proptest! {
    #![proptest_config(crate::seeded(96))]

    #[test]
    fn a_client_and_a_plain_service_understand_each_other(
        [up, down] in [prop_oneof![0..3usize, 0..9000usize], prop_oneof![0..3usize, 0..9000usize]],
        (nonce, v6, vm_waits) in any::<([u8; NONCE], bool, bool)>(),
        first_write in prop_oneof![1..NONCE, Just(NONCE), Just(4000)],
        percent in prop_oneof![Just(0u32), Just(15)],
        mut random in Just(()).prop_perturb(|(), random: TestRng| random),
    ) {
        let address = |last: u8| match v6 {
            true => IpAddress::v6(0xfd00, 0, 0, 0, 0, 0, 0, last.into()),
            false => IpAddress::v4(10, 0, 0, last),
        };
        let request = [&nonce[..], &crypt(&nonce, &text(up))].concat();
        let mut client = Host::new(address(1), request, random.next_u64());
        let mut vm = Host::new(address(2), text(down), random.next_u64());
        vm.sockets.get_mut::<Socket>(vm.socket).listen(80).unwrap();
        let socket = client.sockets.get_mut::<Socket>(client.socket);
        socket.connect(client.interface.context(), (address(2), 80), 5000).unwrap();

        let (mut cipher, mut path) = (Cipher::new(KEY).unwrap(), Vec::new());
        let mut chance = || random.next_u32() % 100 < percent;
        for tick in 0..50_000 {
            let now = Instant::from_millis(tick * 20);
            let is_first = client.unsent.len() == NONCE + up;
            let from_client = client.step(now, if is_first { first_write } else { 4000 });
            let from_vm = vm.step(now, if vm_waits && vm.received.len() < up { 0 } else { 4000 });
            path.extend(from_client.into_iter().map(|bytes| (ToVm, bytes)));
            // Packets are lost on both sides of the cipher, but only the network delays them.
            let mut convert = |direction, mut room: Vec<u8>| {
                let len = room.len();
                room.resize(MAX_PACKET, 0);
                let mut packet = Packet::new(direction, &mut room, len).unwrap();
                let passed = cipher.convert(&mut packet).unwrap() == Verdict::Pass;
                passed.then(|| packet.bytes().to_vec())
            };
            let sent = from_vm.into_iter().filter(|_| !chance());
            path.extend(sent.filter_map(|bytes| Some((ToNet, convert(ToNet, bytes)?))));
            for (direction, bytes) in std::mem::take(&mut path) {
                if chance() {
                    path.push((direction, bytes.clone()));
                }
                match direction {
                    _ if chance() => {}
                    _ if chance() => path.push((direction, bytes)),
                    ToNet => client.wire.arriving.push_back(bytes),
                    ToVm => vm.wire.arriving.extend(convert(ToVm, bytes).filter(|_| !chance())),
                }
            }
            if client.is_done() && vm.is_done() {
                prop_assert!(percent > 0 || tick < 40, "it waited for a retransmission");
                break;
            }
        }
        prop_assert!(vm.received == text(up), "{} of {up} bytes came", vm.received.len());
        prop_assert_eq!(client.received.len(), NONCE + down);
        let (nonce, answer) = client.received.split_at(NONCE);
        prop_assert!(crypt(nonce, answer) == text(down));
    }
}
