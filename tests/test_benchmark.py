"""The benchmark, which checks every reply itself. Nothing here depends on how long things take."""

import json
import subprocess

from harness import TARGET


def test_the_start_benchmark_reports_every_system_and_counts_faults():
    command = [TARGET / "release/quickmatch-bench", "start", "--quick", "--json"]
    rows = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    figures = {(row["system"], row["metric"]): row["value"] for row in rows}

    assert {row["workload"] for row in rows} == {"hello"}
    for system in ("cold", "rewind", "warm", "native", "lazy"):
        assert all(figures[system, metric] > 0 for metric in ("p50_us", "p99_us", "cpu_us"))
    assert figures["cold", "host_faults"] < figures["lazy", "host_faults"]
    assert figures["rewind", "translation_drops"] == 0
    assert figures["cold", "guest_faults"] == 0


def test_the_guest_benchmark_reports_each_kind_of_work_on_both_sides():
    command = [TARGET / "release/quickmatch-bench", "guest", "--quick", "--json"]
    rows = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert {(row["system"], row["metric"]) for row in rows if row["value"] > 0} == {
        (system, metric)
        for system in ("native", "guest")
        for metric in ("compute_us", "syscall_ns", "import_numpy_us")
    }


def test_the_jail_benchmark_reports_both_ways_and_a_small_vmm():
    command = [TARGET / "release/quickmatch-bench", "jail", "--quick", "--json"]
    rows = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    figures = {(row["system"], row["metric"]): row["value"] for row in rows}
    assert all(
        figures[system, "p50_us"] > 0 for system in ("made", "reused", "made-15", "reused-15")
    )
    assert 0 < figures["vmm", "private_kib"] < 3 * 1024


def test_the_import_benchmark_reports_a_heap_that_does_not_grow_with_the_image():
    command = [TARGET / "release/quickmatch-bench", "import", "--quick", "--json"]
    rows = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    figures = {(row["system"], row["metric"]): row["value"] for row in rows}
    for metric in ("server_heap_kib", "client_peak_kib"):
        assert 0 < figures["import-2560", metric] < figures["import-256", metric] + 8 * 1024
    assert figures["b3sum-2560", "mb_per_s"] > 0
