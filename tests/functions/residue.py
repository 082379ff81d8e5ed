"""Handlers that report what earlier requests left, and then leave as much as they can."""

import ctypes
import mmap
import os
from pathlib import Path

PAGE = mmap.PAGESIZE
MAP_FIXED = 0x10
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_filled(byte, size, at=None):
    """Maps new memory and fills it. Returns its address, and the bytes that it first held."""
    address = libc.mmap(at, size, READ_WRITE, ANONYMOUS | (MAP_FIXED if at else 0), -1, 0)
    found = bytes_at(address, size)
    ctypes.memset(address, byte, size)
    return address, found


def bytes_at(address, size):
    return sorted(set(ctypes.string_at(address, size)))


secrets = []
heap = bytearray(16 << 20)
Path("/tmp/kept").write_text("init")
Path("/tmp/doomed").write_text("init")

SIZE = 64 * PAGE
REPLACED, UNMAPPED, LOCKED, READ_ONLY = (map_filled(byte, SIZE)[0] for byte in range(1, 5))
libc.mprotect(READ_ONLY, SIZE, mmap.PROT_READ)


def memory(event, context):
    found = [list(secrets), os.environ.get("SECRET"), len(heap) - heap.count(0)]
    secrets.append(event["secret"])
    os.environ["SECRET"] = event["secret"]
    # Each request has pages of its own, which no working set can have foreseen.
    for page in event["pages"]:
        heap[page * PAGE] = 1
    return found


def files(event, context):
    found = {file.name: file.read_text() for file in Path("/tmp").iterdir()}
    Path("/tmp", event).write_text(event * 10_000)
    Path("/tmp/kept").write_text(event)
    Path("/tmp/doomed").unlink(missing_ok=True)
    return {"files": found, "descriptor": os.open("/tmp/kept", os.O_RDONLY)}


def mappings(event, context):
    """Changes the page tables in every way, and uses each change so that it is cached."""
    found = [bytes_at(address, SIZE) for address in (REPLACED, UNMAPPED, LOCKED, READ_ONLY)]
    ctypes.memset(LOCKED, event, SIZE)
    changes = [
        libc.munmap(UNMAPPED, SIZE),
        libc.mprotect(LOCKED, SIZE, 0),
        libc.mprotect(READ_ONLY, SIZE, READ_WRITE),
    ]
    ctypes.memset(READ_ONLY, event, SIZE)
    # The sizes vary, so that an address gets other frames than it had the time before.
    new = [map_filled(event, (1 + event % 7) * SIZE), map_filled(event, SIZE, at=REPLACED)]
    return {"found": found, "changes": changes, "new": [first for _, first in new]}


def trespass(event, context):
    """Takes rights that the template lacks, or uses them without asking."""
    address = {"read-only": READ_ONLY, "far": 0x2000_0000_0000}[event["place"]]
    if event["ask"] and address == READ_ONLY:
        libc.mprotect(address, SIZE, READ_WRITE)
    elif event["ask"]:
        map_filled(0, SIZE, at=address)
    ctypes.memset(address, 9, SIZE)
    return bytes_at(address, SIZE)
