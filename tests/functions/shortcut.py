"""Watches the C library's `getppid` for the guest's rewriting of it."""

import ctypes
import os

GETPPID = ctypes.cast(ctypes.CDLL(None).getppid, ctypes.c_void_p)
ORIGINAL = ctypes.string_at(GETPPID, 16)


def handler(calls, context):
    assert len({os.getppid() for _ in range(calls)}) == 1
    return sum(a != b for a, b in zip(ctypes.string_at(GETPPID, 16), ORIGINAL, strict=True))
