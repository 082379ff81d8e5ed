"""Accounts: what keeps them apart, their quotas and keys, and TLS."""

import json
import re
import ssl
import urllib.error
import urllib.request

import pytest

from clients import sts
from harness import (
    PYTHON,
    REPOSITORY,
    ROLE,
    Function,
    eventually,
    has_ended,
    make_zip,
    refusal,
    run,
)
from vms import call, create, listed, refused

# What stands for each parameter, under the first word of a route that has it.
VICTIM = {
    "name": "mine",
    "other": "mine",
    "alias": "live",
    "statement": "s",
    "version": "1",
    "account": "owner",
    "port": "1",
    "position": "0",
}

# The routes that take a name for something new, and so would make the caller's own.
MAKING = {"PUT /v1/uploads/{name}", "DELETE /2018-10-31/layers/{name}/versions/{version}"}

# One body that every route of Lambda's can read, so that only the name is left to refuse.
GRANT = {"StatementId": "s", "Action": "*", "Principal": "*"}
BODY = GRANT | {"Name": "live", "FunctionVersion": "1", "AuthType": "NONE", "Tags": {}}
BODY |= {"ReservedConcurrentExecutions": 0, "ProvisionedConcurrentExecutions": 1}
OWN_BODIES = {
    "snapshot": {"name": "copy"},
    "clones": {"count": 1},
    "push": {"tier": "t"},
    "pull": {"tier": "t"},
    "console": {},
    "ports": {"ports": []},
}


@pytest.fixture
def server(own_server):
    return own_server()


def furnish(owner):
    """Gives an account one of everything, all called `mine`."""
    client, named = owner.client, {"FunctionName": "mine"}
    function = owner.create("witness.handler", **named, Publish=True, Tags={"secret": "tag"})
    client.create_alias(**named, Name="live", FunctionVersion="1")
    client.add_permission(**named, **GRANT)
    client.put_function_event_invoke_config(**named)
    client.publish_layer_version(LayerName="mine", Content={"ZipFile": make_zip({"a": ""})})
    url = client.create_function_url_config(**named, AuthType="AWS_IAM")["FunctionUrl"]
    function.invoke({"secret": "line"})
    call(owner, "PUT", "/v1/uploads/mine", b"bytes", 201)
    vm = create(owner, unikernel={"command": ["sleep", "600"]})
    vm.snapshot("mine")
    return function, vm, url.removeprefix(owner.env["AWS_ENDPOINT_URL"])


def test_every_route_refuses_strangers_and_shows_another_account_nothing(server):
    owner, other = server.account("owner"), server.account("other")
    function, vm, url = furnish(owner)
    arn = f"arn:aws:lambda:us-east-1:{owner.id}"
    description = call(server, "GET", "/v1/openapi.json")
    routes = [
        f"{method.upper()} {path}" for path, item in description["paths"].items() for method in item
    ]
    routes += description["x-aws-routes"]
    assert len(routes) > 80

    def holdings():
        kinds = {kind: listed(owner, kind) for kind in ("vms", "templates", "uploads", "functions")}
        found = owner.client.get_function(FunctionName="mine")
        layers = owner.client.list_layers()["Layers"]
        return (
            kinds,
            found["Configuration"],
            found["Tags"],
            layers,
            vm.info["state"],
            function.pids(),
        )

    eventually(lambda: "function:mine:1" in listed(owner, "templates"))
    before = holdings()
    for route in routes:
        method, pattern = route.split()
        path = re.sub(r"{(\w+)}", lambda name, id=vm.id: (VICTIM | {"id": id})[name[1]], pattern)
        path += "?Qualifier=live" if "provisioned" in path else ""
        body = OWN_BODIES.get(path.split("/")[-1], {}) if path.startswith("/v1") else BODY
        body = json.dumps(body).encode()
        for headers in [{}, {"Authorization": "Bearer wrong"}]:
            assert server.http(method, path, body, headers)[0] == 403, route

        status, _, reply = other.http(method, path, body)
        if pattern.startswith(("/v1/accounts", "/v1/nodes")):
            assert status == 403, route
        elif "{" not in pattern:
            assert not re.search(f"mine|{vm.id}|{owner.id}".encode(), reply), route
        elif route in MAKING:
            assert status in (201, 204), route
            other.http("DELETE", path)
        elif (
            route in ("PUT /v1/functions/{name}", "PUT /v1/templates/{name}") or "/layers/" in route
        ):
            assert status in (400, 404) or reply == b'{"LayerVersions":[]}', (route, reply)
        else:
            assert status == 404, (route, reply)
        if re.match(r"/(v1/functions|20.*)/{name}", pattern):
            kind = "layer" if "/layers/" in pattern else "function"
            assert other.http(method, path.replace("mine", f"{arn}:{kind}:mine"), body)[0] == 403, (
                route
            )

    assert [each.http("GET", url)[0] for each in (other, server, owner)] == [403, 403, 200]
    assert server.http("GET", "/code/" + "A" * 99, headers={})[0] == 403
    assert holdings() == before


