"""The ivshmem device of a lone VMM, driven from Linux by BusyBox's `devmem`."""

import re
import subprocess

import pytest

from firecracker.guest import Guest
from harness import QUICKMATCH, eventually
from lab import linux

PEER, COMMON, INTERRUPTS, RING, RUNG, PRESENT, REGION = 0x00, 0x08, 0x10, 0x80, 0xC0, 0x100, 1 << 30
DOORBELL, IOAPIC = 0xC0100000, 0xFEC00000


@pytest.fixture
def monitor(tmp_path):
    path = tmp_path / "monitor"
    command = [QUICKMATCH, "ivshmem", path, "--size", "3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"Listening")
        yield path
        process.terminate()
    assert (process.returncode, path.exists()) == (0, False)


class Peer(Guest):
    def __init__(self, vmm):
        super().__init__(vmm)
        words = re.search(r"quickmatch\.ivshmem=(\w+)", self.output("cat /proc/cmdline"))
        self.aperture = int(words[1], 16)

    def read(self, offset):
        return int(self.output(f"devmem {self.aperture + offset} 64"), 16)

    def write(self, offset, value):
        self.output(f"devmem {self.aperture + offset} 64 {value}")

    def watch(self):
        """No driver takes the interrupt, so this has the I/O APIC deliver it as an NMI."""
        self.output(f"devmem {IOAPIC} 32 {0x10 + 2 * 3}; devmem {IOAPIC + 0x10} 32 0x400")

    def was_interrupted(self):
        return self.output("grep NMI: /proc/interrupts").split()[1] != "0"


@pytest.mark.lab
@pytest.mark.core
def test_linux_guests_share_a_region_and_ring_and_a_restored_one_is_a_new_peer(spawn, monitor):
    vmm = spawn()
    source = {"kernel_image_path": linux.PVH, "initrd_path": linux.INITRD}
    vmm.put("/boot-source", **source, boot_args=f"{linux.BOOT_ARGS} iomem=relaxed")
    vmm.put("/machine-config", vcpu_count=1, mem_size_mib=256)
    vmm.put("/vsock", guest_cid=3, uds_path="vsock")
    vmm.put("/ivshmem", uds_path=monitor)
    vmm.act("InstanceStart")
    vmm.expect(linux.READY)
    first = Peer(vmm)
    assert f"{first.aperture:x}-{first.aperture + (4 << 30) - 1:x} : QMSH0001" in first.output(
        "cat /proc/iomem"
    )
    assert [first.read(it) for it in (PEER, COMMON, PRESENT)] == [1, 4 << 20, 0]
    first.watch()
    vmm.pause()
    state, memory = vmm.save("first")
    vmm.resume()

    restored = spawn()
    restored.load(state, memory, resume_vm=True)
    second = Peer(restored)
    first.write(REGION + 8, 0x1234)
    assert [second.read(it) for it in (PEER, REGION + 8, PRESENT)] == [2, 0x1234, 1 << 1]
    # A line rings as it is attached.
    eventually(lambda: second.read(RUNG) == 1 << 1)
    second.write(RUNG, 0)
    second.write(INTERRUPTS, 1)
    assert not second.was_interrupted()
    first.write(RING, 1 << 2)
    first.output(f"devmem {DOORBELL} 32 0")
    eventually(lambda: second.read(RUNG) == 1 << 1)
    eventually(second.was_interrupted)
    assert (first.read(PRESENT), first.was_interrupted()) == (1 << 2, False)
    restored.process.kill()
    eventually(lambda: first.read(PRESENT) == 0)


@pytest.mark.core
def test_a_vm_does_not_start_until_its_monitor_is_there(vmm, spawn, boot, echo, monitor):
    vmm.put("/boot-source", kernel_image_path=echo)
    vmm.put("/ivshmem", uds_path="nobody")
    assert "nobody" in vmm.fault("PUT", "/actions", {"action_type": "InstanceStart"})
    vmm.put("/ivshmem", uds_path=monitor)
    assert boot(vmm).get("/vm/config")["ivshmem"] == {"uds_path": str(monitor)}

    vmm.pause()
    state, memory = vmm.save("joined")
    backend = {"backend_type": "File", "backend_path": memory}
    load = {"snapshot_path": state, "mem_backend": backend}
    other = {"ivshmem_override": {"uds_path": "elsewhere"}}
    assert "elsewhere" in spawn().fault("PUT", "/snapshot/load", load | other)
