"""Keeps some memory between calls, frees more, and can read a large file of its own."""

import hashlib
import random
from pathlib import Path

kept = []


def handler(event, context):
    if "seed" in event:
        draw = random.Random(event["seed"])
        # Text packs well and noise does not. Far more is dropped than kept.
        kept.extend([f"{event['seed']} ".encode() * 500_000, draw.randbytes(event.get("noise", 0))])
        # Large enough that the C library unmaps it.
        _ = draw.randbytes(1 << 16) * 600
    return hashlib.sha256(b"".join(kept)).hexdigest()


def read(event, context):
    with Path(__file__).with_name("data").open("rb") as file:
        file.seek(event["at"])
        return file.read(8).hex()
