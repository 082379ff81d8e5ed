"""Function URLs, and results that are streamed."""

import base64
import http.client
import json
from urllib.parse import urlencode, urlsplit

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from harness import FRESH, PATIENCE, REPOSITORY, make_zip


def publish(function, **config):
    create = function.server.client.create_function_url_config
    return create(FunctionName=function.name, **{"AuthType": "NONE"} | config)["FunctionUrl"]


def visit(url, method="GET", body=None, headers=None, **query):
    """The response, unread. Whatever the URL's host, it is asked for on loopback."""
    place = urlsplit(url + (f"?{urlencode(query)}" if query else ""))
    connection = http.client.HTTPConnection("127.0.0.1", place.port, timeout=PATIENCE)
    headers = {"Host": place.netloc, "Connection": "close"} | (headers or {})
    connection.request(method, place._replace(scheme="", netloc="").geturl(), body, headers)
    return connection.getresponse()


@pytest.fixture
def trickle(server):
    def create(**settings):
        code = make_zip({"index.mjs": (REPOSITORY / "tests/functions/trickle.mjs").read_text()})
        return server.create(
            "index.handler", code, Runtime="nodejs20.x", MemorySize=512, **settings
        )

    return create


def stream(function, **event):
    invoke = function.server.client.invoke_with_response_stream
    return iter(
        invoke(FunctionName=function.name, Payload=json.dumps(event), LogType="Tail")["EventStream"]
    )


def whole(events):
    *chunks, end = events
    return b"".join(each["PayloadChunk"]["Payload"] for each in chunks), end["InvokeComplete"]


def test_a_request_becomes_lambdas_event(server):
    url = publish(server.create("web.handler"))
    headers = {"Cookie": "a=1; b=2", "Content-Type": "image/png", "Authorization": "Basic own"}
    event = json.load(visit(url + "a%20b/c?x=1&x=2&y=%26", "PUT", b"\xff\0", headers))
    assert (event["rawPath"], event["rawQueryString"]) == ("/a%20b/c", "x=1&x=2&y=%26")
    assert (event["queryStringParameters"], event["cookies"]) == (
        {"x": "1,2", "y": "&"},
        ["a=1", "b=2"],
    )
    assert (base64.b64decode(event["body"]), event["isBase64Encoded"]) == (b"\xff\0", True)
    assert event["headers"]["authorization"] == "Basic own"
    described = event["requestContext"]["http"]
    assert [described[key] for key in ("method", "path", "sourceIp")] == [
        "PUT",
        "/a b/c",
        "127.0.0.1",
    ]
    assert (
        json.load(visit(url, "POST", "é".encode(), {"Content-Type": "text/plain"}))["body"] == "é"
    )
    assert visit(url, "POST", bytes(5 << 20)).status == 413


def test_a_result_becomes_the_response_and_cannot_forge_a_header(server):
    function = server.create("web.handler")
    url, headers = publish(function), {"X-Note": "a\r\nX-Forged: 1", "Content-Length": 1}
    result = {
        "statusCode": 418,
        "headers": headers,
        "cookies": ["a=1", "b=2"],
        "body": "/wA=\n",
        "isBase64Encoded": True,
    }
    response = visit(url, result=json.dumps(result))
    assert (response.status, response.read()) == (418, b"\xff\0")
    assert (response.headers["X-Note"], response.headers["X-Forged"]) == (
        "a%0D%0AX-Forged: 1",
        None,
    )
    assert response.headers.get_all("Set-Cookie") == ["a=1", "b=2"]
    assert visit(url, result='"plain"').read() == b"plain"
    for bad in ['{"statusCode": 99}', "not JSON, so the handler raises"]:
        assert visit(url, result=bad).status == 502
    assert any("statusCode is not" in text for text in function.log())


