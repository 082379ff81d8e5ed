use linux_raw_sys::general::*;
use proptest::prelude::*;
use quickmatch_abi::frame::{ExitCause, Stream, ToHost};
use zerocopy::IntoBytes;

use super::*;
use crate::machine::Registers;
use crate::memory::{Area, Protection};
use crate::simulator::{Simulator, seeded};

/// Memory for the arguments of calls.
const SCRATCH: usize = 0x1000_0000;
const SCRATCH_LEN: usize = 0x4_0000;

struct Guest {
    machine: &'static Simulator,
    kernel: Rc<Kernel>,
    main: Rc<Thread>,
}

impl Guest {
    fn new() -> Self {
        let machine = Simulator::new();
        let kernel = machine.boot();
        let main = kernel.scheduler.next().unwrap();
        let scratch = Area::anonymous(Protection::DATA);
        main.process.space().map(SCRATCH..SCRATCH + SCRATCH_LEN, scratch).unwrap();
        Self { machine, kernel, main }
    }

    fn space(&self) -> Rc<AddressSpace> {
        self.main.process.space()
    }

    /// The call's result, or `None` if it blocked.
    fn call_on(&self, thread: &Thread, number: usize, given: &[usize]) -> Option<isize> {
        let [rdi, rsi, rdx, r10, r8, r9] = std::array::from_fn(|n| *given.get(n).unwrap_or(&0));
        let old = thread.context.borrow().registers;
        thread.context.borrow_mut().registers =
            Registers { rax: number, rdi, rsi, rdx, r10, r8, r9, ..old };
        self.retry(thread)
    }

    fn retry(&self, thread: &Thread) -> Option<isize> {
        make(&self.kernel, thread);
        thread.blocked.get().is_none().then(|| thread.context.borrow().registers.rax as isize)
    }

    fn call(&self, sysno: Sysno, given: &[usize]) -> Option<isize> {
        self.call_on(&self.main, sysno as usize, given)
    }

    fn second_thread(&self) -> Rc<Thread> {
        let flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
        self.call(Sysno::clone, &[flags as usize]);
        self.kernel.scheduler.next().unwrap()
    }

    fn pipe(&self) -> [usize; 2] {
        self.call(Sysno::pipe, &[SCRATCH]);
        self.space().read::<[u32; 2]>(SCRATCH).unwrap().map(|fd| fd as usize)
    }

    fn handle_alarms(&self, flags: u32) {
        self.space().write(SCRATCH, &[0x40_0000, flags as usize, 0x40_0010, 0]).unwrap();
        self.call(Sysno::rt_sigaction, &[SIGALRM as usize, SCRATCH]);
    }

    fn raise_alarm(&self, from: &Thread) {
        self.call_on(from, Sysno::tkill as usize, &[self.main.tid as usize, SIGALRM as usize]);
    }
}

fn failed(errno: Errno) -> Option<isize> {
    Some(-errno.into_raw() as isize)
}

#[test]
fn an_unsupported_call_fails_each_time_and_is_logged_once_by_name() {
    let guest = Guest::new();
    for _ in 0..3 {
        assert_eq!(guest.call(Sysno::kexec_load, &[]), failed(Errno::ENOSYS));
    }
    let line = b"quickmatch: unsupported system call kexec_load (246)\n";
    guest.machine.with_sent(|sent| assert_eq!(sent, [ToHost::Output(Stream::Kernel, line)]));
}

#[test]
fn a_bad_pointer_gives_efault_and_loses_no_data() {
    let guest = Guest::new();
    let [reader, writer] = guest.pipe();
    guest.call(Sysno::write, &[writer, SCRATCH, 5]);
    for pointer in [0, 0x40_0000, crate::machine::USER_END - 2, usize::MAX] {
        assert_eq!(guest.call(Sysno::read, &[reader, pointer, 5]), failed(Errno::EFAULT));
    }
    assert_eq!(guest.call(Sysno::read, &[reader, SCRATCH, 9]), Some(5));
}

