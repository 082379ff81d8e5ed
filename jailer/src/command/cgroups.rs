//! The cgroups that the flags ask for.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::options::{Options, Setting};
use crate::attempt::AttemptOn;
use crate::hierarchy::{self, Hierarchy, Version};

/// Cgroups that have yet to be made.
pub struct Plan<'a> {
    version: Version,
    /// From a hierarchy's root to the jail's cgroup.
    path: PathBuf,
    /// Each with the root of its controller's hierarchy.
    settings: Vec<(PathBuf, &'a Setting)>,
    /// A cgroup that the caller has prepared.
    existing: Option<PathBuf>,
}

pub fn plan<'a>(options: &'a Options, program: &OsStr) -> io::Result<Plan<'a>> {
    let version = options.cgroup_version;
    let parent = options.parent_cgroup.as_deref().unwrap_or(program.as_ref());
    let mut hierarchies = Hierarchy::all()?;
    hierarchies.retain(|it| it.version == version);
    let number = if version == Version::V1 { 1 } else { 2 };
    let missing = |what: &str| {
        io::Error::other(format!("this host has no {what} in cgroup version {number}"))
    };

    let locate =
        |setting: &'a Setting| match hierarchies.iter().find(|it| it.has(&setting.controller)) {
            Some(hierarchy) => Ok((hierarchy.mount_point.clone(), setting)),
            None => Err(missing(&format!("controller {:?}", setting.controller))),
        };
    let settings = options.cgroup.iter().map(locate).collect::<Result<Vec<_>, _>>()?;
    let mut existing = None;
    if settings.is_empty() && version == Version::V2 {
        let unified = hierarchies.first().ok_or_else(|| missing("hierarchy"))?;
        existing = Some(unified.mount_point.join(parent)).filter(|it| it.exists());
    }
    Ok(Plan { version, path: parent.join(&options.id), settings, existing })
}

impl Plan<'_> {
    /// Makes them, and moves this process in.
    pub fn join(self) -> io::Result<()> {
        let mut cgroups = Vec::from_iter(self.existing.clone());
        for (root, setting) in &self.settings {
            let cgroup = self.descend(root, &setting.controller)?;
            hierarchy::write(&cgroup, &setting.file, &setting.value)?;
            if !cgroups.contains(&cgroup) {
                cgroups.push(cgroup);
            }
        }
        let members = if self.version == Version::V1 { "tasks" } else { "cgroup.procs" };
        cgroups.iter().try_for_each(|cgroup| hierarchy::write(cgroup, members, 0))
    }

    /// Makes each cgroup on the way down, able to use `controller`. Other jailers may be doing so.
    fn descend(&self, root: &Path, controller: &str) -> io::Result<PathBuf> {
        let mut parent = root.to_owned();
        for name in &self.path {
            let child = parent.join(name);
            fs::create_dir_all(&child).on("create", &child)?;
            match self.version {
                // A new cpuset has no CPU and no memory, and takes no process until it has both.
                Version::V1 => {
                    for file in ["cpuset.cpus", "cpuset.mems"] {
                        if hierarchy::read(&child, file).is_ok_and(|it| it.is_empty()) {
                            hierarchy::write(&child, file, hierarchy::read(&parent, file)?)?;
                        }
                    }
                }
                Version::V2 if hierarchy::lists(&child, "cgroup.controllers", controller) => {}
                Version::V2 => {
                    hierarchy::write(&parent, "cgroup.subtree_control", format!("+{controller}"))?;
                }
            }
            parent = child;
        }
        Ok(parent)
    }
}
