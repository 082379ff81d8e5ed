"""Real verbs, over the labs' Soft-RoCE link."""

import json
import re

from harness import REPOSITORY, run
from lab_functions import TEMPLATE, WEIGH, census, deploy, invoke, received_bytes
from snapshots import MIB, PAGE

PORT = 7400


def unit_tests():
    """The program that has snapshotd's own tests. `make unit` has built it with the same flags."""
    build = ["cargo", "test", "--locked", "--workspace", "--lib", "--no-run"]
    # It may first have to wait for Clippy.
    built = run(*build, "--message-format=json", cwd=REPOSITORY, timeout=7200)
    assert built.returncode == 0, built.stderr
    made = [each for each in map(json.loads, built.stdout.splitlines()) if each.get("executable")]
    [own] = [each for each in made if each["target"]["name"] == "quickmatch_snapshotd"]
    return own["executable"]


def test_the_unit_tests_that_need_a_device(labs):
    source = (REPOSITORY / "snapshotd/src/peer/tests/rdma.rs").read_text()
    command = unit_tests(), "--ignored", "--test-threads=1", "peer::tests::rdma::"
    printed = labs[0].output(*command, env={"RDMA_ADDRESS": labs[0].address})
    assert f"ok. {source.count('#[test]')} passed" in printed


def packets(host):
    """How many RoCE packets it has received."""
    return int(re.search(r" rcvd_pkts (\d+)", host.output("rdma", "statistic", "show"))[1])


def test_a_function_runs_on_the_pages_of_a_peer_that_does_nothing(labs, lab_server):
    first, second = labs
    for host in labs:
        host.sh(f"umask 077; echo {'ab' * 32} >/run/key")
    address = f"{first.address}:{PORT}"
    peer = lab_server(first, "--share", address, "--grant", "/run/key")
    birthmark = deploy(peer)
    hot = census(peer)["disk"]["hot_bytes"]

    server = lab_server(second, "--tier", f"peer=rdma://{address}?key=/run/key")
    before = packets(second)
    server.json("snapshot", "pull", TEMPLATE, "--from", "peer", "--lazy")
    assert invoke(server) == birthmark
    # A packet carries at most one page.
    assert packets(second) - before > 0.9 * hot / PAGE > 100

    # With the peer stopped, only a one-sided READ can bring a page.
    before, received = packets(second), received_bytes(server, "peer")
    peer.job.signal("STOP")
    try:
        assert invoke(server, WEIGH) == birthmark
    finally:
        peer.job.signal("CONT")
    assert packets(second) - before > 0.9 * 4 * MIB / PAGE
    assert received_bytes(server, "peer") - received > 0.9 * 4 * MIB
    found = census(server)
    assert found["memory"]["bytes"] + found["disk"]["bytes"] < found["peer"]["bytes"] / 3
