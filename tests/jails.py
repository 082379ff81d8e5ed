"""Looking at jailed processes from outside, and starting programs with less privilege."""

import json
import os
import shutil
import signal
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import lab
from harness import QUICKMATCH, REPOSITORY, TARGET, eventually, has_ended, run

CGROUPS = Path("/sys/fs/cgroup")
JAILER = QUICKMATCH.with_name("quickmatch-jailer")
VMM = QUICKMATCH.with_name("quickmatch-vmm")
INMATE = TARGET / "tmp/inmate"
KERNEL = TARGET / "tmp/inmate-kernel"
NOBODY = 65534

# Only root on a host with cgroup v1 can count on every limit. The lab has the same with v2.
HAS_V1 = (CGROUPS / "pids/tasks").exists()
WITH_EVERY_PRIVILEGE = [] if os.geteuid() == 0 and HAS_V1 else [pytest.mark.lab]


# A kernel that says one letter on its serial port, and asks to exit.
KERNEL_SOURCE = """
    .global _start
_start:
    mov $0x3f8, %dx
    mov $'K', %al
    out %al, %dx
1:  mov $0xfe, %al
    out %al, $0x64
    jmp 1b
"""


def build_inmates():
    if not lab.INSIDE:
        INMATE.parent.mkdir(exist_ok=True)
        run("cc", "-static", "-o", INMATE, REPOSITORY / "jailer/tests/inmate.c", check=True)
        flags = ["-nostdlib", "-static", "-Wl,-N,-Ttext=0x100000,--build-id=none", "-xassembler"]
        run("cc", *flags, "-o", KERNEL, "-", input=KERNEL_SOURCE, check=True)


class Process:
    def __init__(self, pid):
        self.pid, self.path = int(pid), Path(f"/proc/{pid}")

    def status(self, field):
        lines = (self.path / "status").read_text().splitlines()
        return dict(line.split(":", 1) for line in lines)[field].split()

    def words(self):
        return (self.path / "cmdline").read_text().split("\0")

    def namespace(self, kind):
        return os.readlink(self.path / "ns" / kind)

    def descriptors(self):
        found = {}
        for each in (self.path / "fd").iterdir():
            # It may be closed at any moment.
            with suppress(FileNotFoundError):
                found[int(each.name)] = os.readlink(each)
        return found

    def children(self):
        pids = []
        for thread in (self.path / "task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                pids += (thread / "children").read_text().split()
        return [Process(pid) for pid in pids]

    def cgroup(self, controller):
        lines = [line.split(":", 2) for line in (self.path / "cgroup").read_text().splitlines()]
        places = {name: path[1:] for _, names, path in lines for name in names.split(",")}
        if controller in places:
            return CGROUPS / controller / places[controller]
        return CGROUPS / places[""]

    def limits(self):
        """Its memory in MiB, its CPUs and its threads."""
        names = (
            ["memory.limit_in_bytes", "cpu.cfs_quota_us"] if HAS_V1 else ["memory.max", "cpu.max"]
        )
        files = [self.cgroup(name.partition(".")[0]) / name for name in [*names, "pids.max"]]
        memory, quota, threads = (int(file.read_text().split()[0]) for file in files)
        return memory >> 20, quota // 100_000, threads

    def branches(self):
        """The cgroups that hold all the jails of its pool."""
        return {self.cgroup(controller).parent for controller in ("memory", "cpu", "pids")}

    def assert_confined(self):
        assert os.listdir(self.path / "root") == []
        assert (self.path / "environ").read_bytes() == b""
        assert int(self.status("CapPrm")[0], 16) == int(self.status("CapBnd")[0], 16) == 0
        assert self.status("NSpid")[-1] == "1"
        for kind in ("mnt", "net", "pid", "ipc", "uts"):
            assert self.namespace(kind) != Process(os.getpid()).namespace(kind)

    def freeze(self):
        """A stopped VMM does not notice that its server is gone."""
        os.kill(self.pid, signal.SIGSTOP)
        eventually(lambda: self.status("State")[0] == "T")

    def kill(self):
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        eventually(lambda: has_ended(self.pid))


def vmm_of(function):
    """Starts the function's only instance."""
    assert function.cold({"a": 1}).value == {"a": 1}
    [pid] = function.pids()
    return Process(pid)


def doctor(*program):
    """What `doctor` says of jails."""
    done = run(*program, "doctor", "--json", "--data-dir", "/tmp/absent")
    [check] = [each for each in json.loads(done.stdout)["checks"] if each["name"] == "jails"]
    return check


def remove_cgroup(top):
    for folder, _, _ in os.walk(top, topdown=False):
        os.rmdir(folder)


@contextmanager
def ordinary_user():
    """Gives a command that is `quickmatch` for a user who may use KVM, and a data folder."""
    # The user is given a device of its own, so that the host's keeps its permissions.
    script = """
        mount -t tmpfs kvm "$0" && cp -a /dev/kvm "$0" && chmod 666 "$0/kvm" &&
        mount --bind "$0/kvm" /dev/kvm && cd / && exec "$@"
    """
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        for program in (QUICKMATCH, VMM):
            shutil.copy(program, home)
        (home / "dev").mkdir()
        run("chown", "-R", f"{NOBODY}:{NOBODY}", home, check=True)
        become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        become += ["env", "-i", "PATH=/usr/bin:/bin", home / "quickmatch"]
        yield ["unshare", "--mount", "sh", "-c", script, home / "dev", *become], home / "data"
