"""/v1/vms and `quickmatch vm`, with unikernel VMs. test_vms_linux.py has Linux's."""

import hashlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import time
import urllib.parse
from itertools import count

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from harness import (
    PATIENCE,
    QUICKMATCH,
    REPOSITORY,
    eventually,
    has_ended,
    make_zip,
    run,
    source_zip,
)
from snapshots import export, put, snapshot
from vms import Vm, call, create, delete_all, echo_server, hot_pages, listed, refused, restore

NUMBERS = count()


@pytest.fixture
def server(server):
    """A server that is left with no VM, template or upload, and no file of any."""
    yield server
    delete_all(server)
    eventually(lambda: not any(path.is_file() for path in (server.data_dir / "vms").rglob("*")))
    eventually(lambda: not list((server.data_dir / "vms/scratch").iterdir()))


def program(server, *command, **request):
    return create(server, unikernel={"command": command}, **{"memory_mib": 128} | request)


def prompt(server):
    """A VM that evaluates Python."""
    assert server.http("PUT", "/v1/uploads/prompt", source_zip("prompt"))[0] in (200, 201)
    unikernel = {"command": ["python3", "prompt.py"], "code": "prompt"}
    vm = create(server, unikernel=unikernel, memory_mib=128)
    assert ask(vm, "1 + 1") == 2
    return vm


def tell(vm, source):
    vm.type(f"{(number := next(NUMBERS))} {source}\n")
    return number


def answer(vm, number):
    vm.wait_for(f"</{number}>")
    return json.loads(re.search(rb"<%d>(.*)</" % number, vm.console()[1])[1])


def ask(vm, source):
    return answer(vm, tell(vm, source))


def test_a_program_runs_with_its_code_and_environment_and_leaves_its_output_and_status(server):
    call(server, "PUT", "/v1/uploads/code", make_zip({"greeting": "hello"}), 201)
    script = 'echo "$(cat greeting) $WHO in $PWD"; echo oops >&2; exit 7'
    unikernel = {"command": ["sh", "-c", script], "code": "code", "env": {"WHO": "Ada"}}
    vm = create(server, unikernel=unikernel)
    info, output = vm.end()
    assert output == b"hello Ada in /var/task\noops\n"
    assert (info["state"], info["exit_status"], info["pid"]) == ("exited", 7, None)
    assert listed(server, "vms") == [vm.id]
    for action in ("pause", "resume", "console"):
        assert vm.post(action, expect=409)["message"] == "The VM has ended"
    assert vm.post("snapshot", {"name": "late"}, 409)["message"] == "The VM has ended"
    vm.delete()
    assert vm.id in refused(server, "GET", vm.path, expect=404)


def test_a_vm_says_why_it_ended(server):
    info, _ = program(server, "no-such-program").end()
    assert (info["state"], "No such file" in info["reason"]) == ("exited", True)

    victim, bystander = prompt(server), prompt(server)
    os.kill(victim.info["pid"], signal.SIGKILL)
    assert victim.end()[0]["state"] == "failed"
    bystander.post("pause")
    os.kill(bystander.info["pid"], signal.SIGKILL)
    assert bystander.end()[0]["state"] == "failed"


def test_the_console_keeps_the_end_of_the_output(server):
    vm = program(server, "seq", "200000")
    vm.end()
    everything = "".join(f"{number}\n" for number in range(1, 200_001)).encode()
    kept = 256 << 10
    assert vm.console() == (len(everything) - kept, everything[-kept:])
    assert vm.console(f"offset={len(everything) - 7}") == (len(everything) - 7, b"200000\n")
    assert vm.console(f"offset={2**63}") == (len(everything), b"")
    assert "offset" in refused(server, "GET", f"{vm.path}/console?offset=-1")


def test_input_that_a_vm_does_not_read_is_refused_whole_and_the_rest_arrives(server):
    vm, piece = program(server, "sh", "-c", "sed -u /^end/q | wc -c"), b"x" * 65_535 + b"\n"
    vm.post("pause")
    vm.post("console", piece + b"x", 413)
    statuses = [server.http("POST", f"{vm.path}/console", piece)[0] for _ in range(24)]
    assert set(statuses) == {204, 429}
    vm.post("resume")
    eventually(lambda: server.http("POST", f"{vm.path}/console", b"end\n")[0] == 204)
    assert int(vm.end()[1]) == statuses.count(204) * len(piece) + len("end\n")


