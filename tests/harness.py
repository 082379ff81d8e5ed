"""A real server, and its functions as boto3 sees them."""

import base64
import copy
import io
import json
import os
import select
import shlex
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request
import zipfile
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

import lab

REPOSITORY = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))
QUICKMATCH = TARGET / "release/quickmatch"
RUST_BOOTSTRAP = TARGET / "examples/release/examples/bootstrap"
HELLO_PYTHON = REPOSITORY / "examples/hello-python"

PYTHON = f"python3.{sys.version_info.minor}"
ROLE = "arn:aws:iam::000000000000:role/test"
FRESH = {"quickmatch:isolation": "fresh"}

# Seconds after which a wait counts as a hang. Nothing is asserted about speed.
PATIENCE = 300 if lab.INSIDE else 120
# The lab has one slow CPU, which a waiter must leave to what it waits for.
POLL_SECONDS = 0.1 if lab.INSIDE else 0.005

# Runs a command in a network namespace of its own, which has no route out.
CUT_OFF = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]

NAMES = (f"function-{number}" for number in count())


def make_zip(files):
    """Zips a mapping from names to contents, with every file executable."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return out.getvalue()


def source_zip(handler, files=None):
    """Zips the module in functions/ that `handler` names, with any other `files`."""
    source = REPOSITORY / "tests/functions" / f"{handler.partition('.')[0]}.py"
    return make_zip({source.name: source.read_bytes(), **(files or {})})


def eventually(condition):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(POLL_SECONDS)
    return value


def refusal(operation, *args, **kwargs):
    """The status, code and message with which a boto3 call fails."""
    with pytest.raises(ClientError) as caught:
        operation(*args, **kwargs)
    response = caught.value.response
    error = response["Error"]
    return response["ResponseMetadata"]["HTTPStatusCode"], error["Code"], error["Message"]


def run(*command, env=None, timeout=PATIENCE, **options):
    return subprocess.run(
        command,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def run_cut_off(cases, folder, server):
    """Runs pytest on `cases` with no route out. `CUT_OFF_RUNTIMES` names the server's images."""
    # Out here, pip can reach its registry.
    run(QUICKMATCH, "runtime", "add", PYTHON, "--data-dir", server.data_dir, check=True)
    cases = f"{REPOSITORY}/tests/{cases}"
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", folder / "cases", cases]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("proxy")}
    env["CUT_OFF_RUNTIMES"] = str(server.data_dir / "runtimes")
    assert subprocess.run([*CUT_OFF, *command], env=env, timeout=5 * PATIENCE).returncode == 0


