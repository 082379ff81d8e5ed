"""Fetches and builds what the lab and its Linux guests are made of."""

import fcntl
import hashlib
import lzma
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from lab import HOME, SOURCES, LabError, debian

PACKAGES = HOME / "packages"
BUILT = HOME / "built"

WANTED = {
    # On QEMU 7.2, a nested guest loses XSAVE and protection keys.
    "backports": ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"],
    "alone": ["busybox-static", "kmod"],
    "kernels": ["linux-image-6.12-amd64", "linux-image-6.12-cloud-amd64"],
}

LAB_MODULES = ["9pnet_virtio", "9p", "overlay", "kvm-amd", "tun"]
GUEST_MODULES = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "virtio-rng",
    "virtio_pmem",
    "nd_pmem",
    "vmw_vsock_virtio_transport",
]

DISK_MIB = 16
GREETING = "Hello from the disk\n"


def ensure() -> None:
    """Makes whatever is missing or out of date."""
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        recipe = repr(WANTED).encode()
        _refresh(PACKAGES, recipe, _fetch)
        recipe += str(PACKAGES.stat().st_mtime_ns).encode()
        for source in ("parts.py", "agent.c", "lab-init.sh", "guest-init.sh"):
            recipe += (SOURCES / source).read_bytes()
        _refresh(BUILT, recipe, _build)


def libraries() -> str:
    """The search path on which the unpacked programs find their libraries."""
    return os.pathsep.join(f"{PACKAGES}/{lib}/x86_64-linux-gnu" for lib in ("usr/lib", "lib"))


def _refresh(folder: Path, recipe: bytes, make: Callable[[], None]) -> None:
    stamp, digest = folder / "stamp", hashlib.sha256(recipe).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Making {folder}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    make()
    stamp.write_text(digest)


def _fetch() -> None:
    debian.unpack(PACKAGES, **WANTED)
    for modules in (PACKAGES / "lib/modules").iterdir():
        subprocess.run(
            ["depmod", "--basedir", PACKAGES, modules.name],
            executable=PACKAGES / "bin/kmod",
            env={"LD_LIBRARY_PATH": libraries()},
            check=True,
        )


def _build() -> None:
    versions = [modules.name for modules in (PACKAGES / "lib/modules").iterdir()]
    lab, guest = sorted(versions, key=lambda version: "cloud" in version)

    (BUILT / "lab-kernel").write_bytes(_elf((PACKAGES / f"boot/vmlinuz-{lab}").read_bytes()))
    _initrd(BUILT / "lab-initrd", "lab-init.sh", lab, LAB_MODULES, [])

    bzimage = (PACKAGES / f"boot/vmlinuz-{guest}").read_bytes()
    (BUILT / "bzimage").write_bytes(bzimage)
    (BUILT / "pvh").write_bytes(elf := _elf(bzimage))
    (BUILT / "elf").write_bytes(_without_pvh(elf))
    agent = BUILT / "agent"
    flags = ["-static", "-s", "-Os", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, "-o", agent, SOURCES / "agent.c"], check=True)
    _initrd(BUILT / "initrd", "guest-init.sh", guest, GUEST_MODULES, [agent])
    _disk(BUILT / "disk")


def _elf(bzimage: bytes) -> bytes:
    """The kernel inside a bzImage, which an emulated CPU would take seconds to unpack."""
    setup_sectors = bzimage[0x1F1]
    offset, length = struct.unpack_from("<II", bzimage, 0x248)
    start = (setup_sectors + 1) * 512 + offset
    # The last four bytes are the unpacked size.
    payload = bzimage[start : start + length - 4]
    if payload.startswith(b"\xfd7zXZ"):
        return lzma.decompress(payload)
    return subprocess.run(["zstd", "-d"], input=payload, stdout=subprocess.PIPE, check=True).stdout


def _without_pvh(elf: bytes) -> bytes:
    """Gives the note XEN_ELFNOTE_PHYS32_ENTRY a type that means nothing."""
    note = rb"(\x04\0\0\0[\x04\x08]\0\0\0)\x12(\0\0\0Xen\0)"
    plain, found = re.subn(note, b"\\1\x7f\\2", elf)
    if found != 1:
        raise LabError(f"the guest's kernel has {found} PVH notes")
    return plain


def _initrd(out: Path, init: str, version: str, modules: list[str], programs: list[Path]) -> None:
    busybox = PACKAGES / "bin/busybox"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for folder in ("bin", "dev", "etc", "mnt", "modules", "proc", "sys", "tmp"):
            (root / folder).mkdir()
        shutil.copy(SOURCES / init, root / "init")
        for program in (busybox, *programs):
            shutil.copy(program, root / "bin")
        for applet in subprocess.check_output([busybox, "--list"], text=True).split():
            if applet != "busybox":
                (root / "bin" / applet).symlink_to("busybox")
        for place, module in enumerate(_load_order(version, modules)):
            unpacked = lzma.decompress(module.read_bytes())
            (root / f"modules/{place:02}-{module.stem}").write_bytes(unpacked)
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        cpio = [str(busybox), "cpio", "-o", "-H", "newc", "-R", "0:0", "-F", str(out)]
        subprocess.run(cpio, input=names.encode(), cwd=root, capture_output=True, check=True)


def _load_order(version: str, wanted: list[str]) -> list[Path]:
    """The files of the `wanted` modules, each after those that it needs."""
    folder = PACKAGES / "lib/modules" / version
    needs = {}
    for line in (folder / "modules.dep").read_text().splitlines():
        files = line.replace(":", "").split()
        needs[Path(files[0]).name.removesuffix(".ko.xz")] = files[::-1]
    return list(dict.fromkeys(folder / file for name in wanted for file in needs[name]))


def _disk(out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "greeting").write_text(GREETING)
        mkfs = ["/sbin/mkfs.ext4", "-b", "4096", "-d", scratch, str(out), f"{DISK_MIB}M"]
        subprocess.run(mkfs, capture_output=True, check=True)
