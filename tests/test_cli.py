"""Our command line, and Amazon's."""

import json
import os
import re

from harness import HELLO_PYTHON, PYTHON, QUICKMATCH, REPOSITORY, ROLE, make_zip, run, source_zip


def output(process):
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_the_aws_cli_takes_a_function_through_its_life(server, tmp_path):
    code, result = tmp_path / "code.zip", tmp_path / "result.json"
    code.write_bytes(make_zip({"app.py": (HELLO_PYTHON / "app.py").read_bytes()}))
    named = ("--function-name", "hello")
    settings = ("--runtime", PYTHON, "--role", ROLE, "--handler", "app.handler")

    created = server.aws("create-function", *named, *settings, "--zip-file", f"fileb://{code}")
    assert output(created)["FunctionName"] == "hello"
    assert server.aws("wait", "function-active-v2", *named).returncode == 0
    invoked = server.aws("invoke", *named, "--payload", '{"name": "AWS"}', result)
    assert output(invoked) == {"StatusCode": 200, "ExecutedVersion": "$LATEST"}
    assert json.loads(result.read_text()) == {"message": "Hello, AWS!"}
    assert output(server.aws("list-functions", "--query", "Functions[].FunctionName")) == ["hello"]
    assert server.aws("delete-function", *named).returncode == 0
    assert "ResourceNotFoundException" in server.aws("get-function", *named).stderr


def test_env_sets_up_a_shell(server):
    script = 'eval "$("$0" env --data-dir "$1")" && env -0'
    shell = run("sh", "-c", script, QUICKMATCH, server.data_dir, check=True)
    exported = dict(pair.split("=", 1) for pair in shell.stdout.split("\0") if pair)
    for name in (
        "AWS_ENDPOINT_URL",
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_REGION",
        "QUICKMATCH_TOKEN",
    ):
        assert exported[name] == server.env[name]


def test_a_folder_deploys_with_no_flags(server):
    deployed = server.quickmatch("deploy", HELLO_PYTHON)
    assert deployed.returncode == 0, deployed.stderr
    invoked = server.quickmatch("invoke", "hello-python", '{"name": "folder"}')
    assert output(invoked) == {"message": "Hello, folder!"}


def test_a_zip_deploys_with_its_settings(server, tmp_path):
    code = tmp_path / "code.zip"
    code.write_bytes(source_zip("basics.echo"))
    flags = "--name zipped --handler basics.echo --memory 256 --timeout 9 --env AB=c=d --tag e=f"
    output(server.quickmatch("deploy", code, "--runtime", PYTHON, *flags.split(), "--json"))

    function = server.client.get_function(FunctionName="zipped")
    found = [function["Configuration"][key] for key in ("MemorySize", "Timeout", "Environment")]
    assert found == [256, 9, {"Variables": {"AB": "c=d"}}]
    assert function["Tags"] == {"e": "f"}
    assert output(server.quickmatch("invoke", "zipped", "--file", "-", input="[1]")) == [1]


def test_invoke_fails_when_the_function_does_or_is_not_there(server):
    name = server.create("faults.handler").name
    failed = server.quickmatch("invoke", name, '{"fault": "raise"}', "--log")
    assert failed.returncode == 1
    assert json.loads(failed.stdout)["errorMessage"] == "no good"
    assert "START RequestId" in failed.stderr

    absent = server.quickmatch("invoke", "absent")
    assert absent.returncode != 0
    assert "Function not found" in absent.stderr


def test_deploying_what_is_not_there_names_it(server, tmp_path):
    deployed = server.quickmatch("deploy", tmp_path / "absent")
    assert deployed.returncode != 0
    assert str(tmp_path / "absent") in deployed.stderr


def test_doctor_finds_what_these_tests_rely_on(tmp_path):
    report = run(QUICKMATCH, "doctor", env={"QUICKMATCH_DATA_DIR": str(tmp_path)})
    assert report.returncode == 0, report.stdout
    assert "kvm" in report.stdout.lower()
    assert PYTHON in report.stdout


def test_the_demo_shows_each_start_and_cleans_up(tmp_path):
    demo = run(REPOSITORY / "examples/demo.sh", QUICKMATCH, env={"TMPDIR": str(tmp_path)})
    assert demo.returncode == 0, demo.stderr
    assert demo.stdout.count("Hello, Quickmatch!") == 4
    assert re.findall(r'"start": ?"(\w+)"', demo.stdout) == ["cold", "warm", "cold", "rewind"]
    assert os.listdir(tmp_path) == []