def test_a_paused_vm_does_nothing_and_wakes_to_the_right_time(server):
    vm = prompt(server)
    assert [vm.post("pause")["state"] for _ in range(2)] == ["paused"] * 2
    before, number = vm.console(), tell(vm, "time.time()")
    time.sleep(1)
    assert vm.console() == before
    resumed = time.time()
    assert [vm.post("resume")["state"] for _ in range(2)] == ["running"] * 2
    assert resumed - 0.1 <= answer(vm, number) <= time.time() + 0.1


@pytest.mark.core
def test_clones_begin_as_their_template_and_then_differ(server):
    vm = prompt(server)
    ask(vm, "open('/tmp/note', 'w').write('template')")
    template = vm.snapshot("base")
    assert (template["kind"], template["memory_mib"], template["error"]) == ("unikernel", 128, None)
    assert vm.info["state"] == "running"
    time.sleep(1)

    restored, clones = time.time(), restore(server, "base", 10)
    assert listed(server, "vms")[0] == vm.id
    assert {clone.info["template"] for clone in clones} == {"base"}
    for each in [vm, *clones]:
        assert restored - 0.1 <= ask(each, "time.time()") <= time.time() + 0.1
        ask(each, f"open('/tmp/note', 'a').write(' {each.id}')")
    assert len({ask(each, "os.urandom(16).hex()") for each in [vm, *clones]}) == 11
    for each in [vm, *clones]:
        assert ask(each, "open('/tmp/note').read()") == f"template {each.id}"


@pytest.mark.parametrize("work", ["pass", "os.write(1, b'.' * 9999)"])
def test_a_busy_program_draws_no_byte_of_its_templates_randomness(server, work):
    source = (
        "import os, time\nprint('ready', flush=True)\nlast = time.time()\n"
        f"while (now := time.time()) < last + 1:\n  last = now\n  {work}\n"
        "print(' drew', os.urandom(16).hex())"
    )
    # It spins until its clock jumps, which is the first thing that a clone's does.
    vm = program(server, "python3", "-c", source)
    eventually(lambda: vm.console()[1])
    vm.post("pause")
    vm.snapshot("busy")
    assert vm.info["state"] == "paused"
    time.sleep(1.1)
    vm.post("resume")
    draws = {each.end()[1].split(b" drew ")[1] for each in [vm, *restore(server, "busy", 3)]}
    assert len(draws) == 4


def test_a_clone_reads_the_input_that_its_template_had_not(server):
    source = "import sys, time\ntime.sleep(2)\nprint(len(sys.stdin.buffer.read(500_000)))"
    vm = program(server, "python3", "-c", source)
    vm.type("x" * 50_000)
    vm.snapshot("reader")
    [clone] = restore(server, "reader")
    for _ in range(10):
        clone.type("x" * 50_000)
    assert clone.end()[1] == b"500000\n"


def test_templates_share_pages_and_learn_which_to_prepopulate(server):
    vm = prompt(server)
    first, second = (vm.snapshot(name)["pages"] for name in ("first", "second"))
    assert second["shared"] > 0.8 * (first["own"] + first["shared"]) > 4 * second["own"]
    assert hot_pages(server, "first") == 0
    [teacher] = restore(server, "first")
    assert ask(teacher, "2 + 2") == 4
    eventually(lambda: hot_pages(server, "first") > 50)
    assert [ask(pupil, "3 + 3") for pupil in restore(server, "first", 2)] == [6, 6]


def test_what_is_made_outlives_what_it_was_made_from(server):
    vm = prompt(server)
    call(server, "PUT", "/v1/uploads/prompt", b"no longer a zip")
    vm.snapshot("parent")
    assert "already" in vm.post("snapshot", {"name": "parent"}, 409)["message"]
    [child] = restore(server, "parent")
    vm.delete()
    delete_all(server, "templates", "uploads")
    assert "parent" in refused(server, "POST", "/v1/templates/parent/clones", expect=404)

    ask(child, "open('/tmp/note', 'w').write('child')")
    child.snapshot("parent")
    child.delete()
    [grandchild] = restore(server, "parent")
    assert ask(grandchild, "open('/tmp/note').read()") == "child"
    assert ask(grandchild, "os.listdir('/var/task')") == ["prompt.py"]


