"""Runs byway_cases.py in a network namespace of its own, which has no route out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import CUT_OFF, PATIENCE, PYTHON, QUICKMATCH, run
from jails import WITH_EVERY_PRIVILEGE
from wires import build_functions

pytestmark = WITH_EVERY_PRIVILEGE


@pytest.mark.before_lab.with_args(build_functions)
@pytest.mark.parametrize("group", ["TestPath", "TestRights", "TestFaults", "TestFunctions"])
def test_the_packet_path_and_its_byways(server, group, tmp_path):
    build_functions()
    # Out here, pip can reach its registry.
    run(QUICKMATCH, "runtime", "add", PYTHON, "--data-dir", server.data_dir, check=True)
    cases = f"{Path(__file__).with_name('byway_cases.py')}::{group}"
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "cases", cases]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("proxy")}
    env["BYWAY_RUNTIMES"] = str(server.data_dir / "runtimes")
    assert subprocess.run([*CUT_OFF, *command], env=env, timeout=5 * PATIENCE).returncode == 0
