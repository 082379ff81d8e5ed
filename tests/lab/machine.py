"""Runs one command in the lab.

All that passes between the two is files in a shared folder, so nothing is in flight at power-off.
"""

import os
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lab import LabError, parts
from lab.parts import BUILT, PACKAGES

# Where the lab mounts the shared folder.
EXCHANGE = Path("/run/exchange")

POLL_SECONDS = 0.1

NUDGE_SECONDS = 0.5
XON = b"\x11"

KERNEL_FLAGS = [
    "console=ttyS0 quiet panic=-1",
    "mitigations=off cryptomgr.notests init_on_alloc=0",
    # KVM tells the wall-clock time of a snapshot only while the host's own clock is the TSC.
    "tsc=reliable",
    # Debian's default is `always`. Most hosts of VMs choose this.
    "transparent_hugepage=madvise",
]


class Lab:
    """A lab that is running, or that has ended."""

    def __init__(self, qemu: "subprocess.Popen[bytes]", exchange: Path) -> None:
        self._qemu, self.exchange = qemu, exchange
        self._read: dict[str, int] = {}

    def running(self) -> bool:
        """Waits a moment for more to happen, and says whether still more can."""
        time.sleep(POLL_SECONDS)
        return self._qemu.poll() is None

    def news(self, name: str) -> bytes:
        """What has been added since the last call to a shared file, such as stdout or stderr."""
        with (self.exchange / name).open("a+b") as file:
            file.seek(self._read.get(name, 0))
            added = file.read()
            self._read[name] = file.tell()
        return added

    def type(self, line: str) -> None:
        """Types a line on the lab's console."""
        assert self._qemu.stdin
        os.write(self._qemu.stdin.fileno(), f"{line}\n".encode())

    def nudge(self, is_over: threading.Event) -> None:
        """Keeps interrupting it, with a byte that its console swallows.

        QEMU 10 can overlook a pending interrupt until the next one comes. If that was the timer's,
        and a nested guest is spinning, no other would.
        """
        assert self._qemu.stdin
        with suppress(BrokenPipeError):
            while not is_over.wait(NUDGE_SECONDS):
                os.write(self._qemu.stdin.fileno(), XON)

    def status(self) -> int:
        """The command's exit status, once the lab has ended."""
        status = self.exchange / "status"
        if not status.exists():
            console = (self.exchange / "console").read_text(errors="replace")
            raise LabError(f"the lab ended before its command did:\n{console[-8000:]}")
        return int(status.read_text())


@contextmanager
def start(
    command: Sequence[str], *, cpus: int = 1, memory_mib: int = 4096, hardware: Sequence[str] = ()
) -> Iterator[Lab]:
    """Starts `command` as root, in this process's folder and with its environment.

    `hardware` is more flags for QEMU.
    """
    parts.ensure()
    with tempfile.TemporaryDirectory(prefix="lab-") as scratch:
        exchange = Path(scratch)
        environment = os.environ | {"IN_THE_LAB": "1", "TMPDIR": "/scratch"}
        settings = [f"{name}={value}" for name, value in environment.items()]
        script = shlex.join(["exec", "env", "-i", "-C", os.getcwd(), *settings, *command])
        (exchange / "command").write_bytes(os.fsencode(script))
        (exchange / "packages").symlink_to(PACKAGES)
        with (exchange / "console").open("wb") as console:
            qemu = subprocess.Popen(
                # The lab must not outlive this process, however that ends.
                ["setpriv", "--pdeathsig", "KILL", *_qemu(exchange, cpus, memory_mib), *hardware],
                env={"LD_LIBRARY_PATH": parts.libraries(), "PATH": os.defpath},
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
            )
        lab, is_over = Lab(qemu, exchange), threading.Event()
        nudger = threading.Thread(target=lab.nudge, args=[is_over], daemon=True)
        nudger.start()
        try:
            yield lab
        finally:
            is_over.set()
            qemu.kill()
            nudger.join()
            qemu.communicate()


def _qemu(exchange: Path, cpus: int, memory_mib: int) -> list[str]:
    share = "local,security_model=none,multidevs=remap"
    return [
        f"{PACKAGES}/usr/bin/qemu-system-x86_64",
        *("-L", f"{PACKAGES}/usr/share/qemu", "-L", f"{PACKAGES}/usr/share/seabios"),
        *("-accel", "tcg", "-machine", "q35,sata=off,smbus=off"),
        # QEMU's `vinsertf128` reads 32 bytes for 16, so BLAKE3 would fault at a mapping's end.
        # It also runs `rep movsb` a byte at a time, so nothing may say that this is the fast way.
        *("-cpu", "max,avx2=off,erms=off,fsrm=off,fsrs=off,fzrm=off,fsrc=off"),
        *("-smp", str(cpus), "-m", f"{memory_mib}M"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"),
        *("-kernel", f"{BUILT}/lab-kernel", "-initrd", f"{BUILT}/lab-initrd"),
        *("-append", " ".join(KERNEL_FLAGS)),
        *("-virtfs", f"{share},mount_tag=root,path=/,readonly=on"),
        *("-virtfs", f"{share},mount_tag=exchange,path={exchange}"),
    ]
