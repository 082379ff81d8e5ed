//! The rings under loom, which tries every order in which two ends' steps can be seen, and under
//! seeded noise.

extern crate std;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, SeqCst};
use std::vec::Vec;

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Notify, atomic};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::shm::connection::{FINISHED, FIRST_NOTE};
use crate::shm::device::CHUNK;

/// So small that two records fill it.
const RING: u32 = 32;

/// The words of such a connection. Its payloads are plain cells, on which loom reports any race.
struct Memory {
    words: BTreeMap<usize, atomic::AtomicU64>,
    payloads: BTreeMap<usize, UnsafeCell<()>>,
    doorbells: [Notify; 2],
}

impl Words for Arc<Memory> {
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.words[&at].load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.words[&at].store(value, order);
    }

    fn take(&self, at: usize, order: Ordering) -> u64 {
        self.words[&at].swap(0, order)
    }

    fn set(&self, at: usize, bits: u64, order: Ordering) {
        self.words[&at].fetch_or(bits, order);
    }

    fn fence(&self) {
        atomic::fence(SeqCst);
    }
}

struct Model(End<Arc<Memory>, RING>);

impl Model {
    /// Runs both ends. A lost wake-up shows as a deadlock.
    fn check(caller: fn(&mut Self), callee: fn(&mut Self)) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(2);
        builder.check(move || {
            let own = [PRODUCED, STATE, CONSUMED, WAITING, RETURNED];
            let ring = || (FIRST_RING..FIRST_RING + RING as usize).step_by(8);
            let words = own.into_iter().flat_map(|it| [it, SIDE_WORDS + it]).chain(ring());
            let memory = Arc::new(Memory {
                words: words.map(|at| (at, atomic::AtomicU64::new(0))).collect(),
                payloads: ring()
                    .chain([buffer_at(0)])
                    .map(|at| (at, UnsafeCell::new(())))
                    .collect(),
                doorbells: Default::default(),
            });
            let mut theirs = Self(End::new(memory.clone(), Side::Callee));
            let thread = loom::thread::spawn(move || callee(&mut theirs));
            caller(&mut Self(End::new(memory, Side::Caller)));
            thread.join().unwrap();
        });
    }

    /// Waits as the guest's kernel does.
    fn until<T>(&mut self, mut attempt: impl FnMut(&mut End<Arc<Memory>, RING>) -> Option<T>) -> T {
        loop {
            if let Some(done) = attempt(&mut self.0) {
                return done;
            }
            self.0.doze();
            if !self.0.has_news() {
                self.0.words.doorbells[self.0.own].wait();
            }
            self.0.rouse();
        }
    }

    fn ring(&self, wake: Wake) {
        if wake.0 {
            self.0.words.doorbells[self.0.other].notify();
        }
    }

    fn send(&mut self, record: Record) {
        let [bytes, _] = self.until(|end| end.reserve(record).unwrap());
        self.0.words.payloads[&bytes.start].with_mut(|_| ());
        let wake = self.0.send(record);
        self.ring(wake);
    }

    fn receive(&mut self) -> Record {
        let entry = self.until(|end| end.peek(None).unwrap());
        self.0.words.payloads[&entry.pieces[0].start].with(|_| ());
        let wake = self.0.consume(&entry);
        self.ring(wake);
        entry.record
    }
}

#[test]
fn records_arrive_in_order_through_a_full_ring_with_no_race_and_no_lost_wake_up() {
    Model::check(
        |caller| (1..=3).for_each(|len| caller.send(Record::Bytes(len))),
        |callee| (1..=3).for_each(|len| assert_eq!(callee.receive(), Record::Bytes(len))),
    );
}

#[test]
fn a_buffer_has_one_owner_and_comes_home() {
    Model::check(
        |caller| {
            let all = Vec::from_iter(core::iter::from_fn(|| caller.0.get()));
            caller.send(Record::Buffer(all[0], 1));
            assert_eq!(caller.until(End::get), 0);
            caller.0.words.payloads[&buffer_at(0)].with_mut(|_| ());
        },
        |callee| {
            assert_eq!(callee.receive(), Record::Buffer(0, 1));
            callee.0.words.payloads[&buffer_at(0)].with_mut(|_| ());
            let wake = callee.0.put(0);
            callee.ring(wake);
        },
    );
}

