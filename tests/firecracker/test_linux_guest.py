"""One Linux guest with every device, and two clones of it. Cases leave it fit for any other."""

import hashlib
import os
import random
import select
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from firecracker.guest import MAC, MMDS, Guest, Tap, lend
from firecracker.vmm import JAIL_USER, PageServer, Vmm, overlay
from harness import PATIENCE, eventually, run
from lab import linux

pytestmark = [pytest.mark.lab, pytest.mark.core]

KIB, MIB = 1 << 10, 1 << 20
RAM_MIB = 192

# More than a vsock stream's credit, and than a queue's worth of full Ethernet frames.
NOISE = random.Random(1).randbytes(512 * KIB)
DIGEST = hashlib.md5(NOISE).hexdigest()

# A bucket that will not refill while a test lasts, and one that is no limit.
SCANT = {"size": 4, "refill_time": 3_600_000}
NONE = {"size": 0, "refill_time": 0}


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    with Tap(0) as tap, Vmm(tmp_path_factory.mktemp("linux")) as vmm:
        shutil.copy(linux.DISK, vmm.folder / "disk")
        (vmm.folder / "sealed").write_bytes(NOISE)
        (vmm.folder / "pmem").write_bytes(NOISE * 4)
        (vmm.folder / "metrics").touch()

        vmm.put("/metrics", metrics_path="metrics")
        vmm.put("/machine-config", vcpu_count=2, mem_size_mib=RAM_MIB, track_dirty_pages=True)
        source = {"kernel_image_path": linux.PVH, "initrd_path": linux.INITRD}
        vmm.put("/boot-source", boot_args=linux.BOOT_ARGS, **source)
        root = {"path_on_host": "disk", "is_root_device": True, "cache_type": "Writeback"}
        vmm.put("/drives/disk", drive_id="disk", **root)
        sealed = {"path_on_host": "sealed", "is_root_device": False, "is_read_only": True}
        vmm.put("/drives/sealed", drive_id="sealed", **sealed)
        vmm.put("/pmem/pmem", id="pmem", path_on_host="pmem")
        vmm.put("/network-interfaces/eth", iface_id="eth", host_dev_name=tap.name, guest_mac=MAC)
        vmm.put("/mmds/config", network_interfaces=["eth"], ipv4_address=MMDS)
        vmm.put("/vsock", guest_cid=7, uds_path="vsock")
        vmm.put("/entropy")
        vmm.put("/balloon", amount_mib=0, deflate_on_oom=True, stats_polling_interval_s=1)
        vmm.act("InstanceStart")
        vmm.expect(linux.READY)
        yield Guest(vmm, tap)


def test_it_has_booted_by_pvh_and_found_two_cpus_by_acpi(guest):
    assert guest.output("cat /sys/devices/system/cpu/online") == "0-1"
    assert guest.output("taskset 2 cut -d' ' -f39 /proc/self/stat") == "1"
    assert len(guest.output("ls -d /sys/bus/platform/devices/LNRO0005:*").split()) == 7
    # Only the PVH entry gives this value to the loader's type.
    assert guest.output("cat /proc/sys/kernel/bootloader_type") == str(0xB0)
    log = guest.output("dmesg")
    assert "Using ACPI (MADT) for SMP configuration" in log
    assert "Hypervisor detected: KVM" in log
    assert "Call Trace" not in log


def test_the_console_takes_input(guest):
    guest.vmm.type(f"echo {'x' * 200} | wc -c; echo typed-$((6 * 7))\n")
    guest.vmm.expect("201\ntyped-42\n")


def test_a_disk_is_read_and_written(guest):
    script = f"""mount /dev/vda /mnt; cat /mnt/greeting
        head -c {len(NOISE)} >/mnt/noise; umount /mnt"""
    assert guest.output(script, NOISE) == "Hello from the disk"
    dumped = guest.vmm.folder / "dumped"
    run("/sbin/debugfs", "-R", f"dump noise {dumped}", guest.vmm.folder / "disk", check=True)
    assert dumped.read_bytes() == NOISE
    total = guest.vmm.metrics()
    assert total("block", "write_bytes") >= len(NOISE)
    assert total("block", "flush_count") > 0


