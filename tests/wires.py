"""A packet path's link, whose far end is in a network namespace of its own, and byways on it."""

import ctypes
import os
import socket
import struct
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from ipaddress import ip_address

import lab
from clusters import sh
from gateways import workers
from harness import PATIENCE, REPOSITORY, TARGET, Server, eventually, run
from jails import Process
from vms import call

INTERFACE, HOST = "path0", "10.66.0.1"
PATH, PATH6 = "10.66.0.5", "fd66::5"
# The far end has all of these.
FRIEND, STRANGER, FRIEND6, STRANGER6 = "10.66.0.2", "10.66.0.3", "fd66::2", "fd66::3"
FLAGS = ["--packet-interface", INTERFACE, "--packet-address", PATH, "--packet-address", PATH6]

SYN, ACK = 2, 16
CLONE_NEWNET = 0x40000000


ROGUE = TARGET / "tmp/byway-rogue"
SOURCES = ["tests/functions/rogue.c", "examples/byway-c/shout.c"]


def build_functions():
    if not lab.INSIDE:
        (TARGET / "tmp").mkdir(exist_ok=True)
        flags = ["-static", "-O2", "-Wall", "-Wextra", "-Werror", "-I", REPOSITORY / "gateway/sdk"]
        for source in (REPOSITORY / it for it in SOURCES):
            done = run("cc", *flags, source, "-o", TARGET / "tmp" / f"byway-{source.stem}")
            assert done.returncode == 0, done.stderr


def path_of(server):
    [path] = [it for it in map(Process, workers(server)) if "--packets" in it.words()]
    return path


class Namespace(ExitStack):
    def __init__(self):
        super().__init__()
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(holder).stdout.readline()
        self.pid, self.inside = holder.pid, ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]

    def sh(self, script):
        sh(script, *self.inside)

    def socket(self, *kind):
        """A socket stays in the namespace in which it was made."""

        def enter(file):
            assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0

        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self.pid}/ns/net") as theirs:
            enter(theirs)
            try:
                made = socket.socket(*kind)
            finally:
                enter(own)
        made.settimeout(PATIENCE)
        return made


class Wire(Namespace):
    """The caller must be in a namespace of its own too, or in the lab."""

    def __init__(self):
        super().__init__()
        sh(f"""ip link set lo up; ip link add {INTERFACE} type veth peer name far netns {self.pid}
               ip address add {HOST}/24 dev {INTERFACE}; ip link set {INTERFACE} up""")
        self.callback(sh, f"ip link delete {INTERFACE}")
        self.sh(f"""for it in {FRIEND} {STRANGER}; do ip address add $it/24 dev far; done
                    for it in {FRIEND6} {STRANGER6}; do ip address add $it/64 dev far nodad; done
                    ip link set far up""")

    def bound(self, source, kind=socket.SOCK_STREAM, port=0):
        made = self.socket(socket.AF_INET6 if ":" in source else socket.AF_INET, kind)
        made.bind((source, port))
        return made

    def dial(self, place, source=None, wait=True):
        connection = self.bound(source or (FRIEND6 if ":" in place[0] else FRIEND))
        if wait:
            connection.connect(place)
        else:
            connection.setblocking(False)
            connection.connect_ex(place)
        return connection

    def raw(self):
        """It sends and receives whole frames."""
        made = self.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        made.bind(("far", 0))
        return made


def text(place):
    return ("[%s]:%d" if ":" in place[0] else "%s:%d") % place


def publish(server, path, *ports):
    """The address and the node's port for each, which is a port, or an address and a port."""
    ports = [it if isinstance(it, tuple) else (PATH, it) for it in ports]
    request = {"ports": [{"address": address, "port": port} for address, port in ports]}
    reply = call(server, "PUT", f"{path}/ports", request)
    return [(it["address"], it["node_port"]) for it in reply["ports"]]


def definition(places, *functions, **rest):
    return {"ports": [text(it) for it in places], "functions": list(functions), **rest}


def builtin(name, *arguments, **rest):
    return {"builtin": name, "arguments": list(arguments), **rest}


@dataclass
class Byway:
    server: Server
    name: str

    @classmethod
    def add(cls, server, places, *functions, **rest):
        name = os.urandom(4).hex()
        call(server, "POST", "/v1/byways", definition(places, *functions, name=name, **rest), 201)
        return cls(server, name)

    @property
    def path(self):
        return f"/v1/byways/{self.name}"

    def status(self, position=0):
        return call(self.server, "GET", self.path)["status"][position]

    def await_count(self, count, least=1):
        eventually(lambda: self.status()[count] >= least)

    def output(self, position=0):
        status, _, body = self.server.http("GET", f"{self.path}/functions/{position}/output")
        assert status == 200, body
        return body

    def remove(self):
        call(self.server, "DELETE", self.path, expect=204)


def checksum(data):
    total = sum(struct.unpack(f"!{(len(data) + 1) // 2}H", data + b"\0" * (len(data) % 2)))
    return struct.pack("!H", 0xFFFF - (total % 0xFFFF or 0xFFFF))


def syn(source, place):
    """A TCP header."""
    head = struct.pack("!HHIIBBH", source[1], place[1], 1, 0, 5 << 4, SYN, 1000)
    ends = ip_address(source[0]).packed + ip_address(place[0]).packed
    return head + checksum(ends + struct.pack("!HH", 6, 20) + head) + bytes(2)


def ipv4(source, place, payload, fragment=0, options=b""):
    """An Ethernet type, and a packet."""
    size = 20 + len(options)
    head = struct.pack("!BxHHHBB", 0x40 | size // 4, size + len(payload), 7, fragment, 64, 6)
    rest = ip_address(source[0]).packed + ip_address(place[0]).packed + options
    return b"\x08\x00" + head + checksum(head + rest) + rest + payload


def ipv6(source, place, payload, next_header=6):
    ends = ip_address(source[0]).packed + ip_address(place[0]).packed
    return (
        b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, len(payload), next_header, 64) + ends + payload
    )
