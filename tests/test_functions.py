"""Creating, reading, listing and deleting functions, and who may."""

import base64
import hashlib
import json
import random
import struct

import pytest

from harness import PYTHON, ROLE, make_zip, refusal, source_zip

FUNCTIONS = "/2015-03-31/functions"


def test_a_function_reads_back_as_it_was_created(server):
    code = source_zip("basics.echo")
    settings = {
        "FunctionName": "described",
        "Description": "Says it back",
        "MemorySize": 256,
        "Timeout": 7,
        "Environment": {"Variables": {"COLOUR": "green"}},
    }
    server.create("basics.echo", code, Tags={"team": "blue"}, **settings)
    expected = settings | {
        "FunctionArn": "arn:aws:lambda:us-east-1:000000000000:function:described",
        "Runtime": PYTHON,
        "Role": ROLE,
        "Handler": "basics.echo",
        "CodeSize": len(code),
        "CodeSha256": base64.b64encode(hashlib.sha256(code).digest()).decode(),
        "Version": "$LATEST",
    }
    found = server.client.get_function(FunctionName="described")
    [listed] = server.client.list_functions()["Functions"]
    assert found["Tags"] == {"team": "blue"}
    assert {key: found["Configuration"][key] for key in expected} == expected
    assert {key: listed[key] for key in expected} == expected


def test_a_deleted_function_is_gone_and_its_name_is_free(server):
    old, other = server.create("basics.count"), server.create("basics.count")
    assert old.invoke().value == 1
    server.client.delete_function(FunctionName=old.name)

    assert server.names() == [other.name]
    for operation in (server.client.get_function, server.client.delete_function):
        assert refusal(operation, FunctionName=old.name)[:2] == (404, "ResourceNotFoundException")
    assert refusal(old.invoke)[:2] == (404, "ResourceNotFoundException")
    assert server.create("basics.echo", FunctionName=old.name).invoke("new").value == "new"


def test_a_taken_name_is_a_conflict_and_keeps_its_function(server):
    first = server.create("basics.echo")
    refused = refusal(server.create, "basics.count", FunctionName=first.name)
    assert refused[:2] == (409, "ResourceConflictException")
    assert first.invoke("first").value == "first"


@pytest.mark.parametrize(
    ("settings", "code", "cause"),
    [
        ({"FunctionName": "../escape"}, "ValidationException", "functionName"),
        ({"MemorySize": 100_000}, "ValidationException", "memorySize"),
        ({"Timeout": 100_000}, "ValidationException", "timeout"),
        ({"Role": "admin"}, "ValidationException", "role"),
        ({"Runtime": "cobol85"}, "InvalidParameterValueException", "cobol85"),
        ({"Tags": {"quickmatch:isolation": "frsh"}}, "InvalidParameterValueException", "frsh"),
        (
            {"Environment": {"Variables": {"AWS_REGION": "moon"}}},
            "InvalidParameterValueException",
            "AWS_REGION",
        ),
        (
            {"Environment": {"Variables": {"BIG": "x" * 5000}}},
            "InvalidParameterValueException",
            "4KB",
        ),
    ],
)
def test_a_bad_setting_is_refused_by_name(server, settings, code, cause):
    status, found_code, message = refusal(server.create, "basics.echo", **settings)
    assert (status, found_code) == (400, code)
    assert cause in message
    assert server.names() == []


def bomb():
    return make_zip({"zeros": bytes(300 << 20)})


def lying_bomb():
    size, small = struct.pack("<I", 300 << 20), struct.pack("<I", 1000)
    return bomb().replace(size, small)


def files_of(folder):
    return {path: path.is_file() and path.stat().st_size for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("code", "status", "cause"),
    [
        pytest.param(lambda: b"def handler(): pass", 400, "unzip", id="not a zip"),
        pytest.param(lambda: source_zip("basics.echo")[:-30], 400, "unzip", id="cut short"),
        pytest.param(lambda: make_zip({"../app.py": ""}), 400, "escapes", id="escaping"),
        pytest.param(lambda: make_zip({"/app.py": ""}), 400, "absolute", id="absolute"),
        pytest.param(bomb, 400, "Unzipped size", id="bomb"),
        pytest.param(lying_bomb, 400, "damaged", id="lying bomb"),
        pytest.param(lambda: random.Random(1).randbytes(52_428_801), 413, "bytes", id="too large"),
    ],
)
def test_a_bad_zip_is_refused_and_leaves_nothing(server, code, status, cause):
    bystander = server.create("basics.echo")
    before = files_of(server.data_dir)
    found_status, _, message = refusal(server.create, "app.handler", code())
    assert found_status == status
    assert cause in message
    assert files_of(server.data_dir) == before
    assert server.names() == [bystander.name]
    assert bystander.invoke("still here").value == "still here"


def test_an_error_has_lambdas_shape_on_the_wire(server):
    status, headers, body = server.http("GET", f"{FUNCTIONS}/absent")
    assert (status, headers["x-amzn-ErrorType"]) == (404, "ResourceNotFoundException")
    assert headers["x-amzn-RequestId"]
    error = {key.lower(): value for key, value in json.loads(body).items()}
    arn = "arn:aws:lambda:us-east-1:000000000000:function:absent"
    assert error == {"type": "User", "message": f"Function not found: {arn}"}


def test_a_signature_needs_the_right_keys(server):
    wrong_secret = server.connect(secret="wrong").list_functions
    wrong_key = server.connect(key_id="AKIAUNKNOWN").list_functions
    assert refusal(wrong_secret)[:2] == (403, "InvalidSignatureException")
    assert refusal(wrong_key)[:2] == (403, "UnrecognizedClientException")


def test_a_signature_covers_the_payload(server):
    function = server.create("basics.count")
    client = server.connect()
    client.meta.events.register("before-send", lambda request, **_: setattr(request, "body", b"2"))
    refused = refusal(client.invoke, FunctionName=function.name, Payload=b"1")
    assert refused[:2] == (403, "InvalidSignatureException")
    assert function.invoke().value == 1


def test_the_health_check_is_open_to_strangers(server):
    assert server.http("GET", "/healthz", headers={})[0] == 200
