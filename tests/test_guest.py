"""Unmodified programs in the guest: CPython's standard library, and a Rust bootstrap."""

import decimal
import re
import zlib

import pytest

from harness import FRESH, PYTHON, QUICKMATCH, RUST_BOOTSTRAP, make_zip, run, source_zip


@pytest.fixture(params=[{}, FRESH], ids=["warm", "fresh"])
def twice(request, server):
    """Calls a handler after a cold start and then again, and returns what both calls gave."""

    def call(handler, event=None, files=None):
        function = server.create(handler, source_zip(handler, files), Tags=request.param)
        first, second = (function.step(event).value for _ in range(2))
        assert first == second
        return first

    return call


def test_threads_complete_a_tls_handshake_over_loopback(twice, tmp_path):
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
    run("openssl", *request.split(), "-addext", "subjectAltName=DNS:localhost", cwd=tmp_path)
    files = {name: (tmp_path / name).read_bytes() for name in ("cert.pem", "key.pem")}
    assert twice("library.tls", {"length": 1 << 20}, files) == {
        "version": "TLSv1.3",
        "intact": True,
    }


def test_zlib_and_decimal_agree_with_the_host(twice):
    text = b"quickmatch " * 10_000
    root, packed = twice("library.compute", zlib.compress(text).hex())
    assert root == str(decimal.Context(prec=60).sqrt(2))
    assert zlib.decompress(bytes.fromhex(packed)) == text.upper()


@pytest.mark.parametrize(("variables", "local"), [({}, 0), ({"TZ": "America/New_York"}, 19)])
def test_time_zones_are_known_and_tz_chooses_the_local_one(server, variables, local):
    function = server.create("library.hours", Environment={"Variables": variables})
    assert function.invoke(0).value == [local, 0, 9]


def test_a_pool_of_threads_does_all_its_work(twice):
    assert twice("library.threads") == [sum(n * n for n in range(100)), list(range(100))]


def test_a_spinning_thread_is_preempted(twice):
    assert twice("library.spin") is True


def test_tmp_is_a_file_system(twice):
    expected = {"parent": "/tmp", "listing": ["a", "é"], "intact": True, "left": []}
    assert twice("library.files") == expected


def test_a_database_in_tmp_lasts_as_long_as_its_instance(server):
    function = server.create("library.database")
    assert function.step(list(range(1000))).value == ["ok", sum(range(1000))]
    assert function.step(list(range(1000, 2000))).value == ["ok", sum(range(2000))]
    assert function.cold([5]).value == ["ok", 5]


def test_only_tmp_is_writable(server):
    function = server.create("library.write")
    assert function.invoke("/tmp/new").value == "written"
    for path in ("/var/task/library.py", "/var/task/new", "/etc/passwd"):
        assert function.invoke(path).value in ("EROFS", "EACCES")


def test_an_unknown_system_call_gives_enosys_and_one_log_line(server):
    reply = server.create("library.system_call").invoke(212)
    assert reply.value == [[-1, -1, -1], "ENOSYS"]
    lines = [line for line in reply.log.splitlines() if "system call" in line]
    assert lines == ["quickmatch: unsupported system call lookup_dcookie (212)"]


def test_every_python_that_the_host_has_starts_cold_and_rewinds(server, tmp_path):
    report = run(QUICKMATCH, "doctor", env={"QUICKMATCH_DATA_DIR": str(tmp_path)}).stdout
    pythons = set(re.findall(r"python3\.\d+", report))
    assert PYTHON in pythons
    for python in sorted(pythons):
        function = server.create("basics.describe", Runtime=python, Tags=FRESH)
        replies = [function.step() for _ in range(2)]
        found = [(reply.start, reply.value["version"]) for reply in replies]
        assert found == [("cold", python), ("rewind", python)]


def create_rust(server, **settings):
    code = make_zip({"bootstrap": RUST_BOOTSTRAP.read_bytes()})
    return server.create("unused", code, **{"Runtime": "provided.al2023"} | settings)


@pytest.mark.parametrize("runtime", ["provided.al2023", "provided.al2"])
def test_a_rust_bootstrap_starts_cold_and_stays_warm(server, runtime):
    function = create_rust(server, Runtime=runtime)
    first, second = function.step({"name": "Ferris"}), function.step()
    assert (first.start, first.value["message"]) == ("cold", "Hello, Ferris!")
    assert (second.start, second.value["calls"]) == ("warm", 2)
    assert first.value["instance"] == second.value["instance"] != function.cold().value["instance"]


def test_a_rust_bootstrap_runs_its_restore_hook_after_every_rewind(server):
    function = create_rust(server, Tags=FRESH)
    replies = [function.step() for _ in range(20)]
    assert [reply.start for reply in replies] == ["cold"] + ["rewind"] * 19
    assert {reply.value["calls"] for reply in replies} == {1}
    assert len({reply.value["instance"] for reply in replies}) == 20


def test_a_rust_handlers_error_reaches_the_caller(server):
    function = create_rust(server)
    assert function.invoke({"name": 7}).error["errorMessage"] == "name must be a string"
    assert function.invoke().value["message"] == "Hello, world!"
