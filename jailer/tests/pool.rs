//! Real jails, as seen from inside by `inmate.c` and from outside through `/proc`.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use quickmatch_jailer::{Inmate, Limits, Pool, Program};
use rustix::fs::{MemfdFlags, memfd_create};
use tempfile::TempDir;

const ROOMY: Limits = Limits { memory_bytes: 256 << 20, cpu_percent: 100, threads: 64 };
const NOBODY: u32 = 65_534;

struct Rig {
    pool: Pool,
    folder: TempDir,
}

/// An inmate that has done its task, or has died trying.
struct Visit {
    inmate: Inmate,
    said: String,
    pagemap: io::Result<File>,
    output: BufReader<io::PipeReader>,
    /// Its standard error, in memory.
    _file: File,
}

impl Rig {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("inmate.c"), include_str!("inmate.c")).unwrap();
        // For its owner alone, as a strict umask would leave it.
        let build = "cc -static -o inmate inmate.c && chmod 700 . inmate";
        let built = Command::new("sh").args(["-c", build]).current_dir(&folder).status();
        assert!(built.unwrap().success());
        Self { pool: Pool::open(None, 0).unwrap(), folder }
    }

    fn start(&self, path: &Path, task: &str, limits: Limits) -> io::Result<Visit> {
        let (output, writer) = io::pipe()?;
        let file = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC)?);
        let _inheritable = rustix::io::dup(File::open("/dev/null")?)?;
        let stdio = [file.as_fd(), writer.as_fd(), file.as_fd()];
        let program = Program { path, arguments: &[task], stdio };
        let inmate = self.pool.run(self.pool.take(limits)?, &program)?;
        let pagemap = quickmatch_jailer::pagemap(inmate.pid());
        drop(writer);
        let (mut output, mut said) = (BufReader::new(output), String::new());
        output.read_line(&mut said)?;
        Ok(Visit { inmate, said, pagemap, output, _file: file })
    }

    fn visit(&self, task: &str, limits: Limits) -> Visit {
        self.start(&self.folder.path().join("inmate"), task, limits).unwrap()
    }

    /// Whether the pool has said that this host keeps `what` from it.
    fn lacks(&self, what: &str) -> bool {
        self.pool.gaps().iter().any(|gap| gap.split(':').next().unwrap().contains(what))
    }
}

impl Visit {
    fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.inmate.pid()).into()
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    fn status(&self, field: &str) -> String {
        let status = self.read("status");
        status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().to_owned()
    }

    /// What tells its jail from any other that exists.
    fn jail(&self) -> ([PathBuf; 2], String, String) {
        let namespaces = ["ns/net", "ns/mnt"].map(|it| self.path(it).read_link().unwrap());
        (namespaces, self.read("cgroup"), self.status("Uid:"))
    }
}

#[test]
fn a_repurposed_jail_shows_nothing_of_its_last_user() {
    let rig = Rig::new();
    let mut first = rig.visit("litter", ROOMY);
    let litter = "connection port memory process";
    assert_eq!(first.said, format!("{litter} | descriptor {litter} done\n"));
    let jail = first.jail();
    rig.pool.put_back(first.inmate.end().unwrap());
    // The process that it left behind had this pipe too.
    assert_eq!(first.output.read(&mut [0]).unwrap(), 0);

    let second = rig.visit("look", ROOMY);
    assert_eq!((second.said.as_str(), second.jail()), ("done\n", jail));
}

#[test]
fn an_inmate_has_no_privilege_and_no_namespace_of_ours() {
    let rig = Rig::new();
    let visit = rig.visit("wait", ROOMY);
    for set in ["CapInh:", "CapPrm:", "CapEff:", "CapBnd:", "CapAmb:", "SigBlk:"] {
        assert_eq!(visit.status(set), "0000000000000000", "{set}");
    }
    assert_eq!(visit.status("NoNewPrivs:"), "1");
    for kind in ["mnt", "net", "pid", "ipc", "uts"] {
        let ours = fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
        assert_ne!(visit.path(&format!("ns/{kind}")).read_link().unwrap(), ours);
    }
    let mounts = visit.read("mounts");
    assert!(
        mounts.starts_with("jail / tmpfs ro,nosuid,nodev,noexec") && mounts.lines().count() == 1
    );
}

