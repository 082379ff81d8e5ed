"""Runs cases in a network namespace of their own, which has no route out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import CUT_OFF, PATIENCE, Server, make_zip, run


def make_certificates(folder):
    new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for rest in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=web.test -keyout web.key -out web.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=DNS:web.test -addext basicConstraints=CA:FALSE",
    ):
        run(*new.split(), *rest.split(), cwd=folder, check=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("network")
    make_certificates(tmp_path)
    # The runtimes' images are built out here, where pip and npm can reach their registries.
    builder = Server(tmp_path / "data", "--ca-certificate", tmp_path / "ca.pem")
    try:
        builder.create("network.handler", FunctionName="first")
        builder.create(
            "none.handler",
            make_zip({"none.js": "exports.handler = () => {}"}),
            Runtime="nodejs20.x",
            FunctionName="second",
        )
    finally:
        builder.stop()
    return tmp_path


@pytest.mark.parametrize("file", ["network_cases.py", "tenant_cases.py"])
def test_functions_reach_what_the_operator_allows(folder, file, tmp_path):
    cases = Path(__file__).with_name(file)
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "cases", cases]
    env = os.environ | {"NETWORK_CASES_FOLDER": str(folder)}
    assert subprocess.run([*CUT_OFF, *command], env=env, timeout=5 * PATIENCE).returncode == 0
