"""Corners of Linux's interface. Each program must print in a guest what it prints on the host."""

import socket
import sys
import textwrap
import threading

import pytest

from harness import make_zip, run

PRELUDE = """
import ctypes, errno, fcntl, os, signal, socket, struct
libc = ctypes.CDLL(None, use_errno=True)
def attempt(action, *arguments):
    try:
        return action(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
"""

PROGRAMS = {
    "inotify": """
        watcher = libc.inotify_init1(os.O_NONBLOCK)
        os.mkdir("watched")
        wanted = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
        watch = libc.inotify_add_watch(watcher, b"watched", wanted)
        with open("watched/a", "w") as file:
            file.write("x")
        os.chmod("watched/a", 0o600)
        os.rename("watched/a", "watched/b")
        os.mkdir("watched/folder")
        os.remove("watched/b")
        libc.inotify_rm_watch(watcher, watch)
        events = os.read(watcher, 4096)
        while events:
            id, mask, cookie, length = struct.unpack_from("iIII", events)
            print(id, hex(mask), cookie != 0, events[16 : 16 + length].rstrip(b"\\0"))
            events = events[16 + length :]
        print(attempt(os.read, watcher, 4096))
    """,
    "signalfd": """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
        only_the_second = struct.pack("Q120x", 1 << signal.SIGUSR2 - 1)
        signals = libc.signalfd(-1, only_the_second, os.O_NONBLOCK)
        os.kill(os.getpid(), signal.SIGUSR1)
        print(attempt(os.read, signals, 128))
        os.kill(os.getpid(), signal.SIGUSR2)
        print(attempt(os.read, signals, 127))
        number, _, code, pid = struct.unpack_from("IiiI", os.read(signals, 128))
        print(number, code, pid == os.getpid(), signal.sigpending())
        print([line for line in open("/proc/self/status") if line.startswith(("ShdPnd", "SigBlk"))])
    """,
    "pipe sizes": """
        reader, writer = os.pipe2(os.O_NONBLOCK)
        for size in (1, 5000, 200_000):
            print(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, size), os.write(writer, bytes(1 << 20)))
            print(fcntl.fcntl(reader, fcntl.F_GETPIPE_SZ), len(os.read(reader, 1 << 20)))
        os.write(writer, bytes(100_000))
        print(attempt(fcntl.fcntl, writer, fcntl.F_SETPIPE_SZ, 4096))
    """,
    "interfaces": """
        print(socket.if_nameindex()[0], socket.if_nametoindex("lo"), socket.if_indextoname(1))
        entry = ctypes.c_void_p()
        print(libc.getifaddrs(ctypes.byref(entry)))
        while entry.value:
            entry.value, name, _, address = struct.unpack("4P", ctypes.string_at(entry, 32))
            if ctypes.string_at(name) == b"lo" and ctypes.string_at(address, 2) == b"\\2\\0":
                print(socket.inet_ntoa(ctypes.string_at(address + 4, 4)))
    """,
    "microseconds of file times": """
        open("file", "w").close()
        print(libc.syscall(235, b"file", struct.pack("4q", 5, 6, 7, 8)))
        print(os.stat("file").st_mtime_ns)
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_guest_does_as_the_host_does(guest, tmp_path, name):
    source = PRELUDE + textwrap.dedent(PROGRAMS[name])
    expected = run(sys.executable, "-c", source, cwd=tmp_path, check=True).stdout
    done = guest.run("python3", "-c", source)
    assert (done.stdout, done.stderr) == (expected, "")


BESIDE_LIBC = """
import ctypes, mmap
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
start = int(next(it for it in open("/proc/self/maps") if "libc.so" in it).partition("-")[0], 16)

def handler(event, context):
    below = ctypes.c_void_p(start - 4096)
    # Only a huge page makes this readable.
    ctypes.string_at(below, 4096)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    assert libc.mmap(below, 4096, 0, flags, -1, 0) == below.value
    assert libc.mprotect(below, 4096, mmap.PROT_READ) == 0
    return ctypes.string_at(below, 4096) == bytes(4096)
"""


def test_a_mapping_in_the_huge_page_of_a_library_shows_its_own_bytes(server):
    function = server.create("app.handler", make_zip({"app.py": BESIDE_LIBC}))
    assert function.invoke().value is True


def test_what_a_program_sent_arrives_although_it_exits_at_once(guest):
    size, received = 3_000_000, []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)

        def read_all():
            with listener.accept()[0] as peer, peer.makefile("rb") as stream:
                received.append(len(stream.read()))

        reader = threading.Thread(target=read_all)
        reader.start()
        # A guest's loopback is its own. The resolver's address is the one way to the host's.
        source = f"""
            import os, socket
            connection = socket.create_connection(("169.254.100.5", 53))
            connection.sendall(bytes({size}))
            os._exit(0)
        """
        guest.python(source, flags=[f"--resolver=127.0.0.1:{listener.getsockname()[1]}"])
        reader.join()
    assert received == [size]
