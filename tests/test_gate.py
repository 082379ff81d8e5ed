"""The gate. Keys are enforced in the lab, whatever this host does."""

import json

import pytest

import lab
from conftest import build_image
from harness import FRESH, QUICKMATCH, REPOSITORY, refusal, run
from peers import MIB, SERVICE, SHOUT, UNGUARDED, Visitor, compile_c, create_program

STRICT = {"quickmatch:gates": "strict"}
PROGRAMS = {"shout": SHOUT, "trespass": REPOSITORY / "tests/functions/trespass.c"}

# What only strict gates stop, since no program does it by accident.
MALICE = {"writes_port", "runs_wrpkru", "runs_hidden_wrpkru", "runs_wrpkru_across_pages"}
MALICE |= {"runs_pkey_set", "writes_running_code", "writes_code_through_its_file"}
MALICE |= {"joins_inspected_pages"}


def build_programs():
    build_image("provided.al2023")
    for name, source in PROGRAMS.items():
        compile_c(source, lab.HOME / name)


def keys_check():
    checks = json.loads(run(QUICKMATCH, "doctor", "--json").stdout)["checks"]
    return next(check for check in checks if check["name"] == "protection keys")


@pytest.mark.lab
@pytest.mark.core
@pytest.mark.before_lab.with_args(build_programs)
def test_every_way_round_the_gate_is_stopped_and_works_with_keys_off(server):
    create_program(server, lab.HOME / "shout", SERVICE, FunctionName="shout")

    def trespass(tags, **variables):
        settings = {"Environment": {"Variables": variables}, "Timeout": 240}
        log = create_program(server, lab.HOME / "trespass", SERVICE | tags, **settings).log()
        print(*log, sep="\n")
        lines = [line.split(": ", 1) for line in log if ": " in line]
        assert "Function not found" in dict(lines)["refused"]
        return lambda kind: {text for first, text in lines if first == kind}

    off = trespass(UNGUARDED)
    [sites] = off("gate")
    assert (len(off("worked")), off("stopped"), len(sites.split())) == (26, set(), 4)
    assert trespass({}, GATE=sites)("worked") == MALICE
    strict = trespass(STRICT, GATE=sites)
    assert (strict("stopped"), strict("worked")) == (off("worked"), set())
    said = "\n".join(strict("quickmatch"))
    assert "strict gates: memory has WRPKRU at 0x" in said
    assert "strict gates: memory has XRSTOR at 0x" in said


@pytest.mark.lab
@pytest.mark.core
def test_python_runs_behind_strict_gates_and_passes_buffers_and_regions(server):
    assert keys_check()["status"] == "ok"
    host = server.create("host.handler", Tags=STRICT, Timeout=240)
    visitor = Visitor(server, Tags=STRICT | FRESH, Timeout=240)
    assert visitor.buffers(host.name) == host.name
    assert visitor.regions(host.name, 3 * MIB) == [True] * 3
    fault = visitor.attempt("spy", 0, "anything").error
    assert "segmentation fault" in fault["errorMessage"]


def test_strict_gates_are_refused_by_name_just_where_the_doctor_finds_no_keys(server):
    check, function = keys_check(), server.create("basics.echo")
    arn = server.client.get_function_configuration(FunctionName=function.name)["FunctionArn"]
    if check["status"] == "ok":
        server.client.tag_resource(Resource=arn, Tags=STRICT)
    else:
        assert "quickmatch:gates=strict are refused" in check["advice"]
        refusals = {
            "hardened": refusal(server.create, "basics.echo", FunctionName="hardened", Tags=STRICT),
            function.name: refusal(server.client.tag_resource, Resource=arn, Tags=STRICT),
        }
        for name, (status, _, message) in refusals.items():
            assert (status, message.split()[0]) == (400, name)
            assert "does not enforce protection keys" in message
    assert function.invoke(1).value == 1
