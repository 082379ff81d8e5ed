//! The parts of `/proc` and `/sys` that runtimes read.

use alloc::format;
use alloc::rc::{Rc, Weak};
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt::Write;

use crate::clock::NS_PER_SECOND;
use crate::file::{NodeFile, OpenFile};
use crate::fs::{Generated, Kind, Node, Place};
use crate::kernel::Kernel;
use crate::machine::USER_END;
use crate::memory::{Backing, PAGE_SIZE};
use crate::task::{Process, STACK_SIZE, Thread};
use crate::{GID, UID};

/// The unit of CPU times.
pub const NS_PER_TICK: u64 = NS_PER_SECOND / 100;

const KIB_PER_PAGE: usize = PAGE_SIZE / 1024;

const MOUNTS: &str = "rootfs / erofs ro 0 0\ntmpfs /tmp tmpfs rw 0 0\nproc /proc proc ro 0 0\n";
const MOUNT_INFO: &str = "1 0 0:1 / / ro - erofs rootfs ro\n2 1 0:2 / /tmp rw - tmpfs tmpfs rw\n";
const CPU_INFO: &str = "processor\t: 0\nmodel name\t: Virtual CPU\nphysical id\t: 0\n\
    siblings\t: 1\ncore id\t\t: 0\ncpu cores\t: 1\nflags\t\t: fpu tsc sse sse2\n\n";

fn text(text: &'static str) -> Node {
    Generated::file(move || text)
}

fn link(target: impl Into<Vec<u8>>) -> Node {
    Generated::Link(target.into(), None).into()
}

fn folder<const N: usize>(entries: [(&str, Node); N]) -> Node {
    let entries = entries.map(|(name, node)| (String::from(name), node));
    Generated::directory(move || entries.to_vec())
}

/// A file that is made from the kernel's state. The tree belongs to the kernel, so holds it weakly.
fn report(kernel: &Weak<Kernel>, make: impl Fn(&Kernel) -> String + 'static) -> Node {
    let kernel = kernel.clone();
    Generated::file(move || kernel.upgrade().map(|kernel| make(&kernel)).unwrap_or_default())
}

pub fn sys() -> Node {
    let sets = ["online", "possible", "present"].map(|name| (name, text("0\n")));
    let [online, possible, present] = sets;
    let cpu = folder([online, possible, present, ("cpu0", folder([]))]);
    folder([("devices", folder([("system", folder([("cpu", cpu)]))]))])
}

pub fn root(weak: Weak<Kernel>) -> Node {
    Generated::directory(move || {
        let Some(kernel) = weak.upgrade() else { return Vec::new() };
        let random = folder([("uuid", report(&weak, uuid))]);
        let settings = folder([
            ("kernel", folder([("pid_max", text("4194304\n")), ("random", random)])),
            ("net", folder([("core", folder([("somaxconn", text("1024\n"))]))])),
            (
                "vm",
                folder([("max_map_count", text("65530\n")), ("overcommit_memory", text("1\n"))]),
            ),
        ]);
        let own = kernel.scheduler.running().map_or(0, |thread| thread.process.pid);
        let fixed = [
            ("self", link(own.to_string())),
            ("cpuinfo", text(CPU_INFO)),
            ("loadavg", text("0.00 0.00 0.00 1/1 1\n")),
            ("meminfo", report(&weak, memory)),
            ("mounts", text(MOUNTS)),
            ("stat", report(&weak, cpu_times)),
            ("sys", settings),
            ("uptime", report(&weak, |it| format!("{}.00 0.00\n", it.clock.now() / NS_PER_SECOND))),
        ];
        let processes = kernel.processes.matching(|_| true).into_iter();
        let processes =
            processes.map(|process| (process.pid.to_string(), of_process(&weak, process)));
        fixed.into_iter().map(|(name, node)| (name.into(), node)).chain(processes).collect()
    })
}

