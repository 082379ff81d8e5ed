//! The stack against a client that sends segments of its own making.

use proptest::prelude::*;
use quickmatch_protocol::Socket;
use smoltcp::wire::{TcpPacket, TcpSeqNumber};

use super::super::packet::{Way, datagram};
use super::*;

const FIN: u8 = 1;
const SYN: u8 = 2;
const RST: u8 = 4;
const ACK: u8 = 16;

struct Rig {
    stack: Stack,
    desk: Desk,
    /// The stack's first sequence number, on the latest connection.
    origin: TcpSeqNumber,
}

/// From a client whose first sequence number is 0. `ack` counts from the stack's.
#[derive(Clone, Copy, Debug, Default)]
struct Segment {
    port: u16,
    flags: u8,
    seq: usize,
    ack: usize,
    window: u16,
    len: usize,
}

impl Rig {
    fn new() -> Self {
        let desk = Desk::open(Socket::pair().unwrap().0).unwrap();
        Self { stack: Stack::new(1500), desk, origin: TcpSeqNumber(0) }
    }

    /// Gives the flags of each answer.
    fn send(
        &mut self,
        domain: &str,
        Segment { port, flags, seq, ack, window, len }: Segment,
    ) -> Vec<u8> {
        let mut bytes =
            datagram(&format!("10.0.0.1:{}", port + 1), "10.0.0.5:80", &vec![0; 12 + len]);
        (bytes[9], bytes[32], bytes[33]) = (6, 5 << 4, flags);
        let mut tcp = TcpPacket::new_unchecked(&mut bytes[20..]);
        tcp.set_seq_number(TcpSeqNumber(0) + seq);
        tcp.set_ack_number(self.origin + ack);
        tcp.set_window_len(window);
        self.stack.receive(
            &Packet::sealed(bytes, Way::ToVm).unwrap(),
            &domain.into(),
            &mut self.desk,
        );
        self.wait(Duration::ZERO)
    }

    fn wait(&mut self, time: Duration) -> Vec<u8> {
        self.stack.set_time(self.stack.engine.now + time);
        self.stack.run(&self.desk);
        let flags = |packet: Packet| {
            let tcp = TcpPacket::new_unchecked(&packet.bytes()[20..]);
            self.origin = if tcp.syn() { tcp.seq_number() } else { self.origin };
            packet.bytes()[33]
        };
        std::mem::take(self.stack.outbox()).into_iter().map(flags).collect()
    }

    fn connect(&mut self, domain: &str, port: u16) -> Vec<u8> {
        self.send(domain, Segment { port, flags: SYN, window: 1000, ..Segment::default() });
        self.send(domain, Segment { port, ..acknowledging(1, 1000) })
    }

    /// Has the only connection send ten bytes, and close.
    fn answer(&mut self) {
        let entry = self.stack.entries.values_mut().next().unwrap();
        assert_eq!(entry.connection.socket().send_slice(&[0; 10]), Ok(10));
        entry.connection.socket().close();
        self.stack.hear(1, false);
        self.wait(Duration::ZERO);
    }
}

fn acknowledging(ack: usize, window: u16) -> Segment {
    Segment { flags: ACK, seq: 1, ack, window, ..Segment::default() }
}

#[test]
fn a_window_that_stays_closed_past_the_last_byte_costs_one_segment_a_second() {
    let mut rig = Rig::new();
    rig.connect("a", 0);
    rig.answer();
    rig.send("a", acknowledging(6, 0));
    rig.send("a", acknowledging(12, 0));
    assert_eq!(rig.wait(Duration::from_secs(1)), [ACK]);
    assert_eq!(rig.stack.doze(), Some(Duration::from_secs(2)));
}

#[test]
fn a_last_segment_that_has_data_is_acknowledged() {
    let mut rig = Rig::new();
    rig.connect("a", 0);
    rig.answer();
    let mut answers =
        rig.send("a", Segment { flags: ACK | FIN, len: 5, ..acknowledging(12, 1000) });
    answers.extend(rig.wait(Duration::from_millis(10)));
    assert_eq!(answers, [ACK]);
}

#[test]
fn bytes_that_follow_a_fin_reset_the_connection_and_a_repeat_does_not() {
    let mut rig = Rig::new();
    rig.connect("a", 0);
    let last = Segment { flags: ACK | FIN, len: 2, ..acknowledging(1, 1000) };
    rig.send("a", last);
    assert_eq!(rig.send("a", last), [ACK]);
    assert_eq!(rig.send("a", Segment { flags: ACK, seq: 4, ..last }), [RST | ACK]);
}

#[test]
fn one_domains_handshakes_and_connections_leave_anothers_alone() {
    let mut rig = Rig::new();
    rig.stack.room = 2000;
    rig.send("b", Segment { flags: SYN, ..Segment::default() });
    let origin = rig.origin;
    (2000..4000)
        .for_each(|port| _ = rig.send("a", Segment { port, flags: SYN, ..Segment::default() }));
    assert_eq!(rig.stack.entries.len(), 1 + MAX_OPENING);
    let refused = (1..=1005).filter(|&port| !rig.connect("a", port).is_empty()).count();
    assert_eq!((refused, rig.desk.reports().len()), (5, MAX_OF_DOMAIN));
    rig.origin = origin;
    assert!(rig.send("b", acknowledging(1, 1000)).is_empty());
    assert!(matches!(rig.desk.reports()[..], [Report::Connected(1, _)]));
}

#[test]
fn a_panic_is_contained_under_the_paths_filter() {
    let confined = std::thread::spawn(|| {
        crate::seccomp::confine(super::super::path::CALLS).unwrap();
        // This skips the hook, as the path does.
        contained(|| std::panic::resume_unwind(Box::new(()))).is_none()
    });
    assert!(confined.join().unwrap());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_a_client_sends_the_stack_says_little_and_comes_to_rest(
        steps in prop::collection::vec(
            (prop_oneof![3 => Just(ACK), 1 => 0..64u8], 0..4usize, 0..14usize, 0..3u16, 0..3usize, 0..400u64),
            0..20,
        ),
    ) {
        let mut rig = Rig::new();
        rig.connect("a", 0);
        rig.answer();
        for (flags, seq, ack, window, len, millis) in steps {
            let answers = rig.send("a", Segment { port: 0, flags, seq, ack, window, len });
            prop_assert!(answers.len() < 8);
            prop_assert!(rig.wait(Duration::from_millis(millis)).len() < 8);
            prop_assert!(rig.stack.doze().is_none_or(|due| due > rig.stack.engine.now));
        }
    }
}