def test_a_read_only_disk_is_not_written(guest):
    assert guest.output("md5sum </dev/vdb").split()[0] == DIGEST
    assert guest.output("cat /sys/block/vdb/ro") == "1"
    assert guest.run("echo scribble | dd of=/dev/vdb conv=fsync")[0] != 0
    assert (guest.vmm.folder / "sealed").read_bytes() == NOISE


def test_a_disk_is_swapped_for_a_larger(guest):
    def swap(name):
        guest.vmm.patch("/drives/sealed", drive_id="sealed", path_on_host=name)
        sectors = (guest.vmm.folder / name).stat().st_size // 512
        eventually(lambda: guest.output("cat /sys/block/vdb/size") == str(sectors))

    (guest.vmm.folder / "larger").write_bytes(bytes(MIB) + b"the end".ljust(512))
    swap("larger")
    assert guest.output("dd if=/dev/vdb skip=2048 status=none").strip() == "the end"
    swap("sealed")


def test_pmem_is_the_hosts_file(guest):
    assert guest.output(f"head -c {len(NOISE)} /dev/pmem0 | md5sum").split()[0] == DIGEST
    guest.output("printf stored | dd of=/dev/pmem0 bs=1M seek=1 conv=fsync")
    assert (guest.vmm.folder / "pmem").read_bytes()[MIB : MIB + 7] == b"stored" + NOISE[6:7]


def echo_over_tcp(guest):
    """Has the guest dial the lab, and send back all that it is sent."""
    with socket.create_server((str(guest.tap.host.ip), 0)) as listener:
        listener.settimeout(PATIENCE)
        address, port = listener.getsockname()
        with guest.start(f"nc {address} {port} -e head -c {len(NOISE)}"):
            peer, (caller, _) = listener.accept()
            assert caller == str(guest.tap.guest.ip)
            peer.settimeout(PATIENCE)
            with peer, peer.makefile("rb") as stream, ThreadPoolExecutor(1) as pool:
                pool.submit(peer.sendall, NOISE)
                assert stream.read() == NOISE


def test_the_network_carries_a_stream_both_ways(guest):
    assert guest.output("cat /sys/class/net/eth0/address") == MAC
    echo_over_tcp(guest)
    total = guest.vmm.metrics()
    assert min(total("net", "rx_bytes_count"), total("net", "tx_bytes_count")) > len(NOISE)


def test_metadata_is_served_with_no_token(guest):
    long = "0123456789" * 1000
    guest.vmm.put("/mmds", latest={"name": "lab", "more": {"long": long}})
    assert guest.output(f"wget -qO- http://{MMDS}/latest/name") == "lab"
    assert guest.mmds("GET", "/latest") == (200, "more/\nname")
    assert guest.mmds("GET", "/latest/more/long") == (200, long)
    assert guest.mmds("GET", "/latest/name", Accept="application/json") == (200, '"lab"')
    assert guest.mmds("GET", "/absent")[0] == 404
    guest.vmm.patch("/mmds", latest={"name": "changed"})
    assert guest.mmds("GET", "/latest/name") == (200, "changed")


def test_the_host_dials_the_guest(guest):
    assert guest.run(f"head -c {len(NOISE)} >/tmp/noise; cat /tmp/noise", NOISE) == (0, NOISE)
    with pytest.raises(ConnectionRefusedError):
        guest.agent.dial(53)


def dial_the_host(guest):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{guest.agent.uds_path}_700")
        os.chmod(path, 0o666)
        listener.listen()
        listener.settimeout(PATIENCE)
        with guest.start("agent 700"):
            assert linux.converse(listener.accept()[0], "echo dialled") == (0, b"dialled\n")
        os.unlink(path)


def test_the_guest_dials_the_host(guest):
    dial_the_host(guest)
    assert guest.run("agent 701") == (1, b"agent: dialling: Connection reset by peer\n")


def test_the_entropy_device_gives_noise(guest):
    assert guest.output("cat /sys/class/misc/hw_random/rng_current") == "virtio_rng.0"
    status, noise = guest.run("head -c 8192 /dev/hwrng")
    assert (status, len(noise), len(set(noise))) == (0, 8192, 256)


