//! Where the host's cgroups are mounted, and their control files.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::attempt::AttemptOn;

/// Version 1 has a hierarchy for each controller or few. Version 2 has one for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

/// A mounted tree of cgroups.
#[derive(Debug, PartialEq, Eq)]
pub struct Hierarchy {
    pub version: Version,
    pub mount_point: PathBuf,
    /// The cgroup that is seen at the mount point. In a container it need not be the root.
    top: PathBuf,
    /// In version 1, these name its controllers.
    options: String,
}

impl Hierarchy {
    pub fn all() -> io::Result<Vec<Self>> {
        let path = "/proc/self/mountinfo";
        let mounts = fs::read(path).on("read", path)?;
        Ok(String::from_utf8_lossy(&mounts).lines().filter_map(Self::parse).collect())
    }

    fn parse(line: &str) -> Option<Self> {
        let (mount, file_system) = line.split_once(" - ")?;
        let (mut mount, mut file_system) = (mount.split(' '), file_system.split(' '));
        let version = match file_system.next()? {
            "cgroup" => Version::V1,
            "cgroup2" => Version::V2,
            _ => return None,
        };
        let (top, mount_point) = (unescape(mount.nth(3)?), unescape(mount.next()?));
        Some(Self { version, mount_point, top, options: file_system.nth(1)?.to_owned() })
    }

    pub fn has(&self, controller: &str) -> bool {
        match self.version {
            Version::V1 => self.options.split(',').any(|it| it == controller),
            Version::V2 => lists(&self.mount_point, "cgroup.controllers", controller),
        }
    }

    /// The folder of the cgroup that `membership`, a process's `/proc/PID/cgroup`, gives for it.
    pub fn place_of(&self, membership: &str) -> Option<PathBuf> {
        membership.lines().find_map(|line| {
            let (controllers, cgroup) = line.split_once(':')?.1.split_once(':')?;
            let ours = match self.version {
                Version::V1 => controllers.split(',').all(|it| self.has(it)),
                Version::V2 => controllers.is_empty(),
            };
            let below = Path::new(cgroup).strip_prefix(&self.top).ok()?;
            // A cgroup outside this process's cgroup namespace is shown as lying above its root.
            (ours && !below.starts_with("..")).then(|| self.mount_point.join(below))
        })
    }
}

/// Undoes the four escapes of `mountinfo`.
fn unescape(field: &str) -> PathBuf {
    let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
    escapes.iter().fold(field.to_owned(), |text, (from, to)| text.replace(from, to)).into()
}

pub fn read(cgroup: &Path, file: &str) -> io::Result<String> {
    let path = cgroup.join(file);
    Ok(fs::read_to_string(&path).on("read", &path)?.trim_end().to_owned())
}

/// Whether `word` is one of those in a control file.
pub fn lists(cgroup: &Path, file: &str, word: &str) -> bool {
    read(cgroup, file).is_ok_and(|words| words.split_whitespace().any(|it| it == word))
}

/// The kernel takes each `write` as a whole value, so there is exactly one.
pub fn write(cgroup: &Path, file: &str, value: impl Display) -> io::Result<()> {
    let (path, value) = (cgroup.join(file), value.to_string());
    let written = File::options().write(true).open(&path);
    let written = written.and_then(|mut file| file.write_all(value.as_bytes()));
    written.on(&format!("write {value:?} to"), &path)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MEMBERSHIP: &str = "3:cpuset:/a\n2:cpu,cpuacct:/docker/b/c:d\n0::/e\n";

    fn place(mount: &str) -> Option<PathBuf> {
        Hierarchy::parse(mount)?.place_of(MEMBERSHIP)
    }

    #[test]
    fn a_process_is_found_in_each_hierarchy() {
        let v1 = "37 36 0:33 /docker/b /cg/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct";
        assert_eq!(place(v1), Some("/cg/cpu/c:d".into()));
        assert_eq!(place("46 36 0:42 / /cg rw - cgroup2 none rw"), Some("/cg/e".into()));
        assert_eq!(place("46 36 0:42 /other /cg rw - cgroup2 none rw"), None);
        assert_eq!(place("36 27 0:32 / /cg rw - tmpfs cgroup rw"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_mount_point_survives_escaping(path in r"/([ \t\n\\a-]|040|134){0,12}") {
            let escape = |c| match c {
                ' ' | '\t' | '\n' | '\\' => format!("\\{:03o}", c as u8),
                _ => c.to_string(),
            };
            let escaped = String::from_iter(path.chars().map(escape));
            let parsed = Hierarchy::parse(&format!("1 2 0:3 / {escaped} rw - cgroup2 none rw"));
            prop_assert_eq!(parsed.map(|it| it.mount_point), Some(path.into()));
        }
    }
}
