"""The lab itself, and what the suite does on a machine that has no KVM of its own."""

import sys
from pathlib import Path

import pytest

import lab
from harness import REPOSITORY, eventually, run

CASE = "tests/test_run.py::test_input_output_errors_and_status_pass_through"
HIDE_KVM = """
    mount --rbind /dev /mnt && mount -t tmpfs dev /dev
    for name in null zero urandom fd; do ln -s /mnt/$name /dev; done
    ! test -e /dev/kvm && exec "$@"
"""


@pytest.mark.lab
def test_a_lab_that_has_lost_its_timer_would_be_interrupted_from_outside():
    def count():
        lines = Path("/proc/interrupts").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if "ttyS0" in line)

    before = count()
    eventually(lambda: count() >= before + 2)


# Where there is no KVM to hide, every other case shows the same.
if lab.HAS_KVM and not lab.INSIDE:

    def test_with_no_kvm_a_case_that_needs_a_vm_runs_in_the_lab(tmp_path):
        pytest = [sys.executable, "-m", "pytest", f"--basetemp={tmp_path}/cases", CASE]
        command = ["unshare", "--mount", "sh", "-ec", HIDE_KVM, "sh", *pytest]
        done = run(*command, cwd=REPOSITORY, timeout=900)
        assert "1 passed" in done.stdout, done.stdout + done.stderr
