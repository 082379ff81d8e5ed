"""Updates, versions, aliases, tags and concurrency, beyond what test_clients.py shows."""

import functools
import os
import resource
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import (
    FRESH,
    QUICKMATCH,
    Function,
    eventually,
    has_ended,
    make_zip,
    refusal,
    source_zip,
)
from vms import listed


def edition(text):
    return source_zip("edition", {"edition": text})


def test_no_call_fails_or_goes_back_while_code_and_settings_change(server):
    function = server.create("edition.handler", edition("0"))
    named, done = {"FunctionName": function.name}, threading.Event()

    def call():
        seen = []
        while not done.is_set() and len(seen) < 100_000:
            seen.append(int(function.invoke().value["code"]))
        return seen

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            for number in map(str, range(1, 5)):
                server.client.update_function_code(**named, ZipFile=edition(number))
                function.wait("function_updated")
                colour = {"Variables": {"COLOUR": number}}
                server.client.update_function_configuration(**named, Environment=colour)
                function.wait("function_updated_v2")
                reply = function.invoke().value
                assert (reply["code"], reply["colour"]) == (number, number)
        finally:
            done.set()
    for seen in (caller.result() for caller in callers):
        assert seen == sorted(seen)
        assert len(set(seen)) > 1


def test_the_old_revision_serves_until_the_new_one_is_ready(server):
    function = server.create("edition.handler")
    named = {"FunctionName": function.name}
    function.invoke()
    [pid] = function.pids()
    hung = {"Variables": {"INIT_SECONDS": "3", "COLOUR": "new"}}
    changed = server.client.update_function_configuration(**named, Environment=hung)
    assert (changed["State"], changed["LastUpdateStatus"]) == ("Active", "InProgress")
    assert function.step().value["colour"] is None
    assert refusal(server.client.update_function_code, **named, ZipFile=edition("x"))[0] == 409
    function.wait("function_updated_v2")
    assert function.invoke().value["colour"] == "new"
    eventually(lambda: has_ended(pid))


def test_a_host_that_cannot_write_keeps_the_old_revision_and_recovers_by_itself(own_server):
    server = own_server(program=["env", "--ignore-signal=XFSZ", QUICKMATCH])
    function = server.create("edition.handler")
    named, client = {"FunctionName": function.name}, server.client
    function.invoke()
    event = named | {"InvocationType": "Event"}
    slow = {"Variables": {"INIT_SECONDS": "2", "COLOUR": "new"}}
    client.update_function_configuration(**named, Environment=slow)
    before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        found = functools.partial(client.get_function_configuration, **named)
        eventually(lambda: found()["LastUpdateStatus"] == "Failed")
        assert (found()["State"], function.step().value["colour"]) == ("Active", None)
        assert refusal(client.invoke, **event)[0] == 500
        assert refusal(client.publish_version, **named)[0] == 500
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)
    assert client.invoke(**event)["StatusCode"] == 202
    assert client.publish_version(**named)["Version"] == "1"
    eventually(lambda: function.invoke().value["colour"] == "new")


def test_a_deploy_keeps_a_tag_that_was_set_while_it_ran(server, tmp_path):
    function = server.create("edition.handler", Tags={"old": "1"})
    (tmp_path / "app.zip").write_bytes(
        make_zip({"edition.py": "import time\nprint('begun')\ntime.sleep(3)\nhandler = min"})
    )
    flags = ["--name", function.name, "--tag", "old=", "--tag", "new=1"]
    with ThreadPoolExecutor() as pool:
        deploy = pool.submit(server.quickmatch, "deploy", tmp_path / "app.zip", *flags)
        eventually(lambda: "begun" in function.log())
        server.client.tag_resource(Resource=function.name, Tags=FRESH)
    assert deploy.result().returncode == 0
    assert server.client.list_tags(Resource=function.name)["Tags"] == FRESH | {"new": "1"}


