"""One working day with each of AWS's clients, unchanged."""

import json
import re
import urllib.request
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from clients import Boto3, Cli, JavaScript
from harness import PYTHON, ROLE, eventually, make_zip, source_zip
from vms import call as native

ARN = "arn:aws:lambda:us-east-1:000000000000:function:day"
DAY = {"FunctionName": "day"}
LIVE = DAY | {"Qualifier": "live"}
GONE = {"Refused": "ResourceNotFoundException"}


def edition(text):
    return source_zip("edition", {"edition": text})


def column(items, key):
    return [item[key] for item in items]


def invoke(call, **request):
    return json.loads(call("Invoke", **DAY | request, Payload=b"{}")["Payload"])


def settle(call):
    eventually(lambda: call("GetFunctionConfiguration", **DAY)["LastUpdateStatus"] == "Successful")


def layers(call):
    content, named = make_zip({"edition": "shared"}), {"LayerName": "day"}
    made = call("PublishLayerVersion", **named, Content={"ZipFile": content})
    arn, numbered = made["LayerVersionArn"], named | {"VersionNumber": made["Version"]}
    with urllib.request.urlopen(call("GetLayerVersion", **numbered)["Content"]["Location"]) as link:
        assert link.read() == content
    assert call("GetLayerVersionByArn", Arn=arn)["Version"] == made["Version"]
    assert column(call("ListLayerVersions", **named)["LayerVersions"], "LayerVersionArn") == [arn]
    assert "day" in column(call("ListLayers")["Layers"], "LayerName")

    colour = {"Variables": {"COLOUR": "red"}}
    changed = call("UpdateFunctionConfiguration", **DAY, Layers=[arn], Environment=colour)
    assert column(changed["Layers"], "Arn") == [arn]
    call("DeleteLayerVersion", **numbered)
    assert call("GetLayerVersion", **numbered) == GONE
    settle(call)


def versions(call):
    assert call("PublishVersion", **DAY, Description="second")["Version"] == "2"
    updated = call("UpdateFunctionCode", **DAY, ZipFile=edition("two"), Publish=True)
    assert updated["FunctionArn"] == f"{ARN}:3"
    listed = call("ListVersionsByFunction", **DAY)["Versions"]
    assert column(listed, "Version") == ["$LATEST", "1", "2", "3"]
    assert invoke(call, Qualifier="3") == {
        "code": "two",
        "layer": "shared",
        "colour": "red",
        "version": "3",
    }
    assert invoke(call, Qualifier="1") == {
        "code": "one",
        "layer": None,
        "colour": None,
        "version": "1",
    }
    call("DeleteFunction", **DAY, Qualifier="2")
    assert call("GetFunction", **DAY, Qualifier="2") == GONE


def aliases(call):
    routing = {"AdditionalVersionWeights": {"3": 0.25}}
    made = call("CreateAlias", **DAY, Name="live", FunctionVersion="1", RoutingConfig=routing)
    assert (made["AliasArn"], made["RoutingConfig"]) == (f"{ARN}:live", routing)
    single = {"FunctionVersion": "3", "RoutingConfig": {}, "RevisionId": made["RevisionId"]}
    assert "RoutingConfig" not in call("UpdateAlias", **DAY, Name="live", **single)
    assert call("UpdateAlias", **DAY, Name="live", **single) == {
        "Refused": "PreconditionFailedException"
    }
    assert call("GetAlias", **DAY, Name="live")["FunctionVersion"] == "3"
    assert column(call("ListAliases", **DAY)["Aliases"], "Name") == ["live"]
    assert invoke(call, **LIVE)["version"] == "3"


def tags(call):
    call("TagResource", Resource=ARN, Tags={"team": "a b/c", "x y": "", "kept": "yes"})
    call("UntagResource", Resource=ARN, TagKeys=["x y", "kept"])
    assert call("ListTags", Resource=ARN)["Tags"] == {"team": "a b/c"}


def concurrency(call):
    call("PutFunctionConcurrency", **DAY, ReservedConcurrentExecutions=5)
    assert call("GetFunctionConcurrency", **DAY)["ReservedConcurrentExecutions"] == 5
    assert call("GetAccountSettings")["AccountLimit"]["UnreservedConcurrentExecutions"] == 995
    call("PutProvisionedConcurrencyConfig", **LIVE, ProvisionedConcurrentExecutions=2)
    eventually(lambda: call("GetProvisionedConcurrencyConfig", **LIVE)["Status"] == "READY")
    listed = call("ListProvisionedConcurrencyConfigs", **DAY)["ProvisionedConcurrencyConfigs"]
    assert column(listed, "AvailableProvisionedConcurrentExecutions") == [2]
    call("DeleteProvisionedConcurrencyConfig", **LIVE)
    assert "ConfigNotFound" in call("GetProvisionedConcurrencyConfig", **LIVE)["Refused"]
    call("DeleteFunctionConcurrency", **DAY)
    assert "ReservedConcurrentExecutions" not in call("GetFunctionConcurrency", **DAY)


