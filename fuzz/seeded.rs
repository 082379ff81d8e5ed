//! Each target on its samples, and on seeded damage to them.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

macro_rules! targets {
    ($(
        $name:ident: $krate:ident::{$run:ident, $samples:ident}, $cases:literal
        $(, refused: $refused:literal)?;
    )*) => {$(
        #[test]
        fn $name() {
            let samples = $krate::fuzz::$samples();
            assert!(samples == $krate::fuzz::$samples(), "the samples differ from run to run");
            check_samples($krate::fuzz::$run, &samples, [0, $($refused)?].iter().sum());
            check_damage($krate::fuzz::$run, &samples, $cases);
        }
    )*};
}

include!("targets.rs");

type Run = fn(&[u8]) -> Option<()>;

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

/// Without this, a parser that refused everything would pass, and so would stale samples.
fn check_samples(run: Run, samples: &[Vec<u8>], refused: usize) {
    assert!(refused < samples.len(), "no sample is meant to be accepted");
    let accepted = Vec::from_iter(samples.iter().map(|sample| run(sample).is_some()));
    let expected = Vec::from_iter((0..samples.len()).map(|at| at + refused < samples.len()));
    assert_eq!(accepted, expected, "which samples are accepted");
}

fn check_damage(run: Run, samples: &[Vec<u8>], cases: u32) {
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(cases)
    };
    let outcome =
        TestRunner::new(config).run(&(any::<Index>(), vec(edit(), 1..4)), |(sample, edits)| {
            let mut input = sample.get(samples).clone();
            for (at, len, bytes) in edits {
                let at = at.index(input.len() + 1);
                input.splice(at..at.saturating_add(len).min(input.len()), bytes);
            }
            run(&input);
            Ok(())
        });
    outcome.unwrap();
}
