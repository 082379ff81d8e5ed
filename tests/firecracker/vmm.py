"""A VMM process, driven as Firecracker's users drive it."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from harness import PATIENCE, TARGET, eventually

# Naming Firecracker itself here checks these cases against the program that they describe.
PROGRAM = Path(os.environ.get("VMM_UNDER_TEST", TARGET / "release/quickmatch-vmm"))
JAILER = TARGET / "release/quickmatch-jailer"

HERE = Path(__file__).resolve().parent
SOCKET = "api.sock"
JAIL_USER = 4242


class Vmm:
    """It runs in `folder`, so the paths in its requests can be relative, as they are in a jail."""

    def __init__(self, folder, *flags, launcher=(PROGRAM,)):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        flags = flags if "--no-api" in flags else ("--api-sock", SOCKET, *flags)
        with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
            self.process = subprocess.Popen(
                [*launcher, *flags],
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                bufsize=0,
            )

    @classmethod
    def jailed(cls, base, name):
        launcher = [JAILER, "--id", name, "--exec-file", PROGRAM, "--chroot-base-dir", base]
        launcher += ["--uid", str(JAIL_USER), "--gid", str(JAIL_USER), "--cgroup-version", "2"]
        return cls(base / PROGRAM.name / name / "root", launcher=[*launcher, "--"])

    def close(self):
        """Ends it, and leaves what it said among the test's output."""
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        print(self.said()[-6000:])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def console(self):
        return (self.folder / "stdout").read_text(errors="replace")

    def said(self):
        return self.console() + (self.folder / "stderr").read_text(errors="replace")

    def expect(self, text):
        """Waits for `text` on the console."""
        eventually(lambda: self.process.poll() is not None or text in self.console())
        assert text in self.console(), f"status {self.process.returncode}:\n{self.said()}"

    def type(self, text):
        self.process.stdin.write(text.encode())

    def status(self):
        return self.process.wait(PATIENCE)

    def dial(self):
        def attempt():
            assert self.process.poll() is None, f"status {self.process.returncode}:\n{self.said()}"
            peer = socket.socket(socket.AF_UNIX)
            peer.settimeout(PATIENCE)
            # By a descriptor, since the whole path may be too long for a socket's address.
            folder = os.open(self.folder, os.O_PATH)
            error = peer.connect_ex(f"/proc/self/fd/{folder}/{SOCKET}")
            os.close(folder)
            return peer.close() if error else peer

        return eventually(attempt)

    def request(self, method, path, body=None):
        """Returns the status and the parsed body. A `body` of bytes is sent as it is."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body, default=str).encode()
        connection = http.client.HTTPConnection("localhost")
        with self.dial() as connection.sock:
            connection.request(method, path, body, {"Accept": "application/json"})
            response = connection.getresponse()
            content = response.read()
        return response.status, json.loads(content) if content else None

    def get(self, path):
        status, body = self.request("GET", path)
        assert status == 200, body
        return body

    def put(self, path, /, **fields):
        assert self.request("PUT", path, fields) == (204, None)

    def patch(self, path, /, **fields):
        assert self.request("PATCH", path, fields) == (204, None)

    def fault(self, method, path, body=None):
        """The message with which a request is refused."""
        status, body = self.request(method, path, body)
        assert (status, list(body or ())) == (400, ["fault_message"]), body
        return body["fault_message"]

    def act(self, action):
        self.put("/actions", action_type=action)

    def pause(self):
        self.patch("/vm", state="Paused")

    def resume(self):
        self.patch("/vm", state="Resumed")

    def save(self, name, kind="Full"):
        """Returns the files of state and of memory."""
        state, memory = f"{name}.state", f"{name}.memory"
        self.put("/snapshot/create", snapshot_type=kind, snapshot_path=state, mem_file_path=memory)
        return self.folder / state, self.folder / memory

    def load(self, state, memory, kind="File", **options):
        backend = {"backend_type": kind, "backend_path": memory}
        self.put("/snapshot/load", snapshot_path=state, mem_backend=backend, **options)

    def metrics(self):
        """Has them written to the file `metrics`, and adds up all that are there."""
        self.act("FlushMetrics")
        lines = [json.loads(line) for line in (self.folder / "metrics").read_text().splitlines()]
        return lambda group, name: sum(line[group][name] for line in lines)


class PageServer:
    """page_server.py, listening at `path`."""

    def __init__(self, path, memory, *manner):
        command = [sys.executable, "-IS", HERE / "page_server.py", path.name, memory, *manner]
        self.process = subprocess.Popen(command, cwd=path.parent, stdout=subprocess.PIPE)
        assert self.process.stdout.readline() == b"listening\n"

    def regions(self):
        """What the VMM said in its handshake."""
        return json.loads(self.process.stdout.readline())

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


def extents(path):
    """Each run of data in a sparse file, as its offset and its bytes."""
    with path.open("rb", buffering=0) as file:
        end = 0
        while True:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError:
                return
            end = file.seek(start, os.SEEK_HOLE)
            yield start, os.pread(file.fileno(), end - start, start)


def overlay(base, diff):
    """Writes a diff snapshot's memory over its base's, and returns how many bytes that was."""
    with base.open("r+b") as file:
        return sum(os.pwrite(file.fileno(), data, offset) for offset, data in extents(diff))
