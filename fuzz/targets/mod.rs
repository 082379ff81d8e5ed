//! Every parser's entry point for fuzzing. Each crate has its own behind the feature `fuzz`.

/// One parser.
pub struct Target {
    pub name: &'static str,
    /// Parses the bytes, and panics if the result breaks a promise of the parser's.
    pub run: fn(&[u8]),
    /// Valid inputs, to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($krate:ident { $($name:literal => $run:ident, $samples:ident;)* }) => {
        pub const TARGETS: &[super::Target] =
            &[$(super::Target { name: $name, run: $krate::fuzz::$run, samples: $krate::fuzz::$samples }),*];
    };
}