def test_the_balloon_gives_memory_back_to_the_host(guest):
    def resident_mib():
        pages = Path(f"/proc/{guest.vmm.process.pid}/statm").read_text().split()[1]
        return int(pages) // 256

    def stats():
        return guest.vmm.get("/balloon/statistics")

    def resize(mib):
        guest.vmm.patch("/balloon", amount_mib=mib)
        eventually(lambda: stats()["actual_mib"] == mib)

    guest.output("dd if=/dev/zero of=/tmp/ballast bs=1M count=24; rm /tmp/ballast")
    before = resident_mib()
    resize(32)
    eventually(lambda: resident_mib() < before - 8)
    total_kib = int(guest.output("grep MemTotal /proc/meminfo").split()[1])
    eventually(lambda: "total_memory" in stats())
    statistics = stats()
    assert statistics["total_memory"] == total_kib * KIB
    assert statistics["target_pages"] == 32 * 256
    resize(0)
    eventually(lambda: stats()["minor_faults"] > statistics["minor_faults"])


# Linux forgets what it has read of a disk each time that is closed.
READS = "for n in $(seq 9); do head -c1 /dev/vda; done"
PINGS = "for n in $(seq 9); do ping -c1 -W300 10.9.0.1; done"
DISK = "/drives/disk", {"drive_id": "disk"}
CARD = "/network-interfaces/eth", {"iface_id": "eth"}


@pytest.mark.parametrize(
    ("device", "limiter", "command", "metric"),
    [
        (DISK, "rate_limiter", READS, ("block_disk", "read_count")),
        (CARD, "tx_rate_limiter", PINGS, ("net", "tx_packets_count")),
        (CARD, "rx_rate_limiter", PINGS, ("net", "rx_packets_count")),
    ],
    ids=["block", "send", "receive"],
)
def test_a_limiter_holds_work_until_it_is_lifted(guest, device, limiter, command, metric):
    def limit(bucket):
        route, name = device
        guest.vmm.patch(route, **name, **{limiter: {"ops": bucket}})

    def done():
        return guest.vmm.metrics()(*metric)

    # Paused, so that no work falls between the count and the limit.
    guest.vmm.pause()
    allowed = done() + SCANT["size"]
    limit(SCANT)
    guest.vmm.resume()
    with guest.start(f"exec >/dev/null 2>&1; {command}") as peer:
        try:
            eventually(lambda: done() >= allowed)
            assert not select.select([peer], [], [], 1)[0]
            assert done() == allowed
        finally:
            limit(NONE)
        assert peer.recv(1) == b"\0"


def test_a_limited_disk_goes_on_as_its_bucket_refills(guest):
    slow = {"bandwidth": {"size": 64 * KIB, "refill_time": 200}}
    guest.vmm.patch("/drives/sealed", drive_id="sealed", rate_limiter=slow)
    assert guest.output("md5sum </dev/vdb").split()[0] == DIGEST
    guest.vmm.patch("/drives/sealed", drive_id="sealed", rate_limiter={"bandwidth": NONE})


@dataclass
class Snapshots:
    """A full snapshot with a later diff written over it, and a full one from that later time."""

    state: Path
    merged: Path
    diff_bytes: int
    full: Path
    disks: list[Path]
    taken: float


@pytest.fixture(scope="module")
def snapshots(guest, tmp_path_factory):
    vmm, kept = guest.vmm, tmp_path_factory.mktemp("disks")
    vmm.pause()
    _, base = vmm.save("base")
    vmm.resume()
    guest.output(f"head -c {len(NOISE)} >/tmp/kept", NOISE)
    guest.output("(while sleep 0.5; do echo; done >/tmp/ticks) </dev/null >/dev/null 2>&1 &")
    vmm.pause()
    (state, diff), (_, full) = vmm.save("diff", "Diff"), vmm.save("full")
    disks = [Path(shutil.copy(vmm.folder / name, kept)) for name in ("disk", "sealed", "pmem")]
    taken = time.time()
    vmm.resume()
    return Snapshots(state, base, overlay(base, diff), full, disks, taken)


def test_a_diff_over_its_base_is_a_full_snapshot(snapshots):
    assert len(NOISE) < snapshots.diff_bytes < RAM_MIB * MIB / 4
    assert run("cmp", snapshots.merged, snapshots.full).returncode == 0


def test_the_original_outlives_its_snapshots(guest, snapshots):
    assert guest.output("md5sum /tmp/kept").split()[0] == DIGEST
    echo_over_tcp(guest)


