"""AWS's three usual clients, behind one way to call them.

Each takes an operation's name and its request as boto3 would. A refusal is `{"Refused": CODE}`.
"""

import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import boto3
from botocore import xform_name
from botocore.exceptions import ClientError

from harness import PATIENCE, REPOSITORY, TARGET, run


def service_of(operation):
    return "sts" if operation == "GetCallerIdentity" else "lambda"


class Boto3:
    def __init__(self, server, _folder):
        self.clients = {"lambda": server.connect(), "sts": sts(server.env)}
        self.sent = []
        for client in self.clients.values():
            client.meta.events.register(
                "before-send", lambda request, **_: self.sent.append(request)
            )

    def __call__(self, operation, **request):
        try:
            reply = getattr(self.clients[service_of(operation)], xform_name(operation))(**request)
        except ClientError as error:
            return {"Refused": error.response["Error"]["Code"]}
        readers = {"Payload": lambda body: body.read(), "EventStream": list}
        return reply | {key: read(reply[key]) for key, read in readers.items() if key in reply}

    def close(self):
        for client in self.clients.values():
            client.close()


class Cli:
    def __init__(self, server, folder):
        self.env, self.folder = server.env, folder

    def __call__(self, operation, **request):
        zip_file, payload, flags = self.folder / "code.zip", self.folder / "payload", []
        holder = request.pop("Code", None) or request.pop("Content", None) or request
        if code := holder.pop("ZipFile", None):
            zip_file.write_bytes(code)
            flags += ["--zip-file", f"fileb://{zip_file}"]
        for key, value in request.items():
            flag = "--" + xform_name(key, "-")
            text = value.decode() if isinstance(value, bytes) else value
            text = text if isinstance(text, str) else json.dumps(text)
            flags += [flag] if value is True else [flag, text]
        flags += [payload] if operation == "Invoke" else []
        aws = Path(sys.executable).with_name("aws")
        done = run(aws, service_of(operation), xform_name(operation, "-"), *flags, env=self.env)
        if done.returncode:
            code = re.search(r"An error occurred \((\w+)\)", done.stderr)
            assert code, done.stderr
            return {"Refused": code[1]}
        reply = json.loads(done.stdout or "{}")
        return reply | {"Payload": payload.read_bytes()} if operation == "Invoke" else reply

    def close(self):
        pass


class JavaScript:
    def __init__(self, server, _folder):
        env = os.environ | server.env | {"NODE_PATH": str(TARGET / "sdk/node_modules")}
        command = ["node", "--no-warnings", REPOSITORY / "tests/sdk/driver.cjs"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env, text=True, **pipes)

    def __call__(self, operation, **request):
        method = operation[0].lower() + operation[1:]
        call = {"service": service_of(operation), "method": method, "request": request}
        line = json.dumps(call, default=lambda raw: {"base64": base64.b64encode(raw).decode()})
        print(line, file=self.process.stdin, flush=True)
        return json.loads(
            self.process.stdout.readline(),
            object_hook=lambda it: base64.b64decode(it["base64"]) if "base64" in it else it,
        )

    def close(self):
        self.process.communicate(timeout=PATIENCE)


def sts(env):
    return boto3.client(
        "sts",
        endpoint_url=env["AWS_ENDPOINT_URL"],
        region_name=env["AWS_REGION"],
        aws_access_key_id=env["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=env["AWS_SECRET_ACCESS_KEY"],
    )
