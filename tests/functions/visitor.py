"""Calls on host.py. An event names one of the functions below, and gives its arguments."""

import ctypes
import errno
import hashlib
import json
import os
import random
import select
import socket
import threading
import time
import urllib.request

import quickmatch

ECHO, DIGEST, WHO, HTTP, MESSAGES, KEEP, HOARD, LOOPBACK = range(7001, 7009)

# Where the kernel sees the aperture, and where the program sees what it has been lent of that.
KERNELS, LENT, CHUNK = 0x7F0300000000, 0x7F2000000000, 2 << 20

held = []


def handler(event, context):
    try:
        return globals()[event["case"]](*event["arguments"])
    except OSError as error:
        return errno.errorcode.get(error.errno, repr(error))


def plain(name, port):
    return socket.create_connection((f"{name}.quickmatch.internal", port))


def who(name, port=WHO, connect="plain"):
    with (plain if connect == "plain" else quickmatch.connect)(name, port) as connection:
        return json.load(connection.makefile("rb"))


def reach(address, port):
    socket.create_connection((address, port)).close()


def fetch(name):
    with urllib.request.urlopen(f"http://{name}.quickmatch.internal:{HTTP}/a/page") as response:
        return response.read().decode()


def stream(name, size):
    """Writes of every size, through a ring that is nearly always full."""
    draw, total = random.Random(1), hashlib.sha256()
    with plain(name, DIGEST) as connection:
        connection.setblocking(False)
        waits, left = 0, size
        while left:
            data = draw.randbytes(min(left, 1 << draw.randrange(19)))
            try:
                sent = connection.send(data)
            except BlockingIOError:
                waits += bool(select.select([], [connection], [])[1])
                continue
            total.update(data[:sent])
            left -= sent
        connection.shutdown(socket.SHUT_WR)
        connection.setblocking(True)
        return {"intact": connection.recv(99).decode() == total.hexdigest(), "waits": waits}


def many(name, count, turns):
    """Edge-triggered, so a lost wake-up would hang."""
    connections = {it.fileno(): it for it in (plain(name, ECHO) for _ in range(count))}
    with select.epoll() as poll:
        for fd in connections:
            poll.register(fd, select.EPOLLIN | select.EPOLLET)
        for turn in range(turns):
            for fd, connection in connections.items():
                connection.send(f"{fd}:{turn}".encode())
            left = set(connections)
            while left:
                for fd, _ in poll.poll():
                    assert connections[fd].recv(99, socket.MSG_PEEK) == f"{fd}:{turn}".encode()
                    assert connections[fd].recv(99) == f"{fd}:{turn}".encode()
                    left.remove(fd)
    for connection in connections.values():
        connection.close()
    return len(connections)


def crowd(name, count):
    """Begins that many connections, and waits for none."""
    for _ in range(count):
        held.append(socket.socket())
        held[-1].setblocking(False)
        held[-1].connect_ex((f"{name}.quickmatch.internal", ECHO))


def answered():
    for connection in held:
        connection.setblocking(True)
        connection.send(b"x")
    return sum(connection.recv(9) == b"x" for connection in held)


def buffers(name):
    """Many more than a connection has, so each must come home."""
    with quickmatch.connect(name, MESSAGES) as connection:
        for turn, size in enumerate([1, 56, 57, 4096, 4097, 65536] * 20):
            sent, message = random.randbytes(size - 1), connection.buffer(size)
            message.view[:] = bytes([turn]) + sent
            connection.give(message)
            with connection.take() as answer:
                assert answer.view == bytes([turn + 1]) + sent
        return connection.peer


def exhaust(name):
    with quickmatch.connect(name, HOARD) as connection:
        connection.settimeout(0.05)
        for count in range(100):
            try:
                connection.give(connection.buffer(65536))
            except TimeoutError:
                return count
    return None


def regions(name, size):
    with quickmatch.connect(name, MESSAGES) as connection:
        region, sent = quickmatch.Region(size), random.randbytes(size - 1)
        region.view[1:] = sent
        for turn in range(1, 4):
            connection.give(region)
            region = connection.take()
            assert (region.view[0], region.view[1:] == sent) == (turn, True)
        connection.share(region)
        with region, connection.take() as copy:
            return [copy.view.readonly, region.view.readonly, copy.view == region.view]


def recycle(size):
    found = []
    for _ in range(3):
        with quickmatch.Region(size) as region:
            found.append([region._address, region.view == bytes(size)])
            region.view[:] = b"\xff" * size
    return found


def allocate(size):
    held.append(quickmatch.Region(size))


def tamper(name, how, as_kernel):
    """Writes to a region once its receiver has checked it."""
    connection, region = quickmatch.connect(name, KEEP), quickmatch.Region(4 << 20)
    address = region._address + (KERNELS - LENT if as_kernel else 0)
    ctypes.memmove(address, b"honest", 6)
    getattr(connection, how)(region)
    assert connection.recv(6) == b"honest"
    ctypes.memmove(address, b"forged", 6)


def kept(name):
    with plain(name, KEEP) as connection:
        connection.send(b"?")
        return connection.recv(6).decode()


def hold(name, text):
    """Leaves a connection open, and says what comes back on it."""
    held[:] = held or [plain(name, ECHO)]
    held[0].send(text.encode())
    return held[0].recv(99).decode()


def spy(line, text):
    """Searches a line's memory as the kernel would."""
    return text.encode() in ctypes.string_at(KERNELS + (1 + line) * CHUNK, CHUNK)


def scribble(name, seed):
    """Overwrites its cursors, its state and its ring, again and again."""
    draw = random.Random(seed)
    with quickmatch.connect(name, HOARD) as connection:
        connection.give(quickmatch.Region(1))
        connection.recv(1)
        for _ in range(50):
            ctypes.memmove(KERNELS + CHUNK + 4096, draw.randbytes(1 << 17), 1 << 17)
            ctypes.memmove(KERNELS + CHUNK, draw.randbytes(8), 8)
            ctypes.memmove(KERNELS + CHUNK + 128, draw.randbytes(384), 384)
            time.sleep(0.001)
        os._exit(1)


def flood(name):
    """Sends buffers and regions until it is killed."""
    connection = quickmatch.connect(name, HOARD)
    threading.Thread(target=lambda: any(not connection.recv(99) for _ in iter(int, 1))).start()
    while True:
        connection.give(quickmatch.Region(1))
        connection.send(b"x")
        connection.give(connection.buffer(65536))


def call(name, event):
    try:
        return quickmatch.invoke(name, event)
    except quickmatch.FunctionError as failure:
        return failure.error["errorMessage"]
    except RuntimeError as refusal:
        return str(refusal)


def call_large(name, size):
    answer = call(name, {"text": "x" * size})
    return answer if isinstance(answer, str) else len(answer["event"]["text"])


def paced(name, count):
    """How many messages may be sent without waiting, and whether all then get through."""
    with plain(name, ECHO) as connection:
        at_once = 0
        while at_once < count and select.select([], [connection], [], 0)[1]:
            at_once += connection.send(b"x")
        for _ in range(count - at_once):
            connection.send(b"x")
        return [at_once, len(connection.recv(count, socket.MSG_WAITALL))]


if "AT_INIT" in os.environ:
    hold(os.environ["AT_INIT"], "from init")
