"""Functions and runtimes from container images."""

import gzip
import json
from pathlib import Path

import pytest

from containers import PASSWORD, USER, Image, Registry, make_tar, python_layer, shell_layer
from harness import NAMES, PYTHON, QUICKMATCH, ROLE, Function, make_zip, refusal, run

APP = """
handler() { echo "VERSION $COLOUR $SHAPE $PWD" /var/task/*; }
other() { echo "other $PWD"; }
"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    registry = Registry(tmp_path_factory.mktemp("registry"))
    yield registry
    registry.stop()


def app(version):
    code = {"var/task/app.sh": APP.replace("VERSION", version), "var/task/deleted": ""}
    return Image([shell_layer(), make_tar(code), make_tar({"var/task/.wh.deleted": ""})])


def request(uri, **settings):
    image = {"PackageType": "Image", "Code": {"ImageUri": uri}}
    return {"FunctionName": next(NAMES), "Role": ROLE, "Timeout": 60} | image | settings


def create(server, uri, **settings):
    made = server.client.create_function(**request(uri, **settings))
    function = Function(server, made["FunctionName"])
    function.wait("function_active_v2")
    return function


def runtime(data_dir, *args, **options):
    return run(QUICKMATCH, "runtime", *args, "--json", "--data-dir", data_dir, **options)


def test_a_function_comes_from_a_registry_and_keeps_its_image(own_server, registry, tmp_path):
    (tmp_path / "config.toml").write_text(registry.table())
    server = own_server("--config", tmp_path / "config.toml")
    uri, digest = registry.push("team/app:live", Image([], architecture="arm64"), app("one"))
    function = create(server, uri, Environment={"Variables": {"COLOUR": "blue"}})
    assert function.invoke().value == "one blue round /var/task /var/task/app.sh"
    described = server.client.get_function(FunctionName=function.name)
    assert described["Configuration"]["PackageType"] == "Image"
    assert described["Code"]["ImageUri"] == uri
    assert described["Code"]["ResolvedImageUri"] == f"{registry.host}/team/app@{digest}"

    registry.push("team/app:live", app("two"))
    server.stop()
    server.start()
    assert function.invoke().value.startswith("one ")
    server.client.update_function_code(FunctionName=function.name, ImageUri=uri)
    function.wait("function_updated_v2")
    assert function.invoke().value.startswith("two ")

    foreign, _ = registry.push("team/app:arm", Image([], architecture="arm64"))
    for bad, cause in [(foreign, "linux/arm64"), (f"{uri}-not", "does not exist")]:
        status, _, message = refusal(server.client.create_function, **request(bad))
        assert status == 400
        assert cause in message


def test_a_registry_on_the_servers_own_network_must_be_listed(server, registry):
    status, _, message = refusal(server.client.create_function, **request(f"{registry.host}/app"))
    assert status == 400
    assert "unless the operator lists it" in message


def test_an_uploaded_archive_runs_as_its_image_config_says(server):
    assert server.http("PUT", "/v1/uploads/app.tar", app("one").saved())[0] < 300
    overrides = {"Command": ["app.other"], "WorkingDirectory": "/var/runtime"}
    function = create(server, "upload:app.tar", ImageConfig=overrides)
    assert function.invoke().value == "other /var/runtime"
    assert server.http("DELETE", "/v1/uploads/app.tar")[0] < 300


def test_deploy_takes_an_archive(server, tmp_path):
    (tmp_path / "app.tgz").write_bytes(gzip.compress(app("one").saved(), 1))
    done = server.quickmatch("deploy", "--image", tmp_path / "app.tgz", "--name", "boxed")
    assert done.returncode == 0, done.stderr
    assert Function(server, "boxed").invoke().value.startswith("one red ")


def test_a_runtime_is_added_from_a_registry_listed_and_removed(registry, tmp_path):
    uri, _ = registry.push("base/shell:1", Image([shell_layer()]))
    add = ["add", "java21", "--image", uri]
    for flags, cause in [
        ([], "does not speak TLS"),
        (["--plain-http"], "denies access"),
        (["--plain-http", "--username", USER], "denies access"),
    ]:
        assert cause in runtime(tmp_path, *add, *flags, input="wrong").stderr
    assert "cannot open" in runtime(tmp_path, "add", "java21", "--image", "lost.tar").stderr

    done = runtime(tmp_path, *add, "--plain-http", "--username", USER, input=PASSWORD + "\r\n")
    assert done.returncode == 0, done.stderr
    [image] = tmp_path.rglob("*.erofs")
    row = {"name": "java21", "interpreter": None, "image": uri, "image_bytes": image.stat().st_size}
    assert row in json.loads(runtime(tmp_path, "ls").stdout)["runtimes"]
    assert runtime(tmp_path, "rm", "java21").returncode == 0
    assert not image.exists()


def test_a_zip_runs_on_a_runtime_from_an_archive(server, tmp_path):
    python = Path(json.loads(runtime(server.data_dir, "add", PYTHON).stdout)["interpreter"])
    base = Image([python_layer(python, server.data_dir / "runtimes" / PYTHON)], handler="unused")
    (tmp_path / "base.tar").write_bytes(base.saved())
    # A name that no host has an interpreter for, so that only the image can answer to it.
    done = runtime(server.data_dir, "add", "nodejs24.x", "--image", tmp_path / "base.tar")
    assert done.returncode == 0, done.stderr
    try:
        code = make_zip({"app.py": "import os\ndef main(*_): return os.environ['SHAPE']"})
        function = server.create("app.main", code, Runtime="nodejs24.x")
        assert [function.invoke().value, function.cold().value] == ["round"] * 2
    finally:
        runtime(server.data_dir, "rm", "nodejs24.x")
