"""Stored templates, as a client of `quickmatch snapshot` and /v1/templates sees them."""

import json
import random

from vms import call

PAGE = 4096
MIB = 1 << 20


def pages(*seeds):
    """A page of noise for each seed, or of zeros for 0."""
    return b"".join(random.Random(seed).randbytes(PAGE) if seed else bytes(PAGE) for seed in seeds)


def snapshot(server, *args, status=0):
    """What `quickmatch snapshot` prints with `--json`."""
    done = server.quickmatch("snapshot", *map(str, args), "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def error(server, *args):
    return snapshot(server, *args, status=1)["error"]


def put(server, name, memory, state=b"state"):
    return server.http("PUT", f"/v1/templates/{name}?state_bytes={len(state)}", state + memory)


def store(server, name, memory, state=b"state"):
    status, _, reply = put(server, name, memory, state)
    assert status == 201, reply


def export(server, name):
    """A template's memory file and its state file."""
    replies = [server.http("GET", f"/v1/templates/{name}/{file}") for file in ("mem", "state")]
    assert [status for status, _, _ in replies] == [200, 200], replies
    return tuple(body for _, _, body in replies)


def tiers(server):
    return {tier["name"]: tier for tier in call(server, "GET", "/v1/tiers")["tiers"]}


def census(server, name):
    """`inspect`, with its tiers by name."""
    counts = call(server, "GET", f"/v1/templates/{name}/pages")
    return counts | {"tiers": {tier["name"]: tier for tier in counts["tiers"]}}


def flip(server, page):
    """Flips a bit in the stored copy of `page`."""
    for pack in server.data_dir.glob("templates/pools/*/*.pages"):
        if (at := pack.read_bytes().find(page)) >= 0:
            with pack.open("r+b") as file:
                file.seek(at + 1000)
                file.write(bytes([page[1000] ^ 4]))
            return
    raise AssertionError("no pack has the page")
