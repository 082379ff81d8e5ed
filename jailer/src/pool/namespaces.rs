//! The namespaces that outlast a jail's inmates. Descriptors keep them alive, with no process.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::{fs, io};

use libc::{CLONE_FILES, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWUSER};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::move_into_link_name_space as join;
use rustix::{mount, process};

use crate::attempt::{Attempt, Refusal};
use crate::process::vfork;

/// Settings under `/proc/sys` that keep user namespaces from ordinary users: the name, the value
/// that does so, and what to say of it.
const OBSTACLES: [(&str, &str, &str); 3] = [
    (
        "kernel/apparmor_restrict_unprivileged_userns",
        "1",
        "AppArmor restricts user namespaces. Run as root, or give this program an AppArmor \
         profile with the rule `userns,`",
    ),
    (
        "kernel/unprivileged_userns_clone",
        "0",
        "User namespaces are turned off. Run as root, or set kernel.unprivileged_userns_clone=1",
    ),
    (
        "user/max_user_namespaces",
        "0",
        "User namespaces are turned off. Run as root, or raise user.max_user_namespaces",
    ),
];

#[derive(Debug)]
pub struct Namespaces {
    /// It owns the others, for a pool that has no privilege. It maps no uid, so that nobody in it
    /// is root, and nobody in it can make another.
    pub user: Option<OwnedFd>,
    /// Its only device is a loopback that is down.
    network: OwnedFd,
    mounts: OwnedFd,
    /// An empty file system that cannot be written.
    root: OwnedFd,
}

impl Namespaces {
    pub fn make(privileged: bool) -> io::Result<Self> {
        let flags = CLONE_FILES | CLONE_NEWNET | CLONE_NEWNS;
        let flags = if privileged { flags } else { flags | CLONE_NEWUSER };
        let mut made = Err(Errno::CHILD).to("make namespaces");
        // SAFETY: `furnish` makes only system calls. It opens descriptors in the table that we share.
        let builder = unsafe { vfork(flags, None, &mut || made = Self::furnish(privileged)) };
        let made = builder.to("make namespaces").and_then(|builder| {
            builder.reap();
            made
        });
        made.map_err(|refusal| if privileged { refusal.into() } else { explain(refusal.into()) })
    }

    fn furnish(privileged: bool) -> Result<Self, Refusal> {
        let open = |path: &CStr| {
            rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty()).to("open a namespace")
        };
        let user = (!privileged).then(|| open(c"/proc/self/ns/user")).transpose()?;
        let (network, mounts) = (open(c"/proc/self/ns/net")?, open(c"/proc/self/ns/mnt")?);

        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount::mount_change(c"/", private).to("make a jail's mounts private")?;
        let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        // Any folder would do, and this one is known to exist.
        mount::mount(c"jail", c"/proc", c"tmpfs", inert | MountFlags::RDONLY, c"mode=555")
            .and_then(|()| process::chdir(c"/proc"))
            .to("mount a jail's root")?;
        process::pivot_root(c".", c".")
            .and_then(|()| mount::unmount(c".", UnmountFlags::DETACH))
            .to("pivot into a jail's root")?;
        Ok(Self { user, network, mounts, root: open(c"/")? })
    }

    /// Moves the caller in, with only system calls. It must be in any user namespace already.
    pub fn enter(&self) -> Result<(), Refusal> {
        join(self.network.as_fd(), None).to("join a jail's network namespace")?;
        join(self.mounts.as_fd(), None).to("join a jail's mount namespace")?;
        // Joining leads to the top of the namespace, which is higher if the pool is in a chroot.
        process::fchdir(&self.root).and_then(|()| process::chroot(c".")).to("enter a jail's root")
    }
}

/// Adds the likeliest reason for which an ordinary user could make no namespaces.
fn explain(error: io::Error) -> io::Error {
    let applies = |setting, value| {
        fs::read_to_string(format!("/proc/sys/{setting}")).is_ok_and(|it| it.trim() == value)
    };
    let advice = match OBSTACLES.iter().find(|(setting, value, _)| applies(setting, *value)) {
        Some((.., advice)) => advice,
        None if error.kind() == io::ErrorKind::PermissionDenied => {
            "Jails need root or user namespaces, which a container may have to be granted"
        }
        None => return error,
    };
    io::Error::new(error.kind(), format!("{error}. {advice}"))
}
