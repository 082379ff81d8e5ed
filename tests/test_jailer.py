"""quickmatch-jailer: Firecracker's flags and layout."""

import json
import os
import re
import resource
import shutil
import stat
import subprocess
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import PATIENCE, eventually, run
from jails import (
    CGROUPS,
    HAS_V1,
    INMATE,
    JAILER,
    KERNEL,
    VMM,
    WITH_EVERY_PRIVILEGE,
    Process,
    build_inmates,
    remove_cgroup,
)

pytestmark = [
    *WITH_EVERY_PRIVILEGE,
    pytest.mark.no_vm,
    pytest.mark.before_lab.with_args(build_inmates),
]

UID, GID = 123, 100


class Jailer:
    def __init__(self, base, stack):
        self.base, self.stack, self.root = base, stack, base / "inmate/vm-1/root"

    def command(self, *flags, **changed):
        usual = {"id": "vm-1", "exec_file": INMATE, "uid": UID, "gid": GID}
        named = (usual | {"chroot_base_dir": self.base} | changed).items()
        return [JAILER, *(f"--{key.replace('_', '-')}={value}" for key, value in named), *flags]

    def start(self, *flags, **options):
        """Returns the jailer's process, and the program's once it runs."""
        jailer = subprocess.Popen(self.command(*flags), stdout=subprocess.PIPE, **options)
        self.stack.enter_context(jailer)
        if "--daemonize" not in flags:
            assert jailer.stdout.readline() == b"done\n"
        if {"--daemonize", "--new-pid-ns"} & set(flags):
            assert jailer.wait(PATIENCE) == 0
        inmate = Process((self.root / "inmate.pid").read_text())
        self.stack.callback(inmate.kill)
        return jailer, inmate

    def cgroup(self, *hierarchies):
        """A name for a parent cgroup, which is removed afterwards."""
        name = f"test-{uuid.uuid4()}"
        for hierarchy in hierarchies:
            self.stack.callback(remove_cgroup, hierarchy / name)
        return name


@pytest.fixture(scope="module", autouse=True)
def _inmate():
    build_inmates()


@pytest.fixture
def jailer(tmp_path):
    with ExitStack() as stack:
        yield Jailer(tmp_path, stack)


@pytest.mark.core
def test_the_root_is_laid_out_as_firecrackers_and_keeps_the_callers_files(jailer):
    jailer.root.mkdir(parents=True)
    (jailer.root / "kernel").touch()
    _, inmate = jailer.start()

    devices = ["dev/kvm", "dev/net/tun", "dev/urandom"]
    devices += ["dev/userfaultfd"] * ("userfaultfd" in Path("/proc/misc").read_text())
    folders = ["dev", "dev/net", "run"]
    seen = inmate.path / "root"
    names = {str(path.relative_to(seen)) for path in seen.rglob("*")}
    assert names == {*devices, *folders, "inmate", "inmate.pid", "kernel"}
    for name in devices:
        made = (jailer.root / name).stat()
        assert (made.st_mode, made.st_uid, made.st_gid) == (stat.S_IFCHR | 0o600, UID, GID)
        assert made.st_rdev == Path("/", name).stat().st_rdev
    for name in [".", *folders]:
        made = (jailer.root / name).stat()
        assert (made.st_mode, made.st_uid, made.st_gid) == (stat.S_IFDIR | 0o700, UID, GID)
    assert not (jailer.root / "inmate").samefile(INMATE)
    assert len((inmate.path / "mounts").read_text().splitlines()) == 1


def test_it_becomes_the_program_with_nothing_inherited(jailer):
    before = time.monotonic_ns() // 1000
    with open(os.devnull) as leak:
        options = {"pass_fds": [leak.fileno()], "extra_groups": [4]}
        process, inmate = jailer.start("--", "--api-sock", "a b", **options)

    assert inmate.pid == process.pid
    assert (inmate.status("Uid"), inmate.status("Gid")) == ([str(UID)] * 4, [str(GID)] * 4)
    assert (inmate.status("Groups"), int(inmate.status("CapPrm")[0], 16)) == ([], 0)
    assert set(inmate.descriptors()) == {0, 1, 2}
    assert (inmate.path / "environ").read_bytes() == b""
    name, *words = (inmate.path / "cmdline").read_text().split("\0")[:-1]
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert (name, flags.pop("--id"), flags.pop("--api-sock")) == ("/inmate", "vm-1", "a b")
    assert before <= int(flags.pop("--start-time-us")) <= time.monotonic_ns() // 1000
    assert list(flags) == ["--start-time-cpu-us", "--parent-cpu-time-us"]
    assert all(map(str.isdigit, flags.values()))


