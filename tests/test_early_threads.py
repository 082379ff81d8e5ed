"""A thread that init started draws its own random values in each clone, from its very first."""

import time

from harness import FRESH, REPOSITORY, make_zip, run

FUNCTIONS = REPOSITORY / "tests/functions"


def assert_first_draws_differ(server, handler, files, sources, **settings):
    code = make_zip({file.name: file.read_bytes() for file in files})
    function = server.create(handler, code, Tags=FRESH, MemorySize=512, **settings)
    drawn = []
    for call in [function.cold] * 3 + [function.step] * 5:
        # The guest's clock may be a little off, but the template's is further behind.
        time.sleep(0.02)
        drawn += call({"after": time.time() - 0.01}).value
    assert len(set(drawn)) == len(drawn) == 8 * sources, drawn


def test_in_python(server):
    assert_first_draws_differ(server, "eager.handler", [FUNCTIONS / "eager.py"], 2)


def test_in_node_however_the_worker_was_made(server):
    files = [FUNCTIONS / "eager.mjs"]
    assert_first_draws_differ(server, "eager.handler", files, 15, Runtime="nodejs20.x")


def test_in_java(server, tmp_path):
    run("javac", "--release", "17", "-d", tmp_path, FUNCTIONS / "Eager.java", check=True)
    files = tmp_path.glob("*.class")
    assert_first_draws_differ(server, "Eager::handler", files, 4, Runtime="java17")
