"""Functions and their peers, in the empty network namespace that test_network.py makes."""

import hashlib
import http.server
import importlib.metadata
import os
import queue
import random
import signal
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
from pathlib import Path

import pg8000.native
import pytest

from harness import FRESH, PATIENCE, Function, Server, eventually, make_zip, run, source_zip

# Routed to the namespace itself but on none of its interfaces, so it passes for another host.
PUBLIC = "203.0.113.9"
OWN, PRIVATE, SHARED, LINK_LOCAL = "198.51.100.1", "10.77.0.1", "100.64.77.1", "169.254.77.1"
DATABASE, RESOLVER = "10.77.0.2", "10.77.0.53"
SINK, ECHO = 7000, 7001

DOWNLOAD = random.Random(1).randbytes(3 << 20)
BUCKETS = b"<Result><Buckets><Bucket><Name>one</Name></Bucket></Buckets></Result>"

# All that each connection to the sink carried, once it has ended.
sunk = queue.Queue()


class Sink(socketserver.StreamRequestHandler):
    def handle(self):
        data = self.rfile.read()
        sunk.put(data)
        self.wfile.write(hashlib.sha256(data).hexdigest().encode())


class Echo(socketserver.DatagramRequestHandler):
    def handle(self):
        self.wfile.write(self.packet)


class Names(socketserver.DatagramRequestHandler):
    def handle(self):
        end = self.packet.index(0, 12)
        question = self.packet[12 : end + 5]
        answer = b""
        if question.endswith(b"\0\1\0\1"):
            address = socket.inet_aton(PRIVATE if question.startswith(b"\6inside") else PUBLIC)
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + address
        header = self.packet[:2] + struct.pack("!5H", 0x8180, 1, bool(answer), 0, 0)
        self.wfile.write(header + question + answer)


class Web(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = DOWNLOAD if self.path == "/download" else BUCKETS
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def add_address(address):
    run("ip", "address", "add", f"{address}/32", "dev", "lo", check=True)


@pytest.fixture(scope="module")
def namespace():
    routes = run("ip", "route", "show", "table", "all", check=True).stdout
    assert not routes, "this is not a new network namespace: run test_network.py"
    run("ip", "link", "set", "lo", "up", check=True)
    run("ip", "route", "add", "local", PUBLIC, "dev", "lo", check=True)
    for address in PRIVATE, SHARED, LINK_LOCAL, DATABASE, RESOLVER:
        add_address(address)


@pytest.fixture(scope="module")
def folder(namespace):
    """What test_network.py prepared."""
    return Path(os.environ["NETWORK_CASES_FOLDER"])


@pytest.fixture(scope="module")
def peers(folder):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "web.pem", folder / "web.key")

    socketserver.ThreadingTCPServer.daemon_threads = True
    web = socketserver.ThreadingTCPServer(("", 443), Web)
    web.socket = tls.wrap_socket(web.socket, server_side=True)
    peers = [
        web,
        socketserver.ThreadingTCPServer(("", SINK), Sink),
        socketserver.UDPServer((PUBLIC, ECHO), Echo),
        socketserver.UDPServer((PRIVATE, ECHO), Echo),
        socketserver.UDPServer((RESOLVER, 53), Names),
    ]
    for peer in peers:
        threading.Thread(target=peer.serve_forever, args=[0.05], daemon=True).start()
    yield
    for peer in peers:
        peer.shutdown()
        peer.server_close()


@pytest.fixture(scope="module")
def server(folder, peers):
    flags = ["--resolver", RESOLVER, "--ca-certificate", folder / "ca.pem"]
    flags += ["--allow", f"{DATABASE}:5432", "--allow", f"favoured={PRIVATE}:{SINK}"]
    server = Server(folder / "data", *flags)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def function(server):
    return server.create("network.handler", MemorySize=256)


