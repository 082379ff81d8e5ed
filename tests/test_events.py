"""Asynchronous calls, and all that must outlast a server."""

import json
import os
import re
from pathlib import Path

import pytest

from harness import QUICKMATCH, Function, eventually, has_ended, make_zip, refusal, run, source_zip
from jails import Process
from vms import call

ARN = "arn:aws:lambda:us-east-1:000000000000:function:"


def send(function, event):
    request = {"FunctionName": function.name, "Payload": json.dumps(event)}
    reply = function.server.client.invoke(**request, InvocationType="Event")
    assert (reply["StatusCode"], reply["Payload"].read()) == (202, b"")
    return reply["ResponseMetadata"]["RequestId"]


def seen(function):
    return [json.loads(text[4:]) for text in function.log() if text.startswith("saw ")]


def drain(*functions):
    for function in functions:
        eventually(lambda function=function: function.figures()["queued"] == 0)


def direct(function, **destinations):
    config = {when: {"Destination": ARN + to.name} for when, to in destinations.items()}
    put = function.server.client.put_function_event_invoke_config
    put(FunctionName=function.name, DestinationConfig=config)


def test_a_failed_event_is_retried_twice_and_then_goes_to_its_destination(own_server):
    server = own_server("--retry-delay", "0")
    worker, good, bad = (server.create("witness.handler") for _ in range(3))
    direct(worker, OnSuccess=good, OnFailure=bad)
    failing, passing = {"fail": True}, {"result": [7]}
    request_id = send(worker, failing)
    send(worker, passing)
    drain(worker, good, bad)
    assert (seen(worker).count(failing), seen(worker).count(passing)) == (3, 1)
    assert worker.figures()["failed_events"] == 1

    [success], [failure] = seen(good), seen(bad)
    assert (success["requestContext"]["condition"], success["responsePayload"]) == ("Success", [7])
    assert failure["requestContext"] == {
        "requestId": request_id,
        "functionArn": f"{ARN}{worker.name}:$LATEST",
        "condition": "RetriesExhausted",
        "approximateInvokeCount": 3,
    }
    assert failure["requestPayload"] == failing
    assert failure["responseContext"]["functionError"] == "Unhandled"
    assert failure["responsePayload"]["errorType"] == "ValueError"


def test_events_wait_for_concurrency_and_none_means_that_they_fail(server):
    worker, bad = server.create("witness.handler"), server.create("witness.handler")
    direct(worker, OnFailure=bad)
    server.client.put_function_concurrency(FunctionName=worker.name, ReservedConcurrentExecutions=1)
    events = [{"seconds": 0.01, "result": number} for number in range(30)]
    for event in events:
        send(worker, event)
    drain(worker)
    assert seen(worker) == events
    server.client.put_function_concurrency(FunctionName=worker.name, ReservedConcurrentExecutions=0)
    send(worker, {})
    drain(worker, bad)
    assert [it["requestContext"]["condition"] for it in seen(bad)] == ["ZeroReservedConcurrency"]
    assert seen(worker) == events


def test_a_ring_of_destinations_is_cut(server):
    first, second = server.create("witness.handler"), server.create("witness.handler")
    direct(first, OnSuccess=second)
    direct(second, OnSuccess=first)
    send(first, {})
    eventually(lambda: any("16 destinations" in text for text in first.log()))
    assert (len(seen(first)), len(seen(second))) == (9, 8)


def test_what_cannot_be_queued_or_delivered_is_refused_by_name(server):
    function = server.create("witness.handler")
    assert refusal(send, function, "x" * (1 << 20))[:2] == (413, "RequestTooLargeException")
    assert refusal(send, Function(server, f"{function.name}:9"), {})[0] == 404
    for arn, cause in [
        ("arn:aws:sqs:us-east-1:000000000000:dead", "not supported"),
        (ARN + function.name, "for itself"),
        (ARN + "nobody", "is invalid"),
    ]:
        request = {
            "FunctionName": function.name,
            "DestinationConfig": {"OnFailure": {"Destination": arn}},
        }
        assert cause in refusal(server.client.put_function_event_invoke_config, **request)[2]


