import os
import shutil

import pytest

pytest.register_assert_rewrite("harness")

from harness import PYTHON, Guest, Server  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def _own_settings():
    """Keeps every client away from the developer's accounts, servers and proxies."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "QUICKMATCH_"))]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", f"127.0.0.1,{os.environ.get('no_proxy', '')}".rstrip(","))
        yield


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("data"))
    yield server
    server.stop()


@pytest.fixture
def server(_shared_server):
    """A server with no functions."""
    yield _shared_server
    for name in _shared_server.names():
        _shared_server.client.delete_function(FunctionName=name)


@pytest.fixture
def own_server(tmp_path, _shared_server):
    """Starts a server, with the given flags, that the test may stop or kill."""
    started = []

    def start(*flags):
        data_dir, image = tmp_path / f"data-{len(started)}", f"runtimes/{PYTHON}"
        # Linking to an image that exists is much quicker than building another.
        if (built := _shared_server.data_dir / image).exists():
            shutil.copytree(built, data_dir / image, copy_function=os.link)
        started.append(Server(data_dir, *flags))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture(scope="session")
def guest(_shared_server):
    """Runs lone programs. It borrows the server's folder, for the images that are built there."""
    return Guest(_shared_server.data_dir)
