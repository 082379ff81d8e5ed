"""Each thread is made, through ptrace, to ask for something that is outside its filter."""

import ctypes
import os
from pathlib import Path

import pytest

from firecracker.vmm import PageServer
from harness import eventually, has_ended

ATTACH, DETACH, POKE_USER, TO_SYSTEM_CALL = 16, 17, 6, 24
CALL_NUMBER = 15 * 8
ANY_THREAD = 0x4000_0000
EXECVE, OPENAT, GETUID = 59, 257, 102

LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.ptrace.argtypes = [ctypes.c_long] * 4


def misdirect(thread, call):
    """Turns the next system call of a sleeping `thread` into `call`."""
    for request, address, value in [
        (ATTACH, 0, 0),
        (TO_SYSTEM_CALL, 0, 0),
        (POKE_USER, CALL_NUMBER, call),
        (DETACH, 0, 0),
    ]:
        assert LIBC.ptrace(request, thread, address, value) == 0, os.strerror(ctypes.get_errno())
        if request in (ATTACH, TO_SYSTEM_CALL):
            os.waitpid(thread, ANY_THREAD)


def sleeping_thread(pid, name):
    """A thread sleeps only once it has its filter."""

    def find():
        for task in Path(f"/proc/{pid}/task").iterdir():
            if f"({name}) S " in (task / "stat").read_text():
                return int(task.name)
        return None

    return eventually(find)


@pytest.mark.parametrize(
    ("name", "call"), [("quickmatch-vmm", EXECVE), ("fc_vcpu 0", OPENAT), ("watchdog", OPENAT)]
)
def test_each_kind_of_thread_is_filtered(vmm, spawn, boot, name, call):
    boot(vmm).pause()
    state, memory = vmm.save("saved")
    clone = spawn()
    with PageServer(clone.folder / "pages", memory):
        clone.load(state, "pages", "Uffd")
        misdirect(sleeping_thread(clone.process.pid, name), call)
        assert clone.status() == 148
    assert f"system call {call} is outside the seccomp filter" in clone.said()


def test_a_call_outside_the_list_kills_that_vmm_alone(server):
    culprit, bystander = (server.create("faults.handler") for _ in range(2))
    assert [culprit.invoke().value, bystander.invoke().value] == ["well", "well"]
    [pid] = eventually(lambda: culprit.pids("frozen"))
    misdirect(pid, GETUID)
    eventually(lambda: has_ended(pid))
    assert [bystander.step().start, culprit.step().start] == ["warm", "cold"]