class Server:
    """`quickmatch serve` on a free loopback port. Its log goes to the test's standard error."""

    COMMAND = "serve"

    def __init__(self, data_dir, *flags, program=(QUICKMATCH,), address="127.0.0.1"):
        self.data_dir, self.flags, self.program, self.address = data_dir, flags, program, address
        self.start()

    def start(self):
        listen = f"{self.address}:0"
        flags = ["--listen", listen, "--data-dir", self.data_dir, "--json", *self.flags]
        self.process = subprocess.Popen(
            [*self.program, self.COMMAND, *flags], stdout=subprocess.PIPE
        )
        try:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "no ready line"
            ready = self.process.stdout.readline()
            assert b"shared_at" in ready, "the server exited"
            self.shared_at = json.loads(ready)["shared_at"]
            printed = run(QUICKMATCH, "env", "--data-dir", self.data_dir, "--json", check=True)
            self.env = json.loads(printed.stdout)
            vars(self).pop("client", None)
        except BaseException:
            self.kill()
            raise

    @cached_property
    def client(self):
        return self.connect()

    def stop(self):
        self.process.terminate()
        try:
            assert self.process.wait(PATIENCE) == 0
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def connect(self, key_id=None, secret=None, **config):
        """A boto3 client that never retries, so that no failure is hidden."""
        return boto3.client(
            "lambda",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            region_name=self.env["AWS_REGION"],
            aws_access_key_id=key_id or self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=secret or self.env["AWS_SECRET_ACCESS_KEY"],
            config=Config(
                retries={"total_max_attempts": 1},
                read_timeout=PATIENCE,
                max_pool_connections=32,
                **config,
            ),
        )

    def http(self, method, path, body=None, headers=None):
        """Returns a status, headers and body. It sends the token, unless given `headers`."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.env['QUICKMATCH_TOKEN']}"}
        url = self.env["AWS_ENDPOINT_URL"] + path
        request = urllib.request.Request(url, body, headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read()

    def create(self, handler, code=None, **settings):
        """Creates a function from the zip `code`, or else from functions/."""
        request = {
            "FunctionName": next(NAMES),
            "Runtime": PYTHON,
            "Role": ROLE,
            "Handler": handler,
            "Timeout": 240 if lab.INSIDE else 60,
            "Code": {"ZipFile": source_zip(handler) if code is None else code},
        }
        function = Function(self, self.client.create_function(**request | settings)["FunctionName"])
        function.wait("function_active_v2")
        return function

    def account(self, name, *flags, action="add"):
        """This server, as it is to the holder of the key that `quickmatch account` prints."""
        done = self.quickmatch("account", action, name, *flags)
        assert done.returncode == 0, done.stderr
        tenant = copy.copy(self)
        tenant.env = dict(word.split("=", 1) for word in shlex.split(done.stdout)[1::2])
        tenant.client = tenant.connect()
        return tenant

    @property
    def id(self):
        identity = self.http("POST", "/", b"Action=GetCallerIdentity")[2].decode()
        return identity.partition("<Account>")[2][:12]

    def names(self):
        pages = self.client.get_paginator("list_functions").paginate()
        return [function["FunctionName"] for page in pages for function in page["Functions"]]

    def quickmatch(self, *args, **options):
        return run(QUICKMATCH, *args, env=self.env, **options)

    def aws(self, *args):
        return run(Path(sys.executable).with_name("aws"), "lambda", *args, env=self.env)


class Snapshotd(Server):
    """`quickmatch snapshotd`, likewise."""

    COMMAND = "snapshotd"


class LabServer:
    """`quickmatch serve` in one of a pair of labs, with its clients there too."""

    def __init__(self, host, data_dir, *flags):
        self.host, self.data_dir = host, data_dir
        serve = ["serve", "--listen", "127.0.0.1:0", "--data-dir", data_dir]
        self.job = host.spawn(QUICKMATCH, *serve, *flags)
        self.job.wait_for("\n")
        self.env = json.loads(host.output(QUICKMATCH, "env", "--data-dir", data_dir, "--json"))

    def stop(self):
        status = self.job.stop()
        sys.stderr.write(self.job.stderr)
        assert status == 0

    def quickmatch(self, *args):
        return self.host.run(QUICKMATCH, *args, env=self.env)

    def json(self, *args):
        """What a command that must succeed prints with `--json`."""
        return json.loads(self.host.output(QUICKMATCH, *args, "--json", env=self.env))

    def http(self, method, path):
        """The body of a request that must succeed."""
        token = f"Authorization: Bearer {self.env['QUICKMATCH_TOKEN']}"
        url = self.env["AWS_ENDPOINT_URL"] + path
        return self.host.output("curl", "-sS", "--fail-with-body", "-X", method, "-H", token, url)


@dataclass
class Reply:
    start: str
    request_id: str
    failed: bool
    body: bytes
    log: str

    @property
    def value(self):
        assert not self.failed, f"{self.body.decode()}\n{self.log}"
        return json.loads(self.body)

    @property
    def error(self):
        assert self.failed, self.body
        return json.loads(self.body)


@dataclass
class Function:
    server: Server
    name: str

    def invoke(self, event=None, **options):
        response = self.server.client.invoke(
            FunctionName=self.name,
            Payload=json.dumps({} if event is None else event),
            LogType="Tail",
            **options,
        )
        metadata = response["ResponseMetadata"]
        assert response["StatusCode"] == 200
        assert response.get("FunctionError") in (None, "Unhandled")
        return Reply(
            start=metadata["HTTPHeaders"].get("x-quickmatch-start"),
            request_id=metadata["RequestId"],
            failed="FunctionError" in response,
            body=response["Payload"].read(),
            log=base64.b64decode(response["LogResult"]).decode(errors="replace"),
        )

    def step(self, event=None):
        """Invokes once no instance is still finishing, so that the kind of start is certain."""
        eventually(lambda: not self.pids("busy"))
        return self.invoke(event)

    def cold(self, event=None):
        assert self.server.http("DELETE", f"/v1/functions/{self.name}/instances")[0] == 204
        reply = self.invoke(event)
        assert reply.start == "cold"
        return reply

    def wait(self, waiter, **request):
        pace = {"Delay": 0.1, "MaxAttempts": PATIENCE * 10}
        self.server.client.get_waiter(waiter).wait(
            FunctionName=self.name, WaiterConfig=pace, **request
        )

    def log(self):
        """The text of each line that is kept."""
        lines = self.server.quickmatch("logs", self.name, "--json", check=True).stdout.splitlines()
        return [json.loads(line)["text"] for line in lines]

    def figures(self):
        functions = json.loads(self.server.http("GET", "/v1/functions")[2])["functions"]
        return next(each for each in functions if each["name"] == self.name)

    def pids(self, *states):
        """The VMM processes of the instances in `states`, or of all."""
        status, _, body = self.server.http("GET", f"/v1/functions/{self.name}/instances")
        assert status == 200
        instances = json.loads(body)["instances"]
        return [each["pid"] for each in instances if not states or each["state"] in states]


@dataclass
class Guest:
    """`quickmatch run`."""

    data_dir: Path

    def command(self, *argv, flags=()):
        return [QUICKMATCH, "run", "--data-dir", self.data_dir, *flags, "--", *argv]

    def run(self, *argv, flags=(), input=""):
        return run(*self.command(*argv, flags=flags), input=input)

    def output(self, *argv, **options):
        done = self.run(*argv, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def python(self, source, **options):
        return self.output("python3", "-c", textwrap.dedent(source), **options)


def has_ended(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