#[test]
fn an_empty_pool_makes_jails_that_share_nothing() {
    let rigs = [Rig::new(), Rig::new()];
    let visits = thread::scope(|scope| {
        let visit = |number: usize| {
            let rig = &rigs[number % 2];
            scope.spawn(move || rig.visit("litter", ROOMY))
        };
        Vec::from_iter(Vec::from_iter((0..16).map(visit)).into_iter().map(|it| it.join().unwrap()))
    });
    assert!(visits.iter().all(|it| it.said.starts_with("connection port")));
    let uids = HashSet::<String>::from_iter(visits.iter().map(|it| it.status("Uid:")));
    assert_eq!(uids.len(), if rigs[0].lacks("uid") { 1 } else { visits.len() });
}

#[test]
fn each_limit_holds_or_is_said_to_be_missing() {
    let rig = Rig::new();
    let tight = Limits { memory_bytes: 32 << 20, threads: 5, ..ROOMY };
    for (task, limit, held, free) in
        [("multiply", "pids", "5done\n", "20done\n"), ("eat", "memory", "", "full done\n")]
    {
        let first = rig.visit(task, tight);
        assert_eq!(first.said, if rig.lacks(limit) { free } else { held });
        rig.pool.put_back(first.inmate.end().unwrap());
        assert_eq!(rig.visit(task, ROOMY).said, free);
    }
}

#[test]
fn a_jail_that_is_still_charged_for_a_file_is_not_used_again() {
    let rig = Rig::new();
    let first = rig.visit("eat", ROOMY);
    let cgroup = first.read("cgroup");
    rig.pool.put_back(first.inmate.end().unwrap());
    assert_eq!(rig.visit("wait", ROOMY).read("cgroup") == cgroup, rig.lacks("memory"));
}

#[test]
fn a_program_that_cannot_run_is_refused_by_name() {
    let rig = Rig::new();
    let refusal = |path: &str| rig.start(path.as_ref(), "", ROOMY).err().unwrap().to_string();
    assert!(refusal("/bin/true").contains("must be statically linked"));
    assert!(refusal("/absent/vmm").starts_with("cannot run /absent/vmm: No such file"));
    assert_eq!(rig.visit("look", ROOMY).said, "done\n");
}

#[test]
fn a_page_map_is_the_inmates_own_and_shows_no_physical_address() {
    /// Where the linker puts the inmate's code. This program has nothing there.
    const CODE: u64 = 0x40_1000;
    let rig = Rig::new();
    for _ in 0..50 {
        let Visit { pagemap, inmate: _inmate, .. } = rig.visit("wait", ROOMY);
        let mut entry = [0; 8];
        pagemap.unwrap().read_exact_at(&mut entry, CODE / 4096 * 8).unwrap();
        let entry = u64::from_ne_bytes(entry);
        let (present, frame) = (entry >> 63, entry & ((1 << 55) - 1));
        assert_eq!((present, frame), (1, 0));
    }
}

#[test]
fn all_of_that_holds_for_an_ordinary_user() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    // A file that this process had open for writing could be busy in another test's child.
    let (own, copy) = (std::env::current_exe().unwrap(), folder.path().join("tests"));
    assert!(Command::new("install").args([&own, &copy]).status().unwrap().success());
    let mut tests = Command::new(copy);
    tests.args(["--skip", "ordinary_user"]).env_clear().env("PATH", "/usr/bin:/bin");
    if rustix::process::geteuid().is_root() {
        tests.uid(NOBODY).gid(NOBODY);
    }
    let done = tests.current_dir("/").output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stdout));
}
