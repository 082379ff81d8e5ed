"""What a template outlasts: a server that is killed at any step, and a disk that is full."""

import http.client
import itertools
import os
import random
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import PATIENCE, QUICKMATCH
from snapshots import MIB, error, export, pages, put, snapshot, store, tiers
from vms import call, listed

POINTS = 200

# The calls by which a server changes its files or speaks to a peer, and how many of each one thread
# may make before it is killed.
CALLS = {
    "fsync": 6,
    "?rename,renameat,renameat2": 3,
    "?unlink,unlinkat": 4,
    "openat": 8,
    "pwrite64": 6,
    "write": 2,
    "sendto": 4,
}

pytestmark = pytest.mark.no_vm


@contextmanager
def doomed(server, calls, count):
    """Has `server` killed as one of its threads enters one of `calls` for the `count`th time."""
    command = ["strace", "-f", "-o", os.devnull, "-p", str(server.process.pid), f"--trace={calls}"]
    command.append(f"--inject={calls}:signal=KILL:when={count}")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        assert "attached" in (said := strace.stderr.readline()), said
        try:
            yield
        finally:
            # Asked nicely, it may wait for ever on a server that is half dead.
            strace.kill()


class Rack:
    """A server, a peer and a shared folder, and what each has said that it has."""

    def __init__(self, snapshotd, key, folder):
        folder.mkdir()
        self.peer = snapshotd("--share", "127.0.0.1:0", "--grant", key)
        self.peer.flags = ("--share", self.peer.shared_at, "--grant", key)
        shared = f"cxl=cxl://{folder}"
        self.own = snapshotd(
            "--tier", f"peer=tcp://{self.peer.shared_at}?key={key}", "--tier", shared
        )
        # It has no pages of its own, so it gives only what the folder has.
        self.witness = snapshotd("--tier", shared)
        self.rng, self.names = random.Random(5), (f"vm{n}" for n in itertools.count())
        self.memory, self.acknowledged = {}, {"own": set(), "peer": set(), "cxl": set()}

    def invent(self):
        name = next(self.names)
        self.memory[name] = pages(
            *(self.rng.randrange(400) for _ in range(self.rng.randrange(1, 150)))
        )
        return name

    def add(self):
        store(self.own, name := self.invent(), self.memory[name])
        self.acknowledged["own"].add(name)
        return name

    def prepare(self, operation):
        """Gives a call that returns its status, and where and what that acknowledges."""
        if operation == "import":
            name = self.invent()
            return lambda: put(self.own, name, self.memory[name])[0], "own", name
        name = self.add()
        if operation == "gc":
            self.forget("own", name)
            return lambda: self.own.http("POST", "/v1/templates/-/gc")[0], None, None
        tier = operation.split()[1]
        path, body = f"/v1/templates/{name}/push", f'{{"tier": "{tier}"}}'.encode()
        return lambda: self.own.http("POST", path, body)[0], tier, name

    def forget(self, place, name):
        query = "" if place == "own" else f"?tier={place}"
        call(self.own, "DELETE", f"/v1/templates/{name}{query}", expect=204)
        self.acknowledged[place].discard(name)

    def check(self):
        """Whatever is listed must be whole, whether or not it was acknowledged."""
        shared = [
            it["name"] for it in call(self.witness, "GET", "/v1/templates?tier=cxl")["templates"]
        ]
        for name in shared:
            call(self.witness, "POST", f"/v1/templates/{name}/pull", {"tier": "cxl", "lazy": True})
        for place, server in [("own", self.own), ("peer", self.peer), ("cxl", self.witness)]:
            names = shared if place == "cxl" else listed(server, "templates")
            assert self.acknowledged[place] <= set(names), place
            # This looks at the server's disk alone, where an export would ask its tiers too.
            verdict = call(server, "POST", "/v1/templates/-/verify", {"names": names})
            assert (verdict["damaged"], verdict["damaged_pages"]) == ([], 0), place
            for name in names:
                assert export(server, name) == (self.memory[name], b"state"), (place, name)
            if len(names) > 3:
                self.forget(place, self.rng.choice(names))


def test_no_acknowledged_template_is_lost_wherever_a_server_is_killed(snapshotd, key, tmp_path):
    rack, kills = Rack(snapshotd, key, tmp_path / "shared"), Counter()
    operations = ["import", "gc", "push cxl", "push peer", "push peer and lose it"]
    for _ in range(5 * POINTS):
        operation = min(operations, key=lambda it: kills[it])
        if kills.total() == POINTS:
            break
        attempt, place, name = rack.prepare(operation)
        victim = rack.peer if operation.endswith("lose it") else rack.own
        calls = "sendto" if operation == "push peer" else rack.rng.choice(list(CALLS))
        with doomed(victim, calls, rack.rng.randint(1, CALLS[calls])):
            try:
                is_done = attempt() in (200, 201)
            except (OSError, http.client.HTTPException):
                is_done = False
        if is_done and place:
            rack.acknowledged[place].add(name)
        if not is_done:
            assert victim.process.wait(PATIENCE) == -signal.SIGKILL
            kills[operation] += 1
        victim.kill()
        victim.start()
        rack.check()
    assert kills == dict.fromkeys(operations, POINTS // len(operations))

    for name in listed(rack.own, "templates"):
        rack.forget("own", name)
    assert snapshot(rack.own, "gc")["kept_bytes"] == 0
    assert not list(rack.own.data_dir.glob("templates/pools/*/*"))


def test_a_full_disk_gives_a_clear_error_and_changes_nothing(snapshotd, key, tmp_path):
    peer = snapshotd("--share", "127.0.0.1:0", "--grant", key)
    folder = tmp_path / "store-1/templates"
    mount = 'mkdir -p "$0" && mount -t tmpfs -o size=8m small "$0" && exec "$@"'
    program = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, folder, QUICKMATCH]
    server = snapshotd("--tier", f"peer=tcp://{peer.shared_at}?key={key}", program=program)
    inside = Path(f"/proc/{server.process.pid}/root{folder}")

    def everything():
        return tiers(server)["disk"], {
            it: it.read_bytes() for it in inside.rglob("*") if it.is_file()
        }

    kept, large = os.urandom(3 * MIB), os.urandom(40 * MIB)
    store(server, "kept", kept)
    store(peer, "large", large)
    (tmp_path / "mem").write_bytes(large)
    before = everything()
    assert "No space left on device" in error(server, "pull", "large", "--from", "peer")
    files = "--mem", tmp_path / "mem", "--state", key
    assert "No space left on device" in error(server, "import", "--name", "large", *files)
    assert everything() == before

    # With no byte to spare, not even a manifest fits, and room can still be made.
    store(server, "spare", os.urandom(MIB))
    subprocess.run(["cp", "/dev/zero", inside / "filler"], stderr=subprocess.DEVNULL)
    before = everything()
    assert put(server, "twin", kept)[0] == 507
    assert everything() == before
    snapshot(server, "rm", "spare")
    assert snapshot(server, "gc")["freed_bytes"] > MIB
    store(server, "twin", kept)
    assert export(server, "kept") == export(server, "twin") == (kept, b"state")
