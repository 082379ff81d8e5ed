"""Roles, and accounts' egress rules, in the network namespace that test_network.py makes."""

import json
import sys

import pytest

from harness import FRESH, Server, eventually, make_zip
from network_cases import PRIVATE, PUBLIC, SINK, folder, namespace, peers  # noqa: F401

KEYS, COMMAND, BROKEN = (
    f"arn:aws:iam::000000000000:role/{it}" for it in ("keys", "command", "broken")
)
SECRET = "a-secret-that-no-template-may-hold"

# Each run gives other keys, which are due for renewal after two seconds.
ISSUER = """
import datetime, json, os, uuid
end = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=4)
keys = {"AccessKeyId": uuid.uuid4().hex, "SecretAccessKey": os.environ["QUICKMATCH_ROLE"]}
print(json.dumps(keys | {"Version": 1, "SessionToken": "token", "Expiration": end.isoformat()}))
"""

CONFIG = f"""
allow = ["{PRIVATE}:{SINK}"]

[[role]]
arn = "{KEYS}"
access-key-id = "fixed"
secret-access-key = "{SECRET}"

[[role]]
arn = "{COMMAND}"
command = {json.dumps([sys.executable, "-c", ISSUER])}

[[role]]
arn = "{BROKEN}"
command = ["false"]
"""


@pytest.fixture(scope="module")
def server(folder, peers, tmp_path_factory):  # noqa: F811
    data = tmp_path_factory.mktemp("data")
    (data / "runtimes").symlink_to(folder / "data/runtimes")
    (config := folder / "config.toml").write_text(CONFIG)
    server = Server(data, "--config", config, "--ca-certificate", folder / "ca.pem")
    yield server
    server.stop()


def create(server, role, **settings):
    return server.create("role.handler", Role=role, MemorySize=256, **settings)


def is_stored(server, text):
    files = (path for path in (server.data_dir / "templates").rglob("*") if path.is_file())
    return any(text.encode() in path.read_bytes() for path in files)


def test_a_clone_gets_its_roles_keys_and_its_template_does_not(server):
    function = create(server, KEYS, Tags=FRESH)
    assert [function.step().value[:2] for _ in range(2)] == [["fixed", SECRET]] * 2
    assert function.step().start == "rewind"
    assert is_stored(server, "169.254.170.2")
    assert not is_stored(server, SECRET)


def test_a_function_whose_init_takes_its_keys_has_no_template(server):
    function = create(server, KEYS, Environment={"Variables": {"EAGER": "1"}})
    assert function.invoke().value[:2] == ["fixed", SECRET]
    assert (
        "credentials"
        in server.client.get_function_configuration(FunctionName=function.name)["StateReason"]
    )
    assert not is_stored(server, SECRET)


def test_a_commands_keys_are_renewed_in_a_running_instance(server):
    function = create(server, COMMAND)
    first = function.invoke().value
    assert first[1:3] == [COMMAND, "token"]
    pids = function.pids()
    eventually(lambda: function.step().value[0] != first[0])
    assert function.pids() == pids
    assert "SERVER_LOG" in create(server, BROKEN).invoke().value[0]


def test_the_javascript_sdk_finds_them_too(server):
    source = """
const client = new (require("@aws-sdk/client-s3").S3Client)();
exports.handler = async () => (await client.config.credentials()).secretAccessKey;
"""
    settings = {"Runtime": "nodejs20.x", "MemorySize": 256, "Role": KEYS}
    assert (
        server.create("index.handler", make_zip({"index.js": source}), **settings).invoke().value
        == SECRET
    )
    assert not is_stored(server, SECRET)


def test_a_role_is_only_for_the_accounts_that_it_lists(server):
    function = server.account("stranger").create("network.handler", Role=KEYS)
    assert function.invoke(["connect", "169.254.170.2", 80]).value == "EACCES"


def test_an_account_has_its_own_rules_and_they_change_under_a_running_instance(server):
    function = server.account("guarded").create("network.handler")

    def reach(*flags):
        assert server.quickmatch("account", "set", "guarded", *flags).returncode == 0
        return [function.step(["connect", host, SINK]).value for host in (PUBLIC, PRIVATE)]

    assert server.create("network.handler").invoke(["connect", PRIVATE, SINK]).value == "connected"
    assert reach() == ["connected", "EACCES"]
    assert reach("--sealed", "--allow", f"{PRIVATE}:{SINK}") == ["EACCES", "connected"]
    assert reach("--sealed=false", "--allow=") == ["connected", "EACCES"]
    assert len(function.pids()) == 1
