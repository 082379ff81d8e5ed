//! Whole guests, from their first frame to their last, whose threads follow a script.

use std::cell::Cell;

use quickmatch_abi::frame::{self, Invoke, Outcome};
use syscalls::Sysno;
use zerocopy::{Immutable, IntoBytes};

use super::*;
use crate::machine::{Registers, TICK_NS, USER_END};
use crate::simulator::{REFRESH, Simulator, function, invocation};

/// Room on the first thread's stack.
const SCRATCH: usize = USER_END - 0x2_0000;

#[derive(Clone, Copy)]
struct Script(&'static Simulator);

impl Script {
    fn new() -> Self {
        let script = Self(Simulator::new());
        script.host_sends(&ToGuest::Boot(function()));
        script
    }

    fn host_sends(self, message: &ToGuest) {
        let mut bytes = Vec::new();
        frame::encode(message, &mut bytes).unwrap();
        self.0.frames.borrow_mut().push_back(bytes);
    }

    fn then(self, step: impl FnOnce(&mut Registers) -> Trap + 'static) {
        self.0.steps.borrow_mut().push_back(Box::new(step));
    }

    /// Makes a call once `data` is at [`SCRATCH`].
    fn call(self, number: usize, given: &[usize], data: &(impl IntoBytes + Immutable + ?Sized)) {
        let [rdi, rsi, rdx, r10] = std::array::from_fn(|n| *given.get(n).unwrap_or(&0));
        let data = data.as_bytes().to_vec();
        self.then(move |registers| {
            self.0.write_user(SCRATCH, &data).unwrap();
            *registers = Registers { rax: number, rdi, rsi, rdx, r10, ..*registers };
            Trap::Syscall
        });
    }

    /// Shows `check` the last call's result and what is at [`SCRATCH`], and takes a tick.
    fn check(self, check: impl FnOnce(usize, &[u8]) + 'static) {
        self.then(move |registers| {
            let mut bytes = [0; 1024];
            self.0.read_user(SCRATCH, &mut bytes).unwrap();
            check(registers.rax, &bytes);
            Trap::Interrupt
        });
    }

    fn socket(self, flags: usize) {
        self.call(Sysno::socket as usize, &[2, 1 | flags], &());
    }

    fn at(self, call: Sysno, fd: usize, ip: [u8; 4], port: u16) {
        let address = [&[2, 0][..], &port.to_be_bytes(), &ip, &[0; 8]].concat();
        self.call(call as usize, &[fd, SCRATCH, 16], &address[..]);
    }

    fn request(self, line: &str, body: &str) {
        let (method, path) = line.split_once(' ').unwrap();
        let head = format!("{method} /2018-06-01/runtime/invocation/{path} HTTP/1.1");
        let request = format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        self.call(Sysno::write as usize, &[3, SCRATCH, request.len()], request.as_bytes());
        self.call(Sysno::read as usize, &[3, SCRATCH, 1024], &());
    }

    fn run(self) {
        self.call(Sysno::exit_group as usize, &[7], &());
        run(self.0, self.0.resources());
        assert!(self.0.steps.borrow().is_empty());
    }
}

/// What a handler draws from `getrandom` in an invocation that brings `entropy`.
fn invoke(entropy: [u8; 32]) -> [u8; 16] {
    let (script, drawn) = (Script::new(), Rc::new(Cell::new([0; 16])));
    let refresh = Refresh { entropy, unix_ns: 2_000_000_000 * NS_PER_SECOND, ..REFRESH };
    script.host_sends(&ToGuest::Invoke(Invoke { refresh, ..invocation() }));
    script.socket(0);
    script.at(Sysno::connect, 3, [127, 0, 0, 1], 9001);
    script.request("GET next", "");
    script.check(|len, answer| assert!(answer[..len].ends_with(b": arn\r\n\r\n[1]")));
    script.call(Sysno::time as usize, &[], &());
    script.check(|seconds, _| assert_eq!(seconds, 2_000_000_000));
    script.call(Sysno::getrandom as usize, &[SCRATCH, 16], &());
    let out = drawn.clone();
    script.check(move |_, bytes| out.set(*bytes.first_chunk().unwrap()));
    script.request("POST id/response", "[2]");
    script.run();
    script.0.with_sent(|sent| {
        use ToHost::{Exit, Ready, Reply};
        let is_right = matches!(
            sent,
            [
                Ready,
                Reply { outcome: Outcome::Result, body: b"[2]", .. },
                Exit { cause: ExitCause::Status(7), .. }
            ]
        );
        assert!(is_right, "{sent:?}");
    });
    drawn.get()
}

#[test]
fn an_invocation_reaches_the_handler_with_its_own_time_and_entropy_and_is_answered() {
    assert_eq!(invoke([2; 32]), invoke([2; 32]));
    assert_ne!(invoke([2; 32]), invoke([3; 32]));
}

#[test]
fn ticks_slow_down_only_while_no_other_thread_waits_for_a_peer() {
    const NONBLOCK: usize = 0x800;
    const THREAD: usize = 0x1_0f00;
    const ADDRESS: usize = 0x51_4d01;
    for (wait, period_ns) in [(Sysno::pause, 8 * TICK_NS), (Sysno::accept, TICK_NS)] {
        let script = Script::new();
        script.socket(0);
        script.at(Sysno::bind, 3, [0; 4], 7000);
        script.call(Sysno::listen as usize, &[3], &());
        script.call(ADDRESS, &[SCRATCH, 4], b"peer");
        script.socket(NONBLOCK);
        script.at(Sysno::connect, 4, [169, 254, 64, 1], 7000);
        script.call(Sysno::clone as usize, &[THREAD], &());
        // The first thread waits from here on, and the second runs alone.
        script.call(wait as usize, &[3], &());
        for _ in 0..2 {
            script.call(Sysno::nanosleep as usize, &[SCRATCH], &[0i64, 1000]);
            script.then(|_| Trap::Interrupt);
        }
        script.check(move |_, _| assert_eq!(script.0.tick_ns.get(), Some(period_ns)));
        script.run();
    }
}
