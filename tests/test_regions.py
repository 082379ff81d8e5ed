"""Regions, and what the host enforces whatever a guest's kernel does."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually
from peers import MIB, UNGUARDED, Visitor, await_all_returned, shared_memory


@pytest.fixture
def host(server):
    return server.create("host.handler")


@pytest.fixture
def rogue(server):
    return Visitor(server, Tags=UNGUARDED)


def assert_host_stopped(reply):
    assert reply.failed
    assert "uses shared memory that is not its own: Bad address" in reply.log


def test_a_region_passes_to_and_fro_and_then_is_shared(server, host):
    visitor = Visitor(server, MemorySize=256)
    for size in (2, 4 * MIB, 37 * MIB + 5):
        assert visitor.regions(host.name, size) == [True] * 3
    await_all_returned(server)


@pytest.mark.parametrize("how", ["give", "share"])
def test_neither_the_sender_nor_its_kernel_can_write_a_region_once_it_is_sent(host, rogue, how):
    fault = rogue.attempt("tamper", host.name, how, False).error
    assert "segmentation fault" in fault["errorMessage"]
    assert rogue.kept(host.name) == "honest"
    assert_host_stopped(rogue.attempt("tamper", host.name, how, True))
    assert rogue.kept(host.name) == "honest"


def test_a_region_in_the_place_of_another_holds_none_of_its_data(rogue):
    first, *later = rogue.recycle(6 * MIB)
    assert first[1]
    assert later == [first] * 2


def test_an_accounts_regions_are_limited_and_end_with_their_instances(own_server):
    server = own_server("--region-memory", "8")
    visitor = Visitor(server)
    assert [visitor.allocate(size) for size in (0, 2049 * MIB, 5 * MIB)] == ["EINVAL"] * 2 + [None]
    refused = visitor.attempt("allocate", 3 * MIB)
    assert (refused.value, "--region-memory" in refused.log) == ("ENOMEM", True)
    assert shared_memory(server)["region_bytes"] == 6 * MIB
    server.http("DELETE", f"/v1/functions/{visitor.name}/instances")
    await_all_returned(server)
    assert visitor.allocate(8 * MIB) is None


def test_a_vm_sees_no_connection_but_its_own(server, host, rogue):
    neighbour = Visitor(server)
    assert neighbour.hold(host.name, "their secret") == "their secret"
    assert rogue.hold(host.name, "our own") == "our own"
    assert [rogue.spy(0, text) for text in ("our own", "their secret")] == [True, False]
    # That is the number which the host has for the rogue's own line.
    assert_host_stopped(rogue.attempt("spy", 1, "their secret"))
    assert neighbour.hold(host.name, "unharmed") == "unharmed"


def test_a_peer_that_scribbles_on_the_rings_harms_only_that_connection(server, host, rogue):
    neighbour = Visitor(server)
    assert neighbour.hold(host.name, "before") == "before"
    for seed in range(5):
        assert "exit status 1" in rogue.attempt("scribble", host.name, seed).error["errorMessage"]
    eventually(lambda: host.log().count("hoard: Protocol error") == 5)
    assert neighbour.hold(host.name, "after") == "after"
    eventually(lambda: shared_memory(server) == {"connection_ends": 2, "region_bytes": 0})


def test_all_that_a_killed_peer_had_comes_back(server, host, rogue):
    with ThreadPoolExecutor() as pool:
        for regions in (1, 5, 13):
            flood = pool.submit(rogue.attempt, "flood", host.name)
            eventually(lambda n=regions: shared_memory(server)["region_bytes"] >= n * 2 * MIB)
            os.kill(*rogue.function.pids("busy"), signal.SIGKILL)
            assert flood.result().failed
            await_all_returned(server)
            eventually(lambda: not host.pids("busy"))
    assert host.invoke().value["served"] == 3