#[test]
fn a_write_larger_than_a_pipe_goes_on_where_it_blocked() {
    let guest = Guest::new();
    let ([reader, writer], other) = (guest.pipe(), guest.second_thread());
    let bytes: Vec<u8> = (0..100_000).map(|n| (n % 251) as u8).collect();
    let copy = SCRATCH + bytes.len();
    guest.space().write_bytes(SCRATCH, &bytes).unwrap();
    let read = |at| guest.call_on(&other, Sysno::read as usize, &[reader, at, 100_000]);

    assert_eq!(guest.call(Sysno::write, &[writer, SCRATCH, bytes.len()]), None);
    assert_eq!(read(copy), Some(65_536));
    assert_eq!(guest.kernel.scheduler.next().unwrap().tid, guest.main.tid);
    assert_eq!(guest.retry(&guest.main), Some(100_000));
    assert_eq!(read(copy + 65_536), Some(34_464));
    assert_eq!(guest.space().read_array(copy, bytes.len()), Ok(bytes));
}

#[test]
fn a_futex_wait_ends_at_a_wake_or_its_timeout_and_at_nothing_else() {
    let guest = Guest::new();
    let other = guest.second_thread();
    guest.space().write(SCRATCH + 8, &[1i64, 0]).unwrap();
    let wait = [SCRATCH, FUTEX_WAIT as usize, 0, SCRATCH + 8];
    let wake = || guest.call_on(&other, Sysno::futex as usize, &[SCRATCH, FUTEX_WAKE as usize, 9]);

    assert_eq!(guest.call(Sysno::futex, &wait), None);
    assert_eq!(guest.retry(&guest.main), None);
    assert_eq!(wake(), Some(1));
    assert_eq!(guest.retry(&guest.main), Some(0));

    assert_eq!(guest.call(Sysno::futex, &wait), None);
    guest.machine.timestamp.set(1_000_000_000);
    assert_eq!(guest.retry(&guest.main), failed(Errno::ETIMEDOUT));
    assert_eq!(wake(), Some(0));
}

#[test]
fn a_signal_fails_a_read_unless_its_action_asks_for_a_restart() {
    for (flags, result, step_back) in [(0, failed(Errno::EINTR), 0), (SA_RESTART, Some(0), 2)] {
        let guest = Guest::new();
        let ([reader, _], other) = (guest.pipe(), guest.second_thread());
        let rip = || guest.main.context.borrow().registers.rip;
        let before = rip();
        guest.handle_alarms(flags);
        assert_eq!(guest.call(Sysno::read, &[reader, SCRATCH, 1]), None);
        guest.raise_alarm(&other);
        assert_eq!((guest.retry(&guest.main), before - rip()), (result, step_back));
    }
}

#[test]
fn a_handler_returns_to_the_registers_and_the_mask_that_it_interrupted() {
    let guest = Guest::new();
    let main = &guest.main;
    guest.handle_alarms(0);
    guest.raise_alarm(main);
    main.context.borrow_mut().xmm.fill(9);
    let before = main.context.borrow().registers;

    main.deliver_signals(guest.machine);
    let entry = main.context.borrow().registers;
    assert_eq!((entry.rip, entry.rdi, entry.rsp % 16), (0x40_0000, SIGALRM as usize, 8));
    assert_eq!(guest.space().read(entry.rsp), Ok(0x40_0010_usize));
    assert_ne!(main.mask.get(), Default::default());

    main.context.borrow_mut().registers.rsp += 8;
    guest.call(Sysno::rt_sigreturn, &[]);
    assert_eq!(main.context.borrow().registers.as_bytes(), before.as_bytes());
    assert_eq!((main.context.borrow().xmm, main.mask.get()), ([9; 256], Default::default()));
}

