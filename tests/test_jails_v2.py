"""The server's jails under cgroup v2, where a cgroup with processes passes no controller down."""

import subprocess
import uuid
from contextlib import contextmanager, suppress

import pytest

from harness import QUICKMATCH, Server, eventually, has_ended, run
from jails import CGROUPS, NOBODY, Process, ordinary_user, remove_cgroup

pytestmark = pytest.mark.lab


@pytest.fixture
def unit():
    """An empty cgroup, such as systemd makes for a service."""
    (path := CGROUPS / f"test-{uuid.uuid4()}").mkdir()
    yield path
    remove_cgroup(path)


def inside(cgroup, *program):
    return ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', cgroup, *program]


def subgroups(cgroup):
    return [each for each in cgroup.iterdir() if each.is_dir()]


@contextmanager
def serving(data_dir, program):
    """A server, and one of the VMMs that it keeps ready."""

    def ready():
        for child in Process(server.process.pid).children():
            # Those that make jails, and lead the way into them, come and go.
            with suppress(OSError):
                if "anon_inode:kvm-vm" in child.descriptors().values():
                    return child
        return None

    server = Server(data_dir, program=program)
    try:
        yield server, eventually(ready)
    finally:
        server.stop()


def test_an_ordinary_user_divides_a_delegated_cgroup_and_restores_it(unit):
    run("chown", "-R", str(NOBODY), unit, check=True)
    with ordinary_user() as (program, data), serving(data, inside(unit, *program)) as (_, vmm):
        vmm.assert_confined()
        assert vmm.cgroup("memory").parents[1] == unit
        assert vmm.limits() == (16 + 1 + 96, 2, 17)
    assert (subgroups(unit), (unit / "cgroup.subtree_control").read_text().split()) == ([], [])


def test_a_shared_cgroup_is_left_alone_and_the_lack_is_explained(unit, tmp_path, capfd):
    with subprocess.Popen(inside(unit, "cat"), stdin=subprocess.PIPE):
        eventually((unit / "cgroup.procs").read_text)
        with serving(tmp_path, inside(unit, QUICKMATCH)) as (_, vmm):
            vmm.assert_confined()
            assert (vmm.cgroup("memory"), subgroups(unit)) == (unit, [])
    assert f"limits on memory, cpu, pids: other processes share {unit}" in capfd.readouterr().err


def test_a_killed_server_is_swept_by_a_successor_in_another_cgroup(unit, tmp_path):
    with serving(tmp_path, inside(unit, QUICKMATCH)) as (server, vmm):
        vmm.freeze()
        server.kill()
        server.program = [QUICKMATCH]
        server.start()
        assert has_ended(vmm.pid)
        assert subgroups(unit) == []
