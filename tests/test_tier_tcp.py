"""Starting functions from a peer's templates, over TCP."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import FRESH, Function
from relay import Relay
from snapshots import MIB, census, error, snapshot, tiers

WEIGH = {"weigh": True}


@pytest.fixture
def sharing(key):
    return "--share", "127.0.0.1:0", "--grant", key


@pytest.fixture
def tier(key):
    return lambda name, address: ("--tier", f"{name}=tcp://{address}?key={key}")


def deploy(server, **settings):
    """A function that has learnt its working set, its template's name, and what it answers."""
    function = server.create("origin.handler", **settings)
    return function, f"function:{function.name}", function.invoke().value


def test_a_start_moves_at_most_twice_its_working_set(own_server, sharing, tier):
    function, name, birthmark = deploy(peer := own_server(*sharing))
    hot = census(peer, name)["total"]["hot_bytes"]
    with Relay(peer.shared_at) as relay:
        server = own_server(*tier("peer", relay.address))
        snapshot(server, "pull", name, "--from", "peer", "--lazy")
        copy = Function(server, function.name)
        assert copy.cold().value == birthmark
        moved = sum(relay.sizes)
        print(f"{hot=} {moved=}")
        assert 0 < moved <= 2 * hot < 16 * MIB
        found = census(server, name)["tiers"]
        assert found["memory"]["hot_bytes"] == found["peer"]["hot_bytes"] > 0
        assert found["memory"]["bytes"] < found["peer"]["bytes"] / 10

        # The rest comes as it is touched, and once for all instances.
        before = sum(relay.sizes)
        assert copy.invoke(WEIGH).value == birthmark
        moved = sum(relay.sizes)
        assert moved > before + 4 * MIB
        assert copy.cold(WEIGH).value == birthmark
        assert sum(relay.sizes) < moved + MIB


def test_clones_that_fault_at_once_learn_and_are_rewound(own_server, sharing, tier):
    peer = own_server(*sharing)
    function = peer.create("origin.handler", Tags=FRESH)
    server, name = own_server(*tier("peer", peer.shared_at)), f"function:{function.name}"
    snapshot(server, "pull", name, "--from", "peer", "--lazy")
    copy = Function(server, function.name)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(copy.invoke, [WEIGH] * 12))
    assert {reply.value for reply in replies} == {function.invoke().value}
    assert "rewind" in {reply.start for reply in replies}
    assert census(server, name)["total"]["hot_bytes"] > 4 * MIB


def test_a_lazy_pull_outlives_a_restart_and_a_whole_one_its_peer(own_server, sharing, tier):
    function, name, birthmark = deploy(peer := own_server(*sharing))
    server = own_server(*tier("peer", peer.shared_at))
    copy = Function(server, function.name)
    for manner in (["--lazy"], []):
        pulled = snapshot(server, "pull", name, "--from", "peer", *manner)["template"]
        assert pulled["lender"] == ("peer" if manner else None)
        if not manner:
            peer.stop()
        server.kill()
        server.start()
        snapshot(server, "gc")
        assert snapshot(server, "verify")["damaged"] == []
        assert copy.cold(WEIGH).value == birthmark


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_tier_that_dies_mid_fault_gives_way_to_another_and_the_last_fails_one_invocation(
    own_server, snapshotd, sharing, tier, fate
):
    first, second = snapshotd(*sharing), snapshotd(*sharing)
    flags = *tier("first", first.shared_at), *tier("second", second.shared_at)
    function, name, birthmark = deploy(origin := own_server(*flags))
    for peer in ("first", "second"):
        snapshot(origin, "push", name, "--to", peer)
    lucky, unlucky = (Function(own_server(*flags), function.name) for _ in range(2))
    for copy in (lucky, unlucky):
        snapshot(copy.server, "pull", name, "--from", "first", "--lazy")
        assert copy.invoke().value == birthmark

    first.process.send_signal(fate)
    assert lucky.step(WEIGH).value == birthmark
    assert tiers(lucky.server)["second"]["received_bytes"] > 4 * MIB
    second.process.send_signal(fate)
    failed = unlucky.step(WEIGH)
    assert failed.error["errorType"] == "Runtime.ExitError"
    assert "its memory was lost: a page cannot be had from the tier" in failed.log
    assert unlucky.invoke(WEIGH).value != birthmark


@pytest.mark.no_vm
def test_a_peer_refuses_another_key_and_another_domain(snapshotd, key, tmp_path):
    (tmp_path / "guess").write_text("x" * 64)
    peer = snapshotd("--share", "127.0.0.1:0", "--grant", f"{key},domain=another")
    flags = [
        f"--tier={it.name}=tcp://{peer.shared_at}?key={it}" for it in (key, tmp_path / "guess")
    ]
    server = snapshotd(*flags)
    assert "key" in error(server, "ls", "--tier", "guess")
    assert "domain" in error(server, "ls", "--tier", "key")
