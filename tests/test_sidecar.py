"""The library sidecar."""

import json

import pytest

from harness import FRESH, eventually
from peers import Visitor

METRICS = {"kind": "metrics"}


def put(function, *handlers):
    path, body = f"/v1/functions/{function.name}/sidecar", json.dumps({"handlers": handlers})
    status, _, reply = function.server.http("PUT", path, body.encode())
    return status, json.loads(reply)


def counts(function, *names):
    figures = function.figures()
    return [figures[name] for name in names]


@pytest.fixture
def host(server):
    return server.create("host.handler")


def test_an_allow_list_stops_connections_and_invocations_from_either_side(server, host):
    friend, stranger = Visitor(server), Visitor(server)
    assert put(host, {"kind": "allow", "callers": [friend.name]})[0] == 200
    assert friend.who(host.name)["served"] == 1
    refused = stranger.attempt("who", host.name)
    assert refused.value == "EACCES"
    assert f"The sidecar of {host.name} does not allow calls from {stranger.name}" in refused.log
    assert "does not allow calls from" in stranger.call(host.name, {})

    put(friend.function, {"kind": "allow", "callees": []})
    assert [friend.who(host.name), friend.call(host.name, {})] == ["EACCES"] * 2
    assert host.step().value["served"] == 1


def test_no_invocation_goes_round_the_sidecar(server):
    visitor = Visitor(server)
    for address in ("169.254.100.7", "::ffff:169.254.100.7"):
        assert visitor.reach(address, 9001) == "EHOSTUNREACH"


def test_a_change_reaches_open_connections_and_handlers_act_in_their_order(server, host):
    visitor, deny = Visitor(server), {"kind": "allow", "callees": ["another"]}
    assert visitor.hold(host.name, "unseen") == "unseen"
    for handlers, denied in [([deny, METRICS], 0), ([METRICS, deny], 1)]:
        put(visitor.function, *handlers)
        assert visitor.hold(host.name, "stopped") == "EACCES"
        assert counts(visitor.function, "messages_denied", "messages_sent") == [denied, 0]

    put(visitor.function, {"kind": "log"})
    put(host, METRICS)
    log = visitor.attempt("hold", host.name, "seen").log
    assert f"sidecar: to {host.name}: 4 bytes\nsidecar: from {host.name}: 4 bytes\n" in log
    eventually(lambda: visitor.hold(host.name, "x") and counts(host, "messages_received") > [0])


def test_metrics_count_every_message_before_the_reply_even_of_a_rewound_instance(server, host):
    visitor = Visitor(server, Tags=FRESH)
    put(visitor.function, METRICS, {"kind": "log", "every": 100})
    log = visitor.attempt("buffers", host.name).log
    size = 20 * sum([1, 56, 57, 4096, 4097, 65536])
    names = ["messages_sent", "messages_received", "bytes_sent", "bytes_received"]
    assert (counts(visitor.function, *names), log.count("sidecar: ")) == ([120, 120, size, size], 3)
    line = f'quickmatch_sent_bytes_total{{account="operator",function="{visitor.name}"}} {size}\n'
    assert line in server.http("GET", "/v1/metrics")[2].decode()


def test_a_rate_limit_makes_messages_wait_and_loses_none(server, host):
    visitor = Visitor(server)
    put(
        visitor.function, METRICS, {"kind": "rate_limit", "on": "send", "per_second": 1, "burst": 3}
    )
    put(host, {"kind": "rate_limit", "on": "receive", "per_second": 20})
    assert visitor.paced(host.name, 4) == [3, 4]
    assert counts(visitor.function, "messages_sent", "messages_delayed") == [4, 1]


def test_a_sidecar_is_checked_and_outlasts_a_deployment_and_a_restart(own_server):
    server = own_server()
    function = server.create("basics.echo")
    limit = {"kind": "rate_limit", "on": "send", "per_second": 5}
    stored = {"handlers": [limit | {"burst": 1}, METRICS]}
    assert put(function, limit, METRICS) == (200, stored)
    for handlers, complaint in [
        ([{"kind": "trace"}], "unknown variant `trace`"),
        ([{"kind": "allow", "caller": ["a"]}], "unknown field `caller`"),
        ([{"kind": "allow"}], "needs callers, callees or both"),
        ([{"kind": "allow", "callers": ["a:live"]}], "not the bare name"),
        ([limit | {"per_second": 0}], "must be from 1 to"),
        ([{"kind": "log", "every": 0}], "1 or more"),
        ([METRICS] * 2, "at most one metrics"),
        ([limit] * 17, "at most 16 handlers"),
    ]:
        status, reply = put(function, *handlers)
        assert (status, complaint in reply["message"]) == (400, True), reply
    server.client.update_function_configuration(FunctionName=function.name, Timeout=9)
    function.wait("function_updated_v2")
    server.stop()
    server.start()
    assert json.loads(server.http("GET", f"/v1/functions/{function.name}/sidecar")[2]) == stored
