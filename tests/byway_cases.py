"""The packet path, and byways. test_byways.py runs these in a network namespace."""

import hashlib
import json
import os
import random
import select
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import pytest

from gateways import exchange, is_reset
from harness import PATIENCE, QUICKMATCH, TARGET, Server, eventually, has_ended, run
from jails import Process
from peers import DIGEST, ECHO, HTTP, LOOPBACK, MESSAGES, MIB, WHO, await_all_returned
from vms import call, create, echo_server, refused
from wires import (
    ACK,
    FLAGS,
    FRIEND,
    FRIEND6,
    HOST,
    INTERFACE,
    PATH,
    PATH6,
    ROGUE,
    STRANGER,
    STRANGER6,
    SYN,
    Byway,
    Namespace,
    Wire,
    builtin,
    definition,
    ipv4,
    ipv6,
    path_of,
    publish,
    syn,
    text,
)

STATIC_EXAMPLE = "examples/x86_64-unknown-linux-gnu/release/examples/shout"

BOTH = ["rx-net", "rx-vm"]
INLINE = [*BOTH, "filter-vm", "filter-net"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A function with its ports on the path. Only `FRIEND` is open to its account's guests."""
    with ExitStack() as stack:
        wire, data_dir = stack.enter_context(Wire()), tmp_path_factory.mktemp("data")
        (data_dir / "runtimes").symlink_to(os.environ["CUT_OFF_RUNTIMES"])
        server = Server(data_dir, *FLAGS, "--allow", FRIEND)
        stack.callback(lambda: server.stop())
        server.quickmatch("vm", "upload", "rogue", ROGUE, check=True)
        host = server.create("host.handler", MemorySize=512)
        ports = {"echo": ECHO, "echo6": (PATH6, ECHO), "other": ECHO, "digest": DIGEST}
        ports |= {"who": WHO, "http": HTTP, "private": LOOPBACK, "messages": MESSAGES}
        places = publish(server, f"/v1/functions/{host.name}", *ports.values())
        places = dict(zip(ports, places, strict=True))
        yield SimpleNamespace(wire=wire, server=server, host=host, **places)


@pytest.fixture(autouse=True)
def _no_byways(world):
    yield
    for byway in call(world.server, "GET", "/v1/byways")["byways"]:
        print(byway)
        Byway(world.server, byway["name"]).remove()


def rogue(rights, *arguments, **rest):
    return {"upload": "rogue", "rights": rights, "arguments": list(map(str, arguments)), **rest}


def echo(world, data, place=None, source=None):
    with world.wire.dial(place or world.echo, source) as connection:
        return exchange(connection, data)


def is_silent(world, connection):
    """Once a whole later connection has been served, on a port with no byway."""
    assert echo(world, b"later", world.other) == b"later"
    return not select.select([connection], [], [], 0)[0]


@contextmanager
def traffic(world, place):
    """Keeps one connection busy, and requires every byte to come back."""
    stop, chance = threading.Event(), random.Random(1)

    def work(connection):
        while not stop.is_set():
            data = chance.randbytes(3000).hex().encode()
            assert exchange(connection, data) == data

    with world.wire.dial(place) as connection, ThreadPoolExecutor() as pool:
        working = pool.submit(work, connection)
        try:
            yield
        finally:
            stop.set()
            working.result()


class TestPath:
    def test_curl_is_served_by_both_families_and_the_host_keeps_its_own_traffic(self, world):
        assert echo(world, b"six", world.echo6) == b"six"
        url = f"http://{text(world.http)}/hello"
        assert run(*world.wire.inside, "curl", "-sS", url, check=True).stdout == "/hello"
        with echo_server(HOST) as port:
            assert echo(world, b"host", (HOST, port)) == b"host"
        # The same number is not open among the host's own, where no byway could guard it.
        assert socket.socket().connect_ex((world.server.address, world.http[1]))
        with pytest.raises(ConnectionRefusedError):
            world.wire.dial((PATH, 22))

    def test_connections_end_as_they_do_on_the_kernels_path(self, world):
        with world.wire.dial(world.who) as connection:
            assert json.load(connection.makefile("rb"))["peer"] == "$outside"
        with world.wire.dial(world.digest) as connection:
            connection.sendall(data := random.Random(1).randbytes(5 * MIB))
            connection.shutdown(socket.SHUT_WR)
            assert connection.makefile().read() == hashlib.sha256(data).hexdigest()
        # The reset may come before the client has seen that it is connected.
        with pytest.raises(ConnectionResetError), world.wire.dial(world.private) as connection:
            connection.recv(1)
        with world.wire.dial(world.messages) as connection:
            assert exchange(connection, b"a buffer") == b"b buffer"
        with world.wire.dial(world.echo) as connection:
            assert exchange(connection, b"x") == b"x"
            Process(*world.host.pids()).kill()
            assert is_reset(connection)
        await_all_returned(world.server)

    def test_curl_is_served_at_one_percent_loss(self, world, tmp_path):
        function = world.server.create("mirror.handler")
        [place] = publish(world.server, f"/v1/functions/{function.name}", 8080)
        (tmp_path / "sent").write_bytes(data := random.Random(2).randbytes(3 * MIB))
        lose = "-m statistic --mode random --probability 0.01 -j DROP"
        with Namespace() as beyond:
            world.wire.sh(f"""
                ip link add back type veth peer name front netns {beyond.pid}
                ip address add 10.67.0.1/24 dev back; ip link set back up
                echo 1 >/proc/sys/net/ipv4/ip_forward
                for it in far back; do iptables -A FORWARD -i $it {lose}; done""")
            beyond.sh("""ip address add 10.67.0.2/24 dev front; ip link set front up gso_max_segs 1
                         ip route add default via 10.67.0.1""")
            curl = ["curl", "-sS", "--data-binary", "@sent", "-o", "back", f"http://{text(place)}"]
            run(*beyond.inside, *curl, cwd=tmp_path, check=True)
        assert (tmp_path / "back").read_bytes() == data
        rules = run(*world.wire.inside, "iptables", "-nvxL", "FORWARD", check=True).stdout
        assert [int(rule.split()[0]) > 0 for rule in rules.splitlines()[2:]] == [True, True]

    def test_a_byway_is_added_replaced_and_removed_while_traffic_flows(self, world, tmp_path):
        def byway(*words):
            return world.server.quickmatch("byway", *words, check=True).stdout

        port, it = ["--port", text(world.echo)], Byway(world.server, "mine")
        with traffic(world, world.echo):
            byway("add", "mine", *port, "--rights", ",".join(INLINE), "--", "pass")
            for _ in range(3):
                it.await_count("offered")
                old, chain = it.status()["pid"], json.loads(byway("get", "mine", "--json"))
                chain["functions"].append(builtin("firewall", "allow=all"))
                (tmp_path / "chain").write_text(json.dumps(chain), encoding="utf-16")
                byway("replace", "mine", "--file", tmp_path / "chain")
                eventually(lambda old=old: has_ended(old))
            assert [row.split()[2:4] for row in byway("list").splitlines()[1:]] == [
                [name, "running"] for name in ("pass", "firewall", "firewall", "firewall")
            ]
            eventually(lambda: it.status(3)["offered"])
            assert it.status(3)["missed"] == 0
            byway("remove", "mine")
        assert json.loads(byway("list", "--json")) == {"byways": []}

    def test_a_bad_byway_is_refused_by_name_and_changes_nothing(self, world):
        server, good = world.server, builtin("firewall", f"allow={FRIEND}")
        byway = Byway.add(server, [world.echo], good)
        pid = byway.status()["pid"]
        call(server, "PUT", "/v1/uploads/script", b"#!/bin/sh\n", 201)
        server.quickmatch("vm", "upload", "dynamic", "/bin/true", check=True)
        for function, why in [
            (builtin("firewall", "permit=all"), "permit=all"),
            (builtin("cipher"), "KEY"),
            (builtin("router"), "unknown variant"),
            (builtin("pass", rights=["xform-vm"]), "need rx-net"),
            (builtin("pass", cpu_percent=101), "cpu_percent"),
            (builtin("pass", tx_net_to=["10.0.0.0/8"]), "tx-net"),
            ({"upload": "rogue"}, "its rights"),
            ({"upload": "script", "rights": []}, "not an ELF"),
            ({"upload": "dynamic", "rights": []}, "statically linked"),
        ]:
            assert why in refused(server, "PUT", byway.path, definition([world.echo], function))
        assert PATH in refused(server, "PUT", byway.path, definition([(HOST, 30000)], good))
        second = definition([world.echo], good, name="second")
        assert byway.name in refused(server, "POST", "/v1/byways", second, 409)
        assert byway.status()["pid"] == pid
        assert os.listdir(server.data_dir / "byways") == []

        elsewhere = {"ports": [{"address": HOST, "port": ECHO}]}
        assert PATH in refused(server, "PUT", f"/v1/functions/{world.host.name}/ports", elsewhere)
        vm = create(server, unikernel={"command": ["sleep", "60"]})
        assert "Linux" in server.quickmatch("publish", "--vm", vm.id, f"{PATH}:30001:80").stderr
        vm.delete()

    @pytest.mark.parametrize(
        ("interface", "address", "why"),
        [
            ("absent", PATH, "No such device"),
            ("lo", PATH, "not Ethernet"),
            (INTERFACE, HOST, "the host's own"),
            (INTERFACE, PATH, "already has an XDP program"),
        ],
    )
    def test_a_server_says_why_it_has_no_path(self, world, tmp_path, interface, address, why):
        flags = ["--packet-interface", interface, "--packet-address", address]
        done = run(QUICKMATCH, "serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path, *flags)
        assert f"packet path on {interface}" in done.stderr
        assert why in done.stderr

    def test_ports_and_byways_outlive_the_path_and_the_server(self, world):
        server = world.server
        server.quickmatch("vm", "upload", "brief", ROGUE, check=True)
        changer = rogue(["rx-net", "xform-vm"], "change", 0, upload="brief")
        byway = Byway.add(server, [world.echo], changer)
        call(server, "DELETE", "/v1/uploads/brief", expect=204)
        path = path_of(server)
        path.assert_confined()
        assert path.status("Seccomp") == ["2"]
        path.kill()
        assert echo(world, b"!a") == b"!X"
        server.kill()
        server.start()
        assert echo(world, b"!a") == b"!X"
        byway.remove()
        assert echo(world, b"!a") == b"!a"


class TestRights:
    @pytest.mark.parametrize(
        ("rights", "seen"),
        [([], []), (["rx-net"], ["in"]), (["rx-vm"], ["out"]), (BOTH, ["in", "out"])],
    )
    def test_rx(self, world, rights, seen):
        byway = Byway.add(world.server, [world.echo], rogue(rights, "see"), rogue(BOTH, "see"))
        assert echo(world, b"hello") == b"hello"
        eventually(lambda: b"out hello" in byway.output(1))
        wanted = {"start", *(f"{it} hello" for it in seen)}
        eventually(lambda: set(byway.output().decode().splitlines()) == wanted)

    @pytest.mark.parametrize(("lane", "way"), [(0, "vm"), (1, "net")])
    def test_xform(self, world, lane, way):
        other = f"xform-{'net' if way == 'vm' else 'vm'}"
        byway = Byway.add(world.server, [world.echo], rogue([*INLINE, other], "change", lane))
        assert echo(world, b"!a") == b"!a"
        byway.await_count("refused")
        assert byway.status()["log"] == f"writable: {lane} {1 - lane}"
        byway.remove()
        Byway.add(world.server, [world.echo], rogue([*BOTH, f"xform-{way}"], "change", lane))
        assert echo(world, b"!a") == b"!X"

    @pytest.mark.parametrize(("lane", "way"), [(0, "vm"), (1, "net")])
    def test_filter(self, world, lane, way):
        for rights in (BOTH, [*BOTH, "xform-vm", "xform-net"]):
            byway = Byway.add(world.server, [world.echo], rogue(rights, "drop", lane))
            assert echo(world, b"!a") == b"!a"
            byway.await_count("refused")
            byway.remove()
        byway = Byway.add(world.server, [world.echo], rogue([*BOTH, f"filter-{way}"], "drop", lane))
        with world.wire.dial(world.echo) as connection:
            assert exchange(connection, b"kept") == b"kept"
            connection.sendall(b"!a")
            byway.await_count("dropped", 2)
            assert is_silent(world, connection)

    @pytest.mark.parametrize(("rights", "back"), [([], b"!a"), (["tx-vm"], b"!X")])
    def test_tx_vm(self, world, rights, back):
        forger = rogue(["rx-net", "filter-vm", *rights], "forge")
        byway = Byway.add(world.server, [world.echo], forger)
        assert echo(world, b"!a") == back
        byway.await_count("sent" if rights else "refused")

    @pytest.mark.parametrize(
        ("rights", "to", "only", "port", "outcome"),
        [
            (["tx-net"], FRIEND, [], None, "arrives"),
            (["tx-net"], FRIEND, [f"{FRIEND}/32"], None, "arrives"),
            (["tx-vm"], FRIEND, [], None, "refused"),
            (["tx-net"], FRIEND, ["10.1.0.0/16"], None, "refused"),
            (["tx-net"], FRIEND, [], "other", "refused"),
            # It is private, and no rule opens it to the account.
            (["tx-net"], STRANGER, [], None, "sent"),
        ],
    )
    def test_tx_net(self, world, rights, to, only, port, outcome):
        with world.wire.bound(to, socket.SOCK_DGRAM) as sink:
            words = [to, sink.getsockname()[1], *([getattr(world, port)[1]] if port else [])]
            sender = rogue(["rx-net", *rights], "send", *words, tx_net_to=only)
            byway = Byway.add(world.server, [world.echo], sender)
            assert echo(world, b"!a") == b"!a"
            if outcome == "arrives":
                assert sink.recvfrom(100) == (b"rogue", world.echo)
            else:
                byway.await_count(outcome)
                assert is_silent(world, sink)

    def test_tx_vm_is_no_way_to_the_network(self, world):
        with world.wire.raw() as raw:
            forger = rogue(["rx-net", "rx-vm", "filter-vm", "tx-vm"], "forge", 4444)
            byway = Byway.add(world.server, [world.echo], forger, builtin("monitor"))
            assert echo(world, b"!a") == b"!a"
            eventually(lambda: f"{FRIEND}.4444: Flags [R]" in tcpdump(byway.output(1)))
            assert echo(world, b"last") == b"last"
            while b"last" not in (frame := raw.recv(2000)):
                assert frame[36:38] != (4444).to_bytes(2, "big")

    def test_vm_status(self, world):
        byway = Byway.add(world.server, [world.echo], rogue(["rx-net"], "status"))
        assert echo(world, b"!stop") == b"!stop"
        byway.await_count("refused")
        [instance] = world.host.pids()
        byway.remove()
        Byway.add(world.server, [world.echo], rogue(["rx-net", "filter-vm", "vm-status"], "status"))
        with world.wire.dial(world.echo) as connection:
            assert exchange(connection, b"fine") == b"fine"
            assert world.host.pids() == [instance]
            connection.sendall(b"!stop")
            assert is_reset(connection)
        eventually(lambda: has_ended(instance))
        assert echo(world, b"anew") == b"anew"

    def test_a_packet_cannot_be_readdressed_before_or_after_it_is_checked(self, world):
        witness = Byway.add(world.server, [world.other], rogue(BOTH, "see"))
        rights, capture = ["rx-net", "xform-vm"], builtin("monitor")
        byway = Byway.add(world.server, [world.echo], rogue(rights, "readdress", world.other[1]))
        with world.wire.dial(world.echo) as connection:
            connection.sendall(b"!a")
            byway.await_count("refused")
            assert is_silent(world, connection)
        byway.remove()
        racer = rogue(rights, "race", world.other[1], cpu_percent=100)
        byway = Byway.add(world.server, [world.echo], racer, capture, on_failure="open")
        with world.wire.dial(world.echo) as connection:
            assert all(exchange(connection, b"!a") == b"!a" for _ in range(300))
        eventually(lambda: byway.output(1).count(b"!a") >= 600)
        assert f".{world.other[1]}:" not in tcpdump(byway.output(1))
        assert b"!" not in witness.output()

    def test_a_function_sees_no_other_ports_or_accounts_packets(self, world):
        server, neighbour = world.server, world.server.account("neighbour")
        neighbour.quickmatch("vm", "upload", "rogue", ROGUE, check=True)
        rights = [*INLINE, "tx-net", "vm-status"]
        spy = definition([world.echo], rogue(rights, "see"), name="spy")
        assert "another account's" in refused(neighbour, "POST", "/v1/byways", spy, 409)

        # It gets there first, and the port is published afterwards.
        early, function = (PATH, 30999), server.create("host.handler")
        theirs = Byway.add(neighbour, [early], rogue(rights, "drop", 0))
        server.quickmatch("publish", function.name, f"{text(early)}:{ECHO}", check=True)
        own = Byway.add(server, [world.echo], rogue(rights, "see"))
        for place in (early, world.other, world.echo6):
            assert echo(world, b"!private", place) == b"!private"
        assert echo(world, b"last") == b"last"
        eventually(lambda: b"out last" in own.output())
        for byway in (own, theirs):
            memory = Process(byway.status()["pid"]).descriptors()
            files = [f"/proc/{byway.status()['pid']}/fd/{it}" for it in memory if it > 2]
            assert len(files) == 3
            assert run("grep", "-c", "-a", "private", *files).returncode == 1
        assert (theirs.status()["offered"], theirs.output()) == (0, b"start\n")

        assert call(neighbour, "GET", "/v1/byways")["byways"][0]["name"] == theirs.name
        for method, path in [
            ("GET", ""),
            ("PUT", ""),
            ("DELETE", ""),
            ("GET", "/functions/0/output"),
        ]:
            refused(neighbour, method, own.path + path, {}, 404)
        pid = theirs.status()["pid"]
        assert "byways: 1" in server.quickmatch("account", "rm", "neighbour").stderr
        server.quickmatch("account", "rm", "neighbour", "--force", check=True)
        eventually(lambda: has_ended(pid))

    def test_a_function_is_jailed_and_has_no_other_io(self, world):
        byway = Byway.add(world.server, [world.echo], rogue(BOTH, "io", cpu_percent=100))
        assert (
            eventually(lambda: byway.status()["log"].split()[8:] and byway.status()["log"])
            == "-1 " * 9
        )
        process = Process(byway.status()["pid"])
        process.assert_confined()
        assert process.limits() == (64, 1, 2)


class TestFaults:
    @pytest.mark.parametrize("fault", ["spin", "crash", "hog", "lie"])
    def test_with_neither_xform_nor_filter_delivery_is_guaranteed(self, world, fault):
        byway = Byway.add(world.server, [world.echo], rogue(BOTH, fault))
        Byway.add(world.server, [world.other], builtin("pass", rights=INLINE))
        with traffic(world, world.echo), traffic(world, world.other):
            idle = Process(byway.status()["pid"]).cgroup("cpu") / "cpu.idle"
            assert echo(world, b"!a") == b"!a"
            if fault == "spin":
                eventually(lambda: idle.read_text() == "1\n")
            byway.await_count("restarts")
            eventually(lambda: idle.read_text() == "0\n")
            eventually(lambda: byway.status()["state"] == "running")
        why = {"spin": "answered nothing", "lie": "not offered"}.get(fault, "it ended")
        assert why in byway.status()["failure"]

    @pytest.mark.parametrize("fault", ["spin", "crash"])
    def test_a_byway_that_fails_open_passes_what_was_waiting(self, world, fault):
        byway = Byway.add(world.server, [world.echo], rogue(INLINE, fault), on_failure="open")
        assert echo(world, b"!a") == b"!a"
        byway.await_count("missed")

    def test_one_that_fails_closed_passes_nothing_until_its_function_is_back(self, world):
        byway = Byway.add(world.server, [world.echo], rogue(INLINE, "crash"))
        with world.wire.dial(world.echo) as poisoned, world.wire.dial(world.echo) as healthy:
            poisoned.sendall(b"!a")
            byway.await_count("restarts", 2)
            assert is_silent(world, poisoned)
            assert exchange(healthy, b"b") == b"b"
            pid = eventually(lambda: byway.status()["pid"])
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            assert exchange(healthy, b"c") == b"c"
            assert is_silent(world, poisoned)

    def test_nothing_slips_past_a_firewall(self, world):
        wall = builtin("firewall", f"allow={FRIEND}", f"allow=[{FRIEND6}]")
        byway = Byway.add(world.server, [world.echo, world.echo6], wall, builtin("monitor"))
        with world.wire.raw() as raw:
            own, chance = raw.getsockname()[4], random.Random(3)

            def send(frames):
                for frame in frames:
                    raw.send(b"\xff" * 6 + own + frame)

            def tricks(four, six):
                to4, to6 = (four, world.echo), (six, world.echo6)
                header4, header6 = syn(*to4), syn(*to6)
                plain4, plain6 = ipv4(*to4, header4), ipv6(*to6, header6)
                yield from [ipv4(*to4, header4[:8], 0x2000), ipv4(*to4, header4[8:], 1)]
                yield from [ipv4(*to4, header4, 0x2000), ipv4(*to4, header4, options=b"\1" * 4)]
                yield ipv4(*to4, header4[:12])
                for extension in (0, 43, 44, 60):
                    yield ipv6(*to6, b"\6" + bytes(7) + header6, extension)
                for tag in (b"\x81\x00\0\0", b"\x81\x00\0\7", b"\x88\xa8\0\1\x81\x00\0\2"):
                    yield from [tag + plain4, tag + plain6]
                yield from [plain6[:2] + plain4[2:], plain4[:2] + plain6[2:]]
                mapped = (f"::ffff:{FRIEND}", four[1]), world.echo6
                yield ipv6(*mapped, syn(*mapped))

            # From a friend too, since the firewall would let those by if it were shown them.
            for four, six in [(STRANGER, STRANGER6), (FRIEND, FRIEND6)]:
                send(tricks((four, 1111), (six, 1111)))
            ends = [((STRANGER, 1111), world.echo), ((STRANGER6, 1111), world.echo6)]
            denied = [make(*it, syn(*it)) for make, it in zip((ipv4, ipv6), ends, strict=True)]
            send(denied)
            for _ in range(1000):
                frame = bytearray(chance.choice(denied))
                frame[chance.randrange(2, len(frame))] ^= chance.randrange(1, 256)
                send([frame[: chance.choice([None, chance.randrange(2, len(frame))])]])
            ends = [((FRIEND, 2222), world.echo), ((FRIEND6, 2222), world.echo6)]
            send(make(*it, syn(*it)) for make, it in zip((ipv4, ipv6), ends, strict=True))

        def answers():
            lines = tcpdump(byway.output(1), f"tcp[13] == {SYN | ACK} or ip6[53] == {SYN | ACK}")
            return {line.split()[4] for line in lines.splitlines()}

        eventually(lambda: answers() == {f"{FRIEND}.2222:", f"{FRIEND6}.2222:"})
        assert ".1111" not in tcpdump(byway.output(1))
        byway.await_count("dropped", 2)
        assert byway.status()["restarts"] == 0


def tcpdump(capture, *words):
    done = subprocess.run(["tcpdump", "-nr", "-", *words], input=capture, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def crypt(key, nonce, data):
    command = ["openssl", "enc", "-aes-256-ctr", "-K", key, "-iv", nonce.hex()]
    return subprocess.run(command, input=data, capture_output=True, timeout=PATIENCE).stdout


class TestFunctions:
    def test_the_firewall_resets_strangers(self, world):
        rights = ["rx-net", "filter-vm", "tx-net"]
        wall = builtin("firewall", "--reset", f"deny={STRANGER}", "allow=all", rights=rights)
        Byway.add(world.server, [world.echo], wall)
        assert echo(world, b"friend") == b"friend"
        with pytest.raises(ConnectionRefusedError):
            world.wire.dial(world.echo, STRANGER)
        assert echo(world, b"unguarded", world.other, STRANGER) == b"unguarded"

    def test_the_scanner_finds_a_pattern_that_is_split(self, world):
        byway = Byway.add(world.server, [world.echo], builtin("scanner", "/etc/passwd"))
        with world.wire.dial(world.echo) as connection:
            assert exchange(connection, b"GET /etc/pa") == b"GET /etc/pa"
            connection.sendall(b"sswd")
            eventually(lambda: b'found "/etc/passwd"' in byway.output())
            assert is_silent(world, connection)
        assert echo(world, b"GET /etc/motd") == b"GET /etc/motd"

    def test_the_cipher_hides_a_plaintext_service_and_monitors_show_both_sides(self, world):
        key, nonce, data = os.urandom(32).hex(), os.urandom(16), b"attack at dawn. " * 20_000
        chain = builtin("monitor"), builtin("cipher", env={"KEY": key}), builtin("monitor")
        byway = Byway.add(world.server, [world.echo], *chain)
        with world.wire.dial(world.echo) as connection, ThreadPoolExecutor() as pool:
            pool.submit(connection.sendall, nonce + crypt(key, nonce, data))
            answer = connection.makefile("rb").read(16 + len(data))
        assert crypt(key, answer[:16], answer[16:]) == data
        eventually(lambda: b"attack at dawn" in byway.output(2) and nonce in byway.output(0))
        assert b"attack" not in byway.output(0)
        saved = subprocess.run(
            [QUICKMATCH, "byway", "output", byway.name, "2"],
            env=world.server.env,
            capture_output=True,
        )
        assert f"> {PATH}.{world.echo[1]}: Flags [S]" in tcpdump(saved.stdout)

    @pytest.mark.parametrize("program", ["tmp/byway-shout", STATIC_EXAMPLE])
    def test_each_sdks_example_runs(self, world, program):
        world.server.quickmatch("vm", "upload", "shout", TARGET / program, check=True)
        shout = {"upload": "shout", "rights": ["rx-net", "xform-vm", "filter-vm", "tx-net"]}
        byway = Byway.add(world.server, [world.echo6], shout, builtin("monitor"))
        with world.wire.bound(STRANGER6, socket.SOCK_DGRAM) as client:
            client.connect(world.echo6)
            client.send(b"ping")
            assert client.recv(100) == b"pong"
            client.send(b"hello")
        eventually(lambda: b"HELLO" in byway.output(1))
        assert b"ping" not in byway.output(1).lower()
