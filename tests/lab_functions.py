"""Functions on a server in one of the pair of labs."""

import json

from harness import PATIENCE, PYTHON, REPOSITORY

NAME, TEMPLATE = "origin", "function:origin"
WEIGH = {"weigh": True}


def deploy(server):
    """Deploys functions/origin.py, has it learn its working set, and gives what it answers."""
    code = f"{server.data_dir}/source"
    server.host.sh(f"mkdir {code}; cp {REPOSITORY}/tests/functions/origin.py {code}")
    server.json("deploy", code, "--name", NAME, "--runtime", PYTHON, "--timeout", str(PATIENCE))
    return invoke(server)


def invoke(server, event=None):
    return server.json("invoke", NAME, json.dumps(event or {}))["payload"]


def get(server, path):
    return json.loads(server.http("GET", path))


def received_bytes(server, name):
    [tier] = [each for each in get(server, "/v1/tiers")["tiers"] if each["name"] == name]
    return tier["received_bytes"]


def census(server):
    """What each tier has of the template, by name."""
    return {tier["name"]: tier for tier in server.json("snapshot", "inspect", TEMPLATE)["tiers"]}
