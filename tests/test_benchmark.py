"""The benchmarks, which check every reply. Nothing here depends on how long things take."""

import json
import os
import re

import pytest

from harness import TARGET, run

TEN = {"html", "json", "pagerank", "resnet", "rotate", "video", "table"}
TEN |= {"node-aes", "node-json", "node-rotate"}
RIVALS = ("quickmatch", "lazy", "reap", "faasnap")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return tmp_path_factory.mktemp("samples")


@pytest.fixture
def attempt(samples):
    def attempt(*arguments):
        command = [TARGET / "release/quickmatch-bench", "--out", samples, *arguments]
        env = {"XDG_CACHE_HOME": str(TARGET / "cache")}
        return run(*command, env=env, timeout=900)

    return attempt


@pytest.fixture
def bench(attempt):
    """Gives the figures of a quick run, by workload, system and metric."""

    def bench(*arguments):
        done = attempt(*arguments, "--quick", "--json")
        assert done.returncode == 0, done.stderr
        rows = json.loads(done.stdout)
        return {(row["workload"], row["system"], row["metric"]): row["value"] for row in rows}

    return bench


@pytest.fixture
def own(tmp_path):
    """Writes a user's function."""

    def own(source, **manifest):
        folder = tmp_path / "<mine>"
        folder.mkdir(exist_ok=True)
        (folder / "app.py").write_text(source)
        usual = {"runtime": "python", "handler": "app.handler", "memory_mib": 128}
        (folder / "bench.json").write_text("\ufeff" + json.dumps(usual | manifest))
        return folder

    return own


def test_every_system_starts_every_function_and_answers_as_a_host_process_does(bench):
    figures = bench("start", "--rounds", "1")
    for workload in TEN | {"hello"}:
        for system in ("cold", "rewind", "warm", "native", "lazy", "reap", "faasnap"):
            assert all(figures[workload, system, metric] > 0 for metric in ("p50_us", "cpu_us"))
        assert figures[workload, "cold", "host_faults"] < figures[workload, "lazy", "host_faults"]
        assert figures[workload, "faasnap", "groups"] > 0
    assert figures["hello", "rewind", "translation_drops"] == 0
    assert figures["json", "rewind", "translation_drops"] == 0
    assert figures["hello", "cold", "guest_faults"] == 0
    # REAP has what one event needed, and no more.
    assert (
        figures["hello", "reap", "late_faults"] < figures["hello", "reap", "prefetched_pages"] / 20
    )
    assert sum(figures[workload, "reap", "late_faults"] for workload in TEN) > 0
    # FaaSnap's snapshot is warm, and so has mapped what a first call must fault in.
    assert figures["video", "faasnap", "guest_faults"] < figures["video", "lazy", "guest_faults"]


def test_a_users_function_runs_from_a_tier_with_cold_caches(bench, own, tmp_path):
    folder = own("def handler(event, _): return event[::-1]", events=["learn", "one", "two"])
    (tmp_path / "tier").mkdir()
    tier = f"rack=cxl://{tmp_path}/tier"
    figures = bench("start", "--function", folder, "--tier", tier, "--cold-cache", "--rounds", "2")
    measured = {system for (_, system, metric) in figures if metric == "p50_us"}
    assert measured == {"cold", "native", "lazy", "reap", "faasnap"}
    assert any((tmp_path / "tier").iterdir())


def test_a_reply_that_differs_from_the_hosts_fails_the_run(attempt, own):
    done = attempt("start", "--function", own("import os\ndef handler(*_): return os.getcwd()"))
    assert done.returncode == 1
    assert re.search(r"<mine> on cold: .*wanted .* and got .*/var/task", done.stderr)


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ({"events": [1]}, "an event to learn on, and one to measure"),
        ({"runtime": "cobol"}, 'no runtime "cobol"'),
        ({"memory": 1}, "unknown field `memory`"),
        ({"handler": "app.absent"}, "Handler 'absent' missing"),
    ],
)
def test_a_function_that_cannot_be_measured_is_refused_with_the_cause(
    attempt, own, manifest, cause
):
    done = attempt("start", "--function", own("def handler(*_): pass", **manifest))
    assert done.returncode == 1
    assert cause in done.stderr.replace("\\", "")


def test_a_flag_that_would_change_nothing_is_refused(attempt):
    assert "--cold-cache is only for start" in attempt("memory", "--cold-cache").stderr
    far = "far=tcp://127.0.0.1:1?key=/dev/null"
    assert "add --cold-cache" in attempt("start", "--tier", far).stderr


def test_each_technique_can_be_left_out(bench):
    figures = bench("parts", "--only", "json", "--only", "table", "--rounds", "1")
    for system in ("no-pool", "no-prepopulation", "cold", "rewind"):
        assert figures["json", system, "p50_us"] > 0
    assert figures["templates", "no-deduplication", "host_bytes"] > 0


def test_a_trace_is_replayed_on_every_system(bench, tmp_path, samples):
    trace = tmp_path / "trace.csv"
    trace.write_text("HashOwner,HashApp,HashFunction,Trigger,1,2\no,a,f,http,9,3\no,a,g,http,0,8\n")
    figures = bench("burst", "--only", "hello", "--trace", trace, "--speed", "120", "--seed", "7")
    assert all(10 <= figures["trace", system, "cold_percent"] <= 100 for system in RIVALS)
    record = json.loads((samples / "burst.json").read_text())
    assert (record["seed"], record["host"]["cores"]) == (7, len(os.sched_getaffinity(0)))
    called = [each["value"] for each in record["samples"] if each["metric"] == "function"]
    assert called == [called[0]] * 4
    assert (called[0].count(0), called[0].count(1)) == (12, 8)