def test_templates_and_uploads_outlive_a_killed_server_and_vms_do_not(own_server):
    server = own_server()
    vm = prompt(server)
    ask(vm, "open('/tmp/note', 'w').write('kept')")
    for name in ("sound", "torn"):
        vm.snapshot(name)
    memory, state = export(server, "sound")
    for name, old, new in [("scrambled", b"QMSN", b"junk"), ("alien", b'"vcpus":1', b'"vcpus":0')]:
        assert old in state
        status, _, _ = put(server, name, memory, state.replace(old, new, 1))
        assert status == (201 if name == "scrambled" else 400)
    pid = vm.info["pid"]
    server.kill()
    eventually(lambda: has_ended(pid))

    [torn] = server.data_dir.glob("templates/templates/*/torn")
    os.truncate(torn, 100)
    server.start()

    assert (listed(server, "vms"), listed(server, "uploads")) == ([], ["prompt"])
    assert not list((server.data_dir / "vms/scratch").iterdir())
    [clone] = restore(server, "sound")
    assert ask(clone, "open('/tmp/note').read()") == "kept"
    for name, why in [("torn", "its manifest is damaged"), ("scrambled", "cannot be restored")]:
        assert why in refused(server, "POST", f"/v1/templates/{name}/clones", {"count": 3}, 409)
        call(server, "DELETE", f"/v1/templates/{name}", expect=204)
    assert (listed(server, "vms"), listed(server, "templates")) == ([clone.id], ["sound"])


def test_a_vm_moves_as_two_files_and_as_a_lazy_pull_and_outlives_a_collection(
    server, own_server, key, tmp_path
):
    vm = prompt(server)
    ask(vm, "open('/tmp/note', 'wb').write(bytes(range(256)) * 9999)")
    assert snapshot(server, "create", "--name", "here", "--vm", vm.id)["kind"] == "unikernel"
    files = "--mem", tmp_path / "mem", "--state", tmp_path / "state"
    snapshot(server, "export", "here", *files)
    lender = own_server("--share", "127.0.0.1:0", "--grant", key)
    assert snapshot(lender, "import", "--name", "there", *files)["kind"] == "unikernel"
    assert export(lender, "there") == export(server, "here")

    far = own_server("--tier", f"peer=tcp://{lender.shared_at}?key={key}")
    snapshot(far, "pull", "there", "--from", "peer", "--lazy")
    for host in (far, lender):
        first, second = (
            Vm(host, it["id"]) for it in snapshot(host, "restore", "there", "-n2")["vms"]
        )
        snapshot(host, "rm", "there")
        snapshot(host, "gc")
        assert ask(first, "sum(open('/tmp/note', 'rb').read())") == 9999 * sum(range(256))
        second.snapshot("again")
        [third] = restore(host, "again")
        assert ask(third, "len(open('/tmp/note', 'rb').read())") == 9999 * 256


def test_a_connection_outlives_a_snapshot_and_is_reset_in_clones_which_connect_anew(own_server):
    with echo_server() as port:
        # The resolver's is the one address that leads from a guest to the host's loopback.
        vm = prompt(server := own_server("--resolver", f"127.0.0.1:{port}"))
        connect = "(peer := socket.create_connection(('169.254.100.5', 53))).send(b'')"
        echo = "peer.send(b'ping') and peer.recv(4).decode()"
        ask(vm, connect)
        vm.snapshot("connected")
        assert ask(vm, echo) == "ping"
        for clone in restore(server, "connected", 3):
            assert ask(clone, "peer.recv(1)") == "ConnectionResetError"
            ask(clone, connect)
            assert ask(clone, echo) == "ping"


