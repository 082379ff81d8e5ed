"""What instances and templates hold, and how they give it back."""

import hashlib
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import FRESH, QUICKMATCH, eventually, run, source_zip
from jails import Process

MIB = 1 << 20


def own_bytes(pid):
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def template(function):
    return json.loads(function.server.http("GET", f"/v1/functions/{function.name}/template")[2])


def hoard(*events):
    """What `hoard.handler` answers after these."""
    digest = hashlib.sha256()
    for event in events:
        digest.update(f"{event['seed']} ".encode() * 500_000)
        digest.update(random.Random(event["seed"]).randbytes(event.get("noise", 0)))
    return digest.hexdigest()


def test_an_idle_instance_gives_its_pages_back_and_forgets_nothing(own_server):
    function = own_server("--sleep-after", "0").create("hoard.handler", MemorySize=256)
    events = [{"seed": 1}, {"seed": 2, "noise": 6 * MIB}, {"seed": 3}]
    # The first instance learns the working set, and the second starts with it.
    for _ in range(2):
        assert function.cold(events[0]).value == hoard(events[0])
        [pid] = function.pids()
        eventually(lambda pid=pid: own_bytes(pid) < 3 * MIB)
        for count in (2, 3):
            reply = function.step(events[count - 1])
            assert (reply.start, reply.value) == ("warm", hoard(*events[:count]))
            eventually(lambda pid=pid: 5 * MIB < own_bytes(pid) < 20 * MIB)
        assert (function.step({}).value, function.pids()) == (hoard(*events), [pid])


def test_a_fresh_instance_that_has_slept_is_still_its_template(own_server):
    function = own_server("--sleep-after", "0").create("hoard.handler", Tags=FRESH)
    for seed in range(3):
        assert function.step({"seed": seed}).value == hoard({"seed": seed})
        [pid] = function.pids()
        eventually(lambda pid=pid: own_bytes(pid) < 2 * MIB)
    assert function.step({}).start == "rewind"


def test_over_the_cap_an_idle_instance_ends_and_the_next_one_is_small(own_server):
    server = own_server("--sleep-after", "3600", "--instance-memory", "100")
    small, large = server.create("basics.echo"), server.create("hoard.handler", MemorySize=768)
    small.invoke({})
    large.invoke({"seed": 1, "noise": 110 * MIB})
    eventually(lambda: not large.pids())
    assert small.cold({"again": 1}).value == {"again": 1}
    [pid] = small.pids()
    assert own_bytes(pid) < 4 * MIB


@pytest.mark.parametrize("is_restarted", [False, True], ids=["deployed", "loaded"])
def test_only_the_code_that_a_function_uses_is_held_in_memory(own_server, is_restarted):
    data, server = random.Random(1).randbytes(24 * MIB), own_server()
    function = server.create("hoard.read", source_zip("hoard.read", {"data": data}))
    assert function.invoke({"at": 9 * MIB}).value == data[9 * MIB :][:8].hex()
    eventually(lambda: template(function)["cold_code_pages"] < template(function)["code_pages"])
    if is_restarted:
        server.stop()
        server.start()
    for at in (9 * MIB, 3 * MIB, 20 * MIB):
        assert function.cold({"at": at}).value == data[at:][:8].hex()
    figures = template(function)
    assert 2 * MIB <= 4096 * (figures["code_pages"] - figures["cold_code_pages"]) <= 8 * MIB


def test_a_working_set_gains_the_pages_that_later_calls_keep_needing(server):
    function = server.create("hoard.handler")
    function.invoke({})
    learnt = template(function)["hot_written_pages"]
    for seed in range(3):
        function.cold({"seed": seed})
        # A VMM answers in order, so by this reply it has given its sample.
        function.step({})
    eventually(lambda: template(function)["hot_written_pages"] > learnt + 2000)


def test_a_sandbox_is_primed_for_the_latest_start_and_soon_gives_most_of_that_back(own_server):
    server = own_server()
    checks = json.loads(run(QUICKMATCH, "doctor", "--json").stdout)["checks"]
    [pre_fault] = [each for each in checks if each["name"] == "KVM_PRE_FAULT_MEMORY"]
    function = server.create("hoard.handler", MemorySize=256)
    # The first teaches the working set, and the second may come while a sandbox is being primed.
    started = []
    for _ in range(3):
        function.cold({"seed": 1, "noise": 40 * MIB})
        started += function.pids()
    *ended, instance = started
    eventually(lambda: not any(Process(pid).path.exists() for pid in ended))

    def largest_sandbox():
        others = [each for each in Process(server.process.pid).children() if each.pid != instance]
        return max(own_bytes(each.pid) for each in others)

    if "absent" in pre_fault.values():
        eventually(lambda: largest_sandbox() > 40 * MIB)
        eventually(lambda: 16 * MIB <= largest_sandbox() < 18 * MIB)
    else:
        assert largest_sandbox() < 16 * MIB


def test_under_demand_a_vmm_serves_its_accounts_next_function_and_no_others(own_server):
    server = own_server("--keep-alive", "0")
    stranger = server.account("stranger").create("basics.nap")
    nap, hoarder = server.create("basics.nap"), server.create("hoard.handler", MemorySize=256)

    def pids_of_a_burst(function):
        with ThreadPoolExecutor(10) as pool:
            replies = pool.map(function.invoke, [{"seconds": 1, "token": n} for n in range(10)])
            pids = eventually(lambda: len(pids := function.pids("busy")) == 10 and pids)
            assert [reply.value["token"] for reply in replies] == list(range(10))
        return set(pids)

    first = pids_of_a_burst(nap)
    with ThreadPoolExecutor(4) as pool:
        events = [{"seed": seed} for seed in range(24)]
        replies = pool.map(hoarder.invoke, events)
        assert [reply.value for reply in replies] == [hoard(event) for event in events]
    second = pids_of_a_burst(nap)
    assert first & second
    assert not (first | second) & pids_of_a_burst(stranger)
