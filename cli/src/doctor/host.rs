//! What the host offers besides KVM. No check changes anything.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use indicatif::HumanBytes;
use quickmatch_api_server::{Config, Presence};
use quickmatch_image::{Runtime, RuntimeStore};
use quickmatch_mmtemplate::Userfaults;
use rustix::fs::{Access, access, statvfs};
use rustix::process::{Resource, getrlimit};

use super::Finding;

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

/// Linux's default.
const MAPPINGS: u64 = 65_530;

/// An instance's sockets, process handle and jail, and its caller's connection.
const FILES_PER_INSTANCE: u64 = 12;

/// Room for a runtime image and a large function, in bytes.
const DISK: u64 = 1 << 30;

pub fn vmm() -> Finding {
    match crate::host::vmm_path() {
        Ok(path) => Finding::ok(path.to_string_lossy()),
        Err(error) => Finding::fail(error.to_string(), "`cargo install` installs them together."),
    }
}

pub fn userfaultfd() -> Finding {
    match Userfaults::probe() {
        Ok(()) => Finding::ok("present"),
        Err(error) => Finding::warn(
            error.to_string(),
            "Working sets are less exact. It needs Linux 5.19; containers may forbid it.",
        ),
    }
}

pub fn huge_pages() -> Finding {
    judge_huge_pages(&fs::read_to_string(HUGE_PAGES).unwrap_or_default())
}

/// The mode in force is the one in brackets.
fn judge_huge_pages(modes: &str) -> Finding {
    let mode = modes.split(['[', ']']).nth(1).unwrap_or("absent");
    let detail = format!("transparent huge pages: {mode}");
    if matches!(mode, "always" | "madvise") {
        return Finding::ok(detail);
    }
    let advice =
        format!("Under shadow paging cold starts are slower. Write madvise to {HUGE_PAGES}.");
    Finding::warn(detail, advice)
}

pub fn max_map_count() -> Finding {
    let advice =
        format!("Large templates may not map. Run `sudo sysctl vm.max_map_count={MAPPINGS}`.");
    match fs::read_to_string("/proc/sys/vm/max_map_count").map(|it| it.trim().parse::<u64>()) {
        Ok(Ok(count @ MAPPINGS..)) => Finding::ok(count.to_string()),
        Ok(Ok(count)) => Finding::warn(count.to_string(), advice),
        _ => Finding::warn("unreadable", "Mount /proc."),
    }
}

pub fn open_files() -> Finding {
    let wanted = 2 * FILES_PER_INSTANCE * Config::MAX_INSTANCES as u64;
    match getrlimit(Resource::Nofile).maximum {
        None => Finding::ok("unlimited"),
        Some(limit) if limit >= wanted => Finding::ok(format!("up to {limit}")),
        Some(limit) => Finding::warn(
            format!("up to {limit}, or about {} instances", limit / FILES_PER_INSTANCE),
            format!("Raise the hard limit (`ulimit -Hn`) to {wanted}, or lower --max-instances."),
        ),
    }
}

pub fn runtimes(data_dir: &Path) -> Finding {
    let runtimes = RuntimeStore::new(data_dir.join("runtimes")).available();
    let names = runtimes.iter().map(Runtime::to_string).collect::<Vec<_>>().join(", ");
    if runtimes.iter().any(|it| matches!(it, Runtime::Python(_))) {
        return Finding::ok(names);
    }
    Finding::warn(names, "Install python3 to run Python functions.")
}

pub fn pip() -> Finding {
    let version = |python| {
        let mut pip = Command::new(python);
        // `-m` imports from the working directory, which may be anybody's.
        pip.args(["-m", "pip", "--version"]).current_dir("/").stdin(Stdio::null());
        let output = pip.output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).split(" from ").next()?.to_owned())
    };
    match ["python3", "/usr/bin/python3"].into_iter().find_map(version) {
        Some(version) => Finding::ok(version),
        None => Finding::warn("absent", "Install python3-pip: it fetches Python's Lambda client."),
    }
}

pub fn data_dir(path: &Path) -> Finding {
    let advice = "Choose another with --data-dir or QUICKMATCH_DATA_DIR.";
    let inspect = || {
        let path = std::path::absolute(path)?;
        let nearest = path.ancestors().find(|it| it.exists()).unwrap_or(&path);
        // The dot makes it an error for this to be a file.
        access(nearest.join("."), Access::WRITE_OK | Access::EXEC_OK)?;
        let disk = statvfs(nearest)?;
        std::io::Result::Ok((disk.f_bavail.saturating_mul(disk.f_frsize), Presence::of(&path)?))
    };
    let (free, presence) = match inspect() {
        Ok(found) => found,
        Err(error) => return Finding::fail(format!("{}: {error}", path.display()), advice),
    };
    let server = match presence {
        Presence::Running(access) => format!("served at {}", access.endpoint),
        Presence::Stopped(_) | Presence::Never => "no server running".into(),
    };
    let detail = format!("{}: {} free, {server}", path.display(), HumanBytes(free));
    if free < DISK { Finding::warn(detail, advice) } else { Finding::ok(detail) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_without_huge_pages_is_told_how_to_get_them() {
        let is_advised = |modes| judge_huge_pages(modes).advice.is_some();
        assert!(is_advised("always madvise [never]\n") && is_advised(""));
        assert!(!is_advised("always [madvise] never\n") && !is_advised("[always] madvise never\n"));
    }
}
