"""The gateway on one node: published ports, other accounts' functions, and its workers' deaths."""

import hashlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import urllib.request
from contextlib import suppress

import pytest

from gateways import counts, dial, exchange, is_reset, publish, workers
from harness import PATIENCE, QUICKMATCH, REPOSITORY, TARGET, eventually, run
from peers import DIGEST, ECHO, LOOPBACK, MIB, WHO, Visitor, await_all_returned
from vms import call, create, refused


@pytest.fixture(scope="module")
def pair(_shared_server):
    """A host and its visitor, which the cases share."""
    host, visitor = _shared_server.create("host.handler"), Visitor(_shared_server, MemorySize=256)
    yield host, visitor
    for name in (host.name, visitor.name):
        _shared_server.client.delete_function(FunctionName=name)


@pytest.mark.core
def test_a_published_port_starts_an_instance_and_carries_a_strangers_bytes(pair):
    host, _ = pair
    server, path = host.server, f"/v1/functions/{host.name}"
    who, digest, private = publish(server, path, WHO, DIGEST, LOOPBACK)
    with dial(server, who) as connection:
        assert json.load(connection.makefile("rb"))["peer"] == "$outside"
    with dial(server, digest) as connection:
        connection.sendall(data := random.Random(1).randbytes(3 * MIB))
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile().read() == hashlib.sha256(data).hexdigest()
    # The reset may come before the client has seen that it is connected.
    with pytest.raises(ConnectionResetError), dial(server, private) as connection:
        connection.recv(1)
    eventually(lambda: counts(server)["received_bytes"] >= len(data))
    assert counts(server)["user_copied_bytes"] == 0

    outside = {"ports": [{"node_port": 80, "port": WHO}]}
    assert "30000" in refused(server, "PUT", f"{path}/ports", outside)
    assert str(who) in server.quickmatch("publish", host.name, check=True).stdout
    server.quickmatch("publish", host.name, "--none", check=True)
    eventually(lambda: socket.socket().connect_ex((server.address, who)))
    await_all_returned(server)


@pytest.mark.core
def test_a_workers_death_resets_its_connections_and_no_others(pair):
    host, visitor = pair
    server = host.server
    [port] = publish(server, f"/v1/functions/{host.name}", ECHO)
    assert visitor.hold(host.name, "before") == "before"
    with dial(server, port) as connection:
        assert exchange(connection, b"first") == b"first"
        [worker], deaths = workers(server), counts(server)["restarts"]
        os.kill(worker, signal.SIGKILL)
        assert is_reset(connection)
    eventually(lambda: counts(server)["restarts"] == deaths + 1)
    with dial(server, port) as connection:
        assert exchange(connection, b"second") == b"second"
    assert visitor.hold(host.name, "after") == "after"
    assert server.http("DELETE", f"/v1/functions/{visitor.name}/instances")[0] == 204
    await_all_returned(server)


def test_another_account_connects_only_where_it_is_admitted_and_through_one_copy(pair):
    host, _ = pair
    server = host.server
    tenant = server.account("neighbour")
    guest, name = Visitor(tenant), f"{host.name}.function.{server.id}"
    assert guest.who(name) == guest.who(f"absent.function.{server.id}") == "EACCES"

    admit = {"handlers": [{"kind": "admit", "accounts": [tenant.id]}]}
    call(server, "PUT", f"/v1/functions/{host.name}/sidecar", admit)
    before = counts(server)["user_copied_bytes"]
    assert guest.stream(name, 2 * MIB)["intact"]
    # The answer is a digest in hexadecimal.
    eventually(lambda: counts(server)["user_copied_bytes"] == before + 2 * MIB + 64)
    assert guest.who(name)["peer"] == f"{tenant.id}:function:{guest.name}"
    assert guest.regions(f"{server.id}:function:{host.name}", 3 * MIB) == [True] * 3
    server.quickmatch("account", "rm", "neighbour", "--force", check=True)
    await_all_returned(server)


def test_a_unikernel_vm_publishes_a_port(own_server):
    server = own_server()
    script = (
        "import socket\n"
        "listener = socket.create_server(('', 7000)); print('up', flush=True)\n"
        "connection, _ = listener.accept()\n"
        "while data := connection.recv(99): connection.sendall(data.upper())"
    )
    vm = create(server, unikernel={"command": ["python3", "-c", script]})
    vm.wait_for("up")
    with dial(server, *publish(server, vm.path, 7000)) as connection:
        assert exchange(connection, b"quiet") == b"QUIET"


def test_the_shop_serves_each_of_its_chains(own_server):
    server = own_server()
    env = server.env | {"PATH": f"{QUICKMATCH.parent}:{os.environ['PATH']}"}
    script, program = REPOSITORY / "examples/shop/deploy.sh", TARGET / "release/examples/shop"
    done = run(script, program, "--timeout", "60", env=env, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stderr
    [published] = call(server, "GET", "/v1/functions/shop-frontend/ports")["ports"]

    def page(path):
        url = f"http://{server.address}:{published['node_port']}/{path}"
        with urllib.request.urlopen(url, timeout=PATIENCE) as reply:
            return reply.read().decode()

    id, name = re.search(r"<a href=/product/ann/(\w+)>([^<]+)</a>", page("home/ann")).groups()
    assert page("currency/ann/EUR") != page("currency/ann/USD")
    assert name in page(f"product/ann/{id}")
    empty = page("cart/ann")
    assert name in page(f"add/ann/{id}")
    assert page("cart/ann") != empty
    assert "Thank you, ann" in page("checkout/ann/4242424242424242")
    assert page("cart/ann") == empty


@pytest.mark.no_vm
def test_the_shop_drops_a_caller_that_leaves_its_answers_unread():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    env = {"SHOP_SERVICE": "catalog", "SHOP_LISTEN": f"127.0.0.1:{address[1]}"}
    request = b"GET / HTTP/1.1\r\n\r\n"

    def connect():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(address, PATIENCE)

    with subprocess.Popen([TARGET / "release/examples/shop"], env=env) as shop:
        try:
            # The answers to 64 MiB of these are far more than it keeps.
            with eventually(connect) as greedy, pytest.raises(ConnectionError):
                greedy.sendall(request * (64 * MIB // len(request)))
            with connect() as another:
                assert exchange(another, request).startswith(b"HTTP/1.1 200 OK")
        finally:
            shop.kill()
