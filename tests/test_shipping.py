"""What an operator relies on: the tarball, a stop that loses no call, and room for every client."""

import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest
from botocore.exceptions import BotoCoreError

from harness import HELLO_PYTHON, PATIENCE, QUICKMATCH, REPOSITORY, eventually, run

MAX_CONNECTIONS = 4096


def address_of(server):
    return server.address, urlsplit(server.env["AWS_ENDPOINT_URL"]).port


def test_the_tarball_deploys_and_invokes_outside_the_checkout(own_server, tmp_path):
    packed = run(REPOSITORY / "packaging/dist.sh", QUICKMATCH.parent, tmp_path, check=True)
    run("tar", "-xf", packed.stdout.strip(), "--strip-components=1", cwd=tmp_path, check=True)
    program = tmp_path / "bin/quickmatch"
    server = own_server(program=[program])
    run(program, "deploy", HELLO_PYTHON, "--name", "hello", env=server.env, check=True)
    assert "Ada" in run(program, "invoke", "hello", '{"name": "Ada"}', env=server.env).stdout

    complete = """. share/bash-completion/completions/quickmatch
        COMP_WORDS=(quickmatch serve --dra) COMP_CWORD=2; _quickmatch quickmatch --dra serve
        echo "${COMPREPLY[@]}" """
    assert run("bash", "-c", complete, cwd=tmp_path).stdout == "--drain\n"

    unit = tmp_path / "lib/systemd/system/quickmatch.service"
    unit.write_text(unit.read_text().replace("/usr/local", str(tmp_path)))
    verdict = run("systemd-analyze", "verify", "--recursive-errors=no", unit)
    assert (verdict.returncode, verdict.stderr) == (0, "")


@pytest.mark.no_vm
def test_one_package_has_programs_so_cargo_install_needs_no_name():
    manifests = run("git", "ls-files", "*Cargo.toml", cwd=REPOSITORY, check=True).stdout.split()
    describe = ["cargo", "metadata", "--no-deps", "--format-version=1", "--manifest-path"]
    described = (run(*describe, REPOSITORY / it, check=True).stdout for it in manifests)
    packages = [package for it in described for package in json.loads(it)["packages"]]
    having = {it["name"] for it in packages for target in it["targets"] if "bin" in target["kind"]}
    assert having == {"quickmatch"}


def test_a_server_that_is_stopped_takes_no_more_and_finishes_its_calls(own_server):
    server = own_server()
    function = server.create("basics.nap")
    with ThreadPoolExecutor() as pool:
        # Longer than a reply is otherwise waited for.
        call = pool.submit(function.invoke, {"seconds": 7, "token": "kept"})
        eventually(lambda: function.figures()["busy"])
        server.process.terminate()
        eventually(lambda: socket.socket().connect_ex(address_of(server)))
        assert call.result().value["token"] == "kept"
    assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("flags", [[], ["--drain", "0"]], ids=["second-signal", "limit"])
def test_draining_can_be_cut_short(own_server, flags):
    server = own_server(*flags)
    function = server.create("basics.nap", Timeout=900)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(function.invoke, {"seconds": 800, "token": "lost"})
        eventually(lambda: function.figures()["busy"])
        server.process.terminate()
        eventually(lambda: socket.socket().connect_ex(address_of(server)))
        if not flags:
            server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert isinstance(call.exception(), BotoCoreError)


@pytest.mark.parametrize("manner", ["silent", "half-a-head", "half-a-body", "served-once"])
def test_slow_and_idle_clients_starve_nobody(own_server, manner):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    server = own_server()
    function, token = server.create("basics.nap"), server.env["QUICKMATCH_TOKEN"]
    head = f"POST /v1/vms HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: 9\r\n"
    whole = f"GET /v1/vms HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\r\n"
    start = {"silent": "", "half-a-head": head, "half-a-body": head + "\r\n{", "served-once": whole}
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        call = pool.submit(function.invoke, {"seconds": 3, "token": "early"})
        eventually(lambda: function.figures()["busy"])
        crowd = []
        for count in range(MAX_CONNECTIONS + 100):
            crowd.append(
                stack.enter_context(socket.create_connection(address_of(server), PATIENCE))
            )
            crowd[-1].sendall(start[manner].encode())
            # This also keeps the crowd within the listener's backlog.
            if count % 100 == 0:
                assert server.http("GET", "/v1/functions")[0] == 200
        # All of a burst come before any speaks.
        burst = [
            stack.enter_context(socket.create_connection(address_of(server), PATIENCE))
            for _ in range(100)
        ]
        for newcomer in burst:
            newcomer.sendall(whole.encode())
            assert newcomer.recv(12) == b"HTTP/1.1 200"
        assert server.quickmatch("invoke", function.name, '{"seconds":0,"token":1}').returncode == 0
        assert call.result().value["token"] == "early"
        with suppress(ConnectionResetError):
            # It has been closed, or this would time out.
            assert crowd[0].makefile("rb").read().count(b"200 OK") == (manner == "served-once")