def test_an_update_that_is_refused_or_only_tried_changes_nothing(server):
    function = server.create("edition.handler", edition("kept"))
    named, client = {"FunctionName": function.name}, server.client
    before = client.get_function_configuration(**named)["RevisionId"]
    client.update_function_code(**named, ZipFile=edition("tried"), DryRun=True)
    for operation, request, status, cause in [
        (client.update_function_code, {"ZipFile": b"no zip"}, 400, "unzip"),
        (
            client.update_function_code,
            {"ZipFile": edition("x"), "RevisionId": "old"},
            412,
            "Revision",
        ),
        (client.update_function_code, {"S3Bucket": "code", "S3Key": "k"}, 400, "not supported"),
        (client.update_function_code, {"ImageUri": "a/b"}, 400, "PackageType"),
        (client.update_function_configuration, {"Layers": ["arn:x"]}, 400, "layers"),
        (client.publish_version, {"CodeSha256": "other"}, 400, "CodeSHA256"),
        (client.delete_function, {"Qualifier": "$LATEST"}, 400, "cannot be deleted"),
    ]:
        refused = refusal(operation, **named, **request)
        assert (refused[0], cause in refused[2]) == (status, True), refused
    assert client.get_function_configuration(**named)["RevisionId"] == before
    assert function.invoke().value["code"] == "kept"


def test_an_alias_splits_its_calls_and_holds_its_versions(server):
    function = server.create("edition.handler", edition("one"), Publish=True)
    named, client = {"FunctionName": function.name}, server.client
    assert client.publish_version(**named)["Version"] == "1"
    client.update_function_code(**named, ZipFile=edition("two"), Publish=True)
    function.wait("published_version_active", Qualifier="2")
    assert f"function:{function.name}:2" in listed(server, "templates")

    def route(operation, version, weights):
        routing = {"AdditionalVersionWeights": weights}
        return operation(**named, Name="live", FunctionVersion=version, RoutingConfig=routing)

    for version, weights, status in [
        ("9", {}, 404),
        ("1", {"1": 0.5}, 400),
        ("$LATEST", {"1": 0.5}, 400),
    ]:
        assert refusal(route, client.create_alias, version, weights)[0] == status
    route(client.create_alias, "1", {"2": 0.2})
    assert refusal(route, client.create_alias, "1", {})[0] == 409
    calls = (client.invoke(**named, Qualifier="live")["ExecutedVersion"] for _ in range(400))
    # Six standard deviations either way.
    assert 32 < Counter(calls)["2"] < 128
    assert refusal(client.delete_function, **named, Qualifier="2")[0] == 409
    route(client.update_alias, "1", {"2": 0.5})
    ahead = named | {"Qualifier": "live"}
    client.put_provisioned_concurrency_config(**ahead, ProvisionedConcurrentExecutions=3)
    eventually(lambda: client.get_provisioned_concurrency_config(**ahead)["Status"] == "READY")
    assert [len(Function(server, f"{function.name}:{n}").pids()) for n in "12"] == [2, 1]
    route(client.update_alias, "1", {"2": 1.0})
    assert function.invoke(Qualifier="live").value["code"] == "two"

    client.delete_alias(**named, Name="live")
    client.delete_function(**named, Qualifier="2")
    assert f"function:{function.name}:2" not in listed(server, "templates")
    assert client.publish_version(**named)["Version"] == "3"


def test_every_list_pages(server):
    client, named = server.client, {"FunctionName": server.create("basics.echo", Publish=True).name}
    server.create("basics.echo")
    for name in "abc":
        client.create_alias(**named, Name=name, FunctionVersion="1")
        client.create_function_url_config(**named, Qualifier=name, AuthType="AWS_IAM")
        client.put_function_event_invoke_config(**named, Qualifier=name)
        for layer in (f"paged-{name}", "paged-a"):
            client.publish_layer_version(LayerName=layer, Content={"ZipFile": make_zip({name: ""})})
    for operation, request, key, count in [
        ("list_functions", {}, "Functions", 2),
        ("list_functions", {"FunctionVersion": "ALL"}, "Functions", 3),
        ("list_versions_by_function", named, "Versions", 2),
        ("list_aliases", named, "Aliases", 3),
        ("list_function_url_configs", named, "FunctionUrlConfigs", 3),
        ("list_function_event_invoke_configs", named, "FunctionEventInvokeConfigs", 3),
        ("list_layer_versions", {"LayerName": "paged-a"}, "LayerVersions", 4),
        ("list_layers", {}, "Layers", 3),
    ]:
        whole = getattr(client, operation)(**request)[key]
        pages = client.get_paginator(operation).paginate(
            **request, PaginationConfig={"PageSize": 1}
        )
        arns = [[value for name, value in item.items() if name.endswith("Arn")] for item in whole]
        paged = [
            [value for name, value in page[key][0].items() if name.endswith("Arn")]
            for page in pages
        ]
        assert paged == arns
        assert len(whole) >= count


