//! The CPU time of the system under test: this process but for the client's thread, and all of
//! its children, living or dead. Kernel threads that work on their behalf are not seen.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::ClockId;
use nix::unistd::Pid;

/// Longer than the server waits before it replaces a sandbox.
const WATCH: Duration = Duration::from_millis(3);

/// What a system at rest may use while it is watched.
const NOISE: Duration = Duration::from_micros(50);

const PATIENCE: Duration = Duration::from_secs(10);

/// Waits for work that follows a reply to end, and returns all the CPU time used so far. Call it
/// from the client's thread.
pub fn at_rest() -> Result<Duration> {
    let began = Instant::now();
    let mut before = used()?;
    loop {
        thread::sleep(WATCH);
        let now = used()?;
        match before.zip(now) {
            Some((before, now)) if now.abs_diff(before) <= NOISE => return Ok(now),
            _ => before = now,
        }
        ensure!(began.elapsed() < PATIENCE, "the server or an idle instance keeps using the CPU");
    }
}

/// `None` while a child is running, or ending.
fn used() -> Result<Option<Duration>> {
    let mut total = Duration::ZERO;
    for (child, asleep) in children()? {
        match ClockId::pid_cpu_clock_id(child).and_then(ClockId::now) {
            Ok(time) if asleep => total += time.into(),
            _ => return Ok(None),
        }
    }
    let reaped = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let reaped = (reaped.user_time() + reaped.system_time()).num_microseconds();
    let client = Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?);
    let process = Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?);
    Ok(Some(total + Duration::from_micros(reaped.try_into()?) + process.saturating_sub(client)))
}

/// Each child, and whether it is asleep.
fn children() -> Result<Vec<(Pid, bool)>> {
    let parent = Pid::this().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        // The state and the parent follow the name, which is in brackets and may hold anything.
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let asleep = fields.next()? == "S";
        (fields.next()? == parent).then_some((pid, asleep))
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(child).collect())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_child_is_found_until_it_is_reaped() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let pid = Pid::from_raw(child.id() as i32);
        let found = || children().unwrap().iter().any(|(child, _)| *child == pid);
        let alive = found();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!((alive, found()), (true, false));
    }
}
