"""Container images in the layout of AWS's base images, and a real registry on loopback."""

import base64
import gzip
import hashlib
import io
import json
import re
import socket
import subprocess
import tarfile
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness import PATIENCE, eventually, run

USER, PASSWORD = "builder", "not-a-secret"
PASSWORD_BCRYPT = "$2b$04$MRGgYnqgkib.lycz72ERkOppq5k99J4c.X3pD/oHBRJ/o8IMZPji6"
OCI = "application/vnd.oci.image"

ENTRYPOINT = """#!/bin/sh
[ $# = 1 ] || exit 142
export _HANDLER="$1"
exec /var/runtime/bootstrap
"""

# A Lambda client that needs nothing but bash. The handler FILE.NAME is a function in FILE.sh.
SHELL_CLIENT = r"""#!/bin/bash
call() {
    exec 3<>"/dev/tcp/${AWS_LAMBDA_RUNTIME_API/://}"
    printf '%s /2018-06-01/runtime/invocation/%s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s' \
        "$1" "$2" "${#3}" "$3" >&3
    while IFS=$' \r' read -r name value <&3 && [ -n "$name" ]; do
        [ "${name,,}" != lambda-runtime-aws-request-id: ] || id=$value
    done
    exec 3<&-
}
. "$LAMBDA_TASK_ROOT/${_HANDLER%.*}.sh" || exit
while call GET next; do
    call POST "$id/response" "\"$("${_HANDLER#*.}")\""
done
"""

PYTHON_CLIENT = """#!/bin/sh
PYTHONPATH=/var/runtime exec python3 -m awslambdaric "$_HANDLER"
"""


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def make_tar(files):
    """Tars a mapping from names to contents, or to the host's files and folders."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in files.items():
            if isinstance(content, Path):
                archive.add(content.resolve(), name)
                continue
            data = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
    return out.getvalue()


def libraries(*programs):
    """The loader and the libraries that the host's `programs` need, at the host's paths."""
    listing = run("ldd", *programs, check=True).stdout
    return {path[1:]: Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}


def base_layer(files):
    bash = Path("/bin/bash")
    system = {"bin/bash": bash, "bin/sh": bash, "lambda-entrypoint.sh": ENTRYPOINT}
    return make_tar(libraries(bash) | system | files)


def shell_layer():
    return base_layer({"var/runtime/bootstrap": SHELL_CLIENT})


def python_layer(python, built):
    """The host's `python` with the stock client, from the folder of the runtime that it `built`."""
    client = built / "runtime"
    parts = ["awslambdaric", "runtime_client*", "simplejson", "snapshot_restore_py.py"]
    files = {f"var/runtime/{path.name}": path for part in parts for path in client.glob(part)}
    files |= libraries(python, *client.glob("runtime_client*"))
    files |= {"var/lang": built / "lang", "var/lang/bin/python3": python}
    return base_layer(files | {"var/runtime/bootstrap": PYTHON_CLIENT})


@dataclass
class Image:
    layers: list[bytes]
    handler: str = "app.handler"
    architecture: str = "amd64"

    def __post_init__(self):
        settings = {
            "Entrypoint": ["/lambda-entrypoint.sh"],
            "Cmd": [self.handler],
            "Env": ["PATH=/var/lang/bin:/bin", "COLOUR=red", "SHAPE=round"],
            "WorkingDir": "/var/task",
        }
        root = {"type": "layers", "diff_ids": [digest(layer) for layer in self.layers]}
        platform = {"os": "linux", "architecture": self.architecture}
        self.config = json.dumps(platform | {"config": settings, "rootfs": root}).encode()

    def saved(self):
        """As `docker save` writes it."""
        config = f"{digest(self.config).removeprefix('sha256:')}.json"
        layers = {f"{number}/layer.tar": layer for number, layer in enumerate(self.layers)}
        manifest = json.dumps([{"Config": config, "Layers": list(layers)}])
        return make_tar(layers | {config: self.config, "manifest.json": manifest})


class Registry:
    """Debian's docker-registry, which asks for USER's password."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = probe.getsockname()
        self.host = f"127.0.0.1:{self.address[1]}"
        (folder / "users").write_text(f"{USER}:{PASSWORD_BCRYPT}\n")
        settings = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(folder)}},
            "http": {"addr": self.host},
            "auth": {"htpasswd": {"realm": "test", "path": str(folder / "users")}},
        }
        (folder / "config.yml").write_text(json.dumps(settings))
        self.process = subprocess.Popen(["docker-registry", "serve", folder / "config.yml"])
        eventually(self._is_listening)

    def stop(self):
        self.process.kill()
        self.process.wait(PATIENCE)

    def table(self):
        """Its entry in a server's configuration file."""
        keys = {"host": self.host, "plain-http": True, "username": USER, "password": PASSWORD}
        return "[[registry]]\n" + "".join(f"{key} = {json.dumps(keys[key])}\n" for key in keys)

    def push(self, name, *images):
        """Pushes an index of `images` as `name`, and returns its reference and its digest."""
        repository, tag = name.split(":")
        base, manifests = f"http://{self.host}/v2/{repository}", []

        def blob(kind, data):
            place = self._send("POST", f"{base}/blobs/uploads/")["Location"]
            self._send("PUT", f"{place}&digest={digest(data)}", data)
            return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}

        def document(kind, fields, tag=None):
            media = f"{OCI}.{kind}.v1+json"
            data = json.dumps({"schemaVersion": 2, "mediaType": media} | fields).encode()
            self._send("PUT", f"{base}/manifests/{tag or digest(data)}", data, media)
            return {"mediaType": media, "digest": digest(data), "size": len(data)}

        for image in images:
            layers = [blob("layer.v1.tar+gzip", gzip.compress(each, 1)) for each in image.layers]
            fields = {"config": blob("config.v1+json", image.config), "layers": layers}
            platform = {"os": "linux", "architecture": image.architecture}
            manifests.append(document("manifest", fields) | {"platform": platform})
        return f"{self.host}/{name}", document("index", {"manifests": manifests}, tag)["digest"]

    def _send(self, method, url, data=b"", media="application/octet-stream"):
        pair = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        headers = {"Authorization": f"Basic {pair}", "Content-Type": media}
        request = urllib.request.Request(url, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=PATIENCE) as response:
            return response.headers

    def _is_listening(self):
        assert self.process.poll() is None, "the registry exited"
        with suppress(ConnectionRefusedError), socket.create_connection(self.address):
            return True
        return False
