"""Tells one template from another of the same code, and reads memory that no start has."""

import hashlib
import os

BIRTHMARK = os.urandom(8).hex()
BALLAST = os.urandom(4 << 20)
DIGEST = hashlib.sha256(BALLAST).digest()


def handler(event, context):
    if event.get("weigh"):
        assert hashlib.sha256(BALLAST).digest() == DIGEST
    return BIRTHMARK