@pytest.fixture(scope="module")
def sessions(namespace, tmp_path_factory):
    """Starts PostgreSQL, and gives a way to list its other sessions."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
    data = tmp_path_factory.mktemp("postgres")
    # It refuses to run as root, and in a user namespace it is nobody.
    nobody = ["unshare", "--user"]
    run(*nobody, programs / "initdb", "--no-sync", "-U", "test", "-D", data, check=True)
    (data / "pg_hba.conf").write_text("host all all all trust\n")
    command = [*nobody, programs / "postgres", "-D", data, "-h", DATABASE, "-k", ""]
    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: run(programs / "pg_isready", "-h", DATABASE).returncode == 0)
            query = "SELECT pid FROM pg_stat_activity WHERE client_port > 0"
            query += " AND pid <> pg_backend_pid()"
            with pg8000.native.Connection("test", host=DATABASE, database="postgres") as own:
                yield lambda: [pid for (pid,) in own.run(query)]
        finally:
            process.send_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def database_zip():
    packages = "pg8000", "scramp", "asn1crypto", "python-dateutil", "six"
    files = (file for package in packages for file in importlib.metadata.files(package))
    driver = {str(file): file.read_binary() for file in files if file.suffix != ".pyc"}
    return source_zip("database.handler", driver)


@pytest.fixture
def database_function(server, sessions, database_zip):
    environment = {"Variables": {"DATABASE": DATABASE}}
    return lambda **settings: server.create(
        "database.handler", database_zip, Environment=environment, **settings
    )


def warning(function):
    configuration = function.server.client.get_function_configuration(FunctionName=function.name)
    return configuration.get("StateReason")


def test_urllib_resolves_a_name_and_downloads_over_tls(function):
    reply = function.invoke(["fetch", "https://web.test/download"])
    assert reply.value == hashlib.sha256(DOWNLOAD).hexdigest()


def test_a_certificate_for_another_name_is_refused(function):
    reply = function.invoke(["fetch", "https://other.test/"])
    assert "CERTIFICATE_VERIFY_FAILED" in reply.error["errorMessage"]


def test_boto3_works_over_tls(function):
    assert function.invoke(["list_buckets", "https://web.test"]).value == ["one"]


def test_nodes_fetch_works_over_tls_in_clones_and_after_a_rewind(server):
    source = Path(__file__).with_name("functions") / "fetcher.mjs"
    code = make_zip({source.name: source.read_bytes()})
    settings = {"Runtime": "nodejs20.x", "MemorySize": 512, "Tags": FRESH}
    function = server.create("fetcher.handler", code, **settings)
    replies = [function.step("https://web.test/download") for _ in range(2)]
    digest = hashlib.sha256(DOWNLOAD).hexdigest()
    assert [(it.start, it.value) for it in replies] == [("cold", digest), ("rewind", digest)]
    assert function.step("https://other.test/").value == "ERR_TLS_CERT_ALTNAME_INVALID"


def test_an_upload_of_many_windows_arrives_whole_and_is_answered_after_its_end(function):
    reply = function.invoke(["upload", PUBLIC, SINK, 8])
    assert reply.value == hashlib.sha256(bytes(range(256)) * 4096 * 8).hexdigest()


def test_udp_is_under_the_same_policy(function):
    assert function.invoke(["echo", PUBLIC, ECHO]).value == "ping"
    assert function.invoke(["echo", PRIVATE, ECHO]).value == "EACCES"


def test_the_peers_refusal_reaches_the_program(function):
    assert function.invoke(["connect", PUBLIC, ECHO]).value == "ECONNREFUSED"


@pytest.mark.parametrize("address", [PRIVATE, SHARED, LINK_LOCAL])
def test_a_closed_range_is_denied_and_logged_once(function, address):
    first, second = (
        function.cold(["connect", address, SINK]),
        function.step(["connect", address, SINK]),
    )
    assert (first.value, second.value) == ("EACCES", "EACCES")
    assert first.log.count(f"--allow {function.name}={address}:{SINK}\n") == 1
    assert "--allow" not in second.log


def test_a_name_is_no_way_into_a_closed_range(function):
    assert function.invoke(["connect", "inside.test", SINK]).value == "EACCES"


def test_an_address_is_the_hosts_own_from_the_moment_that_it_is_added(function):
    assert function.invoke(["connect", OWN, SINK]).value == "ENETUNREACH"
    add_address(OWN)
    assert function.invoke(["connect", OWN, SINK]).value == "EACCES"


def test_a_functions_rule_opens_just_its_port(server):
    favoured = server.create("network.handler", FunctionName="favoured")
    assert favoured.invoke(["connect", PRIVATE, SINK]).value == "connected"
    assert favoured.invoke(["connect", PRIVATE, 443]).value == "EACCES"


def test_a_rewind_closes_connections_after_their_last_bytes(server):
    function = server.create("network.handler", Tags=FRESH)
    for start in "cold", "rewind":
        assert function.step(["last_words", PUBLIC, SINK, start]).start == start
        while sunk.get(timeout=PATIENCE) != start.encode():
            pass


def test_a_udp_socket_from_init_works_in_every_clone(server):
    source = f"""