def events(call):
    failure = {"OnFailure": {"Destination": f"{ARN}:1"}}
    call("PutFunctionEventInvokeConfig", **LIVE, MaximumRetryAttempts=1, DestinationConfig=failure)
    call("UpdateFunctionEventInvokeConfig", **LIVE, MaximumEventAgeInSeconds=90)
    rules = call("GetFunctionEventInvokeConfig", **LIVE)
    assert (rules["MaximumRetryAttempts"], rules["MaximumEventAgeInSeconds"]) == (1, 90)
    listed = call("ListFunctionEventInvokeConfigs", **DAY)["FunctionEventInvokeConfigs"]
    assert column(listed, "DestinationConfig") == [failure | {"OnSuccess": {}}]
    assert call("Invoke", **LIVE, InvocationType="Event")["StatusCode"] == 202
    call("DeleteFunctionEventInvokeConfig", **LIVE)
    assert call("GetFunctionEventInvokeConfig", **LIVE) == GONE


def urls(call):
    url = call("CreateFunctionUrlConfig", **LIVE, AuthType="AWS_IAM")["FunctionUrl"]
    call("UpdateFunctionUrlConfig", **LIVE, AuthType="NONE", Cors={"AllowOrigins": ["*"]})
    assert call("GetFunctionUrlConfig", **LIVE)["Cors"] == {"AllowOrigins": ["*"]}
    assert column(call("ListFunctionUrlConfigs", **DAY)["FunctionUrlConfigs"], "FunctionUrl") == [
        url
    ]
    with urllib.request.urlopen(url) as reply:
        assert json.load(reply)["version"] == "3"
    call("DeleteFunctionUrlConfig", **LIVE)
    assert call("GetFunctionUrlConfig", **LIVE) == GONE


def permissions(call):
    grant = {
        "StatementId": "s3",
        "Action": "lambda:InvokeFunction",
        "Principal": "s3.amazonaws.com",
    }
    statement = json.loads(call("AddPermission", **LIVE, **grant)["Statement"])
    assert statement["Principal"] == {"Service": "s3.amazonaws.com"}
    assert json.loads(call("GetPolicy", **LIVE)["Policy"])["Statement"] == [statement]
    call("RemovePermission", **LIVE, StatementId="s3")
    assert call("GetPolicy", **LIVE) == GONE


@pytest.mark.parametrize("client", [Boto3, Cli, JavaScript])
def test_a_client_drives_every_operation(server, client, tmp_path):
    with closing(client(server, tmp_path)) as call:
        assert call("GetCallerIdentity")["Account"] == "000000000000"
        settings = {"Runtime": PYTHON, "Handler": "edition.handler", "Role": ROLE, "Timeout": 60}
        made = call(
            "CreateFunction", **DAY, **settings, Code={"ZipFile": edition("one")}, Publish=True
        )
        assert (made["FunctionArn"], made["Version"]) == (ARN, "1")
        settle(call)
        assert column(call("ListFunctions")["Functions"], "FunctionArn") == [ARN]
        assert not call("GetFunctionCodeSigningConfig", **DAY)["CodeSigningConfigArn"]
        for work in (layers, versions, aliases, tags, concurrency, events, urls, permissions):
            work(call)
        # The CLI has no command for it.
        if client is not Cli:
            *chunks, end = call("InvokeWithResponseStream", **LIVE, Payload=b"{}")["EventStream"]
            assert (
                json.loads(b"".join(it["PayloadChunk"]["Payload"] for it in chunks))["code"]
                == "two"
            )
            assert end == {"InvokeComplete": {}}
        call("DeleteAlias", **DAY, Name="live")
        assert call("Invoke", **LIVE) == GONE
        assert call("ListEventSourceMappings") == {"Refused": "UnknownOperationException"}
        call("DeleteFunction", **DAY)
        assert call("GetFunction", **DAY) == GONE

    if client is Boto3:
        sent = "\n".join(f"{each.method} {urlsplit(each.url).path}" for each in call.sent)
        for route in native(server, "GET", "/v1/openapi.json")["x-aws-routes"]:
            assert re.search(re.sub(r"{\w+}", "[^/]+", route.rstrip("/")) + "/?$", sent, re.M), (
                route
            )
