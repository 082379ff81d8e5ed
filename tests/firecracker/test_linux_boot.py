"""The other ways to boot Linux, and the ways in which it ends."""

import json
import subprocess

import pytest

from firecracker.guest import MMDS, Guest, Tap, lend
from firecracker.vmm import HERE, JAILER, PROGRAM, Vmm
from harness import PATIENCE, TARGET, run
from lab import linux

pytestmark = [pytest.mark.lab, pytest.mark.core]

CLIENT = TARGET / "examples/debug/examples/firecracker-client"
GO_CLIENT = TARGET / "examples/firecracker-go-client"


def test_a_plain_elf_boots_from_a_file_and_asks_for_metadata_with_a_token(tmp_path):
    # Enough to reach past the hole below 4 GiB. Little of it is ever touched.
    machine = {"vcpu_count": 1, "mem_size_mib": 3200, "huge_pages": "Transparent"}
    source = {"kernel_image_path": linux.ELF, "initrd_path": linux.INITRD}
    with Tap(3) as tap:
        settings = {
            "machine-config": machine,
            "boot-source": source | {"boot_args": linux.BOOT_ARGS},
            "drives": [],
            "vsock": {"guest_cid": 3, "uds_path": "vsock"},
            "network-interfaces": [{"iface_id": "eth", "host_dev_name": tap.name}],
            "mmds-config": {"network_interfaces": ["eth"], "version": "V2", "ipv4_address": MMDS},
        }
        (tmp_path / "config").write_text(json.dumps(settings, default=str))
        (tmp_path / "metadata").write_text('{"secret": "s3"}')
        with Vmm(tmp_path, "--no-api", "--config-file", "config", "--metadata", "metadata") as vmm:
            vmm.expect(linux.READY)
            guest = Guest(vmm, tap)
            assert guest.output("cat /proc/sys/kernel/bootloader_type") == str(0xFF)
            assert "100000000-107ffffff : System RAM" in guest.output("cat /proc/iomem")

            assert guest.mmds("GET", "/secret")[0] == 401
            assert guest.mmds("GET", "/secret", X_metadata_token="forged")[0] == 401
            assert guest.mmds("PUT", "/latest/api/token")[0] == 400
            status, token = guest.mmds("PUT", "/latest/api/token", X_metadata_token_ttl_seconds=600)
            assert status == 200
            assert guest.mmds("GET", "/secret", X_metadata_token=token) == (200, "s3")

            vmm.type("reboot -f\n")
            assert vmm.status() == 0
            assert "reboot: Restarting system" in vmm.console()


def build_client():
    manifest = ["--manifest-path", HERE / "client/Cargo.toml", "--examples"]
    command = ["cargo", "build", "--locked", *manifest, "--target-dir", CLIENT.parents[2]]
    subprocess.run(command, check=True)


@pytest.mark.before_lab.with_args(build_client)
def test_a_third_partys_client_takes_a_jailed_bzimage_through_its_life(tmp_path_factory):
    guest = [linux.BZIMAGE, linux.INITRD, linux.DISK, linux.BOOT_ARGS]
    done = run(CLIENT, PROGRAM, JAILER, tmp_path_factory.mktemp("j"), *guest)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "booted: Hello from the disk",
        "balloon: 8 MiB",
        "restored: remembered",
        "ended: exit status: 0",
    ]


def build_go_client():
    subprocess.run(["go", "build", "-o", GO_CLIENT], cwd=HERE / "go-client", check=True)


@pytest.mark.before_lab.with_args(build_go_client)
def test_firecrackers_own_go_sdk_drives_both_programs(tmp_path_factory):
    # The SDK links these into the jail, so they must be on its file system.
    folder, files, user = tmp_path_factory.mktemp("g"), [linux.PVH, linux.INITRD, linux.DISK], 4244
    lend(files, folder, user)
    guest = [*(folder / file.name for file in files), linux.BOOT_ARGS]
    # Its defaults of 3 and 0.5 seconds are too few for the lab.
    waits = {
        "FIRECRACKER_GO_SDK_INIT_TIMEOUT_SECONDS": str(PATIENCE),
        "FIRECRACKER_GO_SDK_REQUEST_TIMEOUT_MILLISECONDS": str(PATIENCE * 1000),
    }
    with Tap(4, user) as tap:
        done = run(GO_CLIENT, PROGRAM, JAILER, folder, *guest, tap.name, MMDS, env=waits)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "state: Running",
        "disk: Hello from the disk",
        "metadata: green",
        "balloon: 8 MiB",
        "restored: remembered",
        "network: 1 packets received",
    ]
