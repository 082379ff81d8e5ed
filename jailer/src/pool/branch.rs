//! The cgroup that a pool makes beneath its process's own, to hold those of its jails.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::sweep::{self, OWNER};
use crate::attempt::AttemptOn;
use crate::hierarchy::{self, Version, write};

#[derive(Debug)]
pub struct Branch {
    pub version: Version,
    pub path: PathBuf,
    pub controllers: Vec<&'static str>,
    own: PathBuf,
    /// Tells other pools that this one lives.
    _lock: File,
}

impl Branch {
    pub fn grow(
        version: Version,
        own: &Path,
        name: &str,
        controllers: &[&'static str],
    ) -> io::Result<Self> {
        let (path, controllers) = (own.join(name), controllers.to_vec());
        let lock = create_locked(&path).on("create a cgroup in", own)?;
        let branch = Self { version, path, controllers, own: own.to_owned(), _lock: lock };
        if version == Version::V2 {
            branch.take_controllers()?;
        }
        Ok(branch)
    }

    /// In version 2, no cgroup but the root may both hold a process and pass controllers down. So
    /// this process steps into a leaf, which helps only if it was alone.
    fn take_controllers(&self) -> io::Result<()> {
        let is_root = !self.own.join("cgroup.type").exists();
        if !is_root {
            if hierarchy::read(&self.own, "cgroup.procs")?.lines().count() > 1 {
                return Err(io::Error::other(format!(
                    "other processes share {}; a systemd unit or scope with Delegate=yes gives \
                     this one a cgroup of its own",
                    self.own.display()
                )));
            }
            let leaf = self.path.join(OWNER);
            fs::create_dir(&leaf).on("create", &leaf)?;
            write(&leaf, "cgroup.procs", 0)?;
        }
        self.pass_down(&self.own, '+').and_then(|()| self.pass_down(&self.path, '+'))
    }

    fn pass_down(&self, cgroup: &Path, sign: char) -> io::Result<()> {
        let changes = String::from_iter(self.controllers.iter().map(|it| format!("{sign}{it} ")));
        write(cgroup, "cgroup.subtree_control", changes)
    }

    /// Leaves this process's cgroup as it was found.
    pub fn prune(&self) {
        if let Ok(processes) = hierarchy::read(&self.path.join(OWNER), "cgroup.procs") {
            _ = self.pass_down(&self.path, '-');
            _ = self.pass_down(&self.own, '-');
            processes.lines().for_each(|pid| _ = write(&self.own, "cgroup.procs", pid));
        }
        sweep::remove(&self.path);
    }
}

impl Drop for Branch {
    fn drop(&mut self) {
        self.prune();
    }
}

/// Until it is locked, a new branch looks like a dead pool's, and another pool may remove it.
fn create_locked(path: &Path) -> io::Result<File> {
    for _ in 0..8 {
        // Other users can pass through it, and cannot open it to hold its lock.
        DirBuilder::new().mode(0o711).create(path)?;
        match File::open(path).and_then(|folder| folder.lock().and(Ok(folder))) {
            Ok(folder) if path.exists() => return Ok(folder),
            Err(error) if path.exists() => return Err(error),
            _ => {}
        }
    }
    Err(ErrorKind::ResourceBusy.into())
}