#[test]
fn a_signals_frame_fits_in_the_advertised_stack_and_never_overruns_a_smaller_one() {
    use crate::task::MIN_SIGNAL_STACK;
    let killed = Some(ExitCause::Signal(SIGSEGV as u8));
    let fitting = (0..64).step_by(9).map(|skew| (skew, MIN_SIGNAL_STACK, None));
    for (skew, size, end) in fitting.chain([(0, MINSIGSTKSZ as usize, killed)]) {
        let (guest, base) = (Guest::new(), SCRATCH + 8192 + skew);
        guest.handle_alarms(SA_ONSTACK);
        guest.space().write(SCRATCH, &[base, 0, size]).unwrap();
        assert_eq!(guest.call(Sysno::sigaltstack, &[SCRATCH]), Some(0));
        guest.raise_alarm(&guest.main);
        guest.main.deliver_signals(guest.machine);
        assert_eq!(guest.main.process.ended(), end);
        assert_eq!(guest.space().read(base - 2048), Ok([0u8; 2048]));
    }
}

#[test]
fn sockets_cannot_be_passed_inside_one_another_without_end() {
    use linux_raw_sys::net::{AF_UNIX, SCM_RIGHTS, SOCK_STREAM, SOL_SOCKET};
    let guest = Guest::new();
    let pair = || {
        guest.call(Sysno::socketpair, &[AF_UNIX as usize, SOCK_STREAM as usize, 0, SCRATCH]);
        guest.space().read::<[u32; 2]>(SCRATCH).unwrap().map(|fd| fd as usize)
    };
    let pass = |fd, through| {
        let (vector, control) = (SCRATCH + 56, SCRATCH + 72);
        let kind = (SCM_RIGHTS as usize) << 32 | SOL_SOCKET as usize;
        let message = [0, 0, vector, 1, control, 24, 0, SCRATCH, 1, 20, kind, fd];
        guest.space().write(SCRATCH, &message).unwrap();
        guest.call(Sysno::sendmsg, &[through, SCRATCH])
    };
    let [mut inner, _] = pair();
    let depth = (0..1000).position(|_| {
        let [near, far] = pair();
        let sent = pass(inner, near);
        for fd in [near, std::mem::replace(&mut inner, far)] {
            guest.call(Sysno::close, &[fd]);
        }
        sent == failed(Errno::ETOOMANYREFS)
    });
    assert_eq!(depth, Some(128));
    let [near, _] = pair();
    assert_eq!(pass(inner, near), Some(1));
}

#[test]
fn a_fault_in_the_last_page_leaves_the_kernels_tables_alone() {
    use crate::machine::USER_END;
    let (space, last) = (Guest::new().space(), USER_END - 4096);
    space.map(last..USER_END, Area::anonymous(Protection::DATA)).unwrap();
    space.discard(last - 4096..USER_END).unwrap();
    assert_eq!(space.read(last), Ok(0u8));
}

#[test]
fn a_link_to_a_descriptor_does_not_keep_another_such_link() {
    let guest = Guest::new();
    let open = |path: &str| {
        guest.space().write(SCRATCH, path).unwrap();
        let fd = guest.call(Sysno::open, &[SCRATCH, (O_PATH | O_NOFOLLOW) as usize]).unwrap();
        let open = guest.main.process.files.get(fd as Fd).unwrap();
        Rc::downgrade(&open.kind::<crate::file::NodeFile>().unwrap().place)
    };
    let (first, second) = (open("/proc/self/fd/0\0"), open("/proc/self/fd/3\0"));
    guest.call(Sysno::close, &[3]);
    assert_eq!([first.strong_count(), second.strong_count()], [0, 1]);
}

#[test]
fn a_fault_kills_even_a_program_that_blocks_its_signal() {
    let guest = Guest::new();
    guest.space().write(SCRATCH, &u64::MAX).unwrap();
    guest.call(Sysno::rt_sigprocmask, &[SIG_BLOCK as usize, SCRATCH]);
    guest.main.take_exception(14, 0, 8);
    guest.main.deliver_signals(guest.machine);
    assert_eq!(guest.main.process.ended(), Some(ExitCause::Signal(SIGSEGV as u8)));
}

