"""Runs cluster_cases.py in a network namespace of its own, which has no route out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import CUT_OFF, PATIENCE, PYTHON, QUICKMATCH, run


@pytest.mark.parametrize("group", ["TestCalls", "TestConnections", "TestObjectStore"])
def test_three_nodes_are_one_platform(server, group, tmp_path):
    # Out here, pip can reach its registry.
    run(QUICKMATCH, "runtime", "add", PYTHON, "--data-dir", server.data_dir, check=True)
    cases = f"{Path(__file__).with_name('cluster_cases.py')}::{group}"
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "cases", cases]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("proxy")}
    env["CLUSTER_RUNTIMES"] = str(server.data_dir / "runtimes")
    assert subprocess.run([*CUT_OFF, *command], env=env, timeout=5 * PATIENCE).returncode == 0