@pytest.mark.parametrize(
    ("flags", "files", "size"),
    [
        ([], 2048, resource.RLIM_INFINITY),
        (["--resource-limit", "no-file=64", "--resource-limit", "fsize=1000"], 64, 1000),
    ],
)
def test_resources_are_limited(jailer, flags, files, size):
    _, inmate = jailer.start(*flags)
    lines = (inmate.path / "limits").read_text().replace("unlimited", "-1").splitlines()
    limits = {line[:25].strip(): line[25:].split()[:2] for line in lines}
    assert (limits["Max open files"], limits["Max file size"]) == (
        [str(files)] * 2,
        [str(size)] * 2,
    )


@pytest.mark.parametrize("flags", ["--daemonize", "--new-pid-ns", "--daemonize --new-pid-ns"])
def test_it_can_leave_the_program_in_the_background(jailer, flags):
    process, inmate = jailer.start(*flags.split())
    assert inmate.pid != process.pid
    assert inmate.status("Uid") == [str(UID)] * 4
    assert (inmate.status("NSpid")[-1] == "1") == ("--new-pid-ns" in flags)
    detached = os.getsid(inmate.pid) != os.getsid(0)
    silenced = list(inmate.descriptors().values()) == [os.devnull] * 3
    assert detached == silenced == ("--daemonize" in flags)


def test_it_joins_a_network_namespace(jailer):
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        network, ours = Process(holder.pid), Process(os.getpid()).namespace("net")
        eventually(lambda: network.namespace("net") != ours)
        _, inmate = jailer.start("--netns", network.path / "ns/net")
        assert inmate.namespace("net") == network.namespace("net")


def test_cgroups_of_version_1_are_made_set_and_joined(jailer, tmp_path):
    if HAS_V1:
        # A cpuset must also inherit the memory nodes that it is not given.
        cpu = str(min(os.sched_getaffinity(0)))
        settings = {CGROUPS / "pids": ("pids.max", "9"), CGROUPS / "cpuset": ("cpuset.cpus", cpu)}
    else:
        # Version 2 has no use for this controller, so the lab can mount it.
        (mounted := tmp_path / "net_cls").mkdir()
        run("mount", "-t", "cgroup", "-o", "net_cls", "cgroup", mounted, check=True)
        jailer.stack.callback(run, "umount", mounted)
        settings = {mounted: ("net_cls.classid", "9")}
    parent = f"{jailer.cgroup(*settings)}/nested"
    flags = [f"--cgroup={file}={value}" for file, value in settings.values()]
    _, inmate = jailer.start("--parent-cgroup", parent, *flags)
    for hierarchy, (file, value) in settings.items():
        assert (hierarchy / parent / "vm-1" / file).read_text() == f"{value}\n"
        assert (hierarchy / parent / "vm-1/tasks").read_text() == f"{inmate.pid}\n"


@pytest.mark.lab
@pytest.mark.core
def test_a_cgroup_of_version_2_is_made_set_and_joined(jailer):
    parent = f"{jailer.cgroup(CGROUPS)}/nested"
    settings = {"memory.max": "67108864", "cpu.max": "50000 100000"}
    flags = [f"--cgroup={file}={value}" for file, value in settings.items()]
    _, inmate = jailer.start("--cgroup-version=2", "--parent-cgroup", parent, *flags)
    assert inmate.cgroup("memory") == CGROUPS / parent / "vm-1"
    for file, value in settings.items():
        assert (inmate.cgroup("memory") / file).read_text() == f"{value}\n"