def test_a_vm_is_deleted_when_its_time_is_up(server):
    vm = prompt(server)
    vm.snapshot("base")
    program(server, "cat", ttl_seconds=1)
    restore(server, "base", 2, ttl_seconds=1)
    eventually(lambda: listed(server, "vms") == [vm.id])
    [lasting] = restore(server, "base", ttl_seconds=3600)
    assert lasting.info["expires_at"] > lasting.info["created_at"]
    pid = lasting.info["pid"]
    lasting.delete()
    eventually(lambda: has_ended(pid))


def test_bad_requests_are_refused_by_name_and_start_nothing(server):
    call(server, "PUT", "/v1/uploads/junk", b"junk" * 1000, 201)
    call(server, "PUT", "/v1/uploads/tiny", b"x", 201)
    true, linux = {"command": ["true"]}, {"kernel": "junk"}
    for request, status, why in [
        (b"{", 400, "not valid"),
        (b" " * 200_000, 413, "at most"),
        ({}, 400, "either linux or unikernel"),
        ({"linux": linux, "unikernel": true}, 400, "either linux or unikernel"),
        ({"unikernel": true, "memory": 128}, 400, "unknown field `memory`"),
        ({"unikernel": true, "memory_mib": 127}, 400, "memory_mib must be from 128 to 10240"),
        ({"unikernel": true, "ttl_seconds": 0}, 400, "ttl_seconds"),
        ({"unikernel": {"command": []}}, 400, "command"),
        ({"unikernel": {"command": ["a\0"]}}, 400, "NUL"),
        ({"unikernel": true | {"env": {"A=": ""}}}, 400, "env"),
        ({"unikernel": true | {"runtime": "cobol"}}, 400, "cobol"),
        ({"unikernel": true | {"code": "junk"}}, 400, "zip"),
        ({"linux": {"kernel": "/boot/vmlinuz"}}, 400, "a name has"),
        ({"linux": linux | {"disk": "../../credentials.json"}}, 400, "a name has"),
        ({"linux": linux | {"initrd": "absent"}}, 404, "no upload absent"),
        ({"linux": linux | {"disk": "tiny"}}, 400, "sector"),
        ({"linux": linux | {"vcpus": 33}}, 400, "vcpus"),
        ({"linux": linux | {"cmdline": "x" * 1537}}, 400, "cmdline"),
        ({"linux": linux}, 400, "cannot boot"),
    ]:
        assert why in refused(server, "POST", "/v1/vms", request, status), request
    assert "count" in refused(server, "POST", "/v1/templates/any/clones", {"count": 101})
    assert "a name has" in refused(server, "PUT", "/v1/uploads/..%2Fescape", b"")
    assert listed(server, "vms") == []


def signed_put(server, path, body, signed_body, declare):
    headers = {"X-Amz-Content-SHA256": hashlib.sha256(signed_body).hexdigest()} if declare else {}
    request = AWSRequest("PUT", server.env["AWS_ENDPOINT_URL"] + path, headers, signed_body)
    keys = Credentials(server.env["AWS_ACCESS_KEY_ID"], server.env["AWS_SECRET_ACCESS_KEY"])
    SigV4Auth(keys, "lambda", "us-east-1").add_auth(request)
    return server.http("PUT", path, body, dict(request.headers))[0]


def begin_upload(server, name, length):
    endpoint = urllib.parse.urlsplit(server.env["AWS_ENDPOINT_URL"])
    peer = socket.create_connection((endpoint.hostname, endpoint.port), PATIENCE)
    head = f"PUT /v1/uploads/{name} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n"
    peer.sendall(f"{head}Authorization: Bearer {server.env['QUICKMATCH_TOKEN']}\r\n\r\n".encode())
    return peer


def test_an_upload_is_streamed_and_stored_whole_or_not_at_all(server):
    path, noise = "/v1/uploads/disk", random.Random(1).randbytes(1_234_567)
    large = noise + bytes(80 << 20) + noise + bytes(1 << 20)
    assert signed_put(server, path, large, large, declare=True) == 201
    [stored] = server.data_dir.glob("vms/*/uploads/disk")
    assert stored.stat().st_blocks * 512 < 4 << 20

    assert signed_put(server, path, b"forged", b"signed", declare=True) == 400
    assert signed_put(server, path, b"forged", b"signed", declare=False) == 403
    with begin_upload(server, "disk", (64 << 30) + 1) as peer:
        assert peer.recv(12) == b"HTTP/1.1 413"
    with begin_upload(server, "disk", 10 << 20) as peer:
        peer.sendall(noise)
        peer.shutdown(socket.SHUT_WR)
        assert peer.recv(12) == b"HTTP/1.1 400"
    assert hashlib.sha256(stored.read_bytes()).digest() == hashlib.sha256(large).digest()

    assert signed_put(server, path, b"small", b"small", declare=False) == 200
    assert call(server, "GET", path)["bytes"] == 5


