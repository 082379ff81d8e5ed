"""VMs, as a client of /v1/vms sees them."""

import json
import socketserver
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from harness import Server, eventually


def call(server, method, path, body=None, expect=200):
    """The JSON in a reply, whose status must be `expect`."""
    encoded = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    status, _, reply = server.http(method, path, encoded)
    assert status == expect, reply
    return json.loads(reply) if reply else None


def refused(server, method, path, body=None, expect=400):
    return call(server, method, path, body, expect)["message"]


def create(server, **request):
    return Vm(server, call(server, "POST", "/v1/vms", request, 201)["id"])


def restore(server, template, count=1, **request):
    path = f"/v1/templates/{template}/clones"
    clones = call(server, "POST", path, {"count": count, **request}, 201)["vms"]
    assert len(clones) == count
    return [Vm(server, clone["id"]) for clone in clones]


def listed(server, kind):
    key = "id" if kind == "vms" else "name"
    return [each[key] for each in call(server, "GET", f"/v1/{kind}")[kind]]


def delete_all(server, *kinds):
    for kind in kinds or ("vms", "templates", "uploads"):
        for name in listed(server, kind):
            call(server, "DELETE", f"/v1/{kind}/{name}", expect=204)


def hot_pages(server, template):
    return call(server, "GET", f"/v1/templates/{template}")["pages"]["hot"]


@dataclass
class Vm:
    server: Server
    id: str

    @property
    def path(self):
        return f"/v1/vms/{self.id}"

    @property
    def info(self):
        return call(self.server, "GET", self.path)

    def post(self, action, body=None, expect=200):
        return call(self.server, "POST", f"{self.path}/{action}", body, expect)

    def snapshot(self, name):
        return self.post("snapshot", {"name": name}, 201)

    def delete(self):
        call(self.server, "DELETE", self.path, expect=204)

    def type(self, text):
        self.post("console", text.encode(), 204)

    def console(self, query=""):
        """The offset of the console's first byte, and its bytes."""
        status, headers, output = self.server.http("GET", f"{self.path}/console?{query}")
        assert status == 200, output
        return int(headers["X-Quickmatch-Offset"]), output

    def wait_for(self, text):
        def is_there():
            state, (_, output) = self.info["state"], self.console()
            assert text.encode() in output or state == "running", (self.info, output)
            return text.encode() in output

        eventually(is_there)

    def end(self):
        """Its description and its output, once it has ended."""
        _, output = self.console("follow=true")
        return self.info, output


@contextmanager
def echo_server(address="127.0.0.1"):
    """Gives the port of a TCP server that sends back what it is sent."""

    class Echo(socketserver.BaseRequestHandler):
        def handle(self):
            while data := self.request.recv(1 << 16):
                self.request.sendall(data)

    class Listener(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Listener((address, 0), Echo) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()
