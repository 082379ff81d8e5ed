"""Passes buffers and regions between Quickmatch functions, with no copy.

Every Python runtime has this module. See docs/shared-memory.md.
"""

import contextlib
import ctypes
import errno
import json
import os
import select
import socket
from ipaddress import IPv4Address
from typing import Any, TypeVar

__all__ = [
    "Buffer",
    "Connection",
    "FunctionError",
    "Listener",
    "Region",
    "connect",
    "invoke",
    "listen",
]

_ADDRESS, _PEER, _GET, _PUT, _SEND, _RECEIVE, _ALLOCATE, _SEND_REGION, _DESTROY = range(
    0x514D01, 0x514D0A
)
_INVOKER_PORT = 9001

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.argtypes, _syscall.restype = [ctypes.c_long] * 5, ctypes.c_long
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ, _WRITE = 0x100, 0x200

_Kind = TypeVar("_Kind", bound="_Memory")


def _call(number: int, a: int, b: int = 0, c: int = 0, d: int = 0) -> int:
    while (result := _syscall(number, a, b, c, d)) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(result)


class _Memory:
    """`view` is good until this is sent or closed. An array that was made of it must not be used
    after that. It is never closed unasked, since such an array may outlive it."""

    def __init__(self, address: int, size: int, readonly: bool) -> None:
        self._address = address
        self.view: memoryview = _view(address, size, _READ if readonly else _WRITE)

    def __len__(self) -> int:
        return len(self.view)

    def __enter__(self: _Kind) -> _Kind:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives it back, unless it has been sent."""
        if self._address:
            self._give_back(self._lose())

    def _give_back(self, address: int) -> None:
        raise NotImplementedError

    def _lose(self) -> int:
        with contextlib.suppress(BufferError):
            self.view.release()
        address, self._address = self._address, 0
        return address


class Buffer(_Memory):
    """Up to 64 KiB of one connection's memory."""

    def __init__(self, connection: "Connection", address: int, size: int) -> None:
        super().__init__(address, size, readonly=False)
        self._connection = connection
        connection._buffers.add(self)

    def _give_back(self, address: int) -> None:
        _call(_PUT, self._connection.fileno(), address)

    def _lose(self) -> int:
        self._connection._buffers.discard(self)
        return super()._lose()


class Region(_Memory):
    """Up to 2 GiB, which starts as zeros. If it is shared, `view.readonly` is true."""

    def __init__(self, size: int) -> None:
        super().__init__(_call(_ALLOCATE, size), size, readonly=False)

    def _give_back(self, address: int) -> None:
        _call(_DESTROY, address)


class Connection(socket.socket):
    """A TCP socket to another function, which can also pass buffers and regions."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._buffers: set[Buffer] = set()

    @property
    def peer(self) -> str:
        """The name of the function at the other end."""
        name = ctypes.create_string_buffer(256)
        _call(_PEER, self.fileno(), ctypes.addressof(name), len(name) - 1)
        return name.value.decode()

    def buffer(self, size: int) -> Buffer:
        """Room for a message. It waits if the peer has it all."""
        return Buffer(self, self._wait(select.POLLOUT, _GET, size), size)

    def give(self, message: Buffer | Region, size: int | None = None) -> None:
        """Sends a message, or its first `size` bytes. It is then the peer's."""
        number = _SEND if isinstance(message, Buffer) else _SEND_REGION
        self._wait(select.POLLOUT, number, message._address, len(message.view[:size]))
        message._lose()

    def share(self, region: Region, size: int | None = None) -> None:
        """Lets the peer read a region too. Nobody can write it again, and each must close it."""
        whole = len(region)
        _Memory.__init__(region, region._lose(), whole, readonly=True)
        self._wait(select.POLLOUT, _SEND_REGION, region._address, len(region.view[:size]), 1)

    def take(self) -> Buffer | Region | None:
        """The next message, or None once the peer has finished."""
        out = (ctypes.c_size_t * 2)()
        kind = self._wait(select.POLLIN, _RECEIVE, ctypes.addressof(out))
        if kind <= 1:
            return Buffer(self, *out) if kind else None
        region = Region.__new__(Region)
        _Memory.__init__(region, out[0], out[1], readonly=kind == 3)
        return region

    def close(self) -> None:
        """Its buffers go with it."""
        for buffer in list(self._buffers):
            buffer._lose()
        super().close()

    def _wait(self, event: int, number: int, *arguments: int) -> int:
        """Obeys the socket's timeout, which Python keeps to itself."""
        while True:
            try:
                return _call(number, self.fileno(), *arguments)
            except BlockingIOError:
                if not (timeout := self.gettimeout()):
                    raise
            poll = select.poll()
            poll.register(self, event)
            if not poll.poll(timeout * 1000):
                raise TimeoutError("timed out")


class Listener(socket.socket):
    """A TCP listener whose connections are `Connection`s."""

    def accept(self) -> tuple[Connection, Any]:
        plain, address = super().accept()
        return Connection(fileno=plain.detach()), address


class FunctionError(Exception):
    """An invoked function failed. `error` is Lambda's object, with errorType and errorMessage."""

    def __init__(self, error: Any) -> None:
        super().__init__(error)
        self.error = error


def listen(port: int) -> Listener:
    """Call it during init, and accept on a thread of its own."""
    return Listener(fileno=socket.create_server(("", port)).detach())


def connect(function: str, port: int) -> Connection:
    """`function` may end in a colon and a version or an alias. It is started if need be."""
    name = ctypes.create_string_buffer(function.encode())
    address = IPv4Address(_call(_ADDRESS, ctypes.addressof(name), len(name) - 1))
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(Connection())
        connection.connect((str(address), port))
        stack.pop_all()
    return connection


def invoke(function: str, event: Any = None) -> Any:
    """Returns the function's result. If it could not be run, RuntimeError says why."""
    with connect(function, _INVOKER_PORT) as connection, connection.makefile("rb") as answer:
        connection.sendall(json.dumps({} if event is None else event).encode())
        connection.shutdown(socket.SHUT_WR)
        how, body = answer.read(1), answer.read()
    if not how:
        raise ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
    if how == b"\0":
        return json.loads(body or b"null")
    raise FunctionError(json.loads(body)) if how == b"\1" else RuntimeError(body.decode())