import socket
peer = socket.socket(type=socket.SOCK_DGRAM)
peer.connect(("{PUBLIC}", {ECHO}))
def handler(event, context):
    peer.send(b"ping")
    return peer.recv(16).decode()
handler(None, None)
"""
    code = source_zip("network.handler", {"app.py": source})
    function = server.create("app.handler", code, Tags=FRESH)
    replies = [function.step() for _ in range(2)]
    assert [(it.start, it.value) for it in replies] == [("cold", "ping"), ("rewind", "ping")]


def test_deploy_warns_of_a_held_connection_and_each_instance_gets_its_own(
    server, sessions, database_zip, tmp_path
):
    (tmp_path / "held.zip").write_bytes(database_zip)
    flags = ["--handler", "database.handler", "--timeout", "60", "--env", f"DATABASE={DATABASE}"]
    deployed = server.quickmatch("deploy", tmp_path / "held.zip", *flags)
    assert deployed.returncode == 0, deployed.stderr
    assert f"warning: Init leaves a connection to {DATABASE}:5432 open" in deployed.stderr
    function = Function(server, "held")
    assert f"{DATABASE}:5432" in warning(function)

    first, warm, other = function.invoke().value, function.step().value, function.cold().value
    assert first == warm
    assert (first["lost"], other["lost"]) == (None, None)
    assert first["session"] != other["session"]
    eventually(lambda: first["session"] not in sessions())
    assert other["session"] in sessions()


def test_a_fresh_function_with_a_connection_is_ended_after_each_call(database_function, sessions):
    function = database_function(Tags=FRESH)
    for reply in function.step(), function.step():
        assert (reply.start, reply.value["lost"]) == ("cold", None)
        eventually(lambda reply=reply: reply.value["session"] not in sessions())


def test_with_snapstart_each_clone_and_rewind_finds_the_connection_reset(database_function):
    function = database_function(Tags=FRESH, SnapStart={"ApplyOn": "PublishedVersions"})
    assert warning(function) is None
    for start in "cold", "rewind":
        reply = function.step()
        assert (reply.start, reply.value["lost"]) == (start, "ConnectionResetError")


def test_with_snapshots_off_each_instance_initialises_and_reports_its_own_failure(server):
    source = f"""
import os, socket
with socket.create_connection(("{PUBLIC}", 7002)):
    drawn = os.urandom(16).hex()
def handler(event, context):
    return drawn
"""
    code = source_zip("network.handler", {"app.py": source})
    with socket.create_server((PUBLIC, 7002)):
        function = server.create("app.handler", code, Tags={"quickmatch:snapshot": "off"})
        assert warning(function) is None
        assert function.cold().value == function.step().value != function.cold().value
    assert function.cold().error["errorType"] == "ConnectionRefusedError"
