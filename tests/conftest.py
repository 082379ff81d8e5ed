import os
import shutil

import pytest

pytest.register_assert_rewrite("harness", "lab.plugin")

import lab  # noqa: E402
from harness import PYTHON, QUICKMATCH, Guest, Server, run  # noqa: E402
from lab import plugin  # noqa: E402

# The lab has no network, so the runtime's image is built outside it.
LAB_DATA = lab.HOME / "data"


def pytest_configure(config):
    config.pluginmanager.register(plugin)


def pytest_collection_modifyitems(items):
    for item in items:
        if "_shared_server" in item.fixturenames:
            item.add_marker(pytest.mark.before_lab.with_args(build_python_image))


def build_python_image():
    done = run(QUICKMATCH, "runtime", "add", PYTHON, "--data-dir", LAB_DATA)
    assert done.returncode == 0, done.stderr


def new_data_dir(folder):
    folder.mkdir(exist_ok=True)
    if lab.INSIDE:
        (folder / "runtimes").symlink_to(LAB_DATA / "runtimes")
    return folder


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
    server = Server(new_data_dir(tmp_path_factory.mktemp("data")))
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
        data_dir, image = new_data_dir(tmp_path / f"data-{len(started)}"), f"runtimes/{PYTHON}"
        # Linking to an image that exists is much quicker than building another.
        if not lab.INSIDE and (built := _shared_server.data_dir / image).exists():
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