@pytest.mark.lab
@pytest.mark.core
@pytest.mark.parametrize("exists", [True, False])
def test_with_no_setting_a_parent_of_version_2_is_joined_if_it_exists(jailer, exists):
    parent = jailer.cgroup(CGROUPS)
    if exists:
        (CGROUPS / parent).mkdir()
    _, inmate = jailer.start("--cgroup-version=2", "--parent-cgroup", parent)
    assert inmate.cgroup("memory") == (CGROUPS / parent if exists else CGROUPS)


@pytest.mark.core
def test_the_vmm_boots_a_guest_in_a_jail_with_no_library(jailer):
    root = jailer.base / "quickmatch-vmm/vm-1/root"
    root.mkdir(parents=True)
    shutil.copy(KERNEL, root / "kernel")
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    vmm = jailer.stack.enter_context(subprocess.Popen(jailer.command(exec_file=VMM), **pipes))
    jailer.stack.callback(vmm.kill)

    def call(path, *flags):
        curl = ["curl", "--silent", "--fail", "--unix-socket", "run/firecracker.socket", *flags]
        return run(*curl, f"http://localhost{path}", cwd=root).stdout

    assert json.loads(eventually(lambda: call("/")))["id"] == "vm-1"
    call("/boot-source", "-XPUT", "--json", json.dumps({"kernel_image_path": "/kernel"}))
    call("/actions", "-XPUT", "--json", json.dumps({"action_type": "InstanceStart"}))
    assert vmm.wait(PATIENCE) == 0
    assert re.search(rb"^K", vmm.stdout.read(), re.MULTILINE)


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        ({"id": "../up"}, "'.' is not a letter, a digit or a hyphen"),
        ({"id": "x" * 65}, "from 1 to 64 characters"),
        ({"id": ""}, "from 1 to 64 characters"),
        ({"uid": "root"}, "--uid"),
        ({"gid": 2**32 - 1}, "--gid"),
        ({"exec_file": "/absent"}, "cannot find /absent"),
        ({"exec_file": "/etc"}, "cannot run /etc: it is not a file"),
        ({"chroot_base_dir": "/absent"}, "cannot make jails in /absent"),
        ({"chroot_base_dir": "/etc/passwd"}, "Not a directory"),
        ({"netns": "/absent"}, "cannot open /absent"),
        ({"netns": "/proc/self/ns/uts"}, "cannot join the network namespace /proc/self/ns/uts"),
        ({"cgroup": "cpu.shares"}, "expected FILE=VALUE"),
        ({"cgroup": "../cpu.shares=1"}, "expected a controller's file"),
        ({"cgroup": "luck.max=1"}, 'no controller "luck" in cgroup version 1'),
        ({"cgroup_version": 3}, "expected 1 or 2"),
        ({"parent_cgroup": "a/../.."}, "expected a relative path"),
        ({"resource_limit": "stack=1"}, "expected fsize=BYTES or no-file=COUNT"),
        ({"resource_limit": "fsize=-1"}, '"-1" is not a whole number'),
        ({"fast": 1}, "--fast"),
    ],
)
def test_bad_flags_are_refused_by_name_before_anything_is_made(jailer, changed, why):
    done = run(*jailer.command(**changed))
    assert (done.returncode, os.listdir(jailer.base)) == (1, [])
    assert why in done.stderr


@pytest.mark.parametrize("flags", [[], ["--daemonize"]])
def test_a_program_that_needs_libraries_is_refused_by_name(jailer, flags):
    done = run(*jailer.command(*flags, exec_file="/bin/true"))
    assert done.returncode == 1
    assert "cannot run /true: it is not statically linked" in done.stderr


def test_an_id_that_is_in_use_is_refused_and_its_jail_is_untouched(jailer):
    _, inmate = jailer.start()
    done = run(*jailer.command())
    assert done.returncode == 1
    assert "it has been used" in done.stderr
    assert (inmate.path / "exe").samefile(jailer.root / "inmate")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_program_is_not_written_through_a_link(jailer, link):
    jailer.root.mkdir(parents=True)
    (other := jailer.base / "other").write_text("kept")
    link(other, jailer.root / "inmate")
    jailer.start()
    assert (other.read_text(), other.stat().st_uid) == ("kept", 0)
