"""Three nodes that run real guests. test_cluster.py gives each class a namespace.

What needs no guest is in api-server/tests/front_end/cluster.rs.
"""

import os
import random
import signal
import socket
import socketserver
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from botocore.exceptions import ClientError

import s3
from clusters import HUB, NODE_PORT, Cluster, make_hub, pin, places
from gateways import counts, dial, exchange, publish, workers
from harness import PATIENCE, Function, eventually, make_zip, refusal
from peers import ECHO, MIB, Visitor, await_all_returned
from vms import create, refused


class Witness(socketserver.ThreadingTCPServer):
    """Notes each call that functions/caller.py reports. One named `held…` waits for `release`."""

    daemon_threads = True

    def __init__(self):
        self.seen, self.release = [], threading.Event()
        super().__init__((HUB, 0), None)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request, _):
        self.seen.append(id := request.makefile().readline().strip())
        if id.startswith("held"):
            self.release.wait(PATIENCE)

    def call(self, node, id, name="caller", **options):
        return Function(node, name).invoke({"to": self.server_address, "id": id}, **options)


class TestCalls:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        with Cluster(tmp_path_factory.mktemp("cluster"), [], [], []) as cluster:
            cluster.function = cluster.nodes[0].create("caller.handler", FunctionName="caller")
            yield cluster

    @pytest.fixture
    def witness(self, cluster):
        with Witness() as witness:
            yield witness
            witness.release.set()
            witness.shutdown()
        assert len(witness.seen) == len(set(witness.seen)), "a call ran twice"

    def test_any_node_takes_a_call_and_any_runs_it_from_the_one_template(self, cluster, witness):
        starts = [witness.call(node, node.name).start for node in cluster.nodes]
        assert (starts[0], len(witness.seen)) == ("cold", 3)
        for node in cluster.nodes:
            pin(cluster.function, node)
            eventually(lambda: not places(cluster.function))
            assert witness.call(cluster.nodes[0], f"on {node.name}").value == "$LATEST"
            assert places(cluster.function) == [node.name]
        table = cluster.nodes[1].quickmatch("node", "ls", check=True).stdout
        assert table.count("ready") == 3

    def test_a_nodes_death_fails_only_the_calls_on_it(self, cluster, witness):
        first, second, third = cluster.nodes
        with ThreadPoolExecutor(6) as pool:
            pin(cluster.function, second)
            spared = pool.submit(witness.call, first, "held on the second")
            eventually(lambda: len(witness.seen) == 1)
            pin(cluster.function, third)
            doomed = pool.submit(refusal, witness.call, first, "held on the third")
            eventually(lambda: len(witness.seen) == 2)
            pin(cluster.function, second, third)

            def load(lane):
                """Gives the calls that failed, of those until five have followed the death."""
                failed, after = [], 0
                for turn in range(10_000):
                    after += doomed.done()
                    try:
                        assert witness.call(first, f"{lane}.{turn}").value == "$LATEST"
                    except ClientError as error:
                        failed.append(error.response["Error"])
                    if after >= 5:
                        return failed
                raise AssertionError("the call on the dead node never ended")

            lanes = [pool.submit(load, lane) for lane in range(4)]
            eventually(lambda: len(witness.seen) > 20)
            third.kill()
            assert doomed.result()[:2] == (503, "ServiceUnavailableException")
            for failed in (lane.result() for lane in lanes):
                # A lane has one call in flight.
                assert len(failed) <= 1
                assert all(f"{third.name} was lost" in it["Message"] for it in failed)
            witness.release.set()
            assert spared.result().value == "$LATEST"
        third.start()
        cluster.await_whole()

    def test_while_etcd_is_away_functions_serve_and_changes_are_refused(self, cluster, witness):
        first, second, _ = cluster.nodes
        pin(cluster.function, second)
        change = {"FunctionName": "caller", "ReservedConcurrentExecutions": 5}
        cluster.etcd.stop()
        try:
            assert witness.call(first, "without").value == "$LATEST"
            assert refusal(first.client.put_function_concurrency, **change)[0] == 503
        finally:
            cluster.etcd.start()
        cluster.await_whole()
        first.client.put_function_concurrency(**change)
        second.client.delete_function_concurrency(FunctionName="caller")

    def test_a_node_that_was_cut_off_rejoins_and_catches_up(self, cluster, witness):
        first, _, third = cluster.nodes
        pin(cluster.function, *cluster.nodes)
        third.set_link("down")
        try:
            eventually(lambda: third.name not in first.quickmatch("node", "ls").stdout)
            first.client.create_alias(FunctionName="caller", Name="new", FunctionVersion="$LATEST")
            assert witness.call(first, "meanwhile").value == "$LATEST"
        finally:
            third.set_link("up")
        cluster.await_whole()
        eventually(lambda: third.client.list_aliases(FunctionName="caller")["Aliases"])
        assert witness.call(third, "back", Qualifier="new").value == "$LATEST"

    def test_a_peer_without_the_key_is_dropped(self, cluster, witness):
        node, draw = cluster.nodes[0], random.Random(1)
        for port in (NODE_PORT, NODE_PORT + 1):
            for size in (1, 5, 100, 70_000):
                connection = socket.create_connection((node.peer_address, port), PATIENCE)
                with suppress(OSError):
                    connection.sendall(draw.randbytes(size))
                    connection.shutdown(socket.SHUT_WR)
                with connection, suppress(ConnectionResetError):
                    assert len(connection.makefile("rb").read()) < 200
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = socket.create_connection((node.peer_address, NODE_PORT), PATIENCE)
        with pytest.raises(ssl.SSLError), connection:
            context.wrap_socket(connection).recv(1)
        assert len(node.sees()) == 3
        assert witness.call(node, "still").value == "$LATEST"


