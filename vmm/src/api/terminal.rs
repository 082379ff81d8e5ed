//! The terminal on standard input, which belongs to the guest while it runs.

use rustix::stdio::stdin;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};

/// Keys go straight to the guest, Ctrl-C too, until this is dropped.
pub struct RawTerminal(Termios);

impl RawTerminal {
    /// `None` if there is no terminal, or it is another job's.
    pub fn enter() -> Option<Self> {
        let usual = tcgetattr(stdin()).ok().filter(|_| !is_in_background())?;
        let mut raw = usual.clone();
        raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(usual))
    }
}

/// Whether to read the terminal, or to change it, would stop this process.
#[allow(unsafe_code)]
pub fn is_in_background() -> bool {
    // SAFETY: neither call touches memory.
    let (foreground, ours) = unsafe { (libc::tcgetpgrp(libc::STDIN_FILENO), libc::getpgrp()) };
    foreground >= 0 && foreground != ours
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
