"""Debian's kernel on a VMM, in the lab."""

import http.client
import os
import shutil
from ipaddress import ip_interface

from harness import run
from lab import linux

# Not the default, which is some clouds' own.
MMDS = "169.254.7.7"
MAC = "06:00:0a:09:00:02"


class Tap:
    """A TAP device of the lab's, with a subnet of its own."""

    def __init__(self, number, user=0):
        self.name = f"fc{number}"
        self.host, self.guest = (ip_interface(f"10.9.{number}.{end}/24") for end in (1, 2))
        commands = f"""tuntap add {self.name} mode tap user {user}
            address add {self.host} dev {self.name}
            link set {self.name} up"""
        run("ip", "-batch", "-", input=commands, check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        run("ip", "link", "delete", self.name, check=True)


class Guest:
    """The guest of `vmm`, once its agent answers."""

    def __init__(self, vmm, tap=None, vsock="vsock"):
        self.vmm, self.tap = vmm, tap
        self.agent = linux.Agent(vmm.folder / vsock)
        self.run, self.output = self.agent.run, self.agent.output
        if tap:
            self.output(f"""ip link set eth0 up
                ip address add {tap.guest} dev eth0
                ip route replace {MMDS} dev eth0""")

    def start(self, command):
        """Gives the socket that is the command's input and output."""
        peer = self.agent.dial()
        peer.sendall(command.encode() + b"\0")
        return peer

    def mmds(self, method, path, **headers):
        """Returns the status and the text."""
        connection = http.client.HTTPConnection(MMDS)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with self.start(f"exec nc {MMDS} 80") as connection.sock:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()


def lend(files, folder, user):
    """Copies `files` to where a VMM that runs as `user` will look for them."""
    for file in files:
        os.chown(shutil.copy(file, folder), user, user)