def test_two_accounts_have_functions_of_one_name_and_share_no_page_of_them(server):
    tenants = [server.account(name) for name in ("first", "second")]
    functions = [each.create("origin.handler", FunctionName="same") for each in tenants]
    assert len({function.invoke().value for function in functions}) == 2
    for tenant in tenants:
        assert sts(tenant.env).get_caller_identity()["Account"] == tenant.id
        assert call(tenant, "GET", "/v1/templates/function:same")["pages"]["shared"] < 100
    assert server.names() == []
    wrong = sts(server.env | {"AWS_ACCESS_KEY_ID": "other"})
    assert refusal(wrong.get_caller_identity)[:2] == (403, "InvalidClientTokenId")


def test_each_quota_holds_and_can_be_raised(server):
    small = ["--functions", "1", "--code", "1", "--queue", "1", "--vms", "1", "--concurrency", "0"]
    tenant = server.account("small", *small)
    function = tenant.create("basics.echo")
    heavy = {"ZipFile": make_zip({"noise": ssl.RAND_bytes(1 << 20)})}
    event = {
        "FunctionName": function.name,
        "InvocationType": "Event",
        "Payload": json.dumps("x" * 600_000),
    }
    tenant.client.invoke(**event)
    for operation, request, cause in [
        (
            tenant.client.publish_version,
            {"FunctionName": function.name},
            "1 functions and versions",
        ),
        (
            tenant.client.publish_layer_version,
            {"LayerName": "a", "Content": heavy},
            "1 MiB of code",
        ),
        (tenant.client.invoke, event, "1 MiB of events"),
        (function.invoke, {}, "concurrency is 0"),
    ]:
        assert cause in refusal(operation, **request)[2]
    program = {"unikernel": {"command": ["sleep", "600"]}}
    create(tenant, **program)
    assert "account may have 1 VMs" in refused(tenant, "POST", "/v1/vms", program, 429)

    assert server.quickmatch("account", "set", "small", "--concurrency", "2").returncode == 0
    eventually(lambda: function.figures()["queued"] == 0)
    tenant.client.invoke(**event)
    assert re.search(r"small +\d{12} +\w+ +2 +1 ", server.quickmatch("account", "ls").stdout)


def test_an_account_cannot_hold_up_another_or_work_on_past_its_quota(server):
    greedy = server.account("greedy", "--concurrency", "1")
    asleep = {"ZipFile": make_zip({"app.py": "import time\ntime.sleep(900)"})}
    settings = {"Runtime": PYTHON, "Role": ROLE, "Handler": "app.none", "Timeout": 900}
    names = [f"asleep-{number}" for number in range(10)]
    for name in names:
        greedy.client.create_function(FunctionName=name, Code=asleep, **settings)
    assert server.create("basics.echo").invoke(1).value == 1
    for name in names:
        greedy.client.delete_function(FunctionName=name)
    eventually(lambda: not list((server.data_dir / "code" / greedy.id).iterdir()))

    script = (REPOSITORY / "examples/hello-shell/bootstrap").read_text()
    assert script.count("\ndone") == 1
    code = make_zip({"bootstrap": script.replace("\ndone", "\nsleep 50\ndone")})
    lingering = greedy.create("unused", code, Runtime="provided.al2023")
    assert lingering.invoke("a").value == "A"
    eventually(lambda: lingering.figures()["busy"] == 1)
    assert refusal(lingering.invoke)[0] == 429


