"""A Linux guest for VMs in the lab: its files, and the host's end of its agent."""

import socket
import time
from dataclasses import dataclass
from pathlib import Path

from lab.parts import BUILT

# Debian's cloud kernel, in each form that a VMM can boot.
BZIMAGE, PVH, ELF = BUILT / "bzimage", BUILT / "pvh", BUILT / "elf"
# BusyBox, the virtio drivers, a shell on the console, and the agent.
INITRD = BUILT / "initrd"
# An ext4 file system that holds /greeting. Copy it before a guest writes to it.
DISK = BUILT / "disk"

BOOT_ARGS = " ".join(
    [
        "console=ttyS0 quiet reboot=k panic=-1",
        # Each of these saves emulated time, and none changes what the kernel asks of a VMM.
        "mitigations=off cryptomgr.notests init_on_alloc=0 no_timer_check",
    ]
)

AGENT_PORT = 52
# What the agent prints on the console once it can be reached.
READY = "The agent is listening"

# Seconds after which a wait counts as a hang.
PATIENCE = 180


@dataclass(frozen=True)
class Agent:
    """Runs commands in the guest whose vsock device is at `uds_path`."""

    uds_path: Path | str

    def dial(self, port: int = AGENT_PORT) -> socket.socket:
        """Connects to a port of the guest, by Firecracker's handshake."""
        peer = socket.socket(socket.AF_UNIX)
        try:
            peer.settimeout(PATIENCE)
            peer.connect(str(self.uds_path))
            peer.sendall(b"CONNECT %d\n" % port)
            with peer.makefile("rb", buffering=0) as stream:
                answer = stream.readline()
            if not answer.startswith(b"OK "):
                raise ConnectionRefusedError(f"port {port} answered {answer!r}")
        except OSError:
            peer.close()
            raise
        return peer

    def wait(self) -> "Agent":
        """Returns once the guest has booted."""
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                self.dial().close()
            except (ConnectionError, FileNotFoundError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
            else:
                return self

    def run(self, command: str, stdin: bytes = b"") -> tuple[int, bytes]:
        """The exit status and output of `sh -ec command`."""
        return converse(self.dial(), command, stdin)

    def output(self, command: str, stdin: bytes = b"") -> str:
        """What a command that must succeed prints, less the last newline."""
        status, printed = self.run(command, stdin)
        text = printed.decode(errors="replace")
        assert status == 0, f"`{command}` ended with status {status}:\n{text}"
        return text.removesuffix("\n")


def converse(peer: socket.socket, command: str, stdin: bytes = b"") -> tuple[int, bytes]:
    """Has the agent at `peer` run a command, whose input has no end: read it with `head -c`."""
    with peer, peer.makefile("rb") as stream:
        peer.sendall(command.encode() + b"\0" + stdin)
        reply = stream.read()
    if not reply:
        raise ConnectionResetError(f"the guest hung up on `{command}`")
    return reply[-1], reply[:-1]
