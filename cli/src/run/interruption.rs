//! Ending by a signal, without leaving a jail's cgroups behind.

use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use quickmatch_jailer::Pool;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// Closes a pool, when it is dropped or before a signal ends the process.
pub struct Closer(Arc<Mutex<Arc<Pool>>>);

impl Closer {
    pub fn new(jails: Arc<Pool>) -> io::Result<Self> {
        let ignored = ignored_signals().unwrap_or(0);
        let heeded =
            [SIGHUP, SIGINT, SIGTERM].into_iter().filter(|it| ignored >> (it - 1) & 1 == 0);
        let (mut signals, jails) = (Signals::new(heeded)?, Arc::new(Mutex::new(jails)));
        let closer = Self(jails.clone());
        thread::Builder::new().spawn(move || {
            // It keeps the lock, so that the VM's death is not reported as a failure meanwhile.
            if let (Some(signal), Ok(jails)) = (signals.forever().next(), jails.lock()) {
                jails.close();
                _ = emulate_default_handler(signal);
            }
        })?;
        Ok(closer)
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        if let Ok(jails) = self.0.lock() {
            jails.close();
        }
    }
}

/// A bit for each, as `nohup` and shells leave them.
fn ignored_signals() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}