def test_a_key_is_replaced_at_once_or_after_its_grace(server):
    def works(tenant):
        status = tenant.http("GET", "/v1/functions")[0]
        assert status == 200 or refusal(tenant.names)[0] == 403
        return status == 200

    first = server.account("team")
    second = first.account("team", "--grace", "600", action="rotate")
    assert [works(first), works(second), second.names()] == [True, True, []]
    assert "has been replaced" in first.quickmatch("account", "rotate", "team").stderr
    third = server.account("team", action="rotate")
    assert [works(first), works(second), works(third)] == [False, False, True]
    third.account("team", "--grace", "1", action="rotate")
    eventually(lambda: not works(third))

    operator = server.account("operator", action="rotate")
    assert not works(server)
    server.stop()
    server.start()
    assert server.env["QUICKMATCH_TOKEN"] == operator.env["QUICKMATCH_TOKEN"]


def test_an_account_is_removed_with_all_that_it_owns_only_by_force(server):
    owner = server.account("owner", "--id", "111122223333")
    function, _, _ = furnish(owner)
    [pid] = function.pids()
    for args, cause in [
        (["rm", "owner"], "functions: 1, layers: 1, VMs: 1, uploads: 1"),
        (["rm", "operator", "--force"], "cannot be removed"),
        (["add", "owner"], "exists"),
        (["add", "../up"], "name"),
        (["add", "open", "--allow", "anywhere"], "anywhere"),
    ]:
        assert cause in server.quickmatch("account", *args).stderr
    assert server.quickmatch("account", "rm", "owner", "--force").returncode == 0
    assert refusal(function.invoke)[0] == 403
    eventually(lambda: has_ended(pid))
    assert not [path for path in server.data_dir.glob("[cv]*/111122223333/**/*") if path.is_file()]

    heir = server.account("heir", "--id", "111122223333")
    assert [listed(heir, kind) for kind in ("functions", "vms", "templates", "uploads")] == [[]] * 4
    assert heir.client.list_layers()["Layers"] == []


def test_every_client_speaks_tls_and_checks_the_certificate(own_server, tmp_path, monkeypatch):
    for name in ("own", "other"):
        new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        run(
            *new.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files, cwd=tmp_path, check=True
        )
    server = own_server(
        "--tls-certificate", tmp_path / "own.pem", "--tls-key", tmp_path / "own.key"
    )
    endpoint = server.env["AWS_ENDPOINT_URL"]
    assert endpoint.startswith("https://")
    monkeypatch.setenv("AWS_CA_BUNDLE", server.env["AWS_CA_BUNDLE"])
    name = server.create("basics.echo").name
    assert Function(server, name).invoke(1).value == 1
    assert name in server.aws("list-functions").stdout
    assert server.quickmatch("invoke", name, "[2]").stdout == "[2]\n"

    (tmp_path / "mem").write_bytes(ssl.RAND_bytes(20 << 20))
    files = ["--name", "sent", "--mem", tmp_path / "mem", "--state", tmp_path / "own.pem"]
    assert server.quickmatch("snapshot", "import", *files).returncode == 0
    assert "already" in server.quickmatch("snapshot", "import", *files).stderr

    with pytest.raises(urllib.error.URLError, match="CERTIFICATE_VERIFY_FAILED"):
        urllib.request.urlopen(endpoint + "/healthz")
    server.env["AWS_CA_BUNDLE"] = str(tmp_path / "other.pem")
    assert "certificate" in server.quickmatch("invoke", name).stderr
