"""Handlers that lean on the kernel through Python's standard library."""

import ctypes
import decimal
import errno
import hashlib
import os
import shutil
import socket
import sqlite3
import ssl
import tempfile
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo


def tls(event, context):
    server_side = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_side.load_cert_chain("cert.pem", "key.pem")
    client_side = ssl.create_default_context(cafile="cert.pem")
    message = os.urandom(event["length"])

    def serve(listener):
        with server_side.wrap_socket(listener.accept()[0], server_side=True) as peer:
            peer.sendall(hashlib.sha256(peer.makefile("rb").read(len(message))).digest())

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        served = pool.submit(serve, listener)
        plain = socket.create_connection(("localhost", listener.getsockname()[1]))
        with client_side.wrap_socket(plain, server_hostname="localhost") as peer:
            version = peer.version()
            peer.sendall(message)
            digest = peer.makefile("rb").read(32)
        served.result()
    return {"version": version, "intact": digest == hashlib.sha256(message).digest()}


def hours(event, context):
    """The hour of the Unix time `event`: locally, in UTC and in Tokyo."""
    zones = [None, ZoneInfo("UTC"), ZoneInfo("Asia/Tokyo")]
    return [datetime.fromtimestamp(event, zone).hour for zone in zones]


def database(event, context):
    with closing(sqlite3.connect("/tmp/numbers.db")) as db, db:
        db.execute("create table if not exists numbers (n integer primary key, padding text)")
        db.executemany("insert into numbers values (?, ?)", ((n, "x" * 200) for n in event))
    with closing(sqlite3.connect("/tmp/numbers.db")) as db:
        [(health,)] = db.execute("pragma integrity_check")
        [(total,)] = db.execute("select sum(n) from numbers")
    return [health, total]


def compute(event, context):
    with decimal.localcontext(decimal.Context(prec=60)):
        root = decimal.Decimal(2).sqrt()
    text = zlib.decompress(bytes.fromhex(event))
    return [str(root), zlib.compress(text.upper()).hex()]


def threads(event, context):
    lock, seen = threading.Lock(), []

    def work(number):
        time.sleep(0.001)
        with lock:
            seen.append(number)
        return number * number

    with ThreadPoolExecutor(8) as pool:
        return [sum(pool.map(work, range(100))), sorted(seen)]


def spin(event, context):
    """The other thread spins in C, with no system call, so only preemption gets this one back."""
    libc, lock = ctypes.CDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    spinner = threading.Thread(target=libc.pthread_spin_lock, args=[ctypes.byref(lock)])
    spinner.start()
    time.sleep(0.1)
    was_spinning = spinner.is_alive()
    libc.pthread_spin_unlock(ctypes.byref(lock))
    spinner.join()
    return was_spinning


def files(event, context):
    folder = Path(tempfile.mkdtemp())
    (folder / "a/b").mkdir(parents=True)
    with open(folder / "a/b/draft", "w+b") as file:
        file.write(b"start")
        file.seek(1 << 20)
        file.write(b"end, and more")
        file.truncate((1 << 20) + 3)
    (folder / "a/b/draft").rename(folder / "é")
    listing, content = sorted(os.listdir(folder)), (folder / "é").read_bytes()
    shutil.rmtree(folder)
    return {
        "parent": str(folder.parent),
        "listing": listing,
        "intact": content == b"start".ljust(1 << 20, b"\0") + b"end",
        "left": os.listdir("/tmp"),
    }


def write(event, context):
    try:
        Path(event).write_text("changed")
    except OSError as error:
        return errno.errorcode[error.errno]
    return "written"


def system_call(event, context):
    libc = ctypes.CDLL(None, use_errno=True)
    results = [libc.syscall(event, 0, 0, 0, 0, 0, 0) for _ in range(3)]
    return [results, errno.errorcode[ctypes.get_errno()]]