@pytest.fixture(scope="module")
def clones(guest, snapshots, tmp_path_factory):
    """One is loaded from a file, with the time. One is jailed, and has a page server."""

    def load(vmm, tap, memory, kind, **options):
        overrides = {
            "network_overrides": [{"iface_id": "eth", "host_dev_name": tap.name}],
            "vsock_override": {"uds_path": "own"},
        }
        vmm.load(snapshots.state.name, memory, kind, resume_vm=True, **overrides, **options)
        return Guest(vmm, tap, "own")

    # Long enough ago that a clock which stood still can be told from one which did not.
    time.sleep(max(0, snapshots.taken + 4 - time.time()))
    with ExitStack() as stack:
        enter, files = stack.enter_context, [snapshots.state, *snapshots.disks]
        taps = enter(Tap(1)), enter(Tap(2, JAIL_USER))

        plain = enter(Vmm(tmp_path_factory.mktemp("clone")))
        lend(files, plain.folder, 0)
        by_file = load(plain, taps[0], snapshots.merged, "File", clock_realtime=True)

        jailed = enter(Vmm.jailed(tmp_path_factory.mktemp("j"), "clone"))
        lend(files, jailed.folder, JAIL_USER)
        enter(PageServer(jailed.folder / "pages", snapshots.full))
        yield {"file": by_file, "uffd": load(jailed, taps[1], "pages", "Uffd")}


@pytest.fixture(params=["file", "uffd"])
def clone(request, clones):
    return clones[request.param]


def test_a_clone_has_its_memory_and_its_devices(clone):
    assert clone.output("md5sum /tmp/kept /dev/vdb").split()[::2] == [DIGEST] * 2
    assert clone.output("head -c 100 /dev/hwrng | wc -c") == "100"
    echo_over_tcp(clone)
    dial_the_host(clone)
    clone.vmm.put("/mmds", name=clone.tap.name)
    assert clone.mmds("GET", "/name") == (200, clone.tap.name)
    clone.vmm.type("echo typed-$((6 * 9))\n")
    clone.vmm.expect("typed-54\n")


def test_a_clones_timers_fire_on_both_cpus(clone):
    clone.output("taskset 1 sleep 0.1; taskset 2 sleep 0.1")
    ticks = clone.output("wc -l </tmp/ticks")
    eventually(lambda: clone.output("wc -l </tmp/ticks") != ticks)


def test_clones_are_told_of_their_generation_and_draw_different_bytes(guest, clones):
    reseeded = "crng reseeded due to virtual machine fork"
    assert [clone.output("dmesg").count(reseeded) for clone in clones.values()] == [1, 1]
    assert reseeded not in guest.output("dmesg")
    assert len({each.run("head -c 16 /dev/urandom") for each in (guest, *clones.values())}) == 3


def test_a_clones_clock_is_set_forward_only_if_that_is_asked(guest, clones):
    # The original's has never stopped, but lost some ticks if the host was busy as it booted.
    readers = guest, clones["file"], clones["uffd"], guest
    before, asked, not_asked, after = (int(each.output("date +%s")) for each in readers)
    assert after == pytest.approx(time.time(), abs=PATIENCE)
    assert before - 1 <= asked <= after + 1
    assert not_asked < after - 2


def test_a_clone_writes_only_its_own_disk_and_memory(guest, clones, snapshots):
    clones["file"].output("echo mine >/tmp/own; echo mine | dd of=/dev/vda conv=fsync")
    assert (clones["file"].vmm.folder / "disk").read_bytes().startswith(b"mine\n")
    for other in (guest, clones["uffd"]):
        assert other.run("test -e /tmp/own || head -c 4 /dev/vda") == (0, bytes(4))
    assert run("cmp", snapshots.merged, snapshots.full).returncode == 0


def test_the_jailed_clone_has_no_privilege_and_no_way_to_the_labs_files(clones):
    vmm = clones["uffd"].vmm
    process = Path(f"/proc/{vmm.process.pid}")
    assert (process / "root").samefile(vmm.folder)
    assert f"\nUid:\t{JAIL_USER}\t{JAIL_USER}\t" in (process / "status").read_text()
    threads = [(task / "status").read_text() for task in (process / "task").iterdir()]
    # KVM's own helper is listed among them.
    assert all("\nSeccomp:\t2\n" in it for it in threads if not it.startswith("Name:\tkvm-"))
