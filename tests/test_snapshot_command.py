"""`quickmatch snapshot` and /v1/templates, on a server that runs no guest."""

import hashlib
import http.client
import json
import os
import random
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENCE, QUICKMATCH, eventually, run
from snapshots import MIB, PAGE, census, error, export, flip, pages, put, snapshot, store, tiers
from vms import call, listed, refused

pytestmark = pytest.mark.no_vm


@pytest.fixture
def server(snapshotd):
    return snapshotd()


def files(folder, memory=None, state=b"state"):
    folder.mkdir(exist_ok=True)
    if memory is not None:
        (folder / "mem").write_bytes(memory)
        (folder / "state").write_bytes(state)
    return "--mem", folder / "mem", "--state", folder / "state"


@pytest.mark.parametrize("length", [1, PAGE, PAGE + 1, MIB - 5, MIB, 9 * MIB + 7])
def test_an_import_is_exported_byte_for_byte_even_after_a_restart(server, tmp_path, length):
    rng = random.Random(length)
    seeds = [rng.choice([0, 1, rng.randrange(2, 1 << 30)]) for _ in range(length // PAGE + 1)]
    memory, state = pages(*seeds)[:length], rng.randbytes(5)
    snapshot(server, "import", "--name", "vm", *files(tmp_path / "in", memory, state))
    server.kill()
    server.start()
    snapshot(server, "export", "vm", *files(tmp_path / "out"))
    assert run("diff", "-r", tmp_path / "in", tmp_path / "out").returncode == 0


def test_pipes_are_imported_and_exported_and_zeros_become_holes(server, tmp_path):
    memory = pages(1) + bytes(20 * MIB) + pages(2)
    _, _, *state = files(tmp_path, memory)
    command = {"env": os.environ | server.env, "check": True, "timeout": PATIENCE}
    taking = [QUICKMATCH, "snapshot", "import", "--name", "vm", "--mem", "/dev/stdin", *state]
    said = subprocess.run(taking, input=memory, capture_output=True, **command).stdout
    assert all(words in said for words in (b"opaque", b"stock Firecracker", b"page server"))
    giving = [QUICKMATCH, "snapshot", "export", "vm", "--mem", "/dev/stderr", *state]
    assert subprocess.run(giving, capture_output=True, **command).stderr == memory
    snapshot(server, "export", "vm", *files(tmp_path))
    assert (tmp_path / "mem").stat().st_blocks * 512 < MIB


def test_a_bad_import_is_refused_by_its_cause_and_changes_nothing(server, tmp_path):
    store(server, "taken", pages(1))
    before = tiers(server)
    bundle = b"QMBUNDL\x01"
    for name, memory, state, why in [
        ("taken", os.urandom(40 * MIB), b"state", "there is a template taken already"),
        ("../up", pages(2), b"state", "a name has 1 to 128"),
        ("function:x", pages(2), b"state", "a name has 1 to 128"),
        ("vm", b"", b"state", "the memory file is empty"),
        ("vm", pages(2), b"", "a state file has from 1 byte"),
        ("vm", b"state", bytes(65 * MIB), "Are the two files swapped?"),
        ("vm", pages(2), b"QMBUNDL\x02\0\0\0\0", "is in format 2"),
        ("vm", pages(2), bundle + b"\xff\xff\xff\xff{}", "cut short or damaged"),
        ("vm", pages(2), bundle + b'\x18\0\0\0{"details":1,"parts":{}}', "not a template"),
    ]:
        assert why in error(server, "import", "--name", name, *files(tmp_path, memory, state))
    assert "cannot read" in error(server, "import", "--name", "vm", *files(tmp_path / "absent"))
    assert "state_bytes" in refused(server, "PUT", "/v1/templates/vm", b"both")
    assert "ends within" in refused(server, "PUT", "/v1/templates/vm?state_bytes=9", b"short")
    assert (listed(server, "templates"), tiers(server)) == (["taken"], before)


def test_a_body_that_is_cut_short_or_is_not_the_one_declared_is_not_stored(server):
    token = {"Authorization": f"Bearer {server.env['QUICKMATCH_TOKEN']}"}
    path, body = "/v1/templates/vm?state_bytes=1", os.urandom(2 * MIB)
    declared = {"X-Amz-Content-SHA256": hashlib.sha256(b"another").hexdigest()}
    assert server.http("PUT", path, body, token | declared)[0] == 400
    assert server.http("PUT", path, body, {})[0] == 403

    connection = http.client.HTTPConnection(server.env["AWS_ENDPOINT_URL"].removeprefix("http://"))
    connection.request("PUT", path, body, token | {"Content-Length": str(3 * MIB)})
    connection.sock.shutdown(socket.SHUT_WR)
    assert connection.sock.recv(12) in (b"", b"HTTP/1.1 400")
    connection.close()
    eventually(lambda: not list((server.data_dir / "templates/scratch").iterdir()))
    assert listed(server, "templates") == []
    declared["X-Amz-Content-SHA256"] = hashlib.sha256(body).hexdigest()
    assert server.http("PUT", path, body, token | declared)[0] == 201


def test_one_of_many_imports_under_one_name_wins_whole(server):
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda n: put(server, "vm", pages(n, 9, n))[0], range(1, 9)))
    assert sorted(statuses) == [201] + [409] * 7
    winner = statuses.index(201) + 1
    assert export(server, "vm")[0] == pages(winner, 9, winner)


