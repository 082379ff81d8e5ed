"""Firecracker's flags, configuration file and exit statuses."""

import json
import os
import re
import signal

import pytest

from firecracker.vmm import PROGRAM, SOCKET, Vmm
from harness import run

BAD_CONFIGURATION, BAD_ARGUMENTS = 152, 153

pytestmark = pytest.mark.core


@pytest.fixture
def configure(tmp_path, echo):
    """Writes a configuration file for the echo guest, and gives the flags that name it."""

    def configure(more=None):
        source = {"kernel_image_path": echo, "boot_args": "from-a-file"}
        path = tmp_path / "config.json"
        settings = {"boot-source": source, "drives": []} | (more or {})
        path.write_text(json.dumps(settings, default=str))
        return "--config-file", path

    return configure


def test_the_version_is_where_clients_look_for_it(vmm):
    version = vmm.get("/version")["firecracker_version"]
    assert re.match(r"\d+\.\d+\.\d+", version)
    done = run(PROGRAM, "--version")
    assert done.returncode == 0
    assert done.stdout.startswith(f"Firecracker v{version}")
    assert re.match(r"v\d+\.\d+\.\d+\n", run(PROGRAM, "--snapshot-version").stdout)


def test_help_names_every_flag():
    flags = """api-sock id config-file no-api metadata no-seccomp seccomp-filter log-path level
        module show-level show-log-origin metrics-path boot-timer http-api-max-payload-size
        mmds-size-limit version snapshot-version describe-snapshot"""
    done = run(PROGRAM, "--help")
    assert done.returncode == 0
    assert set(flags.split()) <= set(re.findall(r"--([a-z-]+)", done.stdout))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--colour"], "colour"),
        (["--id"], "id"),
        (["--level", "Loud"], "Loud"),
        (["--no-api"], "config-file"),
        (["--id", "a", "--id", "b"], "id"),
        (["--no-seccomp", "--seccomp-filter", "x"], "seccomp"),
    ],
)
def test_bad_arguments_are_named(flags, named, tmp_path):
    done = run(PROGRAM, *flags, cwd=tmp_path)
    assert done.returncode == BAD_ARGUMENTS
    assert named in done.stderr


def test_a_launchers_flags_are_accepted(spawn, boot):
    times = ["--start-time-us", "1", "--start-time-cpu-us", "2", "--parent-cpu-time-us", "3"]
    vmm = boot(spawn("--id", "vm-7", "--boot-timer", "--no-seccomp", *times))
    assert vmm.get("/")["id"] == "vm-7"


def test_a_socket_that_is_taken_is_left_alone(vmm):
    vmm.get("/")
    done = run(PROGRAM, "--api-sock", SOCKET, cwd=vmm.folder)
    assert done.returncode == 1
    assert SOCKET in done.stdout + done.stderr
    vmm.get("/")


def test_a_vmm_that_ends_removes_no_socket_but_its_own(vmm, spawn, boot, tmp_path):
    shared, heir = tmp_path / "v", spawn()
    vmm.put("/vsock", guest_cid=3, uds_path="../v")
    boot(vmm)
    shared.unlink()
    heir.put("/vsock", guest_cid=3, uds_path="../v")
    vmm.type("q")
    assert vmm.status() == 0
    assert (shared.exists(), (vmm.folder / SOCKET).exists()) == (True, False)
    shared.unlink()
    heir.put("/vsock", guest_cid=3, uds_path="../v")
    assert shared.is_socket()


def test_standard_output_that_nobody_reads_does_not_stop_the_api(tmp_path):
    os.mkfifo(tmp_path / "unread")
    with Vmm(tmp_path, launcher=["sh", "-c", 'exec "$0" "$@" 1<>unread', PROGRAM]) as vmm:
        for _ in range(100):
            assert "Invalid request" in vmm.fault("GET", "/" + "x" * 7000)


@pytest.mark.parametrize("flag", ["--config-file", "--metadata"])
def test_a_file_without_an_end_is_refused(spawn, flag):
    vmm = spawn(flag, "/dev/zero")
    assert vmm.status() != 0
    assert "it is over" in vmm.said()


def test_a_file_boots_a_guest_with_no_api(spawn, configure):
    vmm = spawn("--no-api", *configure({"a-key-of-the-future": 1}))
    vmm.expect("from-a-file")
    assert not (vmm.folder / SOCKET).exists()
    vmm.type("+q")
    assert vmm.status() == 0
    assert "\na\n" in vmm.console()


def test_the_configuration_that_is_read_back_boots_the_same_vm(spawn, configure, tmp_path):
    (disk := tmp_path / "disk").write_bytes(bytes(1 << 21))
    limiter = {"ops": {"size": 10, "refill_time": 100, "one_time_burst": 5}}
    drive = {"drive_id": "a", "path_on_host": disk, "is_root_device": True}
    settings = {
        "machine-config": {"vcpu_count": 2, "mem_size_mib": 48},
        "drives": [drive | {"rate_limiter": limiter}],
        "pmem": [{"id": "p", "path_on_host": disk, "read_only": True}],
        "vsock": {"guest_cid": 9, "uds_path": "vsock"},
        "balloon": {"amount_mib": 4, "deflate_on_oom": True},
        "entropy": {},
    }
    first = spawn(*configure(settings))
    first.expect("from-a-file")
    assert first.get("/")["state"] == "Running"
    whole = first.get("/vm/config")
    assert whole["machine-config"]["vcpu_count"] == 2
    assert whole["drives"][0]["rate_limiter"]["ops"] == limiter["ops"]
    assert (whole["vsock"]["guest_cid"], whole["balloon"]["amount_mib"]) == (9, 4)
    assert spawn(*configure(whole)).get("/vm/config") == whole


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{", "EOF"),
        ('{"drives": []}', "boot-source"),
        ('{"boot-source": {"kernel_image_path": "absent"}, "drives": []}', "No such file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(spawn, tmp_path, text, named):
    (path := tmp_path / "config.json").write_text(text)
    vmm = spawn("--no-api", "--config-file", path)
    assert vmm.status() == BAD_CONFIGURATION
    assert named in vmm.said()


def test_a_triple_fault_is_an_error(vmm, boot):
    boot(vmm).type("!")
    assert vmm.status() == 1


@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGBUS, 149),
        (signal.SIGSEGV, 150),
        (signal.SIGXFSZ, 151),
        (signal.SIGXCPU, 154),
        (signal.SIGHUP, 156),
        (signal.SIGILL, 157),
    ],
)
def test_a_fatal_signal_has_its_own_status(vmm, boot, number, status):
    boot(vmm).process.send_signal(number)
    assert vmm.status() == status


def test_the_kernel_is_told_of_its_devices_and_its_root(vmm, echo):
    (vmm.folder / "disk").write_bytes(bytes(4096))
    vmm.put("/boot-source", kernel_image_path=echo)
    vmm.put("/drives/data", drive_id="data", path_on_host="disk", is_root_device=False)
    root = {"path_on_host": "disk", "is_root_device": True, "is_read_only": True}
    vmm.put("/drives/root", drive_id="root", **root)
    vmm.act("InstanceStart")
    vmm.type("+")
    vmm.expect("\na\n")
    devices = {f"virtio_mmio.device=4K@{place}" for place in ("0xc0001000:5", "0xc0002000:6")}
    assert {"reboot=k", "panic=1", "pci=off", "root=/dev/vda", "ro", *devices} <= set(
        vmm.console().split()
    )
