"""How instances start, multiply, rest and end."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import FRESH, Server, eventually, has_ended, refusal


def starts(replies):
    return [(reply.start, reply.value) for reply in replies]


def test_an_instance_is_reused_with_its_state_until_it_is_ended(server):
    function = server.create("basics.count")
    assert starts(function.step() for _ in range(3)) == [("cold", 1), ("warm", 2), ("warm", 3)]
    [pid] = function.pids()
    assert function.cold().value == 1
    eventually(lambda: has_ended(pid))


@pytest.mark.parametrize(("tags", "changed"), [({}, [0, 2, 2]), (FRESH, [0, 0, 0])])
def test_system_calls_add_up_to_a_shortcut_unless_each_call_is_rewound(server, tags, changed):
    function = server.create("shortcut.handler", Tags=tags)
    assert [function.step(3000).value for _ in range(3)] == changed


def test_a_fresh_function_is_rewound_in_the_same_vm(server):
    function = server.create("basics.count", Tags=FRESH)
    assert starts([function.step()]) == [("cold", 1)]
    pids = function.pids()
    assert starts(function.step() for _ in range(3)) == [("rewind", 1)] * 3
    assert function.pids() == pids


def test_each_waiting_request_gets_a_vm_of_its_own(server):
    function = server.create("basics.nap")
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(function.invoke, [{"seconds": 3, "token": n} for n in range(6)])
        eventually(lambda: len(set(function.pids("busy"))) == 6)
        assert [reply.value["token"] for reply in replies] == list(range(6))


def test_concurrent_replies_are_never_crossed(server):
    functions = [server.create("basics.nap"), server.create("basics.nap", Tags=FRESH)]

    def call(token):
        reply = functions[token % 2].invoke({"seconds": token % 5 / 1000, "token": token})
        assert reply.value == {"token": token, "request_id": reply.request_id}
        return reply.request_id

    with ThreadPoolExecutor(12) as pool:
        assert len(set(pool.map(call, range(600)))) == 600


def test_a_full_node_throttles_and_recovers(own_server):
    function = own_server("--max-instances", "1").create("basics.nap")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(function.invoke, {"seconds": 3, "token": 1})
        eventually(lambda: function.pids("busy"))
        refused = refusal(function.invoke, {"seconds": 0, "token": 2})
        assert refused[:2] == (429, "TooManyRequestsException")
        assert first.result().value["token"] == 1
    assert function.step({"seconds": 0, "token": 3}).value["token"] == 3


def test_an_unused_function_scales_to_zero(own_server):
    function = own_server("--keep-alive", "2").create("basics.count")
    function.invoke()
    [pid] = function.pids()
    eventually(lambda: function.pids() == [] and has_ended(pid))
    assert starts([function.invoke()]) == [("cold", 1)]


def nanoseconds_on_cpu(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)


@pytest.mark.parametrize("tags", [{}, FRESH], ids=["warm", "fresh"])
def test_an_idle_instance_uses_no_cpu_though_a_thread_wants_to(server, tags):
    function = server.create("background.handler", Tags=tags)
    assert function.invoke().value == "spinning"
    [pid] = eventually(lambda: function.pids("frozen"))

    def is_still():
        before = nanoseconds_on_cpu(pid)
        time.sleep(1)
        return nanoseconds_on_cpu(pid) == before > 0

    # The first second may hold the freezing itself.
    assert is_still() or is_still()
    assert function.invoke().value == "spinning"
    assert function.pids() == [pid]


@pytest.mark.parametrize("end", [Server.stop, Server.kill], ids=["stopped", "killed"])
def test_functions_and_credentials_survive_a_restart_and_vms_do_not(own_server, end):
    server = own_server()
    kept = server.create("basics.count", Tags=FRESH, Environment={"Variables": {"AB": "c"}})
    server.client.delete_function(FunctionName=server.create("basics.echo").name)
    kept.invoke()
    [pid] = kept.pids()

    def state():
        function = server.client.get_function(FunctionName=kept.name)
        credentials = server.env | {"AWS_ENDPOINT_URL": None}
        return server.names(), function["Configuration"], function["Tags"], credentials

    before = state()
    end(server)
    eventually(lambda: has_ended(pid))
    server.start()
    assert starts(kept.step() for _ in range(2)) == [("cold", 1), ("rewind", 1)]
    assert state() == before
