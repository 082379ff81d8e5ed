//! The target that `FUZZ_TARGET` names, under libFuzzer. With none named, it writes each target's
//! samples to `corpus/NAME`, and prints the names.
#![no_main]

use std::sync::LazyLock;
use std::{env, fs, io, process};

type Run = fn(&[u8]) -> Option<()>;

struct Target {
    name: &'static str,
    run: Run,
    samples: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($(
        $name:ident: $krate:ident::{$run:ident, $samples:ident}, $cases:literal
        $(, refused: $refused:literal)?;
    )*) => {
        const ALL: &[Target] = &[$(Target {
            name: stringify!($name),
            run: $krate::fuzz::$run,
            samples: $krate::fuzz::$samples,
        }),*];
    };
}

include!("targets.rs");

static RUN: LazyLock<Run> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        write_samples().expect("the folder can be written");
        process::exit(0);
    };
    ALL.iter().find(|it| it.name == name).expect("there is such a target").run
});

fn write_samples() -> io::Result<()> {
    for target in ALL {
        fs::create_dir_all(format!("corpus/{}", target.name))?;
        for (number, sample) in (target.samples)().iter().enumerate() {
            fs::write(format!("corpus/{}/sample-{number}", target.name), sample)?;
        }
        println!("{}", target.name);
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&RUN); }, |bytes: &[u8]| {
    RUN(bytes);
});
