"""Runs cluster_cases.py in a network namespace of its own, which has no route out."""

import pytest

from harness import run_cut_off


@pytest.mark.parametrize("group", ["TestCalls", "TestConnections", "TestObjectStore"])
def test_three_nodes_are_one_platform(server, group, tmp_path):
    run_cut_off(f"cluster_cases.py::{group}", tmp_path, server)
