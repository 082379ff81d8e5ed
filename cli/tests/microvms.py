"""The function that `microvms.rs` runs. Each event names one thing to do."""

import mmap
import os

MIB = 1 << 20

calls = []
cold = bytearray(b"t" * 8 * MIB)


def scribble(event):
    """Writes to memory that no greeting touches, to files, and to pages that come and go."""
    cold[::4096] = b"x" * (len(cold) // 4096)
    with open("/tmp/secret", "w") as file:
        file.write(event["padding"])
    gone = mmap.mmap(-1, 4 * MIB)
    gone.write(b"g" * 4 * MIB)
    gone.close()
    kept = mmap.mmap(-1, 2 * MIB)
    kept.write(b"k" * 2 * MIB)
    calls.append(kept)
    return len(event["padding"])


def inspect(event):
    """Reports all that `scribble` could have left."""
    with mmap.mmap(-1, 4 * MIB) as fresh:
        new_memory = sorted(set(fresh[::512]))
    return {
        "calls": len(calls),
        "cold": sorted(set(cold[::4096])),
        "files": os.listdir("/tmp"),
        "new_memory": new_memory,
    }


def greet(event):
    return f"Hello, {event['name']}!"


def handler(event, context):
    return globals()[event["do"]](event)