#[test]
fn an_edge_triggered_watch_reports_each_arrival_once() {
    let guest = Guest::new();
    let [reader, writer] = guest.pipe();
    let set = guest.call(Sysno::epoll_create1, &[]).unwrap() as usize;
    guest.space().write(SCRATCH, &[EPOLLIN | EPOLLET, 0, 0]).unwrap();
    guest.call(Sysno::epoll_ctl, &[set, EPOLL_CTL_ADD as usize, reader, SCRATCH]);
    let poll = || guest.call(Sysno::epoll_wait, &[set, SCRATCH, 8, 0]).unwrap();
    for _ in 0..2 {
        guest.call(Sysno::write, &[writer, SCRATCH, 1]);
        assert_eq!([poll(), poll()], [1, 0]);
    }
}

impl Guest {
    fn fork(&self) -> Rc<Thread> {
        let pid = self.call(Sysno::fork, &[]).unwrap();
        self.kernel.scheduler.thread(pid as u32).unwrap()
    }

    fn exit(&self, thread: &Thread, status: usize) {
        self.call_on(thread, Sysno::exit_group as usize, &[status]);
        self.kernel.bury(&thread.process, thread.process.ended().unwrap());
    }
}

#[test]
fn after_a_fork_neither_side_sees_the_others_writes_and_the_child_leaves_no_frame() {
    let guest = Guest::new();
    guest.space().write(SCRATCH, b"both").unwrap();
    let free = guest.kernel.physical.free_frames();
    let child = guest.fork();
    guest.space().write(SCRATCH, b"mine").unwrap();
    child.process.space().write(SCRATCH + 4096, b"kid!").unwrap();
    assert_eq!(child.process.space().read(SCRATCH), Ok(*b"both"));
    assert_eq!(guest.space().read(SCRATCH + 4096), Ok([0u8; 4]));

    assert_eq!(guest.call(Sysno::wait4, &[usize::MAX, SCRATCH]), None);
    guest.exit(&child, 3);
    assert_eq!(guest.retry(&guest.main), Some(child.tid as isize));
    assert_eq!(guest.space().read(SCRATCH), Ok(3u32 << 8));
    assert_eq!(guest.call(Sysno::wait4, &[usize::MAX]), failed(Errno::ECHILD));
    assert_eq!(guest.kernel.physical.free_frames(), free);
}

#[test]
fn a_lock_blocks_another_process_only_where_it_is_held_and_ends_with_its_owner() {
    let guest = Guest::new();
    guest.space().write(SCRATCH, "file\0").unwrap();
    let fd = guest.call(Sysno::open, &[SCRATCH, (O_CREAT | O_RDWR) as usize, 0o600]).unwrap();
    let child = guest.fork();
    let lock = |thread: &Thread, command: u32, kind: u32, start: u64, len: u64| {
        thread.process.space().write(SCRATCH, &[kind.into(), start, len, 0]).unwrap();
        guest.call_on(thread, Sysno::fcntl as usize, &[fd as usize, command as usize, SCRATCH])
    };
    assert_eq!(lock(&child, F_SETLK, F_WRLCK, 0, 0), Some(0));
    assert_eq!(lock(&child, F_SETLK, F_UNLCK, 10, 10), Some(0));
    assert_eq!(lock(&guest.main, F_SETLK, F_WRLCK, 10, 10), Some(0));
    assert_eq!(lock(&guest.main, F_SETLK, F_RDLCK, 10, 11), failed(Errno::EAGAIN));
    assert_eq!(lock(&guest.main, F_SETLKW, F_RDLCK, 0, 1), None);
    guest.exit(&child, 0);
    assert!(!guest.main.waker.is_asleep());
    assert_eq!(guest.retry(&guest.main), Some(0));
}

#[test]
fn a_failed_exec_leaves_the_caller_as_it_was() {
    let guest = Guest::new();
    guest.space().write(SCRATCH, "bad\0").unwrap();
    let fd = guest.call(Sysno::creat, &[SCRATCH, 0o700]).unwrap() as usize;
    // Every way of cutting a sound program short.
    for byte in crate::simulator::program() {
        assert_eq!(guest.call(Sysno::execve, &[SCRATCH]), failed(Errno::ENOEXEC));
        guest.space().write(SCRATCH + 8, &byte).unwrap();
        guest.call(Sysno::write, &[fd, SCRATCH + 8, 1]);
    }
    let old = guest.space();
    assert_eq!(guest.call(Sysno::execve, &[SCRATCH]), Some(0));
    assert!(!Rc::ptr_eq(&old, &guest.space()));
}

