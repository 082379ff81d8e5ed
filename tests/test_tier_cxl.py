"""Memory that several hosts map: a folder here, and NVDIMMs between the two labs."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from harness import Function, eventually, has_ended
from lab import pair
from lab_functions import NAME, TEMPLATE, WEIGH, census, deploy, get, invoke, received_bytes
from snapshots import MIB, error, export, pages, snapshot, store

POOL = "/run/pool"


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield Path(path)


def mapped(smaps, folder, access):
    """The sizes in a process's `smaps`, added up over some of its mappings of files in `folder`."""
    total = Counter()
    for mapping in re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", smaps):
        if re.match(rf"\S+ {access} .* {folder}/", mapping):
            total.update({k: int(v) << 10 for k, v in re.findall(r"(\w+): +(\d+) kB", mapping)})
    return total


def assert_runs_in_place(smaps, folder, inspected):
    """The guest's pages are the tier's, but for those that it has written."""
    ram, images = (mapped(smaps, folder, access) for access in ("rw-p", "r--p"))
    data = {name: it["bytes"] - it["zero_bytes"] for name, it in inspected["parts"].items()}
    tiers = {tier["name"]: tier for tier in inspected["tiers"]}
    print(f"{ram['Size']=} {ram['Anonymous']=} {images['Size']=} {data=}")
    assert ram["Size"] >= data["ram"] > 4 * MIB
    assert 0 < ram["Anonymous"] < data["ram"] / 4
    assert images["Size"] >= data["runtime"] + data["code"]
    assert images["Anonymous"] == 0
    assert "quickmatch-segment" not in smaps
    assert tiers["memory"]["bytes"] == 0
    assert tiers["disk"]["bytes"] < MIB


def test_a_function_is_mapped_in_place_until_its_memory_is_collected(own_server, folder):
    writer, reader = (own_server("--tier", f"rack=cxl://{folder}") for _ in range(2))
    function = writer.create("origin.handler")
    name, birthmark = f"function:{function.name}", function.invoke().value
    first = snapshot(writer, "push", name, "--to", "rack")["moved_bytes"]
    other = f"function:{writer.create('basics.echo').name}"
    assert 0 < snapshot(writer, "push", other, "--to", "rack")["moved_bytes"] < first / 2

    snapshot(reader, "pull", name, "--from", "rack", "--lazy")
    copy = Function(reader, function.name)
    assert copy.invoke(WEIGH).value == birthmark
    [pid] = copy.pids()
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    assert_runs_in_place(smaps, folder, snapshot(reader, "inspect", name))

    snapshot(writer, "rm", other, "--tier", "rack")
    assert snapshot(writer, "gc", "--tier", "rack")["freed_bytes"] > 0
    assert copy.step(WEIGH).value == birthmark
    assert copy.pids() == [pid]

    snapshot(writer, "rm", name, "--tier", "rack")
    assert snapshot(writer, "gc", "--tier", "rack")["kept_bytes"] == 0
    assert list(folder.glob("*.pool/*")) == []
    eventually(lambda: has_ended(pid))
    # It has been built again from its code.
    assert copy.invoke(WEIGH).value != birthmark


@pytest.mark.parametrize("is_device", [False, True])
@pytest.mark.no_vm
def test_one_node_writes_until_another_takes_over(snapshotd, folder, is_device):
    path = folder / "device" if is_device else folder
    if is_device:
        path.write_bytes(bytes(16 * MIB))
    flag, memory = f"--tier=rack=cxl://{path}", pages(1, 0, 2, 1)
    first, second = snapshotd(flag), snapshotd(flag)
    store(first, "image", memory)
    snapshot(first, "push", "image", "--to", "rack")
    snapshot(second, "pull", "image", "--from", "rack")
    assert export(second, "image") == (memory, b"state")

    [setting] = re.findall(r"\?take-over=\w+", error(second, "rm", "image", "--tier", "rack"))
    first.stop()
    second.stop()
    second.flags = [flag + setting]
    second.start()
    snapshot(second, "rm", "image", "--tier", "rack")
    first.start()
    assert "only its writer" in error(first, "push", "image", "--to", "rack")


@pytest.mark.no_vm
def test_a_full_device_refuses_a_template_and_keeps_the_rest(snapshotd, folder):
    (folder / "device").write_bytes(bytes(16 * MIB))
    server = snapshotd(f"--tier=rack=cxl://{folder}/device")
    store(server, "small", pages(*range(100)))
    store(server, "large", pages(*range(2500)))
    snapshot(server, "push", "small", "--to", "rack")
    assert "is full" in error(server, "push", "large", "--to", "rack")
    assert [it["name"] for it in snapshot(server, "ls", "--tier", "rack")["templates"]] == ["small"]
    assert snapshot(server, "gc", "--tier", "rack")["freed_bytes"] == 0


@pytest.fixture
def file_system(labs):
    """ext4 on the first NVDIMM, which the first lab has mounted. List it before `lab_server`."""
    labs[1].output("mkdir", POOL)
    labs[0].sh(f"mkfs.ext4 -q -b 4096 -E stride=512 {pair.PMEM}; mkdir {POOL}")
    labs[0].output("mount", "-o", "dax", pair.PMEM, POOL)
    yield
    for host in labs:
        host.sh(f"! mountpoint -q {POOL} || umount {POOL}; rmdir {POOL}")


def test_one_lab_deploys_and_the_other_invokes(labs, file_system, lab_server):
    first, second = labs
    folder, device = f"--tier=folder=cxl://{POOL}", f"--tier=device=cxl://{pair.DAX}"
    # It reads the device from before there is anything on it.
    copier, writer = lab_server(second, device), lab_server(first, folder, device)
    birthmark = deploy(writer)
    for tier in ("folder", "device"):
        writer.json("snapshot", "push", TEMPLATE, "--to", tier)

    def start(reader, tier):
        reader.json("snapshot", "pull", TEMPLATE, "--from", tier, "--lazy")
        assert invoke(reader, WEIGH) == birthmark
        [instance] = get(reader, f"/v1/functions/{NAME}/instances")["instances"]
        return Path(f"/proc/{instance['pid']}")

    # From the device, the server copies the pages that are touched, and the VMM has no way in.
    vmm = start(copier, "device")
    assert pair.DAX not in second.sh(f"cat {vmm}/maps; ls -l {vmm}/fd")
    assert 4 * MIB < received_bytes(copier, "device") < census(copier)["device"]["bytes"] / 2
    assert "only its writer" in copier.quickmatch("snapshot", "gc", "--tier", "device").stderr

    second.output("mount", "-o", "dax,ro,noload", pair.PMEM, POOL)
    mapper = lab_server(second, folder)
    vmm = start(mapper, "folder")
    assert received_bytes(mapper, "folder") < 2 * MIB
    smaps = second.output("cat", vmm / "smaps")
    assert_runs_in_place(smaps, POOL, mapper.json("snapshot", "inspect", TEMPLATE))
    # Nor is there a copy in the page cache.
    assert second.sh(f"grep {POOL} /proc/mounts").count("dax=always") == 1
    largest = first.sh(f"filefrag -v $(ls -S {POOL}/_public.pool/* | head -1)")
    assert int(re.search(r" 0: +0\.\. *\d+: +(\d+)", largest)[1]) % 512 == 0

    # The reader's view of the file system is out of date, and still it hears of a collection.
    writer.json("snapshot", "rm", TEMPLATE, "--tier", "folder")
    assert writer.json("snapshot", "gc", "--tier", "folder")["kept_bytes"] == 0
    eventually(lambda: second.run("grep", "-q", POOL, vmm / "maps").returncode != 0)
