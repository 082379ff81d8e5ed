"""Connections between functions, and invocations by name."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

import lab
from harness import FRESH, REPOSITORY, TARGET, eventually, make_zip, refusal, run
from peers import (
    LOOPBACK,
    MIB,
    SERVICE,
    SHOUT,
    WHO,
    Visitor,
    await_all_returned,
    compile_c,
    create_program,
    shared_memory,
)


@pytest.fixture
def host(server):
    return server.create("host.handler")


@pytest.fixture
def visitor(server):
    return Visitor(server)


def test_a_connection_starts_an_instance_that_runs_until_it_closes(server, host, visitor):
    assert host.pids() == []
    first = visitor.who(host.name)
    assert (first["peer"], first["host"]) == (visitor.name, f"{visitor.name}.quickmatch.internal")
    [pid] = eventually(lambda: host.pids("frozen"))
    began = time.time()
    second = visitor.who(host.name)
    assert (second["served"], host.pids()) == (2, [pid])
    assert second["time"] > began - 0.5
    assert visitor.fetch(host.name) == "/a/page"
    assert host.step().value["served"] == 2
    await_all_returned(server)

    assert visitor.hold(host.name, "open") == "open"
    assert (host.pids("busy"), shared_memory(server)["connection_ends"]) == ([pid], 2)
    eventually(lambda: visitor.function.pids("frozen"))
    assert visitor.hold(host.name, "still") == "still"
    server.client.delete_function(FunctionName=visitor.name)
    eventually(lambda: pid in host.pids("idle", "frozen"))
    await_all_returned(server)


@pytest.mark.core
def test_a_stream_is_lossless_and_ordered_under_back_pressure(host, visitor):
    sent = visitor.stream(host.name, 8 * MIB)
    assert sent["intact"]
    assert sent["waits"] > 0


def test_epoll_serves_many_connections_and_more_than_one_instance_takes(server, visitor):
    host = server.create("host.handler", MemorySize=1024)
    assert visitor.many(host.name, 40, 20) == 40
    assert len(host.pids()) == 1
    # A turn of so many takes ten seconds in the lab.
    assert visitor.many(host.name, 260, 2 if lab.INSIDE else 20) == 260
    assert len(host.pids()) == 2


def test_connections_wait_for_a_vmm_that_has_fallen_behind(server, visitor):
    host = server.create("host.handler", MemorySize=1024)
    visitor.crowd(host.name, 1)
    assert visitor.answered() == 1
    [pid] = host.pids()
    os.kill(pid, signal.SIGSTOP)
    for _ in range(200):
        visitor.crowd(host.name, 1)
    os.kill(pid, signal.SIGCONT)
    assert visitor.answered() == 201


def test_buffers_pass_whole_and_a_sender_waits_for_them_to_come_home(host, visitor):
    assert visitor.buffers(host.name) == host.name
    assert visitor.exhaust(host.name) == 12


def test_a_rewound_instance_is_a_new_peer_with_its_own_randomness(server):
    host, visitor = server.create("host.handler", Tags=FRESH), Visitor(server, Tags=FRESH)
    answers = []
    for _ in range(4):
        eventually(lambda: not host.pids("busy"))
        answers.append(visitor.who(host.name))
    assert [it["served"] for it in answers] == [1] * 4
    assert len({it["drawn"] for it in answers}) == 4
    assert len(host.pids()) == len(visitor.function.pids()) == 1
    assert [visitor.hold(host.name, text) for text in "ab"] == ["a", "b"]
    await_all_returned(server)


def test_names_reach_versions_and_aliases_of_the_same_account_alone(server, visitor):
    host = server.create("host.handler", FunctionName="Mixed_Case", Publish=True)
    server.client.create_alias(FunctionName=host.name, Name="live", FunctionVersion="1")
    assert visitor.who("mixed_case")["version"] == "$LATEST"
    assert visitor.who("live.Mixed_Case")["version"] == "1"
    assert visitor.who("Mixed_Case:1", WHO, "sdk")["version"] == "1"

    stranger = Visitor(server.account("stranger"))
    assert stranger.who(host.name) == "EHOSTUNREACH"
    assert stranger.who(f"{server.id}:function:{host.name}", WHO, "sdk") == "EACCES"
    assert "not found" in stranger.call(host.name, {})
    server.quickmatch("account", "rm", "stranger", "--force", check=True)


def test_a_connection_that_cannot_be_made_says_why(server, host, visitor):
    missing = visitor.attempt("who", "nobody")
    assert missing.value == "EHOSTUNREACH"
    assert "quickmatch: cannot connect to nobody: Function not found" in missing.log
    assert visitor.who("no body", WHO, "sdk") == "EINVAL"
    assert [visitor.who(host.name, port) for port in (1, LOOPBACK)] == ["ECONNREFUSED"] * 2

    broken = server.create("app.handler", make_zip({"app.py": "raise SystemExit(3)"}))
    assert "It failed to initialise" in visitor.attempt("who", broken.name).log
    eventually(lambda: not host.pids("busy"))
    server.client.put_function_concurrency(FunctionName=host.name, ReservedConcurrentExecutions=0)
    assert "reserved concurrency is 0" in visitor.attempt("who", host.name).log
    await_all_returned(server)


def test_an_instance_that_is_ended_keeps_its_connections_only_for_its_timeout(server, visitor):
    host = server.create("host.handler", Timeout=1)
    assert visitor.hold(host.name, "a") == "a"
    [old] = host.pids()
    assert server.http("DELETE", f"/v1/functions/{host.name}/instances")[0] == 204
    assert visitor.who(host.name)["served"] == 1
    eventually(lambda: old not in host.pids())
    eventually(lambda: shared_memory(server)["connection_ends"] == 1)
    assert visitor.hold(host.name, "b") == "ECONNRESET"


def test_a_connection_from_init_is_never_cloned(server, host):
    visitor = Visitor(server, Environment={"Variables": {"AT_INIT": host.name}})
    reason = server.client.get_function_configuration(FunctionName=visitor.name)["StateReason"]
    assert "keeps a connection to another function" in reason
    assert visitor.hold("unused", "works") == "works"


def test_a_function_invokes_another_by_name(host, visitor):
    assert visitor.call(host.name, {"a": 1}) == {"served": 0, "event": {"a": 1}}
    assert visitor.call(host.name, {"fail": "on purpose"}) == "on purpose"
    assert visitor.call_large(host.name, 5 * MIB) == 5 * MIB
    assert visitor.call_large(host.name, 7 * MIB) == "The event is over 6291556 bytes"
    figures = host.figures()
    assert (figures["cold"] + figures["warm"], figures["errors"]) == (3, 1)


def test_node_serves_and_fetches_with_no_sdk(server, host, visitor):
    code = make_zip({"server.mjs": (REPOSITORY / "tests/functions/server.mjs").read_bytes()})
    node = server.create("server.handler", code, Runtime="nodejs20.x", Tags=FRESH, MemorySize=256)
    assert len({visitor.fetch(node.name) for _ in range(3)}) == 3
    assert node.step({"name": host.name}).value == "/from/node"


def test_unmodified_redis_serves_its_unmodified_client(server):
    def package(name, script):
        program = Path(shutil.which(name))
        words = [line.split() for line in run("ldd", program).stdout.splitlines()]
        libraries = {f"lib/{it[0]}": Path(it[2]).read_bytes() for it in words if "=>" in it}
        return make_zip({name: program.read_bytes(), **libraries, **script})

    bootstrap = {"bootstrap": "#!/bin/sh\nexec ./redis-server --save '' --protected-mode no"}
    code, tags = package("redis-server", bootstrap), {"quickmatch:service": "6379"}
    redis = server.create("none", code, Runtime="provided.al2023", Tags=tags)
    source = """import subprocess