def test_memory_is_measured_for_every_system(bench):
    figures = bench("memory", "--only", "hello")
    for system in RIVALS:
        assert figures["mixed", system, "peak_bytes"] >= figures["mixed", system, "host_bytes"]
        assert figures["mixed", system, "warm_p50_us"] > 0


def test_many_instances_live_at_once(bench):
    assert bench("density")["hello", "quickmatch", "instances"] == 200


def test_a_restarted_server_starts_each_of_many_functions_from_its_own_template(bench):
    figures = bench("scale", "--rounds", "1")
    assert [figures["echo", system, "functions"] for system in ("few", "many")] == [10, 100]
    assert figures["echo", "many", "first_call_us"] > 0


def test_cold_starts_are_sustained(bench):
    figures = bench("rate")
    assert all(figures["hello", system, "starts_per_core_s"] > 0 for system in RIVALS[:2])


def test_the_report_is_one_file_with_a_chart_for_each_run(attempt, bench, own, samples):
    bench("start", "--function", own("def handler(event, _): return event"), "--rounds", "1")
    assert attempt("report").returncode == 0
    page = (samples / "report.html").read_text()
    assert page.count("<svg") >= 3
    assert "&lt;mine&gt;" in page
    assert not re.search(r"<mine>|<script|<link|src=|href=", page)


def test_the_guest_benchmark_reports_each_kind_of_work_on_both_sides(bench):
    assert {key[1:] for key, value in bench("guest", "--rounds", "1").items() if value > 0} == {
        (system, metric)
        for system in ("native", "guest")
        for metric in ("compute_us", "syscall_ns", "import_numpy_us")
    }


def test_every_way_between_two_vms_echoes_what_it_was_sent(bench):
    measured = {key[:2] for key, value in bench("ipc", "--rounds", "1").items() if value > 0}
    assert {("64", way) for way in ("shm", "shm-sidecar", "shm-blocking", "tcp")} < measured
    assert {(str(4 << 20), way) for way in ("region", "socket", "tcp", "pipe")} < measured


def test_redis_is_measured_in_vms_and_on_the_host(bench):
    assert {key[:2] for key, value in bench("redis").items() if value > 0} == {
        (f"{command}-{clients}", system)
        for command in ("set", "get")
        for clients in (1, 50)
        for system in ("quickmatch", "tcp")
    }


def test_the_shop_is_measured_on_one_node_and_on_two(bench):
    assert {key[:2] for key, value in bench("chain", "--rounds", "1").items() if value > 0} == {
        (workload, system)
        for workload in ("one-node", "two-nodes")
        for system in ("quickmatch", "tcp", "tcp-sidecar")
    }


def test_a_stream_between_nodes_arrives_intact_with_no_copy(bench):
    figures = bench("stream")
    assert all(figures["stream", system, "mb_per_s"] > 0 for system in ("quickmatch", "iperf3"))
    assert figures["stream", "quickmatch", "user_copied_bytes"] == 0


def test_memcached_and_nginx_answer_by_every_path_and_despite_faulty_functions(bench):
    paths = ["kernel", "nfqueue", "none", "byway"]
    faults = [f"{where}-{how}" for where in ("beside", "under") for how in ("spinning", "crashing")]
    assert {key for key, value in bench("byway").items() if value > 0} == {
        (workload, system, metric)
        for workload, systems in (("memcached", paths + faults), ("nginx", paths))
        for system in systems
        for metric in ("rps", "p99_us")
    }


@pytest.mark.no_vm
def test_the_byway_benchmark_says_why_it_cannot_run(attempt, samples):
    assert "redis is none of memcached, nginx" in attempt("byway", "--only", "redis").stderr
    done = run("unshare", "--user", TARGET / "release/quickmatch-bench", "byway", "--out", samples)
    assert done.returncode == 1
    assert "byway needs root" in done.stderr


@pytest.mark.no_vm
def test_what_tunnels_cost_the_gateway_is_measured(bench):
    figures = bench("gateway")
    for system in ("io_uring", "plain", "encrypted"):
        assert figures["tunnel", system, "mb_per_s"] > 0
        assert figures["tunnel", system, "cpu_us_per_trip"] > 0
    assert figures["death", "slowest", "return_us"] > 0


@pytest.mark.no_vm
def test_what_nodes_cost_etcd_is_measured(bench):
    figures = bench("cluster")
    assert all(figures[f"{count}-nodes", "etcd", "change_p50_us"] > 0 for count in (2, 4))


def test_the_jail_benchmark_reports_both_ways_and_a_small_vmm(bench):
    figures = bench("jail", "--rounds", "8")
    for system in ("made", "reused", "made-15", "reused-15"):
        assert figures["jail", system, "p50_us"] > 0
    assert 0 < figures["jail", "vmm", "private_kib"] < 3 * 1024


def test_the_import_benchmark_reports_a_heap_that_does_not_grow_with_the_image(bench):
    figures = {key[1:]: value for key, value in bench("import", "--rounds", "1").items()}
    for metric in ("server_heap_kib", "client_peak_kib"):
        assert 0 < figures["import-2560", metric] < figures["import-256", metric] + 8 * 1024
    assert figures["b3sum-2560", "mb_per_s"] > 0
