//! The entropy and time that a guest gets with every frame.

use std::io;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use quickmatch_abi::frame::Refresh;
use rustix::time::{ClockId, clock_gettime};

/// Long enough for an error of a few parts in a million, which each invocation resets.
const CALIBRATION: Duration = Duration::from_millis(20);

static TSC_KHZ: LazyLock<u32> = LazyLock::new(|| {
    let first = Sample::best();
    std::thread::sleep(CALIBRATION);
    let second = Sample::best();
    let ticks = u128::from(second.ticks.wrapping_sub(first.ticks));
    u32::try_from(ticks * 1_000_000 / (second.time - first.time).as_nanos()).unwrap_or(u32::MAX)
});

/// The rate of the time-stamp counter. The first call blocks while it is measured.
pub fn tsc_khz() -> u32 {
    *TSC_KHZ
}

/// New entropy, and the time.
pub fn refresh() -> io::Result<Refresh> {
    let tsc_khz = tsc_khz();
    let mut entropy = [0; 32];
    getrandom::fill(&mut entropy).map_err(io::Error::other)?;
    let now = SystemTime::UNIX_EPOCH.elapsed().map_err(io::Error::other)?;
    Ok(Refresh { entropy, unix_ns: now.as_nanos() as u64, tsc_khz })
}

/// The counter and the clock at one moment.
struct Sample {
    ticks: u64,
    time: Duration,
    /// The ticks that passed while the clock was read.
    doubt: u64,
}

impl Sample {
    /// The tightest of several tries, since any one may be interrupted.
    fn best() -> Self {
        (0..16)
            .map(|_| Self::take())
            .fold(Self::take(), |best, next| if next.doubt < best.doubt { next } else { best })
    }

    fn take() -> Self {
        let before = ticks();
        let now = clock_gettime(ClockId::MonotonicRaw);
        let doubt = ticks().wrapping_sub(before);
        let time = Duration::new(now.tv_sec as u64, now.tv_nsec as u32);
        Self { ticks: before.wrapping_add(doubt / 2), time, doubt }
    }
}

#[allow(unsafe_code)]
fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has RDTSC, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}
