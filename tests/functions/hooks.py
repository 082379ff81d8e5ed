import os
import random

from snapshot_restore_py import register_after_restore, register_before_snapshot

steps = ["init"]
drawn = []


def step(name):
    if os.environ.get("FAIL_AT") == name:
        raise RuntimeError(f"{name} went wrong")
    steps.append(name)


register_before_snapshot(step, "before")
register_after_restore(step, "after")
register_after_restore(lambda: drawn.append(random.random()))


def handler(event, context):
    return {"steps": steps, "drawn": drawn}
