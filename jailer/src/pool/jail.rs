//! One jail, and a program's way into it.

use std::ffi::{CStr, CString, c_char};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use libc::{CLONE_FILES, CLONE_NEWIPC, CLONE_NEWPID, CLONE_NEWUTS, CLONE_PARENT};
use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, setsid};
use rustix::thread::{CapabilitySet, CapabilitySets};
use rustix::{stdio, thread};

use super::cgroup::{Cgroup, Cgroups, Limits};
use super::namespaces::Namespaces;
use super::uids::{Identity, Uids};
use crate::attempt::{Attempt, AttemptOn, Refusal};
use crate::process::{self, Child, vfork};

/// The most descriptors that an inmate may have open. Shared memory, at all its limits, takes 19,712.
const MAX_FILES: u64 = 20_000;

/// A jail with nobody in it, unless an [`Inmate`](super::Inmate) has it. Dropping it removes it.
#[derive(Debug)]
pub struct Jail {
    namespaces: Namespaces,
    cgroup: Cgroup,
    identity: Option<Identity>,
}

/// What to run in a jail, and all that it is given.
#[derive(Debug)]
pub struct Program<'a> {
    /// A statically linked executable on the host.
    pub path: &'a Path,
    /// Those after its name.
    pub arguments: &'a [&'a str],
    /// Its standard input, output and error.
    pub stdio: [BorrowedFd<'a>; 3],
}

/// A program in the form that a child can use without allocating.
struct Entry<'a> {
    folder: BorrowedFd<'a>,
    name: &'a CStr,
    argv: &'a [*const c_char],
    stdio: [BorrowedFd<'a>; 3],
    /// The `tasks` files of the cgroups of version 1.
    tasks: &'a [File],
}

impl Jail {
    pub(super) fn make(cgroups: &Arc<Cgroups>, uids: Option<&Arc<Uids>>) -> io::Result<Self> {
        let identity = uids.map(Uids::take).transpose()?;
        let namespaces = Namespaces::make(identity.is_some())?;
        Ok(Self { namespaces, cgroup: cgroups.add()?, identity })
    }

    /// Changes its limits in place. Raising them takes microseconds.
    pub fn limit(&self, limits: Limits) -> io::Result<()> {
        self.cgroup.limit(limits)
    }

    /// Gives it only the CPU time that nothing beside it wants, or undoes that, as must be done before
    /// it is used again. It needs Linux 5.15.
    pub fn defer(&self, is_deferred: bool) -> io::Result<()> {
        self.cgroup.defer(is_deferred)
    }

    pub(super) fn is_clean(&self) -> bool {
        self.cgroup.is_empty()
    }

    pub(super) fn run(&self, program: &Program<'_>) -> io::Result<Child> {
        let path = std::path::absolute(program.path)?;
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Errno::ISDIR).on("run", path);
        };
        let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let folder = folder.on("run", &path)?;
        let words = program.arguments.iter().map(|word| word.as_bytes());
        let words = [name.as_bytes()].into_iter().chain(words).map(CString::new);
        let words = words.collect::<Result<Vec<_>, _>>()?;
        let argv = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain([ptr::null()]));
        let (tasks, unified) = self.cgroup.entrances()?;
        let (name, stdio) = (&words[0], program.stdio);
        let entry = Entry { folder: folder.as_fd(), name, argv: &argv, stdio, tasks: &tasks };
        self.spawn(&entry, unified.as_ref().map(File::as_fd)).on("run", &path)
    }

    fn spawn(&self, entry: &Entry<'_>, cgroup: Option<BorrowedFd<'_>>) -> Result<Child, Refusal> {
        let mut entered = Ok(());
        let mut start = |flags| {
            let flags = flags | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS;
            // SAFETY: `enter` makes only system calls.
            unsafe { vfork(flags, cgroup, &mut || entered = self.enter(entry)) }.to("start it")
        };
        let child = match &self.namespaces.user {
            None => start(0)?,
            // Only from within the user namespace can the others be made, and only a process with
            // one thread can join it. So an usher does, and starts the inmate as its own sibling.
            Some(user) => {
                let mut child = Err(Errno::CHILD).to("start it");
                let mut usher = || {
                    child = thread::move_into_link_name_space(user.as_fd(), None)
                        .to("join a jail's user namespace")
                        .and_then(|()| start(CLONE_PARENT));
                };
                // SAFETY: it makes only system calls, and opens a handle in the table that we share.
                unsafe { vfork(CLONE_FILES, None, &mut usher) }.to("start it")?.reap();
                child?
            }
        };
        match entered {
            Ok(()) => Ok(child),
            Err(refusal) => {
                child.reap();
                Err(refusal)
            }
        }
    }

    /// Turns a new child into the inmate. It returns only if that fails.
    fn enter(&self, entry: &Entry<'_>) -> Result<(), Refusal> {
        // A thread that moves only itself is spared the kernel's global lock, and its grace period.
        for tasks in entry.tasks {
            rustix::io::write(tasks, b"0").to("join a jail's cgroup")?;
        }
        self.namespaces.enter()?;
        rustix::system::sethostname(b"jail").to("hide the host's name")?;
        setsid().to("leave the terminal")?;

        let [input, output, error] = entry.stdio;
        stdio::dup2_stdin(input)
            .and_then(|()| stdio::dup2_stdout(output))
            .and_then(|()| stdio::dup2_stderr(error))
            .to("set the standard streams")?;
        process::forget_descriptors()?;
        let files = getrlimit(Resource::Nofile).maximum.map_or(MAX_FILES, |it| it.min(MAX_FILES));
        // A core would hold a tenant's memory.
        for (resource, most) in [(Resource::Nofile, Some(files)), (Resource::Core, Some(0))] {
            setrlimit(resource, Rlimit { current: most, maximum: most }).to("set a limit")?;
        }

        self.give_up_privilege().to("give up privilege")?;
        // SAFETY: `run` built the list from strings that it still holds, and ended it.
        Err(unsafe { process::exec(entry.folder, entry.name, entry.argv) })
            .to("execute it in a jail, where it must be statically linked")
    }

    /// The `exec` that follows takes the last capabilities, as this is then no root.
    fn give_up_privilege(&self) -> Result<(), Errno> {
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            match thread::remove_capability_from_bounding_set(capability) {
                Err(Errno::INVAL) => break,
                removed => removed?,
            }
        }
        if let Some(identity) = &self.identity {
            let (uid, gid) = (Uid::from_raw(identity.id), Gid::from_raw(identity.id));
            thread::set_thread_groups(&[])?;
            thread::set_thread_res_gid(gid, gid, gid)?;
            thread::set_keep_capabilities(true)?;
            thread::set_thread_res_uid(uid, uid, uid)?;
        }
        // The program may have been installed for its owner alone.
        let (kept, inheritable) = (CapabilitySet::DAC_OVERRIDE, CapabilitySet::empty());
        let sets = CapabilitySets { effective: kept, permitted: kept, inheritable };
        thread::set_capabilities(None, sets)?;
        thread::set_no_new_privs(true)
    }
}
