use super::gateway::Gateway;
use super::{datagram, ends, segment};
use crate::Direction::{ToNet, ToVm};
use crate::layout::right::{FILTER_VM, RX_NET, TX_NET, VM_STATUS, XFORM_VM};
use crate::layout::verdict::{CHANGED, DROP, PASS};
use crate::layout::{REQUESTS, SLOT, request};
use crate::{Byway, Error, Function, Outbox, Packet, Protocol, Tcp, Verdict, build};

const ALL: u32 = 2 * VM_STATUS - 1;

/// The examples' function, in each language.
fn shouters(rights: u32) -> [Gateway; 2] {
    let shout = |byway: Byway| {
        byway.run(|packet, outbox| {
            if packet.direction() != ToVm || packet.protocol() != Protocol::Udp {
                return Ok(Verdict::Pass);
            }
            if packet.payload() != b"ping" {
                packet.payload_mut()?.make_ascii_uppercase();
                return Ok(Verdict::Pass);
            }
            match outbox.send_udp(ToNet, packet.destination(), packet.source(), b"pong") {
                Ok(()) | Err(Error::Full) => Ok(Verdict::Drop),
                Err(error) => Err(error),
            }
        })
    };
    [Gateway::with_rust(rights, shout), Gateway::with_c(rights, "../../examples/byway-c/shout.c")]
}

#[test]
fn a_function_passes_changes_drops_and_sends() {
    for mut gateway in shouters(ALL) {
        for [client, service] in ends() {
            let [ping, quiet, loud] =
                [b"ping", b"hush", b"HUSH"].map(|text| datagram(client, service, text));
            let answers = gateway.offer(ToVm, &[ping.clone(), quiet.clone(), segment(0)]).unwrap();
            assert_eq!(answers, [(DROP, ping), (CHANGED, loud), (PASS, segment(0))]);
            let pong = datagram(service, client, b"pong");
            assert_eq!(gateway.take_requests(), [(request::TO_NET, pong)]);
            assert_eq!(gateway.offer(ToNet, &[quiet.to_vec()]).unwrap(), [(PASS, quiet)]);
        }
        assert_eq!(gateway.end(), Ok(()));
    }
}

#[test]
fn a_full_outbox_holds_up_no_packet() {
    let [client, service] = ends()[0];
    let ping = datagram(client, service, b"ping");
    for mut gateway in shouters(ALL) {
        for _ in 0..3 {
            let answers = gateway.offer(ToVm, &vec![ping.clone(); 500]).unwrap();
            assert_eq!(answers, vec![(DROP, ping.clone()); 500]);
            assert_eq!(gateway.take_requests().len(), REQUESTS);
        }
        assert_eq!(gateway.end(), Ok(()));
    }
}

#[test]
fn to_use_a_missing_right_is_an_error() {
    let [client, service] = ends()[0];
    let cases = [
        (RX_NET, b"hush", "xform-vm"),
        (RX_NET | XFORM_VM | FILTER_VM, b"ping", "tx-net"),
        (RX_NET | TX_NET, b"ping", "filter-vm"),
    ];
    for (rights, text, lacking) in cases {
        let [rust, c] = shouters(rights).map(|mut gateway| {
            assert_eq!(gateway.offer(ToVm, &[datagram(client, service, text)]), None);
            gateway.end().unwrap_err()
        });
        assert_eq!(rust, format!("the function lacks the right {lacking}"));
        assert_eq!(c, "shout: Operation not permitted\n");
    }
}

struct EveryCall;

impl Function for EveryCall {
    fn packet(&mut self, packet: &mut Packet<'_>, outbox: &mut Outbox) -> Result<Verdict, Error> {
        if let Some(Tcp { seq, ack, .. }) = packet.tcp() {
            outbox.reset(packet)?;
            outbox.send(packet.direction(), packet.bytes())?;
            packet.set_tcp(Tcp { seq: ack, ack: seq, flags: Tcp::FIN })?;
        } else {
            packet.set_payload_len(packet.payload().len() + 1)?;
        }
        Ok(Verdict::Pass)
    }

    fn end_of_batch(&mut self, outbox: &mut Outbox) -> Result<(), Error> {
        outbox.stop()?;
        outbox.resume()
    }
}

#[test]
fn both_sdks_make_the_same_packets_and_requests() {
    let every_call = Gateway::with_rust(ALL, |byway| byway.serve(&mut EveryCall));
    for mut gateway in [every_call, Gateway::with_c(ALL, "src/tests/every_call.c")] {
        for (flags, [from, to]) in [Tcp::SYN, Tcp::ACK].into_iter().zip(ends()) {
            let (mut swapped, mut reset) = (segment(Tcp::FIN), [0; SLOT]);
            swapped[24..32].rotate_left(4);
            assert_eq!(
                gateway.offer(ToNet, &[segment(flags), datagram(from, to, b"a")]).unwrap(),
                [(CHANGED, swapped), (CHANGED, datagram(from, to, b"a\0"))]
            );
            let mut offered = segment(flags);
            let len = build::reset(&mut reset, &Packet::new(ToNet, &mut offered, 46).unwrap());
            let requests = [
                (request::TO_VM, reset[..len.unwrap()].to_vec()),
                (request::TO_NET, offered),
                (request::STOP, vec![]),
                (request::RESUME, vec![]),
            ];
            assert_eq!(gateway.take_requests(), requests);
        }
        assert_eq!(gateway.end(), Ok(()));
    }
}