@pytest.mark.core
def test_the_openapi_document_matches_the_server_and_no_route_is_open(server):
    document = call(server, "GET", "/v1/openapi.json")
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) <= set(schemas)
    routes = [(verb.upper(), path) for path, item in document["paths"].items() for verb in item]
    assert {("PUT", "/v1/functions/{name}"), ("POST", "/v1/vms/{id}/snapshot")} <= set(routes)
    for method, path in routes:
        path = re.sub(r"\{\w+\}", "1", path)
        assert server.http(method, path, headers={})[0] == 403
        assert server.http(method, path)[1]["X-Amzn-ErrorType"] != "UnknownOperationException"

    vm = prompt(server)
    assert set(vm.info) == set(schemas["Vm"]["properties"])
    assert set(vm.snapshot("base")) == set(schemas["Template"]["properties"])


def test_the_command_line_takes_a_vm_through_its_life(server, tmp_path):
    def vm(*args, **options):
        done = server.quickmatch("vm", *args, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def vm_json(command, *args):
        return json.loads(vm(command, "--json", *args))

    (tmp_path / "code.zip").write_bytes(make_zip({"run": "#!/bin/sh\nexec sh"}))
    assert vm_json("upload", "code", tmp_path / "code.zip")["name"] == "code"
    id = vm("create", "--code", "code", "--env", "WHO=Ada", "--memory", "128", "./run").strip()
    assert re.search(rf"^{id} +unikernel +running +128 +- ", vm("list"), re.MULTILINE)
    assert [vm_json(verb, id)["state"] for verb in ("pause", "get", "resume")] == [
        "paused",
        "paused",
        "running",
    ]
    assert vm_json("snapshot", id, "shell")["name"] == "shell"
    assert ("shell" in vm("templates"), "code" in vm("uploads")) == (True, True)

    first, second = vm("restore", "shell", "--count", "2").split()
    vm("send", first, r'printf "\033[2J$WHO\r\n"; exit')
    assert vm("console", "--follow", first) == "\\u001b[2JAda\n"
    assert vm_json("console", first) == {"output": "\x1b[2JAda\r\n"}
    assert vm("console", "--input", second, input="echo typed\nexit 3\n") == "typed\n"
    assert Vm(server, second).info["exit_status"] == 3
    assert "has no vsock" in server.quickmatch("vm", "connect", id, "52", input="").stderr

    command = [QUICKMATCH, "vm", "console", "--follow", id]
    with subprocess.Popen(command, env=os.environ | server.env, stdout=subprocess.PIPE) as follower:
        vm("send", id, "echo here")
        assert follower.stdout.readline() == b"here\n"
        failed = server.quickmatch("vm", "delete", "--json", "absent", id, first, second)
        assert (failed.returncode, json.loads(failed.stdout)) == (
            1,
            {"error": "There is no VM absent"},
        )
        assert follower.wait(PATIENCE) == 0
    assert vm_json("list") == {"vms": []}
    assert vm_json("delete-template", "shell") == {"deleted": ["shell"]}
    assert vm_json("delete-upload", "code") == {"deleted": ["code"]}
    assert server.quickmatch("vm", "create", "--kernel", "k", "--", "true").returncode == 2


def test_the_example_runs_a_command_in_ten_clones(server):
    done = run(REPOSITORY / "examples/ten-clones.sh", env=server.env | {"QUICKMATCH": QUICKMATCH})
    assert done.returncode == 0, done.stderr
    draws = re.findall(r"^vm-\w+: made once, (\w{16})$", done.stdout, re.MULTILINE)
    assert len(set(draws)) == 10
    assert (listed(server, "vms"), listed(server, "templates")) == ([], [])
