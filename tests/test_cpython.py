"""A quick part of CPython's own regression tests. cpython/compare.py runs any of the rest."""

import re
import sys

import pytest

from cpython.compare import RUNNER, Run
from harness import PATIENCE, REPOSITORY, run


@pytest.mark.parametrize("module", ["test_select", "test_mmap", "test_tempfile"])
def test_every_case_that_passes_on_the_host_passes_in_the_guest(guest, module):
    script = REPOSITORY / "tests/cpython/compare.py"
    done = run(sys.executable, script, "--data-dir", guest.data_dir, module)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.fullmatch(rf"{module}: (\d+) of \1 pass \(100.0%\)\n", done.stdout)


UNRULY = """
import os, signal, unittest
class A(unittest.TestCase):
    def test_crashes(self): os._exit(1)
    def test_fails(self): self.fail("why")
    def test_hangs(self): signal.pause()
    def test_passes(self): pass
    def test_skips(self): self.skipTest("lacking")
class B(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise OSError("no fixture")
    def test_never_starts(self): pass
class C(unittest.TestCase):
    def test_passes(self): pass
"""


def test_a_hang_or_a_crash_costs_only_its_own_case(tmp_path):
    (tmp_path / "test").mkdir()
    for name, source in {"__init__": "", "support": "", "unruly": UNRULY}.items():
        (tmp_path / f"test/{name}.py").write_text(source)
    expected = {
        "test.unruly.A.test_crashes": "crashed: ",
        "test.unruly.A.test_fails": "AssertionError: why",
        "test.unruly.A.test_hangs": "hung",
        "test.unruly.A.test_passes": None,
        "test.unruly.A.test_skips": "skipped: lacking",
        "test.unruly.B.test_never_starts": "not run: OSError: no fixture",
        "test.unruly.C.test_passes": None,
    }
    limits = {case: 0.1 if problem == "hung" else PATIENCE for case, problem in expected.items()}
    command = ["env", f"PYTHONPATH={tmp_path}", sys.executable, "-c", RUNNER]
    results = Run(command, "unruly", limits).results()
    assert {case: result.problem for case, result in results.items()} == expected
