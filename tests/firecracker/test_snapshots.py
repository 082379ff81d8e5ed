"""Snapshots of a tiny guest: their files, both ways to load them, and what is refused."""

import os
import random
import time
from pathlib import Path

import pytest

import lab
from firecracker.vmm import PROGRAM, PageServer, overlay
from harness import run
from snapshots import snapshot

MIB = 1 << 20

pytestmark = pytest.mark.core


@pytest.fixture
def saved(vmm, boot):
    """The files of a guest that has counted to "b"."""
    boot(vmm).type("++")
    vmm.expect("\nb\n")
    vmm.pause()
    return vmm.save("saved")


def counts_on(vmm, letter):
    vmm.type("+")
    vmm.expect(f"{letter}\n")
    assert f"\n{letter}\n" in "\n" + vmm.console()


def refusal(vmm, state, memory):
    return vmm.fault("PUT", "/snapshot/load", {"snapshot_path": state, "mem_file_path": memory})


def test_clones_and_their_original_go_on_alone(vmm, spawn, saved):
    state, memory = saved
    before = memory.read_bytes()
    assert len(before) == 32 * MIB
    first, second = spawn(), spawn()
    first.load(state, memory, resume_vm=True)
    counts_on(first, "c")
    counts_on(first, "d")

    second.put("/snapshot/load", snapshot_path=state, mem_file_path=memory)
    assert second.get("/")["state"] == "Paused"
    assert second.get("/machine-config")["mem_size_mib"] == 32
    for each in (second, vmm):
        each.resume()
        counts_on(each, "c")
    assert memory.read_bytes() == before


def test_only_a_paused_guest_is_saved_and_a_failure_spares_it(vmm, boot):
    files = {"snapshot_path": "state", "mem_file_path": "memory"}
    boot(vmm).fault("PUT", "/snapshot/create", files)
    vmm.pause()
    assert "No such file" in vmm.fault("PUT", "/snapshot/create", files | {"mem_file_path": "a/b"})
    vmm.resume()
    counts_on(vmm, "a")


def test_no_choice_of_files_costs_a_clone_its_memory(spawn, saved):
    state, memory = saved
    os.truncate(memory, 33 * MIB)
    clone, heir = spawn(), spawn()
    clone.load(state, memory)
    for paths, why in [(("a", "./a"), "a file each"), ((memory, "a"), "in use")]:
        files = {"snapshot_path": paths[0], "mem_file_path": paths[1]}
        assert why in clone.fault("PUT", "/snapshot/create", files)
    clone.put("/snapshot/create", snapshot_path=state, mem_file_path=memory)
    heir.load(state, memory)
    for each in (clone, heir):
        each.resume()
        counts_on(each, "c")


def test_a_drive_with_nothing_to_sync_does_not_stop_a_snapshot(vmm, boot):
    for name, path in [("real", "stderr"), ("spare", "/dev/null")]:
        vmm.put(f"/drives/{name}", drive_id=name, path_on_host=path, is_root_device=False)
    boot(vmm).pause()
    assert vmm.save("saved")[1].stat().st_size == 32 * MIB


@pytest.mark.lab
@pytest.mark.parametrize("kind", ["drives", "pmem"])
def test_a_snapshot_syncs_what_its_guest_can_write(vmm, boot, kind):
    (medium := vmm.folder / "medium").write_bytes(bytes(2 * MIB))
    # What is written to a loop device reaches its file only as it is synced.
    run("modprobe", "loop", check=True)
    device = run("losetup", "--find", "--show", medium, check=True).stdout.strip()
    with open(device, "r+b", buffering=0) as cached:
        # It goes when its last user does.
        run("losetup", "--detach", device, check=True)
        fields = {"drive_id": "a", "is_root_device": False} if kind == "drives" else {"id": "a"}
        vmm.put(f"/{kind}/a", path_on_host=device, **fields)
        boot(vmm).pause()
        cached.write(b"kept")
        vmm.save("saved")
        assert medium.read_bytes()[:4] == b"kept"


def test_a_pmem_file_of_another_size_is_refused_by_name(vmm, spawn, boot):
    (file := vmm.folder / "pmem").write_bytes(bytes(4 * MIB))
    vmm.put("/pmem/a", id="a", path_on_host=file)
    boot(vmm).pause()
    saved, clone = vmm.save("saved"), spawn()
    for mib in (2, 6):
        os.truncate(file, mib * MIB)
        assert "another size of pmem file" in refusal(clone, *saved)
    os.truncate(file, 4 * MIB)
    clone.load(*saved, resume_vm=True)
    counts_on(clone, "a")


@pytest.fixture
def free_huge_pages():
    """Reserves 32 in the lab, and gives a function that counts those not in use."""
    reserve = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
    assert lab.INSIDE
    (reserve / "nr_hugepages").write_text("32")
    yield lambda: int((reserve / "free_hugepages").read_text())
    (reserve / "nr_hugepages").write_text("0")


