"""The benchmark of Linux clones, in the lab. Our VMM stands in for Firecracker."""

import json
import os

import pytest

from harness import TARGET, run
from lab import linux

pytestmark = pytest.mark.lab


def test_each_clone_of_each_system_answers(tmp_path):
    command = [TARGET / "release/quickmatch-bench", "clone", "--json", "--rounds=1", "--clones=2"]
    command += ["--kernel", linux.PVH, "--initrd", linux.INITRD, "--cmdline", linux.BOOT_ARGS]
    command += [
        "--firecracker",
        os.environ.get("VMM_UNDER_TEST", TARGET / "release/quickmatch-vmm"),
    ]
    done = run(*command, env={"XDG_CACHE_HOME": str(tmp_path)}, timeout=800)
    assert done.returncode == 0, done.stderr
    rows = [row for row in json.loads(done.stdout) if row["metric"] == "p50_us" and row["value"]]
    assert [(row["workload"], row["system"]) for row in rows] == [
        (count, system) for count in "12" for system in ("quickmatch", "firecracker")
    ]
