"""The two functions that talk through shared memory, and programs in C."""

import json

from harness import REPOSITORY, eventually, make_zip, run

ECHO, DIGEST, WHO, HTTP, MESSAGES, KEEP, HOARD, LOOPBACK = range(7001, 7009)
MIB = 1 << 20

# Its program may then do all that its kernel could.
UNGUARDED = {"quickmatch:gates": "off"}
SERVICE = {"quickmatch:service": "7000"}
SHOUT = REPOSITORY / "examples/shared-c/shout.c"


class Visitor:
    """functions/visitor.py. Each of its cases is a method, which gives the value."""

    def __init__(self, server, **settings):
        self.function = server.create("visitor.handler", **settings)
        self.name = self.function.name

    def attempt(self, case, *arguments):
        return self.function.step({"case": case, "arguments": arguments})

    def __getattr__(self, case):
        return lambda *arguments: self.attempt(case, *arguments).value


def shared_memory(server):
    return json.loads(server.http("GET", "/v1/functions")[2])["shared_memory"]


def await_all_returned(server):
    eventually(lambda: not any(shared_memory(server).values()))


def compile_c(source, program):
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-I", REPOSITORY / "guest/sdk/c"]
    done = run("cc", *flags, source, "-o", program)
    assert done.returncode == 0, done.stderr
    return program


def create_program(server, program, tags, **settings):
    code = make_zip({"bootstrap": program.read_bytes()})
    return server.create("none", code, Runtime="provided.al2023", Tags=tags, **settings)
