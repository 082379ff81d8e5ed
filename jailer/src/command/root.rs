//! The jail's root folder, and what is put in it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};

use super::options::Options;
use crate::attempt::{Attempt, AttemptOn};
use crate::process;

const FOLDERS: [&str; 4] = ["/", "/dev", "/dev/net", "/run"];

/// The major number of the kernel's miscellaneous devices.
const MISC: u32 = 10;

/// Each one's path, and its major and minor numbers.
const DEVICES: [(&str, u32, u32); 3] =
    [("/dev/kvm", MISC, 232), ("/dev/net/tun", MISC, 200), ("/dev/urandom", 1, 9)];

pub struct Root {
    path: PathBuf,
    program: File,
    name: OsString,
    uid: u32,
    gid: u32,
}

impl Root {
    /// Checks the paths, and changes nothing.
    pub fn plan(options: &Options) -> io::Result<Self> {
        let Options { exec_file, chroot_base_dir: base, id, uid, gid, .. } = options;
        let source = exec_file.canonicalize().on("find", exec_file)?;
        let name = source.file_name().filter(|_| source.is_file());
        let name = name.ok_or(io::Error::other("it is not a file")).on("run", &source)?.to_owned();
        // The dot makes it an error for this to be a file.
        let base = base.join(".").canonicalize().on("make jails in", base)?;
        let path = base.join(&name).join(id).join("root");
        let program = File::open(&source).on("open", &source)?;
        let root = Self { path, program, name, uid: *uid, gid: *gid };
        if root.path.join(root.pid_file()).symlink_metadata().is_ok() {
            let used = io::Error::other("it has been used; remove it, or choose another id");
            return Err(used).on("make a jail at", &root.path);
        }
        Ok(root)
    }

    pub fn program_name(&self) -> &OsStr {
        &self.name
    }

    fn pid_file(&self) -> PathBuf {
        Path::new(&self.name).with_added_extension("pid")
    }

    /// The folder may exist, with the caller's files. The program is copied, and so shares no
    /// memory with that of another jail.
    pub fn create(&self) -> io::Result<()> {
        fs::create_dir_all(&self.path).on("create", &self.path)?;
        let path = self.path.join(&self.name);
        let copy = || {
            // What is there may be a link to a file outside, so it is never written through.
            match fs::remove_file(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            let mut copy = File::create_new(&path)?;
            io::copy(&mut &self.program, &mut copy)?;
            fchown(&copy, Some(self.uid), Some(self.gid))?;
            let mode = self.program.metadata()?.permissions().mode() & 0o777;
            copy.set_permissions(Permissions::from_mode(mode))
        };
        copy().on("copy the program to", &path)
    }

    /// Makes it this process's root, and only then furnishes it, so that no link can lead out.
    pub fn enter(&self) -> io::Result<()> {
        let userfaultfd = misc_device("userfaultfd").map(|minor| ("/dev/userfaultfd", MISC, minor));
        self.pivot()?;
        let own = |path| chown(path, Some(self.uid), Some(self.gid));
        for path in FOLDERS {
            fs::create_dir_all(path)
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o700)))
                .and_then(|()| own(path))
                .on("create the jail's", path)?;
        }
        for (path, major, minor) in DEVICES.into_iter().chain(userfaultfd) {
            let (kind, mode) = (FileType::CharacterDevice, Mode::RUSR | Mode::WUSR);
            let made = mknodat(CWD, path, kind, mode, makedev(major, minor));
            made.map_err(Into::into).and_then(|()| own(path)).on("create the jail's", path)?;
        }
        Ok(())
    }

    fn pivot(&self) -> io::Result<()> {
        process::unshare_mounts()?;
        // What the caller mounts in the folder later is still seen, and nothing goes the other way.
        let downstream = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
        mount::mount_change("/", downstream).to("part the jail's mounts from the host's")?;
        mount::mount_bind_recursive(&self.path, &self.path)
            .and_then(|()| rustix::process::chdir(&self.path))
            .and_then(|()| rustix::process::pivot_root(".", "."))
            .and_then(|()| mount::unmount(".", UnmountFlags::DETACH))
            .on("pivot into", &self.path)
    }

    /// Writes the pid file, from inside.
    pub fn record(&self, pid: u32) -> io::Result<()> {
        let path = Path::new("/").join(self.pid_file());
        let written = File::create_new(&path).and_then(|mut file| write!(file, "{pid}"));
        written.on("write the jail's", &path)
    }
}

/// The minor number that this boot gave to a device.
fn misc_device(name: &str) -> Option<u32> {
    let devices = fs::read_to_string("/proc/misc").ok()?;
    devices.lines().find_map(|line| line.strip_suffix(name)?.trim().parse().ok())
}
