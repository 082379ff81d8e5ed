"""Logs, `top`, metrics and the configuration file."""

import json
import os
import pty
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import PATIENCE, QUICKMATCH, eventually, make_zip, refusal, run


def test_logs_follow_a_function_and_cannot_drive_the_terminal(server):
    function = server.create("basics.talk")
    first = function.invoke({"lines": ["before \x1b[2J\x07"]})
    printed = server.quickmatch("logs", function.name).stdout
    assert f"{first.request_id[:8]} before \\u001b[2J\\u0007\n" in printed
    assert [word in printed for word in ("START", "to stderr", "REPORT", "\x1b")] == [True] * 3 + [
        False
    ]

    command = [QUICKMATCH, "logs", "-f", "-n", "1", "--json", function.name]
    with subprocess.Popen(command, env=os.environ | server.env, stdout=subprocess.PIPE) as follower:
        try:
            lines = map(json.loads, follower.stdout)
            assert next(lines)["text"].startswith(f"REPORT RequestId: {first.request_id}")
            second = function.invoke({"lines": ["after"]})
            assert (
                next(it for it in lines if it["text"] == "after")["request_id"] == second.request_id
            )
        finally:
            follower.kill()


def test_a_log_has_what_init_printed_and_keeps_its_newest_lines_within_its_size(own_server):
    server = own_server("--log-size", "1")
    broken = server.create("app.handler", make_zip({"app.py": "print('about to fail')\n1 / 0"}))
    assert "about to fail" in broken.log()
    function = server.create("basics.talk")
    for batch in range(12):
        function.invoke({"lines": [f"{batch} {line} " + "x" * 1000 for line in range(300)]})
        eventually(
            lambda batch=batch: any(text.startswith(f"{batch} 299") for text in function.log())
        )
    server.stop()
    assert sum(path.stat().st_size for path in server.data_dir.glob("logs/*/*")) < 1.1 * (1 << 20)
    server.start()
    kept = [tuple(map(int, text.split()[:2])) for text in function.log() if text.endswith("x")]
    assert len(kept) > 600
    assert server.quickmatch("logs", "-n", "600", function.name).stdout.count("\n") == 600
    assert kept == [divmod(number, 300) for number in range(3600 - len(kept), 3600)]


def test_metrics_and_top_count_what_happened(server):
    function = server.create("witness.handler")
    for event in [{}, {}, {"fail": True}]:
        function.step(event)
    server.client.put_function_concurrency(
        FunctionName=function.name, ReservedConcurrentExecutions=0
    )
    refusal(function.invoke)

    families = text_string_to_metric_families(server.http("GET", "/v1/metrics")[2].decode())
    samples = {
        (
            it.name.removeprefix("quickmatch_"),
            it.labels.get("start") or it.labels.get("le"),
        ): it.value
        for family in families
        for it in family.samples
        if it.labels.get("function") == function.name and it.labels["account"] == "operator"
    }
    assert [samples["invocations_total", start] for start in ("cold", "warm", "rewind")] == [
        1,
        2,
        0,
    ]
    assert [samples[name, None] for name in ("errors_total", "throttles_total")] == [1, 1]
    assert samples["latency_seconds_bucket", "900"] == samples["latency_seconds_count", None] == 3
    [row] = json.loads(server.quickmatch("top", "--interval", "0.1", "--json").stdout)["functions"]
    assert (row["function"], row["calls"], row["calls/s"], row["idle"]) == (function.name, 3, 0, 1)

    ours, theirs = pty.openpty()
    command = [QUICKMATCH, "top", "--interval", "0.1", "-n", "2"]
    subprocess.run(
        command, env=os.environ | server.env, stdout=theirs, timeout=PATIENCE, check=True
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        screens = terminal.read(1 << 16).split(b"\x1b[H\x1b[J")[1:]
    assert [
        screen.startswith(b"FUNCTION") and function.name.encode() in screen for screen in screens
    ] == [True] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_from_any_editor_gives_flags_that_the_command_line_overrides(
    own_server, tmp_path, encoding
):
    text = (
        '# é\r\nlisten = "192.0.2.1:1"\r\nmax-instances = 7\r\nallow = ["10.0.0.1", "10.0.0.2"]\r\n'
    )
    (tmp_path / "config.toml").write_bytes(text.encode(encoding))
    server = own_server("--config", tmp_path / "config.toml")
    assert server.client.get_account_settings()["AccountLimit"]["ConcurrentExecutions"] == 7


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_instances = 7", '"max_instances" is no setting'),
        ("keep-alive = 1.5", "keep-alive must be"),
        ('max-instances = "many"', "--max-instances"),
        ('\n[[role]]\narn = "a"\nsecret-access-key = hunter2', "line 4"),
        ('[[role]]\narn = "a"\nsecret-access-key = "hunter2"', "needs either"),
        ('[[registry]]\nhost = "a"\npasword = "hunter2"', "pasword"),
        ('tls-certificate = "/dev/null"\ntls-key = "/dev/null"', "no certificate"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause_and_shows_no_secret(tmp_path, text, cause):
    (tmp_path / "config.toml").write_text(text)
    flags = ["--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data"]
    done = run(QUICKMATCH, "serve", *flags, "--config", tmp_path / "config.toml")
    assert done.returncode != 0
    assert cause in done.stderr
    assert "hunter2" not in done.stderr
