"""/v1/vms with Linux guests, in the lab. One boot serves every case, through its template."""

import hashlib
import select
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import wires
from gateways import dial, exchange, publish
from harness import PATIENCE, QUICKMATCH, Server, eventually, run
from lab import linux
from vms import Vm, call, delete_all, echo_server, hot_pages, restore

pytestmark = pytest.mark.lab

# Both are on the lab's loopback interface, and the server's rules open only the first.
OPEN, CLOSED = "10.77.0.1", "10.77.0.2"
GUEST = "169.254.100.6"


def agent(vm):
    return linux.Agent(vm.info["vsock"])


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A server with the template `base`, and the VM that it was made from, now paused."""
    with ExitStack() as stack:
        for address in (OPEN, CLOSED):
            run("ip", "address", "add", f"{address}/32", "dev", "lo", check=True)
            stack.callback(run, "ip", "address", "delete", f"{address}/32", "dev", "lo")
        port = stack.enter_context(echo_server(OPEN))
        # A socket's path cannot hold this folder's.
        data_dir = tmp_path_factory.mktemp("linux") / ("long" * 30)
        wire = stack.enter_context(wires.Wire())
        server = Server(data_dir, "--allow", OPEN, "--resolver", f"{OPEN}:5353", *wires.FLAGS)
        stack.callback(server.stop)

        flags = []
        for name, file in {"kernel": linux.PVH, "initrd": linux.INITRD, "disk": linux.DISK}.items():
            server.quickmatch("vm", "upload", name, file, check=True)
            flags += [f"--{name}", name]
        # Only one case starts the second vCPU, which would slow the others.
        flags += ["--memory", "192", "--vcpus", "2", "--cmdline", f"{linux.BOOT_ARGS} maxcpus=1"]
        vm = Vm(server, server.quickmatch("vm", "create", *flags, check=True).stdout.strip())
        delete_all(server, "uploads")
        lease = (
            agent(vm)
            .wait()
            .output(
                f"""
            mount /dev/vda /mnt; echo template >/mnt/note; sync
            printf '#!/bin/sh\\necho "$1 $ip/$mask $router $dns"' >/lease; chmod +x /lease
            ip link set eth0 up; udhcpc -qnf -s /lease 2>&1 | grep ^bound
            ip address add {GUEST}/30 dev eth0; ip route add default via 169.254.100.5
            mkfifo /hold
            (nc {OPEN} {port} <>/hold >/echoed; echo $? >/hung-up) >/dev/null 2>&1 &
            echo first >/hold; until [ -s /echoed ]; do sleep 0.1; done
            """
            )
        )
        vm.post("pause")
        vm.snapshot("base")
        yield SimpleNamespace(server=server, vm=vm, port=port, lease=lease, wire=wire)


@pytest.fixture
def clones(world):
    started = []

    def start(count, template="base"):
        started.extend(restore(world.server, template, count))
        return started[-count:]

    yield start
    for clone in started:
        # Shown if the case failed.
        print(clone.info, clone.console()[1].decode(errors="replace"))
        clone.delete()


def test_prepopulation_removes_most_of_a_clones_page_faults(world, clones):
    def faults(vm):
        assert agent(vm).output("cat /mnt/note") == "template"
        return call(world.server, "GET", f"{vm.path}/stats")["host_faults"]

    [teacher] = clones(1)
    unaided = faults(teacher)
    # Its last report is due about five seconds after its start.
    time.sleep(6)
    assert hot_pages(world.server, "base") > 0
    aided = faults(*clones(1))
    print(f"{unaided} faults without prepopulation, and {aided} with it")
    assert aided < 0.2 * unaided


def test_a_clones_port_is_published(world, clones):
    [vm] = clones(1)
    listen = "nc -ll -p 7000 -e cat >/dev/null 2>&1 &"
    agent(vm).output(f"{listen} until netstat -ltn | grep -q :7000; do sleep 0.1; done")
    with dial(world.server, *publish(world.server, vm.path, 7000)) as connection:
        assert exchange(connection, b"from outside") == b"from outside"


@pytest.mark.before_lab.with_args(wires.build_functions)
def test_a_byway_guards_a_clones_port_on_the_packet_path(world, clones):
    [vm], server, wire = clones(1), world.server, world.wire
    listen = "for port in 7000 7001; do nc -ll -p $port -e cat >/dev/null 2>&1 & done"
    agent(vm).output(f"{listen}; until [ $(netstat -ltn | grep -c :700) = 2 ]; do sleep 0.1; done")
    guarded, unguarded = wires.publish(server, vm.path, 7000, 7001)
    rights = ["rx-net", "rx-vm", "filter-vm", "filter-net", "vm-status"]
    wall = wires.builtin("firewall", f"allow={wires.FRIEND}", cpu_percent=100)
    scanner = wires.builtin("scanner", "--stop", "attack", rights=rights, cpu_percent=100)
    byway = wires.Byway.add(server, [guarded], wall, scanner)
    with wire.dial(guarded, wires.STRANGER, wait=False) as stranger, wire.dial(guarded) as friend:
        assert exchange(friend, data := b"friendly" * 4000) == data
        with wire.dial(unguarded, wires.STRANGER) as elsewhere:
            assert exchange(elsewhere, b"untouched") == b"untouched"
        byway.await_count("dropped")
        assert not select.select([], [stranger], [], 0)[1]
        # The guest's own stack has the connection, with the client's address.
        peers = agent(vm).output("netstat -tn | grep :7000")
        assert (wires.FRIEND in peers, wires.STRANGER in peers) == (True, False)
        # Its other traffic still goes through the server.
        own = f"(echo own; sleep 2) | nc {OPEN} {world.port}"
        assert agent(vm).output(own) == "own"
        friend.sendall(b"attack")
        eventually(lambda: vm.info["state"] == "paused")
    byway.remove()

    server.quickmatch("vm", "upload", "rogue", wires.ROGUE, check=True)
    waker = {"upload": "rogue", "arguments": ["status"], "rights": ["rx-net", "vm-status"]}
    byway = wires.Byway.add(server, [guarded], waker)
    with wire.bound(wires.FRIEND, socket.SOCK_DGRAM) as client:
        client.sendto(b"!resume", guarded)
    eventually(lambda: vm.info["state"] == "running")
    # The guest has counted that datagram, for which nothing listens.
    eventually(lambda: agent(vm).output("awk '/^Udp: [0-9]/ {print $3}' /proc/net/snmp") == "1")

    wires.path_of(server).kill()
    with wire.dial(guarded) as again:
        assert exchange(again, b"again") == b"again"
    byway.remove()
    delete_all(server, "uploads")
    wires.publish(server, vm.path)
    assert agent(vm).output(own) == "own"


def test_the_original_took_a_lease_and_goes_on_with_its_connection_and_console(world):
    assert world.lease == f"bound {GUEST}/30 169.254.100.5 169.254.100.5"
    vm = world.vm
    assert "paused" in world.server.quickmatch("vm", "connect", vm.id, "52", input="").stderr
    vm.post("resume")
    wait = "until grep -q second /echoed; do sleep 0.1; done"
    assert agent(vm).output(f"echo second >/hold; {wait}; cat /echoed") == "first\nsecond"
    vm.type("echo $((6 * 7))th\n")
    vm.wait_for("42th")
    assert linux.READY in world.server.quickmatch("vm", "console", vm.id).stdout.splitlines()
    vm.post("pause")


def test_ten_clones_with_one_address_all_connect_out_and_keep_their_own_disks(world, clones):
    def work(vm):
        return agent(vm).output(
            f"""
            until [ -e /hung-up ]; do sleep 0.1; done
            echo {vm.id} | nc {OPEN} {world.port} >>/mnt/note
            sync; echo 1 >/proc/sys/vm/drop_caches
            cat /mnt/note; head -c 16 /dev/urandom | md5sum; date +%s
            """
        )

    began, ten = time.time(), clones(10)
    with ThreadPoolExecutor(10) as pool:
        outputs = [output.splitlines() for output in pool.map(work, ten)]
    assert [output[:2] for output in outputs] == [["template", vm.id] for vm in ten]
    assert len({output[2] for output in outputs}) == 10
    assert all(began - 2 <= int(output[3]) <= time.time() + 2 for output in outputs)


def test_a_clone_reaches_neither_another_nor_what_is_closed(world, clones):
    listener, caller = clones(2)
    agent(listener).output("nc -ll -p 7000 -e echo reached >/dev/null 2>&1 &")
    listen = f"ip link set lo up; until nc {GUEST} 7000 </dev/null; do sleep 0.1; done 2>/dev/null"
    assert agent(listener).output(listen) == "reached"
    with socket.create_server((CLOSED, 7000)):
        for address in (GUEST, "169.254.100.5", CLOSED):
            status, output = agent(caller).run(f"ip link set lo up; nc {address} 7000 </dev/null")
            assert (status, b"refused" in output) == (1, True), output
    caller.wait_for(f"denied a connection to {CLOSED}:7000, which is private")


def test_a_clone_resolves_names_and_moves_bulk_data(world, clones):
    [vm] = clones(1)
    with socket.socket(type=socket.SOCK_DGRAM) as resolver, ThreadPoolExecutor() as pool:
        resolver.bind((OPEN, 5353))
        resolver.settimeout(PATIENCE)
        lookup = pool.submit(agent(vm).output, "nslookup -type=a web.test 169.254.100.5")
        query, asker = resolver.recvfrom(512)
        record = bytes.fromhex("c00c000100010000003c0004") + socket.inet_aton(OPEN)
        resolver.sendto(
            query[:2] + bytes.fromhex("81800001000100000000") + query[12:] + record, asker
        )
        assert f"Address: {OPEN}" in lookup.result()
    sent, echoed = (
        agent(vm)
        .output(f"seq 200000 >/bulk; md5sum </bulk; nc {OPEN} {world.port} </bulk | md5sum")
        .splitlines()
    )
    assert sent == echoed


def test_a_remote_caller_reaches_the_agent_through_the_api(world, clones):
    [vm] = clones(1)
    data = bytes(range(256)) * 1024
    command = [QUICKMATCH, "vm", "connect", "--data-dir", world.server.data_dir, vm.id]
    request = b"head -c %d | sha256sum; printf '\\033'\0" % len(data) + data
    done = subprocess.run([*command, "52"], input=request, capture_output=True, timeout=PATIENCE)
    assert done.stdout == hashlib.sha256(data).hexdigest().encode() + b"  -\n\x1b\0"
    assert "nothing in the guest listens" in run(*command, "53", input="").stderr
    assert world.server.http("GET", f"{vm.path}/vsock/52")[0] == 400


def test_a_clone_starts_its_second_vcpu_and_its_own_clones_go_on_with_both(world, clones):
    [parent] = clones(1)
    agent(parent).output(
        """
        echo 1 >/sys/devices/system/cpu/cpu1/online
        taskset 2 sh -c 'until [ -e /go ]; do sleep 0.1; done; echo woke >/woke' >/dev/null 2>&1 &
        """
    )
    parent.snapshot("both")
    check = """
        touch /go; until [ -s /woke ]; do sleep 0.1; done
        for mask in 1 2; do taskset $mask sh -c 'sleep 0.1; cut -d" " -f39 /proc/self/stat'; done
        """
    for vm in [*clones(2, "both"), parent]:
        assert agent(vm).output(check) == "0\n1"


def test_a_clones_template_has_both_disk_layers_and_a_guest_can_end_itself(world, clones):
    [child] = clones(1)
    agent(child).output("echo child >/mnt/more; sync")
    child.snapshot("child")
    [grandchild] = clones(1, "child")
    read = "echo 3 >/proc/sys/vm/drop_caches; cat /mnt/greeting /mnt/note /mnt/more"
    assert agent(grandchild).output(read) == "Hello from the disk\ntemplate\nchild"
    grandchild.type("reboot -f\n")
    eventually(lambda: grandchild.info["state"] != "running")
    info = grandchild.info
    assert (info["state"], info["reason"], info["vsock"]) == ("exited", None, None)
