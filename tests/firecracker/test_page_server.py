"""Imported snapshots, whose memory Quickmatch serves to a VMM's userfaultfd."""

import json
import os
import signal
import socket

import pytest

from firecracker.vmm import SOCKET
from harness import eventually
from snapshots import MIB, PAGE, census, error, snapshot
from vms import call

pytestmark = pytest.mark.core


def counts_on(vmm, letter):
    vmm.type("+")
    vmm.expect(f"{letter}\n")


def restore(server, vmm, *, status=0):
    vmm.dial().close()
    folder = os.open(vmm.folder, os.O_PATH)
    try:
        path = f"/proc/{os.getpid()}/fd/{folder}/{SOCKET}"
        return snapshot(server, "restore", "echo", "--api-sock", path, status=status)
    finally:
        os.close(folder)


def save(server, vmm):
    counts_on(vmm, "a")
    vmm.pause()
    state, memory = vmm.save("saved")
    snapshot(server, "import", "--name", "echo", "--mem", memory, "--state", state)


def resident_bytes(vmm):
    """How much of its guest's RAM is mapped."""
    with open(f"/proc/{vmm.process.pid}/smaps") as file:
        rows = [line.split() for line in file if line.startswith(("Rss:", "VmFlags:"))]
    return sum(
        int(rss[1]) << 10 for rss, flags in zip(rows[::2], rows[1::2], strict=True) if "um" in flags
    )


def test_an_import_is_restored_and_its_working_set_is_learnt_and_prefetched(
    snapshotd, vmm, spawn, boot
):
    save(server := snapshotd(), boot(vmm))
    restore(server, first := spawn())
    counts_on(first, "b")
    first.type("q")
    assert first.status() == 0
    assert PAGE < eventually(lambda: census(server, "echo")["total"]["hot_bytes"]) < MIB

    paths, second = snapshot(server, "restore", "echo"), spawn()
    second.load(paths["snapshot_path"], paths["backend_path"], "Uffd")
    # It has not run, so it has touched neither its code nor its count.
    eventually(lambda: resident_bytes(second) >= 2 * PAGE)
    snapshot(server, "rm", "echo")
    assert snapshot(server, "gc")["freed_bytes"] == 0
    second.resume()
    counts_on(second, "b")
    second.pause()
    saved = (vmm.folder / "saved.memory").read_bytes()
    assert second.save("again")[1].read_bytes()[MIB : 8 * MIB] == saved[MIB : 8 * MIB]
    second.close()
    eventually(lambda: not os.path.exists(paths["backend_path"]))
    assert eventually(lambda: snapshot(server, "gc")["kept_bytes"] == 0)


def test_a_vm_whose_pages_cannot_be_had_is_killed_and_never_left_waiting(
    snapshotd, key, vmm, spawn, boot
):
    save(peer := snapshotd("--share", "127.0.0.1:0", "--grant", key), boot(vmm))
    server = snapshotd("--tier", f"peer=tcp://{peer.shared_at}?key={key}")
    snapshot(server, "pull", "echo", "--from", "peer", "--lazy")
    restore(server, clone := spawn())
    clone.type("\n")
    peer.kill()
    clone.type("+")
    assert clone.status() == -signal.SIGKILL


def test_a_refusal_is_passed_on_and_nonsense_on_the_socket_harms_nothing(
    snapshotd, vmm, spawn, boot
):
    save(server := snapshotd(), boot(vmm))
    assert "status 400" in restore(server, vmm, status=1)["error"]
    assert "did not load" in error(server, "restore", "echo", "--api-sock", "absent")
    path = call(server, "POST", "/v1/templates/echo/page-server")["backend_path"]
    area = {"base_host_virt_addr": 0, "size": PAGE, "offset": 0, "page_size": PAGE}
    for greeting, fds in [(b"[{", [0]), (json.dumps([area]).encode(), []), (b"[]", [0])]:
        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.connect(path)
            socket.send_fds(stranger, [greeting], fds)
            assert stranger.recv(1) == b""
    restore(server, clone := spawn())
    counts_on(clone, "b")
