"""Serves a snapshot's memory by Firecracker's userfaultfd handshake. Usage: SOCKET MEMORY

With a third word it is as casual as some are: it hangs up, and makes its reads blocking.
"""

import ctypes
import fcntl
import json
import mmap
import os
import select
import socket
import struct
import sys

UFFDIO_COPY, UFFDIO_ZEROPAGE = 0xC028AA03, 0xC020AA04
EVENT_PAGEFAULT, EVENT_REMOVE = 0x12, 0x15


def main():
    path, memory_path, *casual = sys.argv[1:]
    with open(memory_path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
    source = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o666)
    listener.listen()
    print("listening", flush=True)
    peer, _ = listener.accept()
    message, [faults], _, _ = socket.recv_fds(peer, 4096, 1)
    if casual:
        os.set_blocking(faults, True)
        peer.close()
    regions = json.loads(message)
    print(json.dumps(regions), flush=True)

    removed, waiting = set(), []

    def serve(address):
        for region in regions:
            size, offset = region["page_size"], address - region["base_host_virt_addr"]
            if 0 <= offset < region["size"]:
                break
        page = address - address % size
        if page in removed:
            fcntl.ioctl(faults, UFFDIO_ZEROPAGE, struct.pack("4Q", page, size, 0, 0))
        else:
            start = source + region["offset"] + offset - offset % size
            fcntl.ioctl(faults, UFFDIO_COPY, struct.pack("5Q", page, start, size, 0, 0))

    while True:
        if select.select([faults], [], [], 0.001 if waiting else None)[0]:
            try:
                events = os.read(faults, 32 * 64)
            except BlockingIOError:
                continue
            for event, first, second in struct.iter_unpack("B7xQQ8x", events):
                if event == EVENT_REMOVE:
                    removed.update(range(first, second, mmap.PAGESIZE))
                elif event == EVENT_PAGEFAULT:
                    waiting.append(second)
        while waiting:
            try:
                serve(waiting[-1])
            except FileExistsError:
                pass
            except BlockingIOError:
                # A removal is on its way, and must be read first.
                break
            waiting.pop()


main()