def test_a_kill_loses_no_deploy_or_event_and_leaves_no_vm_or_jail(own_server):
    server = own_server("--retry-delay", "3600")
    client, worker = server.client, server.create("witness.handler", Publish=True)
    named = {"FunctionName": worker.name}
    client.put_function_concurrency(**named, ReservedConcurrentExecutions=1)
    send(worker, {"fail": True})
    eventually(lambda: worker.figures()["errors"])
    # It holds the one turn until the kill, and is quick once the code has been replaced.
    send(worker, {"seconds": 50})
    [pid] = eventually(lambda: len(seen(worker)) == 2 and worker.pids("busy"))
    branches = Process(pid).branches()
    for number in range(100):
        send(worker, {"result": number})

    layer = client.publish_layer_version(LayerName="kept", Content={"ZipFile": make_zip({"a": ""})})
    client.create_alias(**named, Name="live", FunctionVersion="1")
    url = client.create_function_url_config(**named, AuthType="NONE")["FunctionUrl"].split("/")[-2]
    quick = "import json\ndef handler(event, context): print('saw', json.dumps(event))"
    client.update_function_code(**named, ZipFile=make_zip({"witness.py": quick}))
    server.kill()
    eventually(lambda: has_ended(pid))
    server.start()

    assert not any(Path(branch).exists() for branch in branches)
    eventually(lambda: worker.figures()["queued"] == 1)
    assert {event.get("result") for event in seen(worker)} >= set(range(100))
    assert (seen(worker).count({"seconds": 50}), seen(worker).count({"fail": True})) == (2, 1)
    assert worker.invoke({"fail": True}).value is None
    assert worker.invoke({"fail": True}, Qualifier="live").failed
    assert server.client.get_layer_version_by_arn(Arn=layer["LayerVersionArn"])["Version"] == 1
    assert server.http("GET", f"/url/{url}/", headers={})[0] == 200


def test_a_later_function_of_the_same_name_gets_no_event_or_line_of_an_earlier_one(own_server):
    server = own_server("--retry-delay", "2")
    first = server.create("witness.handler")
    send(first, {"fail": True})
    eventually(lambda: seen(first))
    server.client.delete_function(FunctionName=first.name)
    second = server.create("witness.handler", source_zip("witness"), FunctionName=first.name)
    send(second, {"fail": True, "result": "own"})
    # Its own retry is due after the other's.
    eventually(lambda: len(seen(second)) == 2)
    assert {event.get("result") for event in seen(second)} == {"own"}
    assert len(os.listdir(server.data_dir / "logs")) == 2


def test_an_event_that_grew_too_old_while_the_server_was_down_is_given_up(own_server):
    server = own_server("--retry-delay", "3600")
    worker, bad = server.create("witness.handler"), server.create("witness.handler")
    direct(worker, OnFailure=bad)
    send(worker, {"fail": True})
    path = server.data_dir / "events.redb"
    eventually(lambda: b'"attempts":1' in path.read_bytes())
    server.stop()
    path.write_bytes(re.sub(rb'("received"|"due"):"\d{4}', rb'\1:"2000', path.read_bytes()))
    server.start()
    assert eventually(lambda: seen(bad))[0]["requestContext"]["condition"] == "EventAgeExceeded"
    assert len(seen(worker)) == 1


def serve(data_dir):
    done = run(QUICKMATCH, "serve", "--listen", "127.0.0.1:0", "--data-dir", data_dir)
    assert done.returncode == 1
    return done.stderr


def test_a_second_server_on_a_folder_is_refused(server):
    assert "another server is using it" in serve(server.data_dir)
    assert call(server, "GET", "/v1/functions")["functions"] == []


@pytest.mark.parametrize(
    ("name", "mark", "called"),
    [
        ("logs/format.json", b'"format":1', "logs/format.json is in format 2"),
        ("metadata.redb", b'"format":1', "accounts/000000000000 is in format 2"),
        ("templates/node", b"1\n", "templates/node"),
    ],
)
def test_data_in_a_newer_format_is_refused_by_name(own_server, name, mark, called):
    server = own_server()
    server.stop()
    path = server.data_dir / name
    old = path.read_bytes()
    path.write_bytes(old.replace(mark, mark.replace(b"1", b"2")))
    assert called in serve(server.data_dir)
    path.write_bytes(old)
    server.start()
