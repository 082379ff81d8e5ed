//! Each target on its samples, and on seeded damage to them.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

macro_rules! targets {
    ($($name:ident: $krate:ident::{$run:ident, $samples:ident}, $cases:literal;)*) => {$(
        #[test]
        fn $name() {
            check($krate::fuzz::$run, $krate::fuzz::$samples(), $cases);
        }
    )*};
}

include!("targets.rs");

/// What a length or an offset is most often not checked against.
const EDGES: [u64; 9] =
    [0, 1, 0x7f, 0x1000, 0xffff, 0x7fff_ffff, 0xffff_ffff, i64::MAX as u64, u64::MAX];

/// Puts some bytes in the place of so many.
type Edit = (Index, usize, Vec<u8>);

fn edit() -> impl Strategy<Value = Edit> {
    let number = (select(&EDGES[..]), select(&[1, 2, 4, 8][..]), any::<bool>());
    let number = number.prop_map(|(edge, width, is_little)| match is_little {
        true => edge.to_le_bytes()[..width].to_vec(),
        false => edge.to_be_bytes()[8 - width..].to_vec(),
    });
    let noise = || vec(any::<u8>(), 0..4);
    let overwrite = prop_oneof![number, noise()].prop_map(|bytes| (bytes.len(), bytes));
    let change =
        prop_oneof![8 => overwrite, 2 => (0..16usize, noise()), 1 => Just((usize::MAX, vec![]))];
    (any::<Index>(), change).prop_map(|(at, (len, bytes))| (at, len, bytes))
}

fn check(run: fn(&[u8]), samples: Vec<Vec<u8>>, cases: u32) {
    samples.iter().for_each(|sample| run(sample));
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(cases)
    };
    let outcome =
        TestRunner::new(config).run(&(any::<Index>(), vec(edit(), 1..4)), |(sample, edits)| {
            let mut input = sample.get(&samples).clone();
            for (at, len, bytes) in edits {
                let at = at.index(input.len() + 1);
                input.splice(at..at.saturating_add(len).min(input.len()), bytes);
            }
            run(&input);
            Ok(())
        });
    outcome.unwrap();
}
