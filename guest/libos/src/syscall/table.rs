//! Every system call that the guest supports.

use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::paths::CWD;
use super::time::Span;
use super::{
    Argument, Call, IntoReply, Reply, Stop, attributes, descriptors, io, memory, paths, poll,
    signals, sockets, status, system, threads, time,
};
use crate::memory::Buffers;
use crate::{Errno, GID, Result, UID};

/// Binds each call's registers to its named arguments, whose types the handler fixes.
macro_rules! calls {
    ($number:expr, $registers:expr; $($name:ident($($argument:ident),*) => $handler:expr,)*) => {
        match Sysno::new($number) {
            $(Some(Sysno::$name) => {
                let [$($argument,)* ..] = $registers;
                $(let $argument = Argument::from_register($argument);)*
                $handler.into_reply()
            })*
            _ => Err(Stop::Unsupported),
        }
    };
}

const NO_FOLLOW: u32 = AT_SYMLINK_NOFOLLOW;

pub(super) fn dispatch(c: &Call, number: usize, registers: [usize; 6]) -> Reply {
    let one = |address, len| Buffers::one(c.space, address, len);
    let many = |vectors, count| Buffers::many(c.space, vectors, count);
    calls! { number, registers;
        read(fd, buffer, len) => io::read(c, fd, one(buffer, len)),
        write(fd, buffer, len) => io::write(c, fd, one(buffer, len)),
        readv(fd, vectors, count) => io::read(c, fd, many(vectors, count)?),
        writev(fd, vectors, count) => io::write(c, fd, many(vectors, count)?),
        pread64(fd, buffer, len, at) => io::read_at(c, fd, one(buffer, len), at),
        pwrite64(fd, buffer, len, at) => io::write_at(c, fd, one(buffer, len), at),
        preadv(fd, vectors, count, at) => io::read_at(c, fd, many(vectors, count)?, at),
        pwritev(fd, vectors, count, at) => io::write_at(c, fd, many(vectors, count)?, at),
        sendfile(to, from, at, len) => io::send_file(c, to, from, at, len),
        lseek(fd, offset, whence) => io::seek(c, fd, offset, whence),
        fsync(fd) => io::flush(c, fd),
        fdatasync(fd) => io::flush(c, fd),
        fadvise64(fd) => io::flush(c, fd),
        sync() => (),

        close(fd) => c.process.files.close(fd),
        close_range(first, last, flags) => descriptors::close_range(c, first, last, flags),
        dup(fd) => descriptors::duplicate(c, fd, 0, false),
        dup2(fd, to) => descriptors::duplicate_to(c, fd, to, None),
        dup3(fd, to, flags) => descriptors::duplicate_to(c, fd, to, Some(flags)),
        fcntl(fd, command, argument) => descriptors::control(c, fd, command, argument),
        ioctl(fd, request, argument) => descriptors::device_control(c, fd, request, argument),
        pipe(fds) => descriptors::pipe(c, fds, 0),
        pipe2(fds, flags) => descriptors::pipe(c, fds, flags),
        eventfd(count) => descriptors::event_counter(c, count, 0),
        eventfd2(count, flags) => descriptors::event_counter(c, count, flags),

        open(path, flags, mode) => paths::open(c, CWD, path, flags, mode),
        openat(at, path, flags, mode) => paths::open(c, at, path, flags, mode),
        creat(path, mode) => paths::open(c, CWD, path, O_CREAT | O_WRONLY | O_TRUNC, mode),
        mkdir(path, mode) => paths::make_directory(c, CWD, path, mode),
        mkdirat(at, path, mode) => paths::make_directory(c, at, path, mode),
        symlink(target, path) => paths::make_symlink(c, target, CWD, path),
        symlinkat(target, at, path) => paths::make_symlink(c, target, at, path),
        link(old, new) => paths::link(c, (CWD, old), (CWD, new), 0),
        linkat(from, old, to, new, flags) => paths::link(c, (from, old), (to, new), flags),
        unlink(path) => paths::unlink(c, CWD, path, 0),
        rmdir(path) => paths::unlink(c, CWD, path, AT_REMOVEDIR),
        unlinkat(at, path, flags) => paths::unlink(c, at, path, flags),
        rename(old, new) => paths::rename(c, (CWD, old), (CWD, new), 0),
        renameat(from, old, to, new) => paths::rename(c, (from, old), (to, new), 0),
        renameat2(from, old, to, new, flags) => paths::rename(c, (from, old), (to, new), flags),
        chdir(path) => paths::change_directory(c, c.find(CWD, path, 0)?),
        fchdir(fd) => paths::change_directory(c, c.place(fd)?),
        getcwd(buffer, len) => paths::working_directory(c, buffer, len),

        stat(path, out) => status::stat(c, c.metadata(CWD, path, 0)?, out),
        lstat(path, out) => status::stat(c, c.metadata(CWD, path, NO_FOLLOW)?, out),
        fstat(fd, out) => status::stat(c, c.file(fd)?.file.metadata(), out),
        newfstatat(at, path, out, flags) => status::stat(c, c.metadata(at, path, flags)?, out),
        statx(at, path, flags, mask, out) => status::statx(c, c.metadata(at, path, flags)?, mask, out),
        statfs(path, out) => status::volume(c, &c.find(CWD, path, 0)?.node, out),
        fstatfs(fd, out) => status::volume(c, &c.place(fd)?.node, out),
        access(path, mode) => status::access(c, CWD, path, mode, 0),
        faccessat(at, path, mode) => status::access(c, at, path, mode, 0),
        faccessat2(at, path, mode, flags) => status::access(c, at, path, mode, flags),
        readlink(path, buffer, len) => status::read_link(c, CWD, path, buffer, len),
        readlinkat(at, path, buffer, len) => status::read_link(c, at, path, buffer, len),
        getdents64(fd, buffer, len) => status::list(c, fd, buffer, len),

        chmod(path, mode) => attributes::set_mode(c.find(CWD, path, 0)?, mode),
        fchmod(fd, mode) => attributes::set_mode(c.place(fd)?, mode),
        fchmodat(at, path, mode) => attributes::set_mode(c.find(at, path, 0)?, mode),
        chown(path, uid, gid) => attributes::set_owner(c.find(CWD, path, 0)?, uid, gid),
        lchown(path, uid, gid) => attributes::set_owner(c.find(CWD, path, NO_FOLLOW)?, uid, gid),
        fchown(fd, uid, gid) => attributes::set_owner(c.place(fd)?, uid, gid),
        fchownat(at, path, uid, gid, flags) => attributes::set_owner(c.find(at, path, flags)?, uid, gid),
        utimensat(at, path, times, flags) => attributes::set_times(c, at, path, times, flags),
        truncate(path, len) => attributes::truncate(c, path, len),
        ftruncate(fd, len) => attributes::truncate_open(c, fd, len),
        umask(mask) => attributes::set_umask(c, mask),
        listxattr(path) => attributes::extended(c.find(CWD, path, 0)?),
        llistxattr(path) => attributes::extended(c.find(CWD, path, NO_FOLLOW)?),
        flistxattr(fd) => attributes::extended(c.place(fd)?),
        getxattr(path) => attributes::extended(c.find(CWD, path, 0)?),
        lgetxattr(path) => attributes::extended(c.find(CWD, path, NO_FOLLOW)?),
        fgetxattr(fd) => attributes::extended(c.place(fd)?),

        brk(end) => c.space.set_break(end),
        mmap(at, len, access, flags, fd, offset) => memory::map(c, at, len, access, flags, fd, offset),
        munmap(at, len) => memory::unmap(c, at, len),
        mprotect(at, len, access) => memory::protect(c, at, len, access),
        mremap(at, len, new_len, flags, to) => memory::remap(c, at, len, new_len, flags, to),
        madvise(at, len, advice) => memory::advise(c, at, len, advice),
        msync(at, len) => memory::check_mapped(c, at, len),

        poll(fds, count, ms) => poll::poll(c, fds, count, Span::Milliseconds(ms), 0),
        ppoll(fds, count, span, mask) => poll::poll(c, fds, count, Span::Timespec(span), mask),
        select(count, r, w, e, span) => poll::select(c, count, [r, w, e], Span::Timeval(span), 0),
        pselect6(count, r, w, e, span, mask) => poll::select(c, count, [r, w, e], Span::Timespec(span), mask),
        epoll_create() => poll::create_set(c, 0),
        epoll_create1(flags) => poll::create_set(c, flags),
        epoll_ctl(set, action, fd, event) => poll::change_set(c, set, action, fd, event),
        epoll_wait(set, out, max, ms) => poll::wait(c, set, out, max, Span::Milliseconds(ms), 0),
        epoll_pwait(set, out, max, ms, mask) => poll::wait(c, set, out, max, Span::Milliseconds(ms), mask),
        epoll_pwait2(set, out, max, span, mask) => poll::wait(c, set, out, max, Span::Timespec(span), mask),

        socket(family, kind, protocol) => sockets::create(c, family, kind, protocol),
        socketpair(family, kind, protocol, fds) => sockets::create_pair(c, family, kind, protocol, fds),
        bind(fd, address, len) => sockets::bind(c, fd, address, len),
        listen(fd) => sockets::listen(c, fd),
        accept(fd, address, len) => sockets::accept(c, fd, address, len, 0),
        accept4(fd, address, len, flags) => sockets::accept(c, fd, address, len, flags),
        connect(fd, address, len) => sockets::connect(c, fd, address, len),
        shutdown(fd, how) => sockets::shutdown(c, fd, how),
        getsockname(fd, address, len) => sockets::local_address(c, fd, address, len),
        getpeername(fd, address, len) => sockets::peer_address(c, fd, address, len),
        sendto(fd, buffer, len, flags) => sockets::send(c, fd, one(buffer, len), flags),
        sendmsg(fd, message, flags) => sockets::send_message(c, fd, message, flags),
        recvfrom(fd, buffer, len, flags, from, from_len) => sockets::receive_from(c, fd, one(buffer, len), flags, from, from_len),
        recvmsg(fd, message, flags) => sockets::receive_message(c, fd, message, flags),
        getsockopt(fd, level, name, value, len) => sockets::option(c, fd, (level, name), value, len),
        setsockopt(fd, level, name, value, len) => sockets::set_option(c, fd, (level, name), value, len),

        clone(flags, stack, parent, child, tls) => threads::clone(c, flags, stack, parent, child, tls),
        clone3(arguments, len) => threads::clone3(c, arguments, len),
        exit(code) => threads::exit(c, code),
        exit_group(code) => threads::exit_process(c, code),
        futex(word, action, value, limit, other, extra) => threads::futex(c, word, action, value, limit, other, extra),
        set_tid_address(word) => threads::set_exit_word(c, word),
        arch_prctl(action, address) => threads::segment_base(c, action, address),
        prctl(action, argument) => threads::control(c, action, argument),
        sched_yield() => c.yields.set(true),
        gettid() => c.thread.tid,
        getpid() => c.process.pid,
        getpgrp() => c.process.pid,
        getppid() => 1,
        wait4() => Result::<()>::Err(Errno::ECHILD),
        // The C library tries these in every thread, and does without them.
        rseq() => Result::<()>::Err(Errno::ENOSYS),
        set_robust_list() => Result::<()>::Err(Errno::ENOSYS),

        rt_sigaction(signal, new, old) => signals::set_action(c, signal, new, old),
        rt_sigprocmask(how, new, old) => signals::set_mask(c, how, new, old),
        rt_sigpending(out) => c.space.write(out, &c.thread.pending_signals()),
        rt_sigsuspend(mask) => signals::suspend(c, mask),
        rt_sigtimedwait(set, out, span) => signals::wait(c, set, out, Span::Timespec(span)),
        rt_sigreturn() => signals::leave_handler(c),
        sigaltstack(new, old) => signals::set_stack(c, new, old),
        pause() => signals::suspend(c, 0),
        kill(pid, signal) => signals::send_to_process(c, pid, signal),
        tkill(tid, signal) => signals::send_to_thread(c, c.process.pid, tid, signal),
        tgkill(pid, tid, signal) => signals::send_to_thread(c, pid, tid, signal),

        clock_gettime(clock, out) => time::read(c, clock, out),
        clock_getres(clock, out) => time::resolution(c, clock, out),
        gettimeofday(out, zone) => time::time_of_day(c, out, zone),
        time(out) => time::seconds(c, out),
        nanosleep(span, left) => time::sleep(c, CLOCK_MONOTONIC as i32, 0, span, left),
        clock_nanosleep(clock, flags, span, left) => time::sleep(c, clock, flags, span, left),
        alarm(seconds) => time::alarm(c, seconds),
        getitimer(which, old) => time::set_timer(c, which, 0, old),
        setitimer(which, new, old) => time::set_timer(c, which, new, old),

        getuid() => UID,
        geteuid() => UID,
        getgid() => GID,
        getegid() => GID,
        getresuid(real, effective, saved) => system::ids(c, UID, [real, effective, saved]),
        getresgid(real, effective, saved) => system::ids(c, GID, [real, effective, saved]),
        getgroups() => 0,
        getrandom(buffer, len, flags) => system::random(c, one(buffer, len), flags),
        uname(out) => system::name(c, out),
        sysinfo(out) => system::summary(c, out),
        getrusage(who, out) => system::usage(c, who, out),
        times(out) => system::times(c, out),
        getrlimit(resource, old) => system::limit(c, 0, resource, 0, old),
        setrlimit(resource, new) => system::limit(c, 0, resource, new, 0),
        prlimit64(pid, resource, new, old) => system::limit(c, pid, resource, new, old),
        sched_getaffinity(tid, len, out) => system::affinity(c, tid, len, out),
        getcpu(cpu, node) => system::cpu(c, cpu, node),
    }
}
