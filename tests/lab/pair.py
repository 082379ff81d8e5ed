"""Two labs that share two NVDIMMs and a link, and in which commands run one by one."""

import itertools
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lab import SOURCES, LabError, machine

# The NVDIMMs, as each lab sees them.
PMEM, DAX = "/dev/pmem0", "/dev/dax1.0"
NVDIMM_MIB = 512
MEMORY_MIB = 2048

# Seconds after which a wait counts as a hang.
PATIENCE = 600

Word = str | Path


class Job:
    """A command in a lab."""

    def __init__(self, host: "Host", folder: Path) -> None:
        self._host, self._folder = host, folder

    @property
    def stdout(self) -> str:
        return self._text("stdout")

    @property
    def stderr(self) -> str:
        return self._text("stderr")

    @property
    def returncode(self) -> int | None:
        """Its exit status, once it has ended."""
        return int(status) if (status := self._text("status")) else None

    def wait(self) -> int | None:
        self._host.wait_until(lambda: self.returncode is not None)
        return self.returncode

    def wait_for(self, text: str) -> None:
        """Returns once it has printed `text` on its standard output."""
        self._host.wait_until(lambda: self.returncode is not None or text in self.stdout)
        assert text in self.stdout, f"it ended with status {self.returncode}:\n{self.stderr}"

    def signal(self, name: str) -> None:
        self._host.wait_until(lambda: bool(self._text("pid")))
        if self.returncode is None:
            self._host.run("sh", "-c", f"kill -{name} {int(self._text('pid'))}")

    def stop(self) -> int | None:
        self.signal("TERM")
        return self.wait()

    def _text(self, name: str) -> str:
        file = self._folder / name
        return file.read_text(errors="replace") if file.exists() else ""


class Host:
    """One of the pair. Its commands run as root, with empty input."""

    def __init__(self, lab: machine.Lab, address: str) -> None:
        self._lab, self.address = lab, address
        self._numbers = itertools.count()

    def spawn(self, *command: Word, env: Mapping[str, str] | None = None) -> Job:
        folder = self._lab.exchange / str(next(self._numbers))
        folder.mkdir()
        settings = [f"{name}={value}" for name, value in (env or {}).items()]
        words = shlex.join([*settings, *map(str, command)])
        (folder / "command").write_text(f'echo $$ >"$1/pid"; exec env {words}')
        self._lab.type(folder.name)
        return Job(self, folder)

    def run(self, *command: Word, env: Mapping[str, str] | None = None) -> Job:
        job = self.spawn(*command, env=env)
        job.wait()
        return job

    def output(self, *command: Word, env: Mapping[str, str] | None = None) -> str:
        """What a command that must succeed prints, less its last newline."""
        job = self.run(*command, env=env)
        assert job.returncode == 0, f"{command} gave {job.returncode}:\n{job.stdout}{job.stderr}"
        return job.stdout.removesuffix("\n")

    def sh(self, script: str) -> str:
        return self.output("sh", "-ec", script)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if not self._lab.running():
                errors = self._lab.news("stderr").decode(errors="replace")
                raise LabError(f"the lab ended with status {self._lab.status()}:\n{errors}")
            if time.monotonic() > deadline:
                raise LabError(f"nothing happened in {PATIENCE} seconds")


@contextmanager
def start() -> Iterator[tuple[Host, Host]]:
    """Starts both, with NVDIMMs that hold only zeros."""
    with ExitStack() as stack:
        shared = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pair-")))
        hosts = []
        for own in (0, 1):
            address = f"192.0.2.{own + 1}"
            command = ["sh", str(SOURCES / "pair.sh"), address]
            lab = machine.start(command, memory_mib=MEMORY_MIB, hardware=_hardware(shared, own))
            hosts.append(Host(stack.enter_context(lab), address))
        for host in hosts:
            host.wait_until((host._lab.exchange / "ready").exists)
        # One after the other: the first labels the NVDIMMs, and the second finds the labels.
        for host in hosts:
            host.output("sh", SOURCES / "nvdimms.sh")
        yield hosts[0], hosts[1]


def _hardware(shared: Path, own: int) -> list[str]:
    ends = f"local.type=unix,local.path={shared}/{own}"
    ends += f",remote.type=unix,remote.path={shared}/{1 - own}"
    flags = [
        # With room for only one CPU, QEMU does not make atomic instructions atomic.
        *("-smp", "maxcpus=2", "-machine", "nvdimm=on"),
        *("-m", f"{MEMORY_MIB}M,slots=2,maxmem={MEMORY_MIB + 2 * NVDIMM_MIB}M"),
        *("-netdev", f"dgram,id=link,{ends}"),
        *("-device", f"virtio-net-pci,netdev=link,romfile=,mac=02:00:00:00:00:0{own + 1}"),
    ]
    for name in ("one", "another"):
        backing = f"share=on,mem-path={shared / name},size={NVDIMM_MIB}M"
        flags += ["-object", f"memory-backend-file,id={name},{backing}"]
        flags += ["-device", f"nvdimm,memdev={name}"]
    return flags
