"""Runs byway_cases.py in a network namespace of its own, which has no route out."""

import pytest

from harness import run_cut_off
from jails import WITH_EVERY_PRIVILEGE
from wires import build_functions

pytestmark = WITH_EVERY_PRIVILEGE


@pytest.mark.before_lab.with_args(build_functions)
@pytest.mark.parametrize("group", ["TestPath", "TestRights", "TestFaults", "TestFunctions"])
def test_the_packet_path_and_its_byways(server, group, tmp_path):
    build_functions()
    run_cut_off(f"byway_cases.py::{group}", tmp_path, server)
