"""What an invocation carries in, and what it brings back."""

import base64
import json
import re

import pytest

from harness import FRESH, PYTHON, refusal

MAX_PAYLOAD = 6 * 1024 * 1024


def test_an_event_comes_back_as_it_went(server):
    event = {"text": 'é"\\\n\0😀', "numbers": [1, -2.5, 10**30], "nothing": None}
    assert server.create("basics.echo").invoke(event).value == event


def test_a_function_answers_to_its_name_and_its_arns(server):
    name = server.create("basics.echo").name
    partial = f"000000000000:function:{name}"
    for alias in (f"{name}:$LATEST", partial, f"arn:aws:lambda:us-east-1:{partial}"):
        response = server.client.invoke(FunctionName=alias, Payload=b"7")
        assert (response["Payload"].read(), response["ExecutedVersion"]) == (b"7", "$LATEST")


@pytest.mark.core
def test_a_handler_sees_what_it_would_on_lambda(server):
    variables = {"GREETING": 'a "b" = é\n', "TZ": "EST5"}
    function = server.create(
        "basics.describe", MemorySize=192, Timeout=100, Environment={"Variables": variables}
    )
    context = base64.b64encode(json.dumps({"custom": {"from": "tests"}}).encode()).decode()
    reply = function.invoke(ClientContext=context)
    seen = reply.value

    env = seen.pop("env")
    expected = variables | {
        "AWS_EXECUTION_ENV": f"AWS_Lambda_{PYTHON}",
        "AWS_LAMBDA_FUNCTION_NAME": function.name,
        "AWS_REGION": "us-east-1",
        "LAMBDA_TASK_ROOT": "/var/task",
        "_HANDLER": "basics.describe",
    }
    assert {name: env[name] for name in expected} == expected
    assert not {server.env["AWS_SECRET_ACCESS_KEY"], server.env["QUICKMATCH_TOKEN"]} & {
        *env.values()
    }
    assert 0 < seen.pop("remaining_ms") <= 101_000
    assert seen == {
        "cwd": "/var/task",
        "ids": [993, 990],
        "first_path": "/var/task",
        "version": PYTHON,
        "name": function.name,
        "arn": f"arn:aws:lambda:us-east-1:000000000000:function:{function.name}",
        "memory": "192",
        "request_id": reply.request_id,
        "custom": {"from": "tests"},
    }
    assert function.invoke().value["custom"] is None


def test_the_log_tail_frames_this_requests_output(server):
    function = server.create("basics.talk")
    function.invoke({"lines": ["earlier"]})
    reply = function.step({"lines": ["héllo"]})
    assert re.fullmatch(
        f"START RequestId: {reply.request_id} Version: \\$LATEST\n"
        "héllo\nto stderr\n"
        f"\\[WARNING\\]\t\\S+\t{reply.request_id}\tto the logger\n+"
        f"END RequestId: {reply.request_id}\n"
        f"REPORT RequestId: {reply.request_id}\tDuration: [\\d.]+ ms\tBilled Duration: \\d+ ms\t"
        "Memory Size: 128 MB\tMax Memory Used: [1-9]\\d* MB\\s*",
        reply.log,
    ), reply.log


def test_the_log_tail_is_the_last_4_kb_and_comes_only_when_asked_for(server):
    function = server.create("basics.talk")
    log = function.invoke({"lines": [f"line {n}" for n in range(5000)]}).log
    assert len(log) == 4096
    assert "line 4998\nline 4999\n" in log
    response = server.client.invoke(FunctionName=function.name, Payload=b'{"lines": []}')
    assert "LogResult" not in response


@pytest.mark.parametrize("tags", [{}, FRESH], ids=["warm", "fresh"])
def test_the_largest_payload_passes_both_ways(server, tags):
    function = server.create("basics.echo", Tags=tags)
    for first in (0, 1):
        event = "".join(f"{n:08x}" for n in range(first, first + MAX_PAYLOAD // 8))[:-2]
        intact = function.step(event).value == event
        assert intact


def test_an_oversized_event_is_refused_before_it_starts_anything(server):
    function = server.create("basics.count")
    assert refusal(function.invoke, "x" * (MAX_PAYLOAD + 1000))[:2] == (
        413,
        "RequestTooLargeException",
    )
    assert function.pids() == []
    assert function.invoke().value == 1


def test_an_oversized_result_is_the_functions_error(server):
    function = server.create("basics.produce")
    error = function.invoke({"length": MAX_PAYLOAD + 1000}).error
    assert error["errorType"] == "Function.ResponseSizeTooLarge"
    assert function.invoke({"length": 3}).value == "xxx"


def test_an_event_that_is_not_json_is_refused(server):
    name = server.create("basics.echo").name
    refused = refusal(server.client.invoke, FunctionName=name, Payload=b"{not json")
    assert refused[:2] == (400, "InvalidRequestContentException")


def test_a_dry_run_does_not_call_the_handler(server):
    function = server.create("basics.count")
    response = server.client.invoke(FunctionName=function.name, InvocationType="DryRun")
    assert response["StatusCode"] == 204
    assert function.invoke().value == 1
