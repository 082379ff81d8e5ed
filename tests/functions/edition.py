"""Says which code, settings and layers it was given."""

import os
import time
from pathlib import Path

time.sleep(float(os.environ.get("INIT_SECONDS", 0)))


def read(path):
    return Path(path).read_text() if Path(path).exists() else None


def handler(event, context):
    time.sleep(event.get("seconds", 0))
    return {
        "code": read("edition"),
        "layer": read("/opt/edition"),
        "colour": os.environ.get("COLOUR"),
        "version": context.function_version,
    }
