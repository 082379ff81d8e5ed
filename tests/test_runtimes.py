"""What runtime images hold, each runtime's example, and `quickmatch runtime`."""

import base64
import json
import os
import shutil
import struct
import sys
from pathlib import Path

import pytest

from harness import FRESH, PYTHON, QUICKMATCH, REPOSITORY, make_zip, run

EXAMPLES = REPOSITORY / "examples"
NODE = {"Runtime": "nodejs20.x", "MemorySize": 256}
PROVIDED = {"Runtime": "provided.al2023"}


def zip_folder(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return make_zip({str(path.relative_to(folder)): path.read_bytes() for path in files})


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def every_start(server, handler, code, event, **settings):
    """The values from two cold starts, a warm one, another cold one and six rewinds."""
    kept = server.create(handler, code, **settings)
    replies = [kept.cold(event), kept.cold(event), kept.step(event)]
    fresh = server.create(handler, code, Tags=FRESH, **settings)
    replies += [fresh.step(event) for _ in range(7)]
    values = [reply.value for reply in replies]
    assert [reply.start for reply in replies] == ["cold", "cold", "warm", "cold"] + ["rewind"] * 6
    return values


def assert_greeted(values):
    assert {value["message"] for value in values} == {"Hello, Ada!"}
    assert [value["calls"] for value in values] == [1, 1, 2] + [1] * 7


def assert_clones_differ(values, *sources):
    """Clones have init's draws in common, and none of their own."""
    for source in sources:
        at_init = {value["init"][source] for value in values}
        assert len(at_init) == 2, source
        assert len(at_init | {value["drawn"][source] for value in values}) == 2 + len(values), (
            source
        )


def evaluate(server, source):
    """Runs the body of a Python handler."""
    code = "def handler(event, context):\n" + source
    return server.create("app.handler", make_zip({"app.py": code}), MemorySize=256).invoke().value


def test_python_has_the_aws_sdk_certificates_and_service_names(server):
    source = """
    import boto3, botocore.httpsession, socket, ssl
    s3 = boto3.client("s3", aws_access_key_id="id", aws_secret_access_key="secret")
    bundles = [None, botocore.httpsession.DEFAULT_CA_BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt"]
    return [
        s3.generate_presigned_url("get_object", {"Bucket": "pail", "Key": "key"}),
        [len(ssl.create_default_context(cafile=each).get_ca_certs()) for each in bundles],
        socket.getservbyname("https"),
        socket.getprotobyname("udp"),
    ]"""
    url, authorities, port, protocol = evaluate(server, source)
    assert url.startswith("https://pail.s3.amazonaws.com/key?")
    assert authorities[0] > 0
    assert authorities == [authorities[0]] * 3
    assert (port, protocol) == (443, 17)


def test_python_can_start_the_utilities_and_itself(server):
    source = """
    import subprocess, sys
    script = '''cd /tmp && mkdir in && echo one two > in/file && tar czf in.tgz in && rm -r in &&
        tar xzf in.tgz && find in -type f | xargs cat | sed s/two/2/ | awk '{ print $2 }' '''
    commands = [
        ["/bin/sh", "-c", script],
        ["bash", "-c", "python3 -c 'print(6 * 7)'"],
        [sys.executable, "-c", "import jmespath; print(jmespath.search('a', {'a': 5}))"],
    ]
    return [subprocess.check_output(command, text=True) for command in commands]"""
    assert evaluate(server, source) == ["2\n", "42\n", "5\n"]


def test_a_shell_script_is_a_runtime(server):
    code = zip_folder(EXAMPLES / "hello-shell")
    values = every_start(server, "unused", code, {"name": "ada"}, **PROVIDED)
    assert values == [{"NAME": "ADA"}] * 10


def build_go(folder, *arguments, cgo="0"):
    build = ["go", "build", "-buildvcs=false", "-o", folder / "bootstrap", *arguments]
    succeed(*build, cwd=EXAMPLES / "hello-go", env={"CGO_ENABLED": cgo, "CC": "cc"})
    return zip_folder(folder)


def test_go_runs_and_its_generators_differ_across_clones(server, tmp_path):
    values = every_start(server, "unused", build_go(tmp_path), {"name": "Ada"}, **PROVIDED)
    assert_greeted(values)
    assert_clones_differ(values, "crypto", "math")


@pytest.mark.parametrize(("cgo", "flag"), [("0", "-ldflags=-s -w"), ("1", "-buildmode=pie")])
def test_go_is_reseeded_on_every_thread_and_keeps_the_programs_seeds(server, tmp_path, cgo, flag):
    code = build_go(tmp_path, flag, REPOSITORY / "tests/functions/generators.go", cgo=cgo)
    function = server.create("unused", code, Tags=FRESH, **PROVIDED)
    values = [function.step({}).value for _ in range(4)]
    assert len({drawn for value in values for drawn in value["runtime"]}) == 4 * 17
    assert len({drawn for value in values for drawn in value["seeded"]}) == 1


def test_numpy_pandas_and_pillow_run_from_their_wheels(server, tmp_path):
    example = EXAMPLES / "data-python"
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:"]
    succeed(*pip, "-r", example / "requirements.txt", "--target", tmp_path)
    shutil.copy(example / "app.py", tmp_path)
    for tests in list(tmp_path.rglob("tests")):
        shutil.rmtree(tests, ignore_errors=True)

    sales = {"sales": {"city": ["Oslo", "Lima", "Oslo"], "amount": [1, 5, 2]}}
    values = every_start(server, "app.handler", zip_folder(tmp_path), sales, MemorySize=512)
    assert [value["totals"] for value in values] == [{"Lima": 5, "Oslo": 3}] * 10
    [chart] = {base64.b64decode(value["chart"]) for value in values}
    assert struct.unpack_from(">x3s12xII", chart) == (b"PNG", 32, 64)
    assert_clones_differ(values, "numpy")


def test_node_runs_and_its_generators_differ_across_clones(server):
    code = zip_folder(EXAMPLES / "hello-node")
    values = every_start(server, "index.handler", code, {"name": "Ada"}, **NODE)
    assert_greeted(values)
    assert_clones_differ(values, "math", "bytes", "integer", "uuid")


def test_node_has_its_jit_workers_and_the_aws_sdk_and_reports_errors(server):
    code = make_zip({"engine.mjs": (REPOSITORY / "tests/functions/engine.mjs").read_bytes()})
    function = server.create("engine.handler", code, **NODE)

    def call(action, **event):
        return function.step({"action": action, **event})

    workers = [function.cold({"action": "worker"}).value for _ in range(3)]
    assert len({drawn for worker in workers for drawn in worker}) == 6
    assert call("jit").value == [42, True]
    assert call("sdk").value.startswith("https://pail.s3.us-east-1.amazonaws.com/key?")
    assert call("echo", text="é" * 500_000).value == "é" * 500_000
    assert call("reject").error["errorType"] == "RangeError"
    assert call("crash").error["errorType"] == "SyntaxError"


def test_java_runs_and_its_generators_differ_across_clones(server, tmp_path):
    succeed("javac", "--release", "17", "-d", tmp_path, EXAMPLES / "hello-java/Hello.java")
    java = {"Runtime": "java17", "MemorySize": 512}
    values = every_start(server, "Hello::greet", zip_folder(tmp_path), {"name": "Ada"}, **java)
    assert_greeted(values)
    assert_clones_differ(values, "secure", "uuid", "math", "new", "thread")


def runtime(data_dir, *args):
    return json.loads(succeed(QUICKMATCH, "runtime", *args, "--json", "--data-dir", data_dir))


def listed(data_dir):
    return {row["name"]: row for row in runtime(data_dir, "ls")["runtimes"]}


def test_an_image_is_added_listed_and_removed(tmp_path):
    data, name = tmp_path / "data", "provided.al2023"
    assert listed(data)[name]["image_bytes"] is None
    assert not data.exists()

    added = runtime(data, "add", name)
    [image] = data.rglob("*.erofs")
    assert added == {"name": name, "interpreter": None, "image_bytes": image.stat().st_size}
    table = succeed(QUICKMATCH, "runtime", "ls", "--data-dir", data)
    rows = [line.split() for line in table.splitlines()]
    assert [name, str(added["image_bytes"] >> 20), "MiB", "-"] in rows

    assert runtime(data, "rm", name) == {"removed": name}
    assert not image.exists()
    assert "no image of" in run(QUICKMATCH, "runtime", "rm", name, "--data-dir", data).stderr


def test_a_runtime_that_cannot_be_added_says_why(tmp_path):
    lacking = max({f"python3.{minor}" for minor in range(10, 16)} - listed(tmp_path).keys())
    for args, cause in [
        ([lacking], f"quickmatch runtime add {lacking} --from DIR"),
        ([lacking, "--from", "/usr"], f"no interpreter for {lacking} in /usr"),
        ([PYTHON, "--from", tmp_path / "nowhere"], "nowhere: No such file"),
        (["cobol"], "not supported"),
    ]:
        done = run(QUICKMATCH, "runtime", "add", *args, "--data-dir", tmp_path)
        assert done.returncode != 0
        assert cause in done.stderr
    assert os.listdir(tmp_path) == []


def test_a_server_uses_an_installation_that_was_added_while_it_ran(own_server, tmp_path):
    # A copy of the interpreter that ends in a mark, beside a link to its library.
    original, prefix = Path(sys.executable).resolve(), tmp_path / "python"
    copy = prefix / "bin" / PYTHON
    copy.parent.mkdir(parents=True)
    copy.write_bytes(original.read_bytes() + b"mark")
    copy.chmod(0o755)
    (prefix / sys.platlibdir).symlink_to(Path(sys.base_prefix, sys.platlibdir))

    server = own_server()
    assert runtime(server.data_dir, "add", PYTHON, "--from", prefix)["interpreter"] == str(copy)
    source = "    import sys; return open(sys.executable, 'rb').read().endswith(b'mark')"
    assert evaluate(server, source) is True
    runtime(server.data_dir, "rm", PYTHON)
    assert [path.name for path in server.data_dir.glob("runtimes/*")] == [f"{PYTHON}.lock"]