#[test]
fn a_periodic_timer_counts_the_expirations_that_nobody_read() {
    let guest = Guest::new();
    let fd = guest.call(Sysno::timerfd_create, &[CLOCK_MONOTONIC as usize]).unwrap() as usize;
    guest.space().write(SCRATCH, &[0i64, 100, 0, 1000]).unwrap();
    guest.call(Sysno::timerfd_settime, &[fd, 0, SCRATCH]);
    assert_eq!(guest.call(Sysno::read, &[fd, SCRATCH, 8]), None);
    guest.machine.timestamp.set(1350);
    guest.kernel.timers.expire(guest.kernel.clock.now());
    assert_eq!((guest.retry(&guest.main), guest.space().read(SCRATCH)), (Some(8), Ok(4u64)));
}

#[test]
fn a_rewritten_site_changes_two_bytes_and_jumps_to_code_that_returns_after_them() {
    const CODE: usize = 0x2000_0000;
    let guest = Guest::new();
    let space = guest.space();
    space.write(SCRATCH, "/code\0").unwrap();
    let fd = guest.call(Sysno::open, &[SCRATCH]).unwrap() as usize;
    guest
        .call(Sysno::mmap, &[CODE, 12, (PROT_READ | PROT_EXEC) as usize, MAP_PRIVATE as usize, fd]);
    let before: [u8; 12] = space.read(CODE).unwrap();

    assert_eq!(shortcut::rewrite(&space, CODE + 8, 77), Err(Errno::EINVAL));
    assert_eq!(shortcut::rewrite(&space, CODE + 2, 77), Ok(()));
    let after: [u8; 12] = space.read(CODE).unwrap();
    assert_eq!((after[0], &after[2..]), (0xe9, &before[2..]));
    let target = |end: usize| end.wrapping_add_signed(space.read::<i32>(end - 4).unwrap() as isize);
    let trampoline = target(CODE + 5);
    assert_eq!((target(trampoline + 7), space.read(trampoline + 9)), (CODE + 2, Ok(77usize)));
    assert_eq!([CODE, trampoline].map(|at| space.write(at, &0u8)), [Err(Errno::EFAULT); 2]);
}

/// Values that calls have a use for: descriptors and flags, pointers, and extremes.
fn argument() -> impl Strategy<Value = usize> {
    prop_oneof![
        8 => 0..8usize,
        2 => (0..64u32).prop_map(|bit| 1 << bit),
        6 => (0..8usize).prop_map(|n| SCRATCH + 64 * n),
        2 => (0..8usize).prop_map(|n| SCRATCH + 4096 * n),
        2 => prop::sample::select(vec![AT_FDCWD as usize, usize::MAX, usize::MAX >> 1, 0x42, 0x32]),
        1 => any::<usize>(),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, max_shrink_iters: 200, ..seeded() })]

    #[test]
    fn random_calls_neither_panic_nor_leak_frames(
        calls in prop::collection::vec((0..336usize, prop::array::uniform6(argument())), 1500),
        words in prop::collection::vec(argument(), 32),
    ) {
        let guest = Guest::new();
        guest.space().write(SCRATCH + 256, &words[..]).unwrap();
        for (number, arguments) in calls {
            for (n, path) in ["a\0", "a/b\0", "/data\0", ".\0"].into_iter().enumerate() {
                let _ = guest.space().write(SCRATCH + 64 * n, path);
            }
            // The kernel makes no call for a thread that has ended.
            if number != Sysno::exit as usize {
                guest.call_on(&guest.main, number, &arguments);
            }
            guest.main.blocked.take();
            guest.kernel.futexes.cancel(&guest.main);
            guest.main.deliver_signals(guest.machine);
        }
        let physical = guest.kernel.physical.clone();
        drop(guest);
        prop_assert_eq!(physical.free_frames(), physical.total_frames());
    }
}