#[test]
fn an_end_that_has_finished_has_no_record_still_on_its_way() {
    Model::check(
        |caller| {
            caller.send(Record::Bytes(1));
            let wake = caller.0.announce(FINISHED);
            caller.ring(wake);
        },
        |callee| {
            callee.until(|end| (end.states()[1] == FINISHED).then_some(()));
            assert!(callee.0.peek(None).unwrap().is_some());
        },
    );
}

fn zeros() -> Vec<AtomicU64> {
    (0..FIRST_NOTE / 8).map(|_| AtomicU64::new(0)).collect()
}

fn record() -> impl Strategy<Value = Record> {
    let long = 1..=RING_SIZE / 4;
    prop_oneof![
        (1..100u32).prop_map(Record::Bytes),
        long.prop_map(Record::Bytes),
        Just(Record::Region(1, 9))
    ]
}

#[test]
fn no_more_regions_can_be_on_their_way_than_a_device_keeps() {
    let words = zeros();
    let (mut end, region) = (End::<_>::new(&words[..], Side::Caller), Record::Region(1, 1));
    let sent = core::iter::from_fn(|| end.reserve(region).unwrap().map(|_| end.send(region)));
    assert_eq!(sent.count(), MAX_WAITING);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn what_is_sent_is_received_from_where_it_was_written_even_as_the_cursors_wrap(
        laps_left in 0..8u32,
        steps in prop::collection::vec(prop::option::of(record()), 0..200),
    ) {
        let (words, start) = (zeros(), (laps_left * RING_SIZE).wrapping_neg());
        let [mut sender, mut receiver] = [Side::Caller, Side::Callee].map(|it| End::<_>::new(&words[..], it));
        (sender.produced, sender.floor, receiver.consumed) = (start, start, start);
        words[PRODUCED / 8].store(u64::from(start) << 32 | u64::from(start), Relaxed);
        words[(SIDE_WORDS + CONSUMED) / 8].store(start.into(), Relaxed);
        let mut unread = VecDeque::<(Record, Pieces)>::new();
        for step in steps {
            let Some(record) = step else {
                let entry = receiver.peek(None).unwrap();
                entry.iter().for_each(|entry| _ = receiver.consume(entry));
                prop_assert_eq!(entry.map(|it| (it.record, it.pieces)), unread.pop_front());
                continue;
            };
            let used: u32 = unread.iter().map(|it| End::<&[AtomicU64]>::size(it.0)).sum();
            let pieces = sender.reserve(record).unwrap();
            prop_assert_eq!(pieces.is_some(), used + End::<&[AtomicU64]>::size(record) <= RING_SIZE);
            if let Some(pieces) = pieces {
                let apart = |old: &Range<usize>| pieces.iter().all(|new| new.end.min(old.end) <= new.start.max(old.start));
                prop_assert!(unread.iter().flat_map(|it| &it.1).all(apart));
                _ = sender.send(record);
                unread.push_back((record, pieces));
            }
        }
    }

    #[test]
    fn a_scribbling_peer_can_neither_lead_outside_the_memory_nor_hand_out_a_buffer_twice(
        steps in prop::collection::vec((0..8usize, 0..5u64, 0..30u64, prop_oneof![0..40u32, any::<u32>()]), 0..300),
    ) {
        let words = zeros();
        let (mut end, mut held) = (End::<_>::new(&words[..], Side::Callee), Vec::new());
        let is_inside = |pieces: &Pieces| pieces.iter().all(|it| it.start <= it.end && it.end <= CHUNK);
        for (step, kind, number, noise) in steps {
            let (at, noise) = (end.consumed, u64::from(noise));
            let front = End::<&[AtomicU64]>::offset(0, at);
            match step {
                0 => words[PRODUCED / 8].store(u64::from(at) + noise + (kind << 32), Relaxed),
                1 => words[front / 8].store(noise << 32 | number << 16 | kind, Relaxed),
                2 => words[CONSUMED / 8].store(noise, Relaxed),
                3 => words[(SIDE_WORDS + RETURNED) / 8].store(noise, Relaxed),
                4 => held.extend(core::iter::from_fn(|| end.get())),
                5 => if let Ok(Some(pieces)) = end.reserve(Record::Bytes(5000)) {
                    prop_assert!(is_inside(&pieces));
                    _ = end.send(Record::Bytes(5000));
                },
                _ => if let Ok(Some(entry)) = end.peek(None) {
                    prop_assert!(is_inside(&entry.pieces));
                    _ = end.consume(&entry);
                    if let Record::Buffer(index, _) = entry.record {
                        held.push(index);
                    }
                },
            }
            prop_assert_eq!(held.len(), end.held.count_ones() as usize);
        }
    }
}