def handler(event, context):
    return subprocess.check_output(["./redis-cli", *event], text=True).strip()"""
    client = server.create("app.handler", package("redis-cli", {"app.py": source}))

    def command(*words):
        eventually(lambda: not redis.pids("busy"))
        return client.invoke(["-h", f"{redis.name}.quickmatch.internal", *words]).value

    assert command("-r", "1000", "INCR", "count").split()[-1] == "1000"
    assert command("GET", "count") == "1000"
    assert "takes connections on port 6379" in refusal(redis.invoke)[2]


def test_the_examples_of_the_three_sdks_work_together(server, tmp_path):
    create_program(server, compile_c(SHOUT, tmp_path / "shout"), SERVICE, FunctionName="shout")
    create_program(server, TARGET / "release/examples/histogram", SERVICE, FunctionName="histogram")
    code = shutil.copytree(REPOSITORY / "examples/shared-python", tmp_path / "shared-python")
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:"]
    run(*pip, "-r", code / "requirements.txt", "--target", code, check=True)
    done = server.quickmatch("deploy", code, "--timeout", "60")
    assert done.returncode == 0, done.stderr
    done = server.quickmatch("invoke", "shared-python", '{"side": 3000}')
    assert done.stdout.strip() == '{"title": "A DIAGONAL", "white_pixels": 3000}', done.stderr
    await_all_returned(server)
