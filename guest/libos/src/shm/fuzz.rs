use alloc::rc::Rc;
use core::sync::atomic::Ordering::Relaxed;

use quickmatch_abi::PAGE_SIZE;
use quickmatch_abi::shm::connection::{BUFFER_SIZE, RING_SIZE, Record, Side};
use quickmatch_abi::shm::device::{CHUNK, PRESENT, memory_of};

use super::connection::End;
use super::names::{Names, query};
use super::{Connection, Message};
use crate::fuzz::with_kernel;
use crate::machine::LENT;
use crate::net::{Conduit, Rights};

/// A DNS query. An answer repeats its question, and has one whole record or none.
pub fn guest_dns(bytes: &[u8]) -> Option<()> {
    let names = Names::default();
    for name in ["shop", "123:function:shop:live", ":", &"x".repeat(200)] {
        names.address(name.as_bytes()).unwrap();
    }
    let answer = names.answer(bytes)?;
    let after_name = |bytes: &[u8], mut at: usize| {
        while bytes[at] != 0 {
            at += 1 + usize::from(bytes[at]);
        }
        at + 1
    };
    let end = after_name(bytes, 12) + 4;
    assert_eq!((&answer[..2], &answer[12..end]), (&bytes[..2], &bytes[12..end]));
    match (answer[7], &answer[end..]) {
        (0, []) => {}
        (1, [0xc0, 12, 0, 1, _, _, _, _, _, _, 0, 4, address @ ..]) => {
            assert!(names.name(<[u8; 4]>::try_from(address).unwrap().into()).is_some());
        }
        (1, [0xc0, 12, 0, 12, _, _, _, _, _, _, 0, len, name @ ..]) => {
            assert_eq!([usize::from(*len), after_name(name, 0)], [name.len(); 2]);
        }
        _ => panic!("{answer:?} is malformed"),
    }
    // Any other status says that there is no such name.
    (answer[3] & 0xf == 0).then_some(())
}

/// Queries for functions, and for the names of their addresses.
pub fn guest_dns_samples() -> Vec<Vec<u8>> {
    vec![
        query("live.shop.quickmatch.internal", 1),
        query("shop.function.123.quickmatch.internal", 28),
        query("2.64.254.169.in-addr.arpa", 12),
    ]
}

/// Steps of four bytes: a program's calls on a connection, and its peer's sends and scribbles. The
/// program is lent only that connection's memory, and no part of it twice.
pub fn shm_socket(bytes: &[u8]) -> Option<()> {
    with_kernel(|machine, kernel| {
        let memory = kernel.network.exchange.device.memory(0);
        let used = &memory[..(PAGE_SIZE + 2 * RING_SIZE as usize) / 8];
        used.iter().for_each(|word| word.store(0, Relaxed));
        machine.aperture[PRESENT / 8].store(1, Relaxed);
        let own = Connection::new(&kernel.network.exchange, Side::Callee, Rc::default());
        own.attach(0);
        own.accept();
        let (mut peer, space) = (End::new(memory, Side::Caller), kernel.spaces().next().unwrap());

        let (mut held, mut has_received) = (Vec::new(), false);
        let hold = |held: &mut Vec<usize>, address: usize, len: usize| {
            let offset = address - LENT.start - memory_of(0);
            assert!(len <= BUFFER_SIZE && offset + len <= CHUNK && !held.contains(&address));
            space.write(address + len.saturating_sub(1), &0u8).unwrap();
            held.push(address);
        };
        for &[step, low, high, byte] in bytes.as_chunks().0.iter().take(256) {
            let number = usize::from(u16::from_le_bytes([low, high]));
            // The simulator copies a byte at a time, so most messages are short.
            let len = 1 + number % if byte == 0xff { 2 * PAGE_SIZE } else { 200 };
            let mut offer = |record: fn(&mut End, u32) -> Option<Record>| {
                if let Some(record) = record(&mut peer, len as u32)
                    && let Ok(Some(_)) = peer.reserve(record)
                {
                    _ = peer.send(record);
                }
            };
            match step % 12 {
                0 => offer(|_, len| Some(Record::Bytes(len))),
                1 => offer(|peer, len| Some(Record::Buffer(peer.get()?, len))),
                2 => offer(|_, len| Some(Record::Region(1, len))),
                3 | 4 => {
                    let at = match step % 12 {
                        3 => number % 8 * 128 + number / 8 % 16,
                        _ => PAGE_SIZE + number,
                    };
                    let mut word = memory[at / 8].load(Relaxed).to_le_bytes();
                    word[at % 8] = byte;
                    memory[at / 8].store(u64::from_le_bytes(word), Relaxed);
                }
                5 => _ = own.receive(&mut &mut vec![0; len][..], byte & 1 == 1),
                6 => _ = own.send(&mut &vec![0; len][..], Rights::new()),
                7 => match own.next(&space) {
                    Ok(Message::Buffer(address, len)) => {
                        hold(&mut held, address, len);
                        has_received = true;
                    }
                    Ok(Message::Region { address, len, .. }) => {
                        let region = kernel.network.exchange.regions.at(address).unwrap();
                        assert!(len <= usize::from(region.chunks) * CHUNK);
                        assert!(address + len <= LENT.end);
                    }
                    _ => {}
                },
                8 => own.get(len).into_iter().for_each(|address| hold(&mut held, address, len)),
                9 => _ = held.pop_if(|address| own.send_buffer(&space, *address, 1).is_ok()),
                10 => held.pop().into_iter().for_each(|address| _ = own.put(address)),
                _ => _ = (own.look(), own.readiness(), own.unread()),
            }
        }
        has_received.then_some(())
    })
}

/// Each kind of message is received and answered, and then again after scribbles.
pub fn shm_socket_samples() -> Vec<Vec<u8>> {
    let steps = |steps: &[u8]| Vec::from_iter(steps.iter().flat_map(|&step| [step, 0, 20, 0xff]));
    // The first message is only peeked at, and then takes two notes.
    let trip = [0, 1, 2, 11, 5, 7, 7, 7, 7, 9, 8, 10, 6];
    vec![steps(&trip), steps(&[&trip[..], &[0, 4, 3], &trip].concat())]
}