fn uuid(kernel: &Kernel) -> String {
    let mut bytes = [0; 16];
    kernel.entropy.fill(&mut bytes);
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("{}-{}-{}-{}-{}\n", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

fn memory(kernel: &Kernel) -> String {
    let (total, free) = (kernel.physical.total_frames(), kernel.physical.free_frames());
    let rows = [("MemTotal", total), ("MemFree", free), ("MemAvailable", free)];
    let none = ["Buffers", "Cached", "Active", "Inactive", "SwapTotal", "SwapFree", "Shmem"];
    let rows = rows.into_iter().chain(none.map(|name| (name, 0)));
    rows.map(|(name, pages)| format!("{name}: {} kB\n", pages * KIB_PER_PAGE)).collect()
}

fn cpu_times(kernel: &Kernel) -> String {
    let processes = kernel.processes.matching(|_| true);
    let busy: u64 = processes.iter().map(|it| it.cpu_ns.get() + it.children_cpu_ns.get()).sum();
    let now = kernel.clock.now();
    let [busy, idle] = [busy, now.saturating_sub(busy)].map(|ns| ns / NS_PER_TICK);
    let (row, booted) =
        (format!("{busy} 0 0 {idle} 0 0 0 0 0 0"), kernel.clock.unix().saturating_sub(now));
    format!("cpu  {row}\ncpu0 {row}\nbtime {}\n", booted / NS_PER_SECOND)
}

fn of_process(kernel: &Weak<Kernel>, process: Rc<Process>) -> Node {
    // An open directory must not keep a process, and with it perhaps that very descriptor, alive.
    let (kernel, process) = (kernel.clone(), Rc::downgrade(&process));
    Generated::directory(move || {
        let Some(alive) = process.upgrade() else { return Vec::new() };
        let about = |make: fn(&Kernel, &Process) -> String| {
            let process = process.clone();
            report(&kernel, move |kernel| {
                process.upgrade().map(|it| make(kernel, &it)).unwrap_or_default()
            })
        };
        let strings = |index: usize| {
            let process = process.clone();
            Generated::file(move || {
                process.upgrade().and_then(|it| strings(&it, index)).unwrap_or_default()
            })
        };
        let leads_to =
            |place: &Rc<Place>| Generated::Link(place.path(), Some(place.clone())).into();
        let (files, threads) = (process.clone(), (kernel.clone(), process.clone()));
        let entries = [
            ("cgroup", text("0::/\n")),
            ("cmdline", strings(0)),
            ("comm", about(|kernel, process| name(&kernel.scheduler.threads_of(process)) + "\n")),
            ("cwd", leads_to(&alive.cwd.borrow())),
            ("environ", strings(1)),
            ("exe", leads_to(&alive.program.borrow().file)),
            (
                "fd",
                Generated::directory(move || {
                    files.upgrade().map(|it| descriptors(&it)).unwrap_or_default()
                }),
            ),
            ("maps", about(|_, process| maps(process))),
            ("mountinfo", text(MOUNT_INFO)),
            ("mounts", text(MOUNTS)),
            ("stat", about(stat)),
            (
                "statm",
                about(|_, process| {
                    let (size, resident) = pages(process);
                    format!("{size} {resident} 0 0 0 0 0\n")
                }),
            ),
            ("status", about(status)),
            (
                "task",
                Generated::directory(move || tasks(&threads.0, &threads.1).unwrap_or_default()),
            ),
        ];
        entries.into_iter().map(|(name, node)| (name.into(), node)).collect()
    })
}

fn tasks(kernel: &Weak<Kernel>, process: &Weak<Process>) -> Option<Vec<(String, Node)>> {
    let process = process.upgrade()?;
    let threads = kernel.upgrade()?.scheduler.threads_of(&process);
    Some(
        threads
            .iter()
            .map(|it| (it.tid.to_string(), of_process(kernel, process.clone())))
            .collect(),
    )
}

fn strings(process: &Process, index: usize) -> Option<Vec<u8>> {
    let range = process.program.borrow().strings[index].clone();
    process.try_space()?.read_array(range.start, range.len()).ok()
}

fn descriptors(process: &Process) -> Vec<(String, Node)> {
    let link = |open: Rc<OpenFile>| {
        let (text, place) = match open.kind::<NodeFile>() {
            Some(file) => (file.place.path(), file.place.clone()),
            None => {
                let metadata = open.file.metadata();
                let kind = match metadata.kind {
                    Kind::Pipe => "pipe",
                    Kind::Socket => "socket",
                    _ => "anon_inode",
                };
                let node = Generated::Open(metadata, Rc::new(Rc::downgrade(&open))).into();
                (format!("{kind}:[{}]", metadata.number).into(), Place::detached(node))
            }
        };
        // Links that held such links could make a chain too long to free by recursion.
        let is_link = matches!(place.node.generated(), Some(Generated::Link(..)));
        Generated::Link(text, Some(place).filter(|_| !is_link)).into()
    };
    let open = process.files.within(0..=usize::MAX).into_iter();
    open.filter_map(|fd| Some((fd.to_string(), link(process.files.get(fd).ok()?)))).collect()
}

fn maps(process: &Process) -> String {
    let mut text = String::new();
    for (range, area) in process.try_space().map(|space| space.areas()).unwrap_or_default() {
        let flag = |on, letter| if on { letter } else { '-' };
        let (r, w) = (flag(area.protection.read, 'r'), flag(area.protection.write, 'w'));
        let (x, s) = (flag(area.protection.execute, 'x'), if area.shared { 's' } else { 'p' });
        let offset = if let Backing::Zeros = area.backing { 0 } else { area.offset * PAGE_SIZE };
        let name = match &area.name {
            Some(place) => String::from_utf8_lossy(&place.path()).replace('\n', "\\012"),
            None if range.start >= USER_END - 2 * STACK_SIZE => "[stack]".into(),
            None => String::new(),
        };
        let (start, end) = (range.start, range.end);
        let _ = writeln!(text, "{start:08x}-{end:08x} {r}{w}{x}{s} {offset:08x} 00:00 0 {name}");
    }
    text
}

/// The size of its address space, and how much of that is mapped.
fn pages(process: &Process) -> (usize, usize) {
    process.try_space().map_or((0, 0), |space| {
        (space.areas().iter().map(|(range, _)| range.len() / PAGE_SIZE).sum(), space.resident())
    })
}

fn name(threads: &[Rc<Thread>]) -> String {
    let name = threads.first().map_or([0; 16], |thread| thread.name.get());
    String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

fn state(process: &Process, threads: &[Rc<Thread>]) -> &'static str {
    match threads {
        [] => "Z (zombie)",
        _ if process.is_stopped.get() => "T (stopped)",
        _ if threads.iter().all(|thread| thread.waker.is_asleep()) => "S (sleeping)",
        _ => "R (running)",
    }
}

fn stat(kernel: &Kernel, process: &Process) -> String {
    let threads = kernel.scheduler.threads_of(process);
    let (name, state, (size, resident)) =
        (name(&threads), &state(process, &threads)[..1], pages(process));
    let ids = format!("{} {} {}", process.parent.get(), process.group.get(), process.session.get());
    let [own, children] =
        [&process.cpu_ns, &process.children_cpu_ns].map(|ns| ns.get() / NS_PER_TICK);
    let stack = process.program.borrow().strings[0].start;
    format!(
        "{} ({name}) {state} {ids} 0 -1 0 0 0 0 0 {own} 0 {children} 0 20 {} {} 0 0 {} {resident} {} 0 0 {stack}{}\n",
        process.pid,
        process.niceness.get(),
        threads.len(),
        size * PAGE_SIZE,
        u64::MAX,
        " 0".repeat(24),
    )
}

fn status(kernel: &Kernel, process: &Process) -> String {
    let threads = kernel.scheduler.threads_of(process);
    let (pid, (size, resident)) = (process.pid, pages(process));
    let (size, resident) = (size * KIB_PER_PAGE, resident * KIB_PER_PAGE);
    let [pending, blocked] =
        threads.first().map(|it| [it.pending.signals(), it.mask.get()]).unwrap_or_default();
    let signals = [
        ("SigPnd", pending),
        ("ShdPnd", process.pending.signals()),
        ("SigBlk", blocked),
        ("SigIgn", process.actions.matching(|action| action.is_ignore())),
        ("SigCgt", process.actions.matching(|action| action.handler > 1)),
    ];
    let signals = signals.map(|(name, set)| format!("{name}:\t{:016x}\n", set.bits())).concat();
    format!(
        "Name:\t{}\nUmask:\t{:04o}\nState:\t{}\nTgid:\t{pid}\nPid:\t{pid}\nPPid:\t{}\nTracerPid:\t0\n\
         Uid:\t{UID}\t{UID}\t{UID}\t{UID}\nGid:\t{GID}\t{GID}\t{GID}\t{GID}\nVmSize:\t{size} kB\n\
         VmHWM:\t{resident} kB\nVmRSS:\t{resident} kB\nThreads:\t{}\n{signals}\
         Cpus_allowed_list:\t0\n",
        name(&threads),
        process.umask.get(),
        state(process, &threads),
        process.parent.get(),
        threads.len(),
    )
}
