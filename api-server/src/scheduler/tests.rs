use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;

const A: Uuid = Uuid::from_u128(0);
const B: Uuid = Uuid::from_u128(1);
const C: Uuid = Uuid::from_u128(2);
const KEEP_ALIVE: Duration = Duration::from_secs(60);

/// Instances are their pids.
type Pids = Scheduler<u32>;

fn start(scheduler: &mut Pids, function: Uuid, pid: u32, now: Instant) -> Seat {
    let Grant::Vacancy(seat, None) = scheduler.acquire(function, now) else { panic!("no room") };
    scheduler.started(seat, pid);
    seat
}

fn states(scheduler: &Pids, function: Uuid) -> Vec<State> {
    scheduler.list(function).iter().map(|listing| listing.state).collect()
}

#[test]
fn load_scales_out_to_the_limit_and_no_further() {
    let (mut scheduler, now) = (Pids::new(2, KEEP_ALIVE), Instant::now());
    let first = start(&mut scheduler, A, 1, now);
    start(&mut scheduler, A, 2, now);
    assert_eq!(scheduler.acquire(A, now), Grant::Full);
    scheduler.vacate(first);
    start(&mut scheduler, A, 3, now);
}

#[test]
fn light_load_keeps_one_instance_and_the_surplus_ages_out() {
    let (mut scheduler, now) = (Pids::new(9, KEEP_ALIVE), Instant::now());
    let seats = [1, 2].map(|pid| (start(&mut scheduler, A, pid, now), pid));
    for (seat, pid) in seats {
        scheduler.release(seat, pid, now);
    }
    let later = now + KEEP_ALIVE / 2;
    assert_eq!(scheduler.acquire(A, later), Grant::Idle(seats[1].0, 2));
    scheduler.release(seats[1].0, 2, later);
    assert_eq!(scheduler.age(now + KEEP_ALIVE, |_| true), [1]);
    assert_eq!(scheduler.age(later + KEEP_ALIVE, |_| true), [2]);
    assert!(scheduler.groups.is_empty());
}

#[test]
fn an_idle_instance_is_frozen_once_and_still_serves() {
    let (mut scheduler, now) = (Pids::new(1, KEEP_ALIVE), Instant::now());
    let seat = start(&mut scheduler, A, 1, now);
    scheduler.release(seat, 1, now);
    let mut freezes = 0;
    for (halves, state) in [(1, State::Idle), (2, State::Frozen), (3, State::Frozen)] {
        scheduler.age(now + FREEZE_AFTER * halves / 2, |_| {
            freezes += 1;
            true
        });
        assert_eq!(states(&scheduler, A), [state]);
    }
    assert_eq!(freezes, 1);
    assert_eq!(scheduler.acquire(A, now), Grant::Idle(seat, 1));
}

#[test]
fn at_the_limit_the_longest_idle_of_any_function_gives_way() {
    let (mut scheduler, now) = (Pids::new(2, KEEP_ALIVE), Instant::now());
    let (a, b) = (start(&mut scheduler, A, 1, now), start(&mut scheduler, B, 2, now));
    scheduler.release(b, 2, now);
    scheduler.release(a, 1, now + SETTLING);
    assert!(matches!(scheduler.acquire(C, now), Grant::Vacancy(_, Some(2))));
}

#[test]
fn one_request_waits_for_an_instance_that_has_only_just_replied() {
    let (mut scheduler, now) = (Pids::new(9, KEEP_ALIVE), Instant::now());
    let seat = start(&mut scheduler, A, 1, now);
    scheduler.settling(seat, now);
    assert_eq!(scheduler.acquire(A, now), Grant::Wait(now + SETTLING));
    let seat = start(&mut scheduler, A, 2, now);
    scheduler.settling(seat, now);
    start(&mut scheduler, A, 3, now + SETTLING);
}

#[test]
fn a_floor_outlasts_the_keep_alive_and_gives_way_to_nobody() {
    let (mut scheduler, now) = (Pids::new(2, KEEP_ALIVE), Instant::now());
    scheduler.floors.insert(A, 1);
    assert_eq!(scheduler.surplus(A), -1);
    for (seat, pid) in [1, 2].map(|pid| (start(&mut scheduler, A, pid, now), pid)) {
        scheduler.release(seat, pid, now);
    }
    assert_eq!(scheduler.age(now + KEEP_ALIVE, |_| true), [1]);
    start(&mut scheduler, B, 3, now);
    assert_eq!(scheduler.acquire(B, now), Grant::Full);
    scheduler.floors.clear();
    assert_eq!(scheduler.age(now + KEEP_ALIVE, |_| true), [2]);
}

