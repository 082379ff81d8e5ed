"""Processes in a guest, and what a program gets when it goes wrong."""

import shutil

from harness import FRESH, make_zip


def test_subprocess_feeds_a_child_and_collects_its_output_and_status(guest):
    source = """
        import subprocess
        done = subprocess.run("sort | uniq; exit 3", shell=True, input=b"b\\na\\nb\\n", stdout=-1)
        print(done.returncode, done.stdout.decode().split())
    """
    assert guest.python(source) == "3 ['a', 'b']\n"


def test_a_multiprocessing_pipe_carries_large_objects_both_ways(guest):
    source = """
        from multiprocessing import Pipe, Process
        ours, theirs = Pipe()
        child = Process(target=lambda: theirs.send(theirs.recv()[::-1]))
        child.start()
        numbers = list(range(200_000))
        ours.send(numbers)
        print(ours.recv() == numbers[::-1])
        child.join()
        print(child.exitcode)
    """
    assert guest.python(source) == "True\n0\n"


def test_a_fork_copies_private_memory_and_shares_the_rest(guest):
    source = """
        import mmap, os
        private, shared = bytearray(b"old"), mmap.mmap(-1, 3)
        parent = os.getpid()
        if (child := os.fork()) == 0:
            private[:] = shared[:] = b"new"
            os._exit(5 if os.getppid() == parent else 1)
        print(os.waitpid(child, 0) == (child, 5 << 8), private.decode(), shared[:].decode())
    """
    assert guest.python(source) == "True old new\n"


def test_a_signal_to_a_group_reaches_its_members_and_no_others(guest):
    source = """
        import os, signal, subprocess
        def start(group):
            return subprocess.Popen("cat", stdin=-1, preexec_fn=lambda: os.setpgid(0, group))
        leader = start(0)
        member, outsider = start(leader.pid), start(0)
        os.killpg(leader.pid, signal.SIGTERM)
        outsider.stdin.close()
        print(leader.wait(), member.wait(), outsider.wait())
    """
    assert guest.python(source) == "-15 -15 0\n"


COUNTING_BOOTSTRAP = """#!/bin/sh
set -eu
api="http://$AWS_LAMBDA_RUNTIME_API/2018-06-01/runtime/invocation"
while true; do
    header=$(curl -fsS -D - -o /tmp/event "$api/next" | grep -i request-id)
    id=$(echo "$header" | tr -d '\\r' | cut -d' ' -f2)
    tr -d '"' </tmp/event | tr ' ' '\\n' | sort -u >>/tmp/words
    wc -l </tmp/words | curl -fsS -o /dev/null --data-binary @- "$api/$id/response"
done
"""


def test_a_shell_bootstrap_keeps_its_files_when_warm_and_loses_them_when_rewound(server):
    code = make_zip({"bootstrap": COUNTING_BOOTSTRAP})

    def counts(**settings):
        function = server.create("unused", code, Runtime="provided.al2023", **settings)
        replies = [function.cold("b a b"), function.step("c"), function.step("d e f")]
        return [(reply.start, reply.value) for reply in replies]

    assert counts() == [("cold", 2), ("warm", 3), ("warm", 6)]
    assert counts(Tags=FRESH) == [("cold", 2), ("rewind", 1), ("rewind", 3)]


def test_bad_pointers_give_efault(guest):
    source = """
        import ctypes, errno, os
        libc = ctypes.CDLL(None, use_errno=True)
        zero, (_, pipe) = os.open("/dev/zero", os.O_RDONLY), os.pipe()
        for address in (8, 0x7F00_0010_0000, 1 << 47, (1 << 64) - 4):
            bad = ctypes.c_void_p(address)
            calls = [("read", zero, bad, 8), ("write", pipe, bad, 8), ("open", bad, 0)]
            for name, *arguments in [*calls, ("uname", bad), ("execve", b"/bin/sh", bad, None)]:
                print(getattr(libc, name)(*arguments), errno.errorcode[ctypes.get_errno()])
    """
    assert guest.python(source).splitlines() == ["-1 EFAULT"] * 20


def test_a_bad_elf_gives_enoexec_and_its_caller_lives_on(guest):
    source = """
        import errno, os, pathlib
        elf, bad = pathlib.Path("/bin/true").read_bytes(), pathlib.Path("bad")
        for content in (b"", b"text", elf[:40], elf[:18] + b"\\xb7\\0" + elf[20:]):
            bad.write_bytes(content)
            bad.chmod(0o755)
            try:
                os.execv(bad, ["bad"])
            except OSError as error:
                print(errno.errorcode[error.errno])
    """
    assert guest.python(source).split() == ["ENOEXEC"] * 4


def test_a_full_tmp_gives_enospc_until_room_is_made(guest):
    source = """
        import errno, os
        for name in ("first", "second"):
            written = 0
            try:
                with open(name, "wb", buffering=0) as file:
                    while written < 256 << 20:
                        written += file.write(bytes(1 << 20))
            except OSError as error:
                print(errno.errorcode[error.errno], written > 64 << 20)
            os.remove(name)
    """
    assert guest.python(source, flags=["--memory=128"]) == "ENOSPC True\n" * 2


def test_forking_without_end_gives_eagain_and_the_guest_recovers(guest):
    source = """
        import errno, os, subprocess
        gate, opener = os.pipe()
        children = []
        try:
            while len(children) < 5000:
                if (child := os.fork()) == 0:
                    os.close(opener)
                    os.read(gate, 1)
                    os._exit(0)
                children.append(child)
        except OSError as error:
            print(errno.errorcode[error.errno])
        os.close(opener)
        print({os.waitpid(child, 0)[1] for child in children}, subprocess.call("true"))
    """
    assert guest.python(source, flags=["--memory=128"]) == "EAGAIN\n{0} 0\n"


def test_redis_serves_its_benchmark_over_loopback(guest):
    script = """
        set -e
        redis-server --bind 127.0.0.1 --save '' >&2 &
        until redis-cli ping >&2; do kill -0 $!; sleep 0.05; done
        redis-benchmark -n 2000 -c 20 -t set,get,incr,lpush -q >&2
        redis-cli get counter:__rand_int__
        redis-cli llen mylist
        redis-cli shutdown
        wait $!
    """
    programs = ["redis-server", "redis-cli", "redis-benchmark"]
    flags = [f"--add={shutil.which(name)}:/usr/bin/{name}" for name in programs]
    assert guest.output("sh", "-c", script, flags=flags) == "2000\n2000\n"