@pytest.mark.lab
def test_ram_on_reserved_huge_pages_is_saved_and_served(
    free_huge_pages, snapshotd, vmm, spawn, boot
):
    counts_on(boot(vmm, huge_pages="2M", track_dirty_pages=True), "a")
    assert free_huge_pages() < 32
    vmm.pause()
    vmm.save("saved")
    vmm.resume()
    counts_on(vmm, "b")
    vmm.pause()
    state, memory = vmm.save("saved", "Diff")

    huge, small = spawn(), spawn()
    assert "needs the Uffd backend" in refusal(huge, state, memory)
    before = free_huge_pages()
    with PageServer(huge.folder / "pages", memory) as server:
        huge.load(state, "pages", "Uffd", resume_vm=True)
        assert [region["page_size"] for region in server.regions()] == [2 * MIB]
        counts_on(huge, "c")
        assert free_huge_pages() < before
    small.load(state, memory, huge_pages="None", resume_vm=True)
    counts_on(small, "c")

    snapshot(store := snapshotd(), "import", "--name", "huge", "--mem", memory, "--state", state)
    (served := spawn()).load(state, snapshot(store, "restore", "huge")["backend_path"], "Uffd")
    served.resume()
    counts_on(served, "c")


def test_a_snapshot_is_not_loaded_over_a_configuration(spawn, saved, echo):
    vmm = spawn()
    vmm.put("/boot-source", kernel_image_path=echo)
    assert "configur" in refusal(vmm, *saved)


def test_a_clones_diff_over_its_base_is_a_full_snapshot(spawn, saved):
    clone = spawn()
    clone.load(*saved, track_dirty_pages=True, resume_vm=True)
    counts_on(clone, "c")
    clone.pause()
    (state, diff), (_, full) = clone.save("diff", "Diff"), clone.save("full")
    (merged := clone.folder / "merged").write_bytes(saved[1].read_bytes())
    assert 0 < overlay(merged, diff) < MIB
    assert merged.read_bytes() == full.read_bytes()

    grandchild = spawn()
    grandchild.load(state, merged, resume_vm=True)
    counts_on(grandchild, "d")


def test_a_diff_can_be_written_straight_onto_its_base(vmm, spawn, boot):
    boot(vmm, track_dirty_pages=True).pause()
    vmm.save("layers")
    vmm.resume()
    counts_on(vmm, "a")
    vmm.pause()
    (clone := spawn()).load(*vmm.save("layers", "Diff"), resume_vm=True)
    counts_on(clone, "b")


def test_a_page_server_gets_firecrackers_handshake(spawn, saved):
    state, memory = saved
    vmm = spawn()
    with PageServer(vmm.folder / "pages", memory) as server:
        vmm.load(state, "pages", "Uffd", resume_vm=True)
        [region] = server.regions()
        assert region.pop("base_host_virt_addr") % 4096 == 0
        assert region == {"size": 32 * MIB, "offset": 0, "page_size": 4096, "page_size_kib": 4096}
        counts_on(vmm, "c")


def test_a_page_server_that_hangs_up_and_blocks_is_not_taken_for_dead(spawn, saved):
    clone = spawn()
    with PageServer(clone.folder / "pages", saved[1], "casual"):
        clone.load(saved[0], "pages", "Uffd", resume_vm=True)
        # Longer than the VMM's patience.
        time.sleep(3)
        counts_on(clone, "c")


def test_a_dead_page_server_ends_the_vm_with_an_error(spawn, saved):
    state, memory = saved
    vmm = spawn()
    with PageServer(vmm.folder / "pages", memory) as server:
        vmm.load(state, "pages", "Uffd")
        server.freeze()
        vmm.resume()
        vmm.type("+")
    assert vmm.status() == 1
    assert "page server" in vmm.said()
    assert "c\n" not in vmm.console().splitlines(keepends=True)


def test_a_snapshots_version_can_be_read(saved):
    described = run(PROGRAM, "--describe-snapshot", saved[0])
    assert described.returncode == 0
    assert described.stdout.split()[0] == run(PROGRAM, "--snapshot-version").stdout.split()[0]
    assert run(PROGRAM, "--describe-snapshot", saved[1]).returncode == 1


def test_a_truncated_snapshot_is_refused_by_name(spawn, saved):
    state, memory = saved
    whole = state.read_bytes()
    for length in (len(whole) - 1, len(whole) // 2, 9):
        state.write_bytes(whole[:length])
        assert "truncated" in refusal(spawn(), state, memory)
    state.write_bytes(whole)
    os.truncate(memory, 31 * MIB)
    assert "memory is truncated" in refusal(spawn(), state, memory)


def test_a_foreign_snapshot_is_refused_by_name(spawn, saved):
    state, memory = saved
    # Firecracker's own begin with this number.
    state.write_bytes(0x0710_1984_8664_0000.to_bytes(8, "little") + bytes(8000))
    assert "is Firecracker's own" in refusal(spawn(), state, memory)
    state.write_bytes(random.Random(3).randbytes(8000))
    assert "not a Quickmatch" in refusal(spawn(), state, memory)


def test_no_damaged_snapshot_is_loaded(spawn, saved):
    state, memory = saved
    whole, chance = state.read_bytes(), random.Random(2)
    for _ in range(20):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        state.write_bytes(damaged)
        refusal(spawn(), state, memory)
