"""`quickmatch run`: one program in a microVM."""

import os
import random
import re
import signal
import subprocess
from pathlib import Path

import pytest

from harness import PATIENCE, eventually, has_ended


@pytest.mark.core
def test_input_output_errors_and_status_pass_through(guest):
    done = guest.run("sh", "-c", "read -r name; echo hi $name; echo oh >&2; exit 7", input="Ada\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, "hi Ada\n", "oh\n")


def test_bytes_far_beyond_the_window_come_back_unchanged(guest):
    data = random.Random(1).randbytes(8 << 20)
    done = subprocess.run(guest.command("cat"), input=data, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout == data


def test_arguments_arrive_as_typed(guest):
    arguments = ["", "a b", "--trace", "$HOME", "é"]
    assert guest.output("printf", "%s|", *arguments) == "|".join(arguments) + "|"


def test_it_starts_in_tmp_with_none_of_the_hosts_environment(guest, monkeypatch):
    monkeypatch.setenv("PRIVATE", "host")
    assert guest.output("sh", "-c", "echo $PWD $LANG ${PRIVATE-none}") == "/tmp en_US.UTF-8 none\n"


def test_it_ends_while_its_input_is_still_open(guest):
    with subprocess.Popen(guest.command("true"), stdin=subprocess.PIPE) as process:
        assert process.wait(PATIENCE) == 0


def test_it_ends_quietly_when_nobody_reads_its_output(guest):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(guest.command("yes"), **pipes) as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert process.wait(PATIENCE) == 128 + signal.SIGPIPE
        assert process.stderr.read() == b""


def test_killing_it_ends_the_vm(guest):
    command = guest.command("sh", "-c", "echo up; while :; do :; done")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"up\n"
            threads = Path(f"/proc/{process.pid}/task").iterdir()
            [vmm] = [pid for thread in threads for pid in (thread / "children").read_text().split()]
        finally:
            process.kill()
    eventually(lambda: has_ended(vmm))


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        (["sh", "-c", "kill -TERM $$"], 143, "sh was killed by SIGTERM"),
        (["absent"], 127, "cannot run absent in the guest: No such file"),
        (["/etc/passwd"], 126, "cannot run /etc/passwd in the guest: Permission denied"),
        (["python3", "-c", "[b'x' * (1 << 24) + bytes(n) for n in range(16)]"], 137, "--memory"),
    ],
)
def test_other_endings_have_a_shells_status_and_a_reason(guest, argv, status, message):
    done = guest.run(*argv, flags=["--memory=128"])
    assert done.returncode == status, done.stderr
    assert message in done.stderr


def test_an_added_file_keeps_its_time(guest, tmp_path):
    (file := tmp_path / "old").touch()
    os.utime(file, (1_000_000, 2_000_000))
    assert guest.output("stat", "-c%Y", "/old", flags=[f"--add={file}:/old"]) == "2000000\n"


def test_added_files_and_folders_are_there_and_read_only(guest, tmp_path):
    (tmp_path / "da:ta/deep").mkdir(parents=True)
    (tmp_path / "da:ta/deep/text").write_text("from the host\n")
    script = tmp_path / "show"
    script.write_text("#!/bin/sh\ncat /srv/data/deep/text; touch /srv/data/new\n")
    script.chmod(0o755)
    flags = [f"--add={tmp_path}/da:ta:/srv/data", f"--add={script}:/usr/local/bin/show"]
    done = guest.run("show", flags=flags)
    assert (done.returncode, done.stdout) == (1, "from the host\n")
    assert "Read-only file system" in done.stderr


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--add=/etc/hostname", 2, "an absolute path in the guest"),
        ("--add=/no/such/file:/opt/file", 1, "/no/such/file"),
        ("--memory=1", 2, "128..=10240"),
        ("--runtime=cobol", 2, "cobol"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(guest, flag, status, message):
    done = guest.run("true", flags=[flag])
    assert done.returncode == status
    assert message in done.stderr


def test_a_trace_shows_system_calls_on_standard_error(guest):
    done = guest.run("cat", "-", "/absent", flags=["--trace"], input="hello\n")
    assert (done.returncode, done.stdout) == (1, "hello\n")
    assert re.search(r"write\(1, .*\) = 6$", done.stderr, re.MULTILINE)
    assert re.search(r'openat\(.*"/absent".*\) = -1 ENOENT', done.stderr)
