//! Two simulated guests, whose apertures are the same memory.

use alloc::rc::Rc;
use core::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;
use quickmatch_abi::shm::connection::{BUFFER_SIZE, Side};
use quickmatch_abi::shm::device::PRESENT;

use super::names::{Names, query};
use super::*;
use crate::Errno;
use crate::memory::AddressSpace;
use crate::net::{Conduit, Rights};
use crate::simulator::{STORED_IMAGE, Simulator, seeded};
use crate::wait::Waker;

struct Guest {
    connection: Rc<Connection>,
    space: Rc<AddressSpace>,
}

fn pair() -> [Guest; 2] {
    let guests = Simulator::peers(STORED_IMAGE).into_iter().zip([Side::Caller, Side::Callee]).map(
        |(machine, side)| {
            let kernel = machine.boot();
            let connection = Connection::new(&kernel.network.exchange, side, Rc::default());
            connection.attach(0);
            machine.aperture[PRESENT / 8].store(1, Relaxed);
            Guest { connection, space: kernel.spaces().next().unwrap() }
        },
    );
    let [caller, callee] = Vec::from_iter(guests).try_into().ok().unwrap();
    assert!(caller.connection.is_connecting());
    callee.connection.accept();
    [caller, callee]
}

impl Guest {
    fn read(&self, most: usize, peek: bool) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; most];
        let mut room = &mut bytes[..];
        self.connection.receive(&mut room, peek)?;
        let len = most - room.len();
        Ok(bytes[..len].into())
    }

    fn send(&self, bytes: &[u8]) -> Result<usize, Errno> {
        let address = self.connection.get(bytes.len())?;
        self.space.write_bytes(address, bytes).unwrap();
        let sent = self.connection.send_buffer(&self.space, address, bytes.len());
        sent.inspect_err(|_| self.connection.put(address).unwrap()).and(Ok(address))
    }

    fn take(&self) -> Result<(usize, Vec<u8>), Errno> {
        let Message::Buffer(address, len) = self.connection.next(&self.space)? else { panic!() };
        Ok((address, self.space.read_array(address, len).unwrap()))
    }
}

#[test]
fn with_keys_a_buffer_can_be_reached_only_by_the_end_that_has_it() {
    let [caller, callee] = pair();
    let address = caller.send(&[7; 5000]).unwrap();
    let reach = |guest: &Guest| guest.space.read::<u8>(address + 4999);
    assert_eq!([&caller, &callee].map(reach), [Err(Errno::EFAULT); 2]);
    assert_eq!(caller.connection.put(address), Err(Errno::EINVAL));
    assert_eq!((callee.take().unwrap().0, reach(&callee)), (address, Ok(7)));
    assert_eq!(callee.space.read::<u8>(address + 8192), Err(Errno::EFAULT));
    callee.connection.put(address).unwrap();
    assert_eq!(reach(&callee), Err(Errno::EFAULT));
}

#[test]
fn what_was_sent_outlasts_its_sender_and_only_a_close_is_the_end_of_the_stream() {
    for closes in [true, false] {
        let [caller, callee] = pair();
        caller.send(b"last").unwrap();
        closes.then(|| caller.connection.shutdown(false, true));
        callee.connection.exchange.device.aperture[PRESENT / 8].store(0, Relaxed);
        assert_eq!(callee.read(9, false).unwrap(), b"last");
        assert_eq!(callee.read(9, false), if closes { Ok(vec![]) } else { Err(Errno::ECONNRESET) });
        assert_eq!(
            [callee.send(b"a"), callee.send(b"a")],
            [Err(Errno::ECONNRESET), Err(Errno::EPIPE)]
        );
    }
}

#[test]
fn a_connection_is_awaited_only_while_a_thread_sleeps_on_it() {
    let [Guest { connection, .. }, _] = pair();
    let waker = Waker::new(Some((2, Rc::default())));
    assert!(!connection.exchange.is_awaited());
    connection.waiters.subscribe(&waker);
    assert!(connection.exchange.is_awaited());
    waker.wake();
    assert!(!connection.exchange.is_awaited());
}

#[test]
fn the_c_sdk_has_room_for_the_longest_name_and_buffer() {
    let header = include_str!("../../../sdk/c/quickmatch.h");
    let value = |name: &str| header.lines().find_map(|it| it.strip_prefix(name)?.parse().ok());
    assert!(value("#define QM_MAX_NAME ") >= Some(quickmatch_abi::shm::MAX_NAME));
    assert_eq!(value("#define QM_MAX_BUFFER "), Some(BUFFER_SIZE));
}

#[test]
fn dns_answers_for_functions_alone() {
    let names = Names::default();
    let ask = |name, kind| names.answer(&query(name, kind)).map(|it| (it[3] & 15, it[7], it));
    let (0, 1, answer) = ask("live.Shop.QuickMatch.internal", 1).unwrap() else { panic!() };
    assert!(answer.starts_with(&[0xab, 0xcd]) && answer.ends_with(&[169, 254, 64, 1]));
    assert_eq!(names.name([169, 254, 64, 1].into()).as_deref(), Some("Shop:live"));
    ask("shop.function.123.quickmatch.internal", 1).unwrap();
    assert_eq!(names.name([169, 254, 64, 2].into()).as_deref(), Some("123:function:shop"));
    assert!(matches!(ask("shop.quickmatch.internal", 28), Some((0, 0, _))));
    assert!(matches!(ask("a.b.c.quickmatch.internal", 1), Some((3, 0, _))));
    let unspellable = names.address(b"shop:").unwrap();
    assert_eq!(unspellable.octets(), [169, 254, 64, 4]);
    assert!(matches!(ask("4.64.254.169.in-addr.arpa", 12), Some((3, 0, _))));
    assert_eq!([ask("example.com", 1), ask("9.64.254.169.in-addr.arpa", 12)], [None, None]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn bytes_come_out_once_and_in_order_however_they_are_sent_and_taken(
        steps in prop::collection::vec((0..5u8, prop_oneof![1..100usize, 1..=BUFFER_SIZE]), 0..24),
    ) {
        let ([caller, callee], mut sent, mut received) = (pair(), Vec::new(), Vec::new());
        for (step, len) in steps {
            let bytes = Vec::from_iter((sent.len()..).map(|n| (n % 251) as u8).take(len));
            match step {
                0 => {
                    let mut left = &bytes[..];
                    _ = caller.connection.send(&mut left, Rights::new());
                    sent.extend(&bytes[..len - left.len()]);
                }
                1 => sent.extend(caller.send(&bytes).map_or(vec![], |_| bytes)),
                2 => received.extend(callee.read(len, false).unwrap_or_default()),
                3 => {
                    let expected = &sent[received.len()..sent.len().min(received.len() + len)];
                    prop_assert_eq!(callee.read(len, true).unwrap_or_default(), expected);
                }
                _ => if let Ok((address, bytes)) = callee.take() {
                    received.extend(bytes);
                    callee.connection.put(address).unwrap();
                },
            }
            prop_assert_eq!(callee.connection.unread(), sent.len() - received.len());
        }
        received.extend(callee.read(sent.len(), false).unwrap_or_default());
        prop_assert_eq!(sent, received);
    }

    #[test]
    fn a_damaged_query_is_answered_or_passed_on(at in 0..44usize, byte: u8, len in 0..=44usize) {
        let mut query = query("a.shop.quickmatch.internal", 1);
        query[at] = byte;
        let answer = Names::default().answer(&query[..len]);
        prop_assert!(answer.is_none_or(|it| it[..2] == query[..2] && it.len() <= len + 16));
    }
}
