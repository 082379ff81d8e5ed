"""A real S3-compatible server: the Versity gateway, which `make tools` builds."""

import socket
import subprocess
from contextlib import suppress

from harness import PATIENCE, TARGET, eventually

PROGRAM = TARGET / "s3/versitygw"
BUCKET, REGION, KEY_ID, SECRET = "templates", "eu-west-3", "quickmatch-test", "not-a-secret"
CREDENTIALS = {"QUICKMATCH_S3_ACCESS_KEY_ID": KEY_ID, "QUICKMATCH_S3_SECRET_ACCESS_KEY": SECRET}


class Store:
    """It keeps each object as a file under `bucket`."""

    def __init__(self, folder, address="127.0.0.1"):
        self.address = address
        self.folder, self.bucket = folder, folder / "objects" / BUCKET
        # A certificate and its key, for the next start.
        self.tls = None
        self.bucket.mkdir(parents=True)
        (folder / "metadata").mkdir()
        with socket.create_server((address, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.start()

    def start(self):
        flags = ["--quiet", "--keep-alive", "--port", f"{self.address}:{self.port}"]
        flags += ["--region", REGION, "--access", KEY_ID, "--secret", SECRET]
        if self.tls:
            flags += ["--cert", self.tls[0], "--key", self.tls[1]]
        # Not every file system has the extended attributes that it would otherwise use.
        backend = ["posix", "--sidecar", self.folder / "metadata", self.bucket.parent]
        self.process = subprocess.Popen([PROGRAM, *flags, *backend])
        eventually(self._is_listening)

    def stop(self):
        self.process.kill()
        self.process.wait(PATIENCE)

    def url(self, path=f"{BUCKET}/rack/one"):
        endpoint = f"{'https' if self.tls else 'http'}://{self.address}:{self.port}"
        return f"s3://{path}?endpoint={endpoint}&region={REGION}"

    def sizes(self, pattern="*/packs/*"):
        """The size of each object under the usual prefix whose key matches."""
        prefix = self.bucket / "rack/one"
        return {str(each.relative_to(prefix)): each.stat().st_size for each in prefix.glob(pattern)}

    def _is_listening(self):
        assert self.process.poll() is None, "the store exited"
        with suppress(ConnectionRefusedError), socket.create_connection((self.address, self.port)):
            return True
        return False