def test_a_tag_changes_how_a_function_is_isolated(server):
    function = server.create("basics.count")
    arn = server.client.get_function(FunctionName=function.name)["Configuration"]["FunctionArn"]
    assert [function.step().value for _ in range(2)] == [1, 2]
    assert (
        refusal(server.client.tag_resource, Resource=arn, Tags={"quickmatch:isolation": "on"})[0]
        == 400
    )
    server.client.tag_resource(Resource=arn, Tags=FRESH)
    assert [function.step().value for _ in range(2)] == [1, 1]


def test_a_setting_that_is_not_enforced_comes_back_with_a_warning(server):
    vpc = {"SubnetIds": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}
    function = server.create("basics.echo", VpcConfig=vpc, TracingConfig={"Mode": "Active"})
    named = {"FunctionName": function.name}
    found = server.client.get_function_configuration(**named)
    assert found["VpcConfig"].items() >= vpc.items()
    assert found["StateReason"].count("is stored but not enforced") == 2
    granted = server.client.add_permission(**named, StatementId="a", Action="*", Principal="*")
    assert "not enforced" in granted["ResponseMetadata"]["HTTPHeaders"]["x-quickmatch-warning"]
    assert "not supported" in refusal(server.create, "basics.echo", Architectures=["arm64"])[2]


def test_reserved_concurrency_is_a_limit_and_a_share_that_others_cannot_take(own_server):
    server = own_server("--max-instances", "3")
    kept, other = server.create("edition.handler"), server.create("edition.handler")
    reserve = server.client.put_function_concurrency
    reserve(FunctionName=kept.name, ReservedConcurrentExecutions=2)
    assert (
        "all but 1" in refusal(reserve, FunctionName=other.name, ReservedConcurrentExecutions=2)[2]
    )
    with ThreadPoolExecutor(3) as pool:
        for function, count, cause in [
            (other, 1, "unreserved concurrency is 1"),
            (kept, 2, "reserved concurrency is 2"),
        ]:
            for _ in range(count):
                pool.submit(function.invoke, {"seconds": 50})
            eventually(lambda function=function, count=count: len(function.pids("busy")) == count)
            status, _, message = refusal(function.invoke)
            assert (status, cause in message) == (429, True)
        for pid in kept.pids() + other.pids():
            os.kill(pid, signal.SIGKILL)
    assert not kept.invoke().failed
    reserve(FunctionName=kept.name, ReservedConcurrentExecutions=0)
    assert refusal(kept.invoke)[0] == 429


def test_provisioned_instances_are_there_before_their_calls_and_are_replaced(own_server):
    server = own_server("--keep-alive", "0", "--max-instances", "2")
    name = server.create("basics.count", Publish=True).name
    version, request = Function(server, f"{name}:1"), {"FunctionName": name, "Qualifier": "1"}
    provision = server.client.put_provisioned_concurrency_config
    assert (
        refusal(provision, **request | {"Qualifier": "$LATEST"}, ProvisionedConcurrentExecutions=1)[
            0
        ]
        == 400
    )
    provision(**request, ProvisionedConcurrentExecutions=2)
    eventually(lambda: len(version.pids("frozen")) == 2)
    assert version.invoke().start == "warm"
    assert "unreserved concurrency is 0" in refusal(Function(server, name).invoke)[2]
    first, second = version.pids()
    os.kill(first, signal.SIGKILL)
    eventually(lambda: len(set(version.pids()) - {first}) == 2)
    assert second in version.pids()

    server.stop()
    server.start()
    eventually(lambda: len(version.pids("idle", "frozen")) == 2)
    assert version.invoke().start == "warm"
    server.client.delete_provisioned_concurrency_config(**request)
    eventually(lambda: not version.pids())
