"""Each way to fail gives Lambda's error for it, and the next call works."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import FRESH, eventually, has_ended, make_zip

EXITED = "Runtime exited with error:"


@pytest.fixture(params=[{}, FRESH], ids=["warm", "fresh"])
def create(request, server):
    return lambda **settings: server.create("faults.handler", Tags=request.param, **settings)


def test_an_exception_comes_with_its_trace_and_spares_the_instance(create):
    function = create()
    reply = function.invoke({"fault": "raise"})
    assert (reply.error["errorType"], reply.error["errorMessage"]) == ("ValueError", "no good")
    assert "/var/task/faults.py" in reply.error["stackTrace"][-1]
    assert "[ERROR] ValueError: no good" in reply.log
    after = function.step()
    assert (after.value, after.start != "cold") == ("well", True)


@pytest.mark.parametrize(
    ("event", "kind", "message"),
    [
        ({"fault": "segfault"}, "Runtime.ExitError", f"{EXITED} signal: segmentation fault"),
        ({"fault": "exit", "status": 3}, "Runtime.ExitError", f"{EXITED} exit status 3"),
        (
            {"fault": "exit", "status": 0},
            "Runtime.ExitError",
            "Runtime exited without providing a reason",
        ),
        ({"fault": "allocate", "mib": 200}, "Runtime.OutOfMemory", f"{EXITED} signal: killed"),
    ],
    ids=["segfault", "exit 3", "exit 0", "out of memory"],
)
def test_a_runtime_that_dies_is_replaced(create, event, kind, message):
    function = create()
    for _ in range(2):
        reply = function.step(event)
        assert reply.error["errorType"] == kind
        assert reply.error["errorMessage"] == f"RequestId: {reply.request_id} Error: {message}"
        assert function.step().value == "well"


def test_a_larger_memory_size_is_there_to_use(create):
    assert create(MemorySize=512).invoke({"fault": "allocate", "mib": 450}).value == 450


@pytest.mark.parametrize("fault", ["loop", "sleep"])
def test_a_handler_that_never_returns_times_out(create, fault):
    function = create(Timeout=2)
    reply = function.invoke({"fault": fault})
    assert reply.error == {
        "errorType": "Sandbox.Timedout",
        "errorMessage": f"RequestId: {reply.request_id} Error: Task timed out after 2.00 seconds",
    }
    assert function.invoke().value == "well"


def test_a_vmm_killed_at_work_fails_only_its_request(create):
    function = create()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(function.invoke, {"fault": "loop"})
        [pid] = eventually(lambda: function.pids("busy"))
        # A request that the VMM had yet to read would be given to another.
        eventually(lambda: int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) > 500e6)
        os.kill(pid, signal.SIGKILL)
        error = call.result().error
    assert error["errorType"] == "Runtime.ExitError"
    assert error["errorMessage"].endswith("signal: killed")
    assert function.invoke().value == "well"


@pytest.mark.parametrize("states", [("idle", "frozen"), ("frozen",)], ids=["idle", "frozen"])
def test_a_vmm_killed_at_rest_fails_no_request(create, states):
    function = create()
    function.invoke()
    [pid] = eventually(lambda: function.pids(*states))
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    reply = function.invoke()
    assert (reply.start, reply.value) == ("cold", "well")


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("import absent", "Runtime.ImportModuleError", "No module named 'absent'"),
        ("def handler(:", "Runtime.UserCodeSyntaxError", "app"),
        ("def other(): pass", "Runtime.HandlerNotFound", "handler"),
        ("raise KeyError('at init')", "KeyError", "at init"),
        ("import os; os._exit(9)", "Runtime.ExitError", "exit status 9"),
    ],
)
def test_a_failed_init_is_reported_to_each_caller(server, source, kind, cause):
    broken = server.create("app.handler", make_zip({"app.py": source}))
    for _ in range(2):
        error = broken.invoke().error
        assert error["errorType"] == kind
        assert cause in error["errorMessage"]
    server.client.delete_function(FunctionName=broken.name)
    assert server.create("faults.handler", FunctionName=broken.name).invoke().value == "well"


@pytest.mark.parametrize("files", [{"other": ""}, {"bootstrap": "junk"}], ids=["none", "junk"])
def test_a_bootstrap_that_cannot_run_is_an_invalid_entrypoint(server, files):
    function = server.create("unused", make_zip(files), Runtime="provided.al2023")
    assert function.invoke().error["errorType"] == "Runtime.InvalidEntrypoint"
