"""A node's gateway, from outside."""

import socket
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from harness import PATIENCE, has_ended
from jails import Process
from vms import call


def counts(server):
    """Its metrics by their short names, summed over accounts."""
    families = text_string_to_metric_families(server.http("GET", "/v1/metrics")[2].decode())
    return {
        family.name.removeprefix("quickmatch_gateway_"): sum(it.value for it in family.samples)
        for family in families
        if family.name.startswith("quickmatch_gateway_")
    }


def workers(server):
    """The ids of its worker processes."""
    found = []
    for child in Process(server.process.pid).children():
        # A VMM may end while it is being looked at.
        with suppress(FileNotFoundError, ProcessLookupError):
            if child.status("Name") == ["quickmatch-gateway"[:15]] and not has_ended(child.pid):
                found.append(child.pid)
    return found


def publish(server, path, *ports):
    """The node's port for each."""
    reply = call(server, "PUT", f"{path}/ports", {"ports": [{"port": it} for it in ports]})
    return [it["node_port"] for it in reply["ports"]]


def dial(server, port):
    return socket.create_connection((server.address, port), PATIENCE)


def exchange(connection, data):
    connection.sendall(data)
    return connection.makefile("rb").read(len(data))


def is_reset(connection):
    try:
        connection.recv(1)
    except ConnectionResetError:
        return True
    return False
