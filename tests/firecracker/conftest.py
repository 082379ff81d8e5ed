from contextlib import ExitStack
from itertools import count

import pytest

from firecracker.vmm import HERE, Vmm
from harness import run


@pytest.fixture(scope="session")
def echo(tmp_path_factory):
    """The kernel in echo.s."""
    elf = tmp_path_factory.mktemp("echo") / "echo"
    flags = ["-nostdlib", "-static", "-Wl,-N,-Ttext=0x100000,--build-id=none"]
    done = run("cc", *flags, "-o", elf, HERE / "echo.s")
    assert done.returncode == 0, done.stderr
    return elf


@pytest.fixture
def spawn(tmp_path):
    """Starts a VMM with the given flags."""
    numbers = count()
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(Vmm(tmp_path / f"vmm{next(numbers)}", *flags))


@pytest.fixture
def vmm(spawn):
    """A VMM that has been told nothing."""
    return spawn()


@pytest.fixture
def boot(echo):
    """Has a VMM boot the echo guest."""

    def boot(vmm, **machine):
        vmm.put("/machine-config", **{"vcpu_count": 1, "mem_size_mib": 32} | machine)
        vmm.put("/boot-source", kernel_image_path=echo, boot_args="hello")
        vmm.act("InstanceStart")
        vmm.expect("hello")
        return vmm

    return boot