def test_a_private_url_takes_its_accounts_signature_and_hides_its_token(server):
    url, env = publish(server.create("web.handler"), AuthType="AWS_IAM") + "a%20b//c", server.env
    request = AWSRequest("POST", url, data=b"signed")
    keys = Credentials(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"])
    SigV4Auth(keys, "lambda", "us-east-1").add_auth(request)
    event = json.load(visit(url, "POST", b"signed", dict(request.headers)))
    assert event["requestContext"]["authorizer"]["iam"]["accountId"] == "000000000000"
    assert visit(url, "POST", b"forged", dict(request.headers)).status == 403
    assert visit(url).status == 403
    body = visit(url, headers={"Authorization": f"Bearer {env['QUICKMATCH_TOKEN']}"}).read()
    assert b"rawPath" in body
    assert env["QUICKMATCH_TOKEN"].encode() not in body


def test_a_url_that_is_closed_while_a_body_arrives_is_closed_to_it(server):
    function = server.create("web.handler")

    def body():
        yield b"half"
        server.client.update_function_url_config(FunctionName=function.name, AuthType="AWS_IAM")
        yield b"the rest"

    assert visit(publish(function), "POST", body()).status == 403


def test_cors_grants_only_what_is_listed(server):
    function = server.create("web.handler")
    cors = {"AllowOrigins": ["https://app.test"], "AllowMethods": ["PUT"], "AllowHeaders": ["x-a"]}
    url = publish(function, Cors=cors | {"MaxAge": 60})

    def granted(origin="https://app.test", method="PUT", header="X-A"):
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": header}
        return visit(url, "OPTIONS", headers={"Origin": origin} | asked).headers[
            "Access-Control-Max-Age"
        ]

    assert [
        granted(),
        granted("https://other.test"),
        granted(method="DELETE"),
        granted(header="X-B"),
    ] == ["60", None, None, None]
    assert function.pids() == []
    response = visit(url, headers={"Origin": "https://app.test"})
    assert response.headers["Access-Control-Allow-Origin"] == "https://app.test"


def test_under_a_domain_each_url_has_a_host_and_all_its_paths(own_server):
    server = own_server("--url-domain", "fn.test")
    url = publish(server.create("web.handler"))
    assert urlsplit(url).hostname.endswith(".fn.test")
    for path in ["healthz", "v1/accounts"]:
        assert json.load(visit(url + path))["rawPath"] == f"/{path}"


@pytest.mark.parametrize("tags", [{}, FRESH], ids=["kept", "fresh"])
def test_a_stream_may_be_larger_than_a_result_and_reports_a_late_failure(trickle, tags):
    function = trickle(Tags=tags)
    body, end = whole(stream(function, mib=20))
    assert body == b"first" + b"".join(bytes([n]) * (1 << 20) for n in range(20)) + b"last"
    assert "ErrorCode" not in end
    assert b"REPORT" in base64.b64decode(end["LogResult"])
    body, end = whole(stream(function, then="fail"))
    assert (body, end["ErrorCode"]) == (b"first", "RangeError")
    assert function.invoke().body == b"firstlast"


def test_a_stream_arrives_while_its_handler_runs(trickle):
    function = trickle(Timeout=3)
    events = stream(function, then="hang")
    assert next(events)["PayloadChunk"]["Payload"] == b"first"
    assert function.figures()["busy"] == 1
    assert whole(events)[1]["ErrorCode"] == "Sandbox.Timedout"


def test_a_stream_has_a_limit(trickle):
    *_, end = (event.get("InvokeComplete") for event in stream(trickle(), mib=201))
    assert end["ErrorCode"] == "Function.ResponseSizeTooLarge"


def test_a_url_streams_and_breaks_off_if_the_function_fails(trickle):
    url = publish(trickle(), InvokeMode="RESPONSE_STREAM")
    response = visit(url, head=json.dumps({"statusCode": 201, "headers": {"X-A": "b"}}))
    assert (response.status, response.headers["X-A"], response.read()) == (201, "b", b"firstlast")
    assert visit(url, then="hang").read(5) == b"first"
    with pytest.raises((http.client.IncompleteRead, http.client.RemoteDisconnected)):
        visit(url, then="fail").read()
