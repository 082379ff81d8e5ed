"""Zips as people really make them, and layers on each runtime."""

import io
import zipfile

from harness import PYTHON, REPOSITORY, make_zip, refusal, run

BOOTSTRAP = (REPOSITORY / "examples/hello-shell/bootstrap").read_text()
PROVIDED = {"Runtime": "provided.al2023"}


def zip_with_modes(*entries):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, mode, content in entries:
            entry = zipfile.ZipInfo(name)
            # Never all zero, which zipfile would replace. This is MS-DOS's archive bit.
            entry.external_attr = mode << 16 | 0x20
            archive.writestr(entry, content)
    return out.getvalue()


def publish(server, *layers):
    versions = (
        server.client.publish_layer_version(
            LayerName=f"part-{n}", Content={"ZipFile": make_zip(it)}
        )
        for n, it in enumerate(layers)
    )
    return [version["LayerVersionArn"] for version in versions]


def test_a_zip_with_every_oddity_runs(server, monkeypatch):
    app = """
import subprocess
from pkg import café
def handler(event, context):
    return [café.TEXT, open("link").read(), subprocess.check_output("./tool", text=True)]
"""
    # Has zipfile write ZIP64's records, as it would for a large zip.
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    code = zip_with_modes(
        ("app.py", 0o100600, app),
        ("pkg\\café.py", 0, "TEXT = 'é'"),
        ("tool", 0, "#!/bin/sh\necho ran"),
        ("data/text", 0, "linked"),
        ("link", 0o120777, "data/text"),
        ("__MACOSX/._app.py", 0o100644, b"\0\5\x16\7"),
    )
    assert b"PK\6\6" in code
    assert server.create("app.handler", code).invoke().value == ["é", "linked", "ran\n"]


def test_a_zip_that_could_never_start_is_refused_with_the_cause(server):
    for files, settings, cause in [
        ({"project/app.py": "", "__MACOSX/._project": ""}, {}, 'inside the folder "project"'),
        ({"bootstrap": BOOTSTRAP.replace("\n", "\r\n")}, PROVIDED, "CRLF"),
    ]:
        status, code, message = refusal(server.create, "app.handler", make_zip(files), **settings)
        assert (status, code) == (400, "InvalidParameterValueException")
        assert cause in message
    assert "extensions are not supported" in refusal(publish, server, {"extensions/agent": ""})[2]


def test_a_bootstrap_needs_no_execute_bit(server):
    code = zip_with_modes(("bootstrap", 0o100666, BOOTSTRAP))
    assert server.create("unused", code, **PROVIDED).invoke("ada").value == "ADA"


def test_a_layer_can_bring_the_bootstrap_and_its_programs(server):
    bootstrap = BOOTSTRAP.replace("tr '[:lower:]' '[:upper:]'", "answer")
    layers = publish(server, {"bootstrap": bootstrap, "bin/answer": "#!/bin/sh\ncat /var/task/a"})
    function = server.create("unused", make_zip({"a": "42"}), Layers=layers, **PROVIDED)
    assert function.invoke().value == 42


def test_python_finds_layers_in_lambdas_order_and_obeys_an_exec_wrapper(server):
    site = f"python/lib/{PYTHON}/site-packages"
    layers = publish(
        server,
        {f"python/{name}.py": "FROM = 'first'" for name in ["a", "b", "c", "six"]},
        {f"{site}/a.py": "FROM = 'site'", f"{site}/b.py": "FROM = 'site'"}
        | {"python/c.py": "FROM = 'second'", "python/more.pth": "../more"}
        | {"more/d.py": "FROM = 'pth'", "wrap": '#!/bin/sh\nWRAPPED=yes exec "$@"'},
    )
    app = """
import a, b, c, d, os, six
def handler(event, context):
    return [each.FROM for each in (a, b, c, d, six)] + [os.environ["WRAPPED"]]
"""
    code = make_zip({"app.py": app, "a.py": "FROM = 'task'"})
    wrapped = {"Variables": {"AWS_LAMBDA_EXEC_WRAPPER": "/opt/wrap"}}
    function = server.create("app.handler", code, Layers=layers, Environment=wrapped)
    assert function.invoke().value == ["task", "site", "second", "pth", "first", "yes"]


def test_node_finds_layers_by_import_and_by_require_before_its_own_sdk(server):
    names = ["node_modules/a", "node_modules/b", "node20/node_modules/b"]
    names += ["node_modules/@aws-sdk/client-s3"]
    layer = {f"nodejs/{name}/index.js": f"module.exports = '{name}'" for name in names}
    app = """
const names = ["a", "b", "@aws-sdk/client-s3"];
exports.handler = async () => [
  names.map((name) => require(name)),
  await Promise.all(names.map(async (name) => (await import(name)).default)),
];
"""
    settings = {"Runtime": "nodejs20.x", "MemorySize": 256, "Layers": publish(server, layer)}
    function = server.create("index.handler", make_zip({"index.js": app}), **settings)
    assert function.invoke().value == [[names[0], *names[2:]]] * 2


def test_java_finds_a_layers_jars(server, tmp_path):
    source = REPOSITORY / "examples/hello-java/Hello.java"
    run("javac", "--release", "17", "-d", tmp_path, source, check=True)
    jar = make_zip({"Hello.class": (tmp_path / "Hello.class").read_bytes()})
    layers = publish(server, {"java/lib/hello.jar": jar})
    settings = {"Runtime": "java17", "MemorySize": 512, "Layers": layers}
    function = server.create("Hello::greet", make_zip({"notes": ""}), **settings)
    assert function.invoke({"name": "Ada"}).value["message"] == "Hello, Ada!"
