import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import distributions

import pytest

pytest.register_assert_rewrite("harness", "firecracker.vmm", "lab_functions", "snapshots")
pytest.register_assert_rewrite("jails", "vms", "wires")

import lab  # noqa: E402
from harness import PYTHON, QUICKMATCH, REPOSITORY, Guest, LabServer, Server, Snapshotd  # noqa: E402
from lab import pair, plugin  # noqa: E402

# The lab has no network, so what needs a registry is made outside it.
LAB_DATA, LAB_WHEELS = lab.HOME / "data", lab.HOME / "wheels"


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="with no KVM, take only the marked cases")


def pytest_configure(config):
    config.pluginmanager.register(plugin)


def pytest_collection_modifyitems(items):
    for item in items:
        if not lab.HAS_KVM:
            item.add_marker(pytest.mark.before_lab.with_args(provide_for_every_case))
        elif "_shared_server" in item.fixturenames:
            item.add_marker(pytest.mark.before_lab.with_args(build_image))


def build_image(runtime=PYTHON):
    subprocess.run([QUICKMATCH, "runtime", "add", runtime, "--data-dir", LAB_DATA], check=True)


def provide_for_every_case():
    for runtime in (PYTHON, "nodejs20.x", "java17", "provided.al2023", "provided.al2"):
        build_image(runtime)
    # Some cases build Python's image afresh, and one installs an example's packages.
    installed = distributions(path=[str(LAB_DATA / "runtimes" / PYTHON / "runtime")])
    wanted = [[f"{package.name}=={package.version}" for package in installed]]
    wanted += (["-r", file] for file in REPOSITORY.glob("examples/*/requirements.txt"))
    for packages in wanted:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        subprocess.run([*pip, "--dest", LAB_WHEELS, *packages], check=True)


def new_data_dir(folder):
    folder.mkdir(0o700, exist_ok=True)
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
        if lab.INSIDE:
            patch.setenv("PIP_NO_INDEX", "1")
            patch.setenv("PIP_FIND_LINKS", str(LAB_WHEELS))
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

    def start(*flags, **options):
        data_dir, image = new_data_dir(tmp_path / f"data-{len(started)}"), f"runtimes/{PYTHON}"
        # Linking to an image that exists is much quicker than building another.
        if not lab.INSIDE and (built := _shared_server.data_dir / image).exists():
            shutil.copytree(built, data_dir / image, copy_function=os.link)
        started.append(Server(data_dir, *flags, **options))
        return started[-1]

    yield start
    with ExitStack() as stack:
        for server in started:
            stack.callback(server.stop)


@pytest.fixture
def snapshotd(tmp_path):
    """Starts a `quickmatch snapshotd`, with the given flags, that the test may stop or kill."""
    started = []

    def start(*flags, **options):
        started.append(Snapshotd(tmp_path / f"store-{len(started)}", *flags, **options))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def key(tmp_path):
    """A file that peers can share."""
    (tmp_path / "key").write_text(os.urandom(32).hex())
    return tmp_path / "key"


@pytest.fixture(scope="session")
def guest(_shared_server):
    """Runs lone programs. It borrows the server's folder, for the images that are built there."""
    return Guest(_shared_server.data_dir)


@pytest.fixture(scope="session")
def labs():
    """Two labs that share two NVDIMMs and a link."""
    with pair.start() as both:
        yield both


@pytest.fixture
def lab_server(labs):
    """Starts a server, with the given flags, in one of the `labs`."""
    build_image()
    started = []

    def start(host, *flags):
        data_dir = host.sh("mktemp -d")
        host.output("ln", "-s", LAB_DATA / "runtimes", data_dir)
        started.append(LabServer(host, data_dir, *flags))
        return started[-1]

    yield start
    for server in started:
        server.stop()
        server.host.output("rm", "-rf", server.data_dir)