def test_inspect_counts_shared_unique_and_zero_bytes_by_tier(snapshotd, tmp_path):
    (tmp_path / "rack").mkdir()
    server = snapshotd("--tier", f"rack=cxl://{tmp_path}/rack")
    store(server, "other", pages(1, 2), b"theirs")
    store(server, "vm", pages(1, 2, 3, 3, 4, 0, 0, 0, 0), b"its own")
    snapshot(server, "push", "other", "--to", "rack")

    def counts(tally):
        return [tally[f"{kind}bytes"] // PAGE for kind in ("", "shared_", "unique_", "zero_")]

    found = census(server, "vm")
    assert (counts(found["total"]), counts(found["parts"]["ram"])) == ([10, 3, 3, 4], [9, 3, 2, 4])
    by_tier = {name: counts(tally) for name, tally in found["tiers"].items()}
    assert by_tier == {"memory": [0, 0, 0, 0], "rack": [2, 2, 0, 0], "disk": [6, 3, 3, 0]}
    shown = server.quickmatch("snapshot", "inspect", "vm").stdout
    assert "disk disk 24.00 KiB 12.00 KiB 12.00 KiB 0 B" in " ".join(shown.split())


def test_diff_finds_the_pages_that_differ(server):
    store(server, "a", pages(1, 2, 3, 0, 5, 6))
    store(server, "b", pages(1, 9, 0, 4, 5, 6, 0, 7))
    found = snapshot(server, "diff", "a", "b")
    assert (found["identical"], found["changed_bytes"]) == (False, 4 * PAGE)
    assert found["parts"]["ram"]["ranges"] == [[PAGE, 4 * PAGE], [7 * PAGE, 8 * PAGE]]
    assert found["parts"]["state"]["ranges"] == []
    assert "0x1000-0x4000" in server.quickmatch("snapshot", "diff", "a", "b").stdout
    assert snapshot(server, "diff", "a", "a")["identical"]


def test_a_collection_frees_only_what_no_template_needs(server):
    store(server, "kept", pages(*range(1, 101)))
    store(server, "gone", pages(*range(51, 251)))
    snapshot(server, "rm", "gone")
    # Its own pages, and the three that indexed it.
    assert snapshot(server, "gc")["freed_bytes"] == 153 * PAGE
    assert sum(it.stat().st_size for it in server.data_dir.rglob("*.pages")) == 102 * PAGE
    assert export(server, "kept") == (pages(*range(1, 101)), b"state")


@pytest.mark.parametrize("names", [(), ("first", "second", "sound")])
def test_verify_finds_a_flipped_bit_and_names_the_templates_that_it_touches(
    server, tmp_path, names
):
    for name, seeds in [("first", [1, 2]), ("second", [3, 2]), ("sound", [1, 3])]:
        store(server, name, pages(*seeds))
    assert snapshot(server, "verify", *names) == {"templates": 3, "damaged_pages": 0, "damaged": []}
    flip(server, pages(2))
    done = server.quickmatch("snapshot", "verify", *names)
    named = [line.split()[0] for line in done.stdout.splitlines() if "is damaged" in line]
    assert (done.returncode, named) == (1, ["first", "second"])

    out = files(tmp_path / "out", b"an earlier export")
    assert "missing or damaged" in error(server, "export", "first", *out)
    assert sorted(os.listdir(tmp_path / "out")) == ["mem", "state"]
    assert (tmp_path / "out/mem").read_bytes() == b"an earlier export"
    # The next template to have the page brings it back.
    store(server, "third", pages(2))
    assert snapshot(server, "verify", *names)["damaged"] == []


def test_verify_mends_a_page_from_a_tier_and_a_manifest_from_memory(snapshotd, key):
    peer = snapshotd("--share", "127.0.0.1:0", "--grant", key)
    server = snapshotd("--tier", f"peer=tcp://{peer.shared_at}?key={key}")
    for name, seed in [("paged", 1), ("torn", 2)]:
        store(server, name, pages(seed, 3))
    snapshot(server, "push", "paged", "--to", "peer")
    flip(server, pages(1))
    os.truncate(*server.data_dir.glob("templates/templates/*/torn"), 9)
    damaged = snapshot(server, "verify", status=1)["damaged"]
    assert [(it["name"], it["repaired"]) for it in damaged] == [("paged", True), ("torn", True)]
    peer.kill()
    server.kill()
    server.start()
    assert snapshot(server, "verify")["damaged"] == []
    assert export(server, "paged")[0] == pages(1, 3)


def test_push_and_pull_move_only_what_is_lacking_and_replace_only_when_forced(snapshotd, key):
    peer = snapshotd("--share", "127.0.0.1:0", "--grant", key)
    server = snapshotd("--tier", f"peer=tcp://{peer.shared_at}?key={key}")
    store(peer, "vm", pages(1, 2, 3))
    store(server, "vm", pages(1, 2, 4))
    assert "--force" in error(server, "push", "vm", "--to", "peer")
    assert "--force" in error(server, "pull", "vm", "--from", "peer")
    # A page, and the index above it.
    assert snapshot(server, "pull", "vm", "--from", "peer", "--force")["moved_bytes"] == 2 * PAGE
    assert snapshot(server, "push", "vm", "--to", "peer")["moved_bytes"] == 0

    assert snapshot(server, "ls", "--tier", "peer")["templates"][0]["kind"] == "firecracker"
    snapshot(server, "rm", "vm", "--tier", "peer")
    assert snapshot(server, "gc", "--tier", "peer")["kept_bytes"] == 0
    assert "the tier peer has no template vm" in error(server, "pull", "vm", "--from", "peer")
    assert "no tier per: the server has only peer" in error(server, "push", "vm", "--to", "per")
    assert export(server, "vm")[0] == pages(1, 2, 3)


def test_long_work_reports_its_progress_and_then_its_result(snapshotd, key):
    peer = snapshotd("--share", "127.0.0.1:0", "--grant", key)
    server = snapshotd("--tier", f"peer=tcp://{peer.shared_at}?key={key}")
    store(server, "vm", pages(1, 2))
    peer.process.send_signal(signal.SIGSTOP)
    headers = {"Authorization": f"Bearer {server.env['QUICKMATCH_TOKEN']}"}
    connection = http.client.HTTPConnection(server.env["AWS_ENDPOINT_URL"].removeprefix("http://"))
    request = json.dumps({"tier": "peer", "force": True})
    connection.request(
        "POST", "/v1/templates/vm/push", request, headers | {"Accept": "application/x-ndjson"}
    )
    with connection.getresponse() as reply:
        assert json.loads(reply.readline()) == {"done_bytes": 0, "total_bytes": 2 * PAGE + 5}
        peer.process.send_signal(signal.SIGCONT)
        assert json.loads(reply.readlines()[-1])["result"]["moved_bytes"] == 4 * PAGE
    connection.close()
    peer.process.send_signal(signal.SIGSTOP)
    assert "Could not push vm: the tier peer" in error(server, "push", "vm", "--to", "peer")


def test_every_command_names_a_template_that_is_not_there(server, tmp_path):
    for command in [
        ["inspect"],
        ["rm"],
        ["restore"],
        ["verify"],
        ["diff", "absent"],
        ["export", *files(tmp_path)],
    ]:
        assert "no template absent" in error(server, *command, "absent")


def test_snapshotd_says_that_it_runs_no_guest(server):
    assert "only keeps templates" in refused(server, "GET", "/v1/vms", expect=404)
    assert "only keeps templates" in refused(server, "GET", "/2015-03-31/functions", expect=404)
    described = call(server, "GET", "/v1/openapi.json")["paths"]
    families = {path.split("/")[2] for path in described}
    assert families == {"accounts", "openapi.json", "templates", "tiers"}
