"""Nodes, each in a network namespace, and their etcd. The caller's namespace routes between them.

A node has one link for clients, and another for etcd and its peers, which a case can cut.
"""

import os
import subprocess
from contextlib import ExitStack

import lab
from harness import QUICKMATCH, Server, eventually, run
from vms import call

# The router's own address.
HUB = "10.99.0.1"
ETCD = f"http://{HUB}:2379"
NODE_PORT = 7500

# A node that is merely slow must not look dead.
TIMEOUT = "20" if lab.INSIDE else "5"


def sh(script, *inside):
    done = run(*inside, "sh", "-ec", script)
    assert done.returncode == 0, done.stderr


def make_hub():
    sh(f"""ip link set lo up; ip address replace {HUB}/32 dev lo
           echo 1 >/proc/sys/net/ipv4/ip_forward""")


class Etcd:
    def __init__(self, folder):
        self.folder = folder
        self.start()

    def start(self):
        flags = ["--listen-client-urls", ETCD, "--advertise-client-urls", ETCD]
        self.process = subprocess.Popen(
            ["etcd", "--data-dir", self.folder, *flags], stderr=subprocess.DEVNULL
        )
        eventually(lambda: '"true"' in run("curl", "-s", f"{ETCD}/health").stdout)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Node(Server):
    def __init__(self, folder, number, stack, *flags):
        self.name, self.number, self.peer_address = f"n{number}", number, f"10.99.{number}.2"
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(holder).stdout.readline()
        inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        for link, network in (("front", f"10.88.{number}"), ("back", f"10.99.{number}")):
            own = f"{link}{number}"
            sh(f"""ip link add {own} type veth peer name {link} netns {holder.pid}
                   ip address add {network}.1/24 dev {own}; ip link set {own} up""")
            sh(f"ip address add {network}.2/24 dev {link}; ip link set {link} up", *inside)
        sh(f"ip link set lo up; ip route add 10.99.0.0/16 via 10.99.{number}.1", *inside)

        (data_dir := folder / self.name).mkdir()
        (data_dir / "runtimes").symlink_to(os.environ["CUT_OFF_RUNTIMES"])
        flags += ("--etcd", ETCD, "--cluster-key", folder / "key", "--node-name", self.name)
        flags += ("--node-listen", f"{self.peer_address}:{NODE_PORT}", "--node-timeout", TIMEOUT)
        program, address = (*inside, QUICKMATCH), f"10.88.{number}.2"
        super().__init__(data_dir, "--allow", HUB, *flags, program=program, address=address)
        stack.callback(self.kill)

    def set_link(self, state):
        sh(f"ip link set back{self.number} {state}")

    def sees(self):
        """The names of the nodes that answer it."""
        return [it["name"] for it in call(self, "GET", "/v1/nodes")["nodes"] if it.get("load")]


class Cluster(ExitStack):
    """It has a node for each list of flags."""

    def __init__(self, folder, *flags):
        super().__init__()
        with ExitStack() as stack:
            make_hub()
            (folder / "key").touch(0o600)
            (folder / "key").write_text(os.urandom(32).hex())
            self.etcd = Etcd(folder / "etcd")
            stack.callback(self.etcd.stop)
            self.nodes = [Node(folder, at, stack, *own) for at, own in enumerate(flags, 1)]
            self.await_whole()
            self.push(stack.pop_all())

    def await_whole(self):
        for node in self.nodes:
            eventually(lambda node=node: call(node, "GET", "/v1/nodes")["has_etcd"])
            eventually(lambda node=node: len(node.sees()) == len(self.nodes))


def pin(function, *nodes):
    """Lets only those nodes run it from now on."""
    client = function.server.client
    arn = client.get_function_configuration(FunctionName=function.name)["FunctionArn"]
    client.tag_resource(Resource=arn, Tags={"quickmatch:nodes": " ".join(it.name for it in nodes)})
    call(function.server, "DELETE", f"/v1/functions/{function.name}/instances", expect=204)


def places(function):
    """The node of each instance."""
    path = f"/v1/functions/{function.name}/instances"
    return [it["node"] for it in call(function.server, "GET", path)["instances"]]
