//! Token buckets. One may be overdrawn, so that no request is too large for it: the next then
//! waits until the debt is paid.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const NS_PER_MS: i128 = 1_000_000;

/// The longest that a debt is paid for.
const MAX_WAIT: Duration = Duration::from_secs(86_400);

/// `size` tokens in each `refill_time` milliseconds. With a zero in either, there is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    pub size: u64,
    /// Tokens that are spent first, and never come back.
    pub one_time_burst: Option<u64>,
    pub refill_time: u64,
}

/// A bucket of bytes and one of operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub bandwidth: Option<Bucket>,
    pub ops: Option<Bucket>,
}

impl Limits {
    /// These limits, and for a bucket that they lack, that of `old`.
    pub fn over(self, old: Option<Self>) -> Self {
        let old = old.unwrap_or_default();
        Self { bandwidth: self.bandwidth.or(old.bandwidth), ops: self.ops.or(old.ops) }
    }
}

/// A device's balance against its limits.
#[derive(Default)]
pub struct Limiter([Option<Account>; 2]);

struct Account {
    size: i128,
    period_ns: i128,
    burst: u64,
    /// Tokens, times `period_ns` so that no fraction of one is lost.
    balance: i128,
    at: Instant,
}

impl Limiter {
    pub fn new(limits: Option<Limits>) -> Self {
        let mut limiter = Self::default();
        limiter.change(limits.unwrap_or_default());
        limiter
    }

    /// Replaces the buckets that `limits` has with full ones.
    pub fn change(&mut self, limits: Limits) {
        for (account, bucket) in self.0.iter_mut().zip([limits.bandwidth, limits.ops]) {
            let Some(bucket) = bucket else { continue };
            let size = i128::from(bucket.size);
            let period_ns = i128::from(bucket.refill_time.min(u32::MAX.into())) * NS_PER_MS;
            let (burst, balance) = (bucket.one_time_burst.unwrap_or(0), size * period_ns);
            *account = (balance > 0).then(|| Account {
                size,
                period_ns,
                burst,
                balance,
                at: Instant::now(),
            });
        }
    }

    /// When the next operation may begin, unless it may at the time that `now` gives.
    pub fn holds_until(&mut self, now: impl Fn() -> Instant) -> Option<Instant> {
        self.0.iter_mut().flatten().filter_map(|account| account.holds_until(now())).max()
    }

    /// Pays for one operation.
    pub fn spend(&mut self, bytes: usize) {
        for (account, tokens) in self.0.iter_mut().zip([bytes as u64, 1]) {
            let Some(account) = account else { continue };
            let free = account.burst.min(tokens);
            account.burst -= free;
            account.balance -= i128::from(tokens - free) * account.period_ns;
        }
    }
}

impl Account {
    fn holds_until(&mut self, now: Instant) -> Option<Instant> {
        let earned =
            (now.saturating_duration_since(self.at).as_nanos() as i128).saturating_mul(self.size);
        self.balance = self.balance.saturating_add(earned).min(self.size * self.period_ns);
        self.at = now;
        let short = self.period_ns - self.balance;
        let wait = u64::try_from(short / self.size + 1).map_or(MAX_WAIT, Duration::from_nanos);
        (short > 0 && self.burst == 0).then(|| now + wait.min(MAX_WAIT))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// How long `requests` take when each begins as soon as it may.
    fn duration(limits: Limits, requests: &[usize]) -> Duration {
        let mut limiter = Limiter::new(Some(limits));
        let start = Instant::now();
        let mut now = start;
        for &bytes in requests {
            now = limiter.holds_until(|| now).unwrap_or(now);
            assert_eq!(limiter.holds_until(|| now), None);
            limiter.spend(bytes);
        }
        now - start
    }

    #[test]
    fn a_burst_and_a_full_bucket_are_free_and_the_rest_is_paced() {
        let ops = Some(Bucket { size: 10, one_time_burst: Some(5), refill_time: 1000 });
        let limits = Limits { bandwidth: None, ops };
        assert_eq!(duration(limits, &[0; 15]), Duration::ZERO);
        assert_eq!(duration(limits, &[0; 35]).as_millis(), 2000);
    }

    #[test]
    fn a_zero_means_no_limit() {
        for (size, refill_time) in [(0, 1000), (1, 0)] {
            let bandwidth = Some(Bucket { size, one_time_burst: None, refill_time });
            assert_eq!(duration(Limits { bandwidth, ops: None }, &[9999; 9]), Duration::ZERO);
        }
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(256))]

        #[test]
        fn the_rate_holds_however_large_the_requests(
            size in 100..100_000_u64,
            requests in prop::collection::vec(1..200_000_usize, 2..40),
        ) {
            let bandwidth = Some(Bucket { size, one_time_burst: None, refill_time: 1000 });
            let seconds = duration(Limits { bandwidth, ops: None }, &requests).as_secs_f64();
            let before_the_last = requests.iter().rev().skip(1).sum::<usize>() as f64;
            let expected = (before_the_last / size as f64 - 1.0).max(0.0);
            prop_assert!((expected..expected + 0.02).contains(&seconds), "{seconds} {expected}");
        }

        #[test]
        fn no_setting_overflows(size: u64, one_time_burst: Option<u64>, refill_time: u64, bytes: u32) {
            let bucket = Some(Bucket { size, one_time_burst, refill_time });
            let mut limiter = Limiter::new(Some(Limits { bandwidth: bucket, ops: bucket }));
            limiter.spend(bytes as usize);
            let now = Instant::now() + MAX_WAIT;
            prop_assert!(limiter.holds_until(|| now).is_none_or(|until| until <= now + MAX_WAIT));
        }
    }
}
