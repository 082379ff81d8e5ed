"""The lab: an emulated machine with nested KVM, in which commands see this machine's files.

docs/testing.md says how to use it.
"""

import os
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
HOME = Path(os.environ.get("CARGO_TARGET_DIR", SOURCES.parents[1] / "target")).resolve() / "lab"

INSIDE = "IN_THE_LAB" in os.environ
HAS_KVM = os.access("/dev/kvm", os.R_OK | os.W_OK)


class LabError(Exception):
    """The lab itself failed, and not the command that it was given."""