class TestConnections:
    """The first two nodes send in the clear. The third encrypts, and has no io_uring."""

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        clear, folder = ["--encryption", "off"], tmp_path_factory.mktemp("cluster")
        with Cluster(folder, clear, clear, ["--io-uring", "off"]) as cluster:
            first = cluster.nodes[0]
            cluster.host = first.create("host.handler", MemorySize=256)
            cluster.visitor = Visitor(first, MemorySize=256)
            pin(cluster.visitor.function, first)
            yield cluster

    def place_host(self, cluster, node):
        pin(cluster.host, node)
        eventually(lambda: not places(cluster.host))
        return cluster.host.name

    def test_in_the_clear_no_payload_is_copied_in_user_space(self, cluster):
        (first, second, _), visitor = cluster.nodes, cluster.visitor
        host = self.place_host(cluster, second)
        assert visitor.who(host)["peer"] == visitor.name
        assert places(cluster.host) == [second.name]
        assert visitor.stream(host, 8 * MIB)["intact"]
        assert visitor.buffers(host) == host
        assert visitor.regions(host, 4 * MIB + 5) == [True] * 3
        assert visitor.call(host, {"a": 1})["event"] == {"a": 1}
        for node in (first, second):
            await_all_returned(node)
            eventually(lambda node=node: counts(node)["received_bytes"] > 16 * MIB)
            assert counts(node)["user_copied_bytes"] == 0

    def test_a_node_with_encryption_uses_it_and_refuses_the_clear(self, cluster):
        (first, second, third), visitor = cluster.nodes, cluster.visitor
        refused = visitor.attempt("who", self.place_host(cluster, third))
        assert (refused.value, "only encrypted" in refused.log) == ("ECONNREFUSED", True)

        host = self.place_host(cluster, second)
        pin(visitor.function, third)
        try:
            assert visitor.stream(host, 2 * MIB)["intact"]
        finally:
            pin(visitor.function, first)
        eventually(lambda: counts(third)["user_copied_bytes"] == 2 * MIB + 64)
        assert counts(third)["io_uring_bytes"] == 0

    def test_a_published_port_is_on_every_node(self, cluster):
        host = self.place_host(cluster, cluster.nodes[1])
        [port] = publish(cluster.nodes[0], f"/v1/functions/{host}", ECHO)
        for node in cluster.nodes:
            eventually(lambda node=node: not socket.socket().connect_ex((node.address, port)))
            with dial(node, port) as connection:
                assert exchange(connection, node.name.encode()) == node.name.encode()
        assert set(places(cluster.host)) == {cluster.nodes[1].name}

    def test_a_function_cannot_take_the_port_of_a_vm_on_another_node(self, cluster):
        first, second, _ = cluster.nodes
        vm = create(
            second, unikernel={"command": ["python3", "-c", "import time; time.sleep(999)"]}
        )
        [port] = publish(second, vm.path, ECHO)
        path, wanted = f"/v1/functions/{cluster.host.name}/ports", {"node_port": port, "port": ECHO}
        assert "in use" in refused(first, "PUT", path, {"ports": [wanted]}, expect=409)

    def test_a_far_workers_death_resets_the_connection_and_the_next_is_made(self, cluster):
        second, visitor = cluster.nodes[1], cluster.visitor
        host = self.place_host(cluster, second)
        assert visitor.hold(host, "before") == "before"
        os.kill(*workers(second), signal.SIGKILL)
        assert visitor.hold(host, "after") in ("ECONNRESET", "EPIPE")
        assert visitor.who(host)["peer"] == visitor.name


class TestObjectStore:
    def test_it_holds_what_a_lone_node_deploys_until_the_account_goes(self, tmp_path, monkeypatch):
        for name, value in s3.CREDENTIALS.items():
            monkeypatch.setenv(name, value)
        make_hub()
        store = s3.Store(tmp_path / "s3", HUB)
        flags = ["--tier", f"cold={store.url()}"]
        with Cluster(tmp_path, flags, flags) as cluster:
            cluster.callback(store.stop)
            first, second = cluster.nodes
            second.kill()
            team = first.account("team")
            code = make_zip(
                {"app.py": "import os; DRAWN = os.urandom(8).hex(); f = lambda *_: DRAWN"}
            )
            function = team.create("app.f", code)
            drawn = function.invoke().value
            # Its code and its template. A lock that outlived its node would hold up the removal.
            eventually(lambda: len(store.sizes("*/templates/*")) == 2)
            eventually(lambda: not store.sizes("_locks/*"))
            first.kill()
            second.start()
            team.env["AWS_ENDPOINT_URL"] = second.env["AWS_ENDPOINT_URL"]
            team.client = team.connect()
            # A template that was built again would have drawn another.
            assert function.invoke().value == drawn
            second.quickmatch("account", "rm", "team", "--force", check=True)
            assert store.sizes("*/templates/*") == store.sizes() == {}
