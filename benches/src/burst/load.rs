//! When calls arrive. A load depends on its seed alone, so every system gets the same.

use std::f64::consts::TAU;
use std::time::Duration;

use fastrand::Rng;

/// The calls of a burst, and the seconds over which they come.
const BURST: (usize, f64) = (10, 0.05);

/// The mean calls a second of a day, of all functions together. Warm, the usual ten take about a third
/// of a core at this rate, so that even a system whose calls are all cold can keep up on two.
const RATE: f64 = 25.0;

/// What the instances of a day may take. It is too little to keep all that are started.
const MEMORY_CAP: u64 = 128 << 20;

#[derive(Debug, PartialEq)]
pub struct Load {
    pub name: &'static str,
    /// How many it calls.
    pub functions: usize,
    pub memory_cap: Option<u64>,
    /// Each is in order of time, from its own start.
    pub stretches: Vec<Vec<Arrival>>,
}

#[derive(Debug, PartialEq)]
pub struct Arrival {
    pub at: Duration,
    pub function: usize,
    /// Which event it brings.
    pub case: usize,
}

/// The arrivals of calls, each of which is a time in seconds and a function.
pub fn stretch(mut calls: Vec<(f64, usize)>, random: &mut Rng) -> Vec<Arrival> {
    calls.sort_by(|a, b| a.0.total_cmp(&b.0));
    let arrival = |(at, function)| Arrival {
        at: Duration::from_secs_f64(at),
        function,
        case: random.u16(..).into(),
    };
    calls.into_iter().map(arrival).collect()
}

/// `w1`: the functions take turns to have a burst.
pub fn bursts(functions: usize, count: usize, random: &mut Rng) -> Load {
    let burst = |number| {
        let calls = (0..BURST.0).map(|_| (random.f64() * BURST.1, number % functions));
        stretch(calls.collect(), random)
    };
    Load { name: "w1", functions, memory_cap: None, stretches: (0..count).map(burst).collect() }
}

/// `w2`: each function's rate rises and falls once in a day of so many `seconds`, and their peaks
/// are spread over it.
pub fn days(functions: usize, count: usize, seconds: f64, random: &mut Rng) -> Load {
    let day = |_| {
        let call = |number: usize| {
            let function = number % functions;
            let peak = function as f64 / functions as f64;
            let draws = std::iter::repeat_with(|| (random.f64(), random.f64()));
            let mut likely =
                draws.filter(|(time, lot)| 2.0 * lot < 1.0 + (TAU * (time - peak)).cos());
            (likely.next().map_or(0.0, |(time, _)| time * seconds), function)
        };
        stretch((0..(RATE * seconds) as usize).map(call).collect(), random)
    };
    Load {
        name: "w2",
        functions,
        memory_cap: Some(MEMORY_CAP),
        stretches: (0..count).map(day).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_follows_from_its_seed() {
        let both = |seed| {
            [bursts(3, 6, &mut Rng::with_seed(seed)), days(3, 2, 4.0, &mut Rng::with_seed(seed))]
        };
        assert_eq!(both(1), both(1));
        assert!(both(1).iter().zip(both(2)).all(|(a, b)| *a != b));
    }

    #[test]
    fn a_burst_is_ten_calls_of_one_function_within_50_ms() {
        for (number, burst) in bursts(3, 6, &mut Rng::with_seed(1)).stretches.iter().enumerate() {
            assert!(burst.len() == 10 && burst.is_sorted_by_key(|it| it.at));
            assert!(burst.iter().all(|it| it.function == number % 3 && it.at.as_millis() < 50));
        }
    }

    #[test]
    fn each_function_has_its_own_time_of_day() {
        let [day] = &days(2, 1, 100.0, &mut Rng::with_seed(1)).stretches[..] else { panic!() };
        let at_noon = |function| {
            day.iter()
                .filter(|it| it.function == function && (40..60).contains(&it.at.as_secs()))
                .count()
        };
        assert_eq!(day.len(), 2500);
        assert!(at_noon(1) > 450 && at_noon(0) < 30, "{:?}", [0, 1].map(at_noon));
    }
}