#[test]
fn clearing_ends_busy_instances_with_their_requests() {
    let (mut scheduler, now) = (Pids::new(9, KEEP_ALIVE), Instant::now());
    let [busy, idle] = [1, 2].map(|pid| start(&mut scheduler, A, pid, now));
    scheduler.release(idle, 2, now);
    assert_eq!(scheduler.clear(A), [2]);
    assert_eq!(states(&scheduler, A), [State::Busy]);
    assert_eq!(scheduler.release(busy, 1, now), Some(1));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_instance_is_lost_shared_or_lent_to_another_function(
        limit in 1..6usize,
        steps in prop::collection::vec((0..8u8, 0..3usize, 0..40u64), 0..80),
    ) {
        let (mut scheduler, mut now) = (Pids::new(limit, KEEP_ALIVE), Instant::now());
        let (mut alive, mut busy) = (BTreeMap::new(), Vec::new());
        for (pid, (action, choice, seconds)) in (0..).zip(steps) {
            let function = [A, B, C][choice];
            let mut ended = Vec::new();
            match action {
                0..3 => match scheduler.acquire(function, now) {
                    Grant::Idle(seat, pid) => {
                        prop_assert_eq!(alive[&pid], function);
                        prop_assert!(busy.iter().all(|&(_, other)| other != pid));
                        busy.push((seat, pid));
                    }
                    Grant::Vacancy(seat, evicted) => {
                        scheduler.started(seat, pid);
                        alive.insert(pid, function);
                        busy.push((seat, pid));
                        ended.extend(evicted);
                    }
                    Grant::Full => prop_assert_eq!(busy.len(), limit),
                    Grant::Wait(_) => prop_assert!(false, "nothing is settling"),
                },
                3..6 if !busy.is_empty() => {
                    let (seat, pid) = busy.remove(choice % busy.len());
                    if action == 3 {
                        scheduler.vacate(seat);
                        ended.push(pid);
                    } else {
                        ended.extend(scheduler.release(seat, pid, now));
                    }
                }
                6 => ended = scheduler.clear(function),
                _ => {
                    now += Duration::from_secs(seconds);
                    ended = scheduler.age(now, |pid| *pid % 4 != 0);
                }
            }
            for pid in ended {
                prop_assert!(alive.remove(&pid).is_some());
            }
            let listed = [A, B, C].into_iter().flat_map(|function| scheduler.list(function));
            let listed: BTreeSet<_> = listed.map(|listing| listing.pid).collect();
            prop_assert!(listed.iter().eq(alive.keys()));
            prop_assert!(scheduler.seats == alive.len() && alive.len() <= limit);
        }
    }
}

/// Three idle instances of 10, 30 and 20 bytes, oldest first. Asleep, each holds a tenth.
struct Sleepers {
    scheduler: Pids,
    asleep: Vec<u32>,
    began: Instant,
}

impl Sleepers {
    fn new() -> Self {
        let (mut scheduler, began) = (Pids::new(9, KEEP_ALIVE), Instant::now());
        for (second, (function, pid)) in (0..).zip([(A, 10), (B, 30), (C, 20)]) {
            let seat = start(&mut scheduler, function, pid, began);
            scheduler.release(seat, pid, began + Duration::from_secs(second));
        }
        Self { scheduler, asleep: Vec::new(), began }
    }

    /// Gives those that end.
    fn relieve(&mut self, second: u64, cap: Option<u64>, shortfall: u64) -> Vec<u32> {
        let (budget, before) =
            (Budget { sleep_after: Duration::from_secs(10), cap, shortfall }, self.asleep.clone());
        let weigh = |pid| u64::from(if before.contains(&pid) { pid / 10 } else { pid });
        let now = self.began + Duration::from_secs(second);
        self.scheduler.relieve(now, budget, weigh, |&mut pid| self.asleep.push(pid))
    }
}

#[test]
fn an_idle_instance_sleeps_once_unless_it_is_provisioned() {
    let mut sleepers = Sleepers::new();
    sleepers.scheduler.floors.insert(C, 1);
    for (second, asleep) in [(9, &[][..]), (10, &[10]), (50, &[10, 30])] {
        assert_eq!((sleepers.relieve(second, None, 0), &sleepers.asleep[..]), (vec![], asleep));
    }
}

#[test]
fn when_memory_is_short_those_end_that_have_held_the_most_for_longest() {
    let mut sleepers = Sleepers::new();
    let is_tight = |it: &Sleepers, after| it.scheduler.is_tight(it.began + after);
    assert_eq!(
        (sleepers.relieve(3, Some(60), 0), is_tight(&sleepers, KEEP_ALIVE)),
        (vec![], false)
    );
    assert_eq!((sleepers.relieve(3, Some(25), 0), sleepers.asleep.len()), (vec![30, 10], 0));
    assert_eq!([1, 2].map(|it| is_tight(&sleepers, it * KEEP_ALIVE)), [true, false]);
    assert_eq!(sleepers.scheduler.seats, 1);
}

#[test]
fn a_sleeper_is_weighed_anew_and_a_provisioned_instance_sleeps_in_place_of_ending() {
    let mut sleepers = Sleepers::new();
    sleepers.scheduler.floors.insert(C, 1);
    assert_eq!((sleepers.relieve(12, Some(60), 0), sleepers.asleep.len()), (vec![], 2));
    assert_eq!((sleepers.relieve(13, Some(24), 0), sleepers.asleep.len()), (vec![], 2));
    assert_eq!((sleepers.relieve(14, None, 99), sleepers.asleep[2]), (vec![30, 10], 20));
}
