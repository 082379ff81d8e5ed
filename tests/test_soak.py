"""Many calls on one server, which must answer each rightly and be no larger afterwards."""

import http.client
import json
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from harness import FRESH, PATIENCE, eventually, make_zip
from jails import Process
from vms import call

CALLS, CLIENTS, DEPLOYS = 200_000, 4, 120

SOURCE = """
def handler(event, context):
    if event["token"] %% 50 == 0:
        raise ValueError(event["token"])
    return [context.function_name, context.aws_request_id, event, %d]
"""


class Caller(http.client.HTTPConnection):
    """boto3 would take several times as long as the server."""

    def __init__(self, server):
        super().__init__(server.env["AWS_ENDPOINT_URL"].removeprefix("http://"), timeout=PATIENCE)
        self.token = {"Authorization": f"Bearer {server.env['QUICKMATCH_TOKEN']}"}

    def invoke(self, name, event, kind="RequestResponse"):
        path = f"/2015-03-31/functions/{name}/invocations"
        self.request(
            "POST", path, json.dumps(event).encode(), self.token | {"X-Amz-Invocation-Type": kind}
        )
        reply = self.getresponse()
        return reply, reply.read()


def edition(number):
    return make_zip({"app.py": SOURCE % number})


class Soak:
    def __init__(self, server):
        self.server, self.kills, self.edition, self.is_over = server, 0, 0, threading.Event()
        self.functions = [
            server.create("app.handler", edition(0), FunctionName=name, Tags=tags)
            for name, tags in {"warm": {}, "fresh": FRESH, "changing": {}}.items()
        ]

    def run(self, tokens, deploys):
        self.is_over.clear()
        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            disturbing = pool.submit(self.disturb, self.edition + deploys)
            try:
                shares = (tokens[index::CLIENTS] for index in range(CLIENTS))
                return sum(pool.map(self.call_all, shares), Counter())
            finally:
                self.is_over.set()
                disturbing.result()

    def disturb(self, last_edition):
        chance, changing = random.Random(1), self.functions[-1]
        while not self.is_over.wait(0.4) or self.edition < last_edition:
            if pids := chance.choice(self.functions).pids():
                self.kills += 1
                with suppress(ProcessLookupError):
                    os.kill(chance.choice(pids), signal.SIGKILL)
            if chance.random() < 0.5:
                code = edition(self.edition + 1)
                self.server.client.update_function_code(FunctionName=changing.name, ZipFile=code)
                changing.wait("function_updated_v2")
                self.edition += 1

    def call_all(self, tokens):
        chance = random.Random(tokens[0])
        with closing(Caller(self.server)) as caller:
            return Counter(self.call_one(caller, token, chance) for token in tokens)

    def call_one(self, caller, token, chance):
        name, oldest = chance.choice(self.functions).name, self.edition
        event = {"token": token, "filler": "x" * chance.choice([0, 0, 10, 1000, 20_000])}
        if token % 100 == 1:
            assert caller.invoke(name, event, "Event")[0].status == 202
            return "event"
        if token % 100 == 2:
            assert caller.invoke("absent", event)[0].status == 404
            return "refused"
        reply, body = caller.invoke(name, event)
        if reply.status != 200 or (
            reply.getheader("X-Amz-Function-Error") and b"ValueError" not in body
        ):
            assert reply.status in (200, 500), body
            return "killed"
        if token % 50 == 0:
            assert json.loads(body)["errorMessage"] == str(token)
            return "raised"
        *echoed, number = json.loads(body)
        assert echoed == [name, reply.getheader("X-Amzn-RequestId"), event]
        assert number >= oldest if name == "changing" else number == 0
        return "answered"

    def size(self):
        """Once it has no events, no instances, and no garbage that awaits collection."""
        for function in self.functions:
            eventually(lambda function=function: not function.figures()["queued"])
            call(self.server, "DELETE", f"/v1/functions/{function.name}/instances", expect=204)
        call(self.server, "POST", "/v1/templates/-/gc", {})
        return self.measure()

    def measure(self):
        process = Process(self.server.process.pid)
        children = process.children()
        return {
            "anonymous_mib": int(process.status("RssAnon")[0]) >> 10,
            "descriptors": len(os.listdir(process.path / "fd")),
            "processes": len(children),
            "mounts": len((process.path / "mountinfo").read_text().splitlines()),
            "cgroups": len(list(self.server.data_dir.glob("jails/*/jail-*"))),
        }


# Pools keep as many jails and sandboxes as the busiest moment needed, and that varies a little.
# One leak for each deploy would be more than any of these.
SLACK = {"anonymous_mib": 32, "descriptors": 60, "processes": 4, "mounts": 0, "cgroups": 30}


def test_a_soak_crosses_no_reply_and_leaves_nothing_behind(own_server):
    soak = Soak(own_server())
    outcomes = soak.run(range(CALLS // 10), DEPLOYS // 10)
    before = soak.size()
    outcomes += soak.run(range(CALLS // 10, CALLS), DEPLOYS)
    print(outcomes, f"{soak.kills} kills, {soak.edition} deploys", before, soak.size())
    assert outcomes.total() == CALLS
    assert outcomes["killed"] <= soak.kills
    assert min(soak.kills, soak.edition) > 0
    eventually(lambda: all(now <= before[it] + SLACK[it] for it, now in soak.measure().items()))


def test_at_ten_times_capacity_the_rest_are_refused_at_once_and_it_recovers(own_server):
    server = own_server("--max-instances", "2")
    function = server.create("basics.nap", Timeout=900)

    def invoke(seconds):
        with closing(Caller(server)) as caller:
            return caller.invoke(function.name, {"seconds": seconds, "token": 1})[0].status

    with ThreadPoolExecutor(20) as pool:
        held = [pool.submit(invoke, 800) for _ in range(2)]
        eventually(lambda: len(function.pids("busy")) == 2)
        # None has waited for room, since there is still none.
        assert set(pool.map(invoke, [0] * 2000)) == {429}
        assert not any(it.done() for it in held)
        for pid in function.pids():
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: not function.pids("busy"))
    assert {invoke(0) for _ in range(20)} == {200}
