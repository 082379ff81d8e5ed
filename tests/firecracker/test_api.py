"""Firecracker's API: its statuses and errors, its phases, and what it stores and reports."""

import json
import random
import re

import pytest

from harness import eventually

TOO_EARLY = "The requested operation is not supported before starting the microVM."
TOO_LATE = "The requested operation is not supported after starting the microVM."
MACHINE = {"vcpu_count": 1, "mem_size_mib": 32}
FILES = {"snapshot_path": "state", "mem_file_path": "memory"}

pytestmark = pytest.mark.core


def test_a_new_vmm_has_the_defaults(vmm):
    about = vmm.get("/")
    assert set(about) == {"app_name", "id", "state", "vmm_version"}
    assert (about["id"], about["state"]) == ("anonymous-instance", "Not started")
    assert vmm.get("/machine-config") == {
        "vcpu_count": 1,
        "mem_size_mib": 128,
        "smt": False,
        "track_dirty_pages": False,
        "huge_pages": "None",
    }
    assert vmm.get("/mmds") == {}


def test_the_machine_is_put_whole_and_patched_in_part(vmm):
    vmm.put("/machine-config", vcpu_count=4, mem_size_mib=64, smt=True)
    vmm.patch("/machine-config", track_dirty_pages=True)
    wanted = {"vcpu_count": 4, "mem_size_mib": 64, "smt": True, "track_dirty_pages": True}
    assert wanted.items() <= vmm.get("/machine-config").items()
    vmm.fault("PATCH", "/machine-config", {"vcpu_count": 3, "mem_size_mib": 96})
    assert wanted.items() <= vmm.get("/machine-config").items()
    vmm.put("/machine-config", **MACHINE)
    assert not vmm.get("/machine-config")["smt"]


DRIVE = {"drive_id": "a", "path_on_host": "stdout", "is_root_device": False}

# Each request, and a pattern that its refusal must match.
BAD_REQUESTS = [
    ("GET", "/nowhere", None, "Invalid request method and/or path: GET /?nowhere"),
    ("GET", "/boot-source", None, "Invalid request method and/or path"),
    ("GET", "/", {"a": 1}, "GET request cannot have a body"),
    ("PUT", "/machine-config", None, "Empty PUT request"),
    ("PATCH", "/machine-config", None, "Empty PATCH request"),
    ("PUT", "/machine-config", b"{", "deserializing the json body.*EOF"),
    ("PUT", "/machine-config", MACHINE | {"colour": 1}, "unknown field `colour`"),
    ("PUT", "/machine-config", {"vcpu_count": 1}, "missing field `mem_size_mib`"),
    ("PUT", "/machine-config", MACHINE | {"vcpu_count": 0}, "vcpu"),
    ("PUT", "/machine-config", MACHINE | {"vcpu_count": 33}, "vcpu"),
    ("PUT", "/machine-config", MACHINE | {"vcpu_count": 3, "smt": True}, "vcpu"),
    ("PUT", "/machine-config", MACHINE | {"mem_size_mib": 0}, "mem"),
    ("PUT", "/machine-config", MACHINE | {"mem_size_mib": 33, "huge_pages": "2M"}, "mem"),
    ("PUT", "/actions", {"action_type": "Dance"}, "unknown variant `Dance`"),
    ("PUT", "/actions", {"action_type": "InstanceStart"}, "kernel"),
    ("PUT", "/boot-source", {"kernel_image_path": "absent"}, "No such file"),
    ("PUT", "/boot-source", {"kernel_image_path": "stdout", "initrd_path": "absent"}, "No such"),
    ("PUT", "/boot-source", {"kernel_image_path": "stdout", "boot_args": "a" * 2049}, "command"),
    ("PUT", "/drives/b", DRIVE, "id from the path.*does not match"),
    ("PUT", "/drives/a-b", DRIVE | {"drive_id": "a-b"}, "alphanumeric characters and underscores"),
    ("PUT", "/drives", DRIVE, "ID cannot be empty"),
    ("PUT", "/drives/a", DRIVE | {"path_on_host": "absent"}, "No such file"),
    ("PUT", "/drives/a", DRIVE | {"rate_limiter": {"ops": {"size": 1}}}, "`refill_time`"),
    ("PUT", "/network-interfaces/a", {"iface_id": "a"}, "missing field `host_dev_name`"),
    (
        "PUT",
        "/network-interfaces/a",
        {"iface_id": "a", "host_dev_name": "x" * 40, "guest_mac": "06:00"},
        "MAC",
    ),
    ("PUT", "/vsock", {"guest_cid": 3, "uds_path": "absent/vsock"}, "No such file"),
    ("PUT", "/balloon", {"amount_mib": 4096, "deflate_on_oom": False}, "memory|pages"),
    ("GET", "/balloon", None, "balloon"),
    ("PUT", "/mmds/config", {"network_interfaces": []}, "interface"),
    ("PUT", "/mmds/config", {"network_interfaces": ["absent"]}, "interface"),
    ("PUT", "/logger", {"level": "Loud"}, "Loud|level"),
    ("PUT", "/metrics", {"metrics_path": "absent/metrics"}, "No such file"),
    ("PUT", "/snapshot/load", {"snapshot_path": "state"}, "mem_backend"),
]


def test_a_bad_request_is_refused_with_its_cause_and_changes_nothing(vmm, boot, subtests):
    before = vmm.get("/vm/config")
    for method, path, body, cause in BAD_REQUESTS:
        with subtests.test(f"{method} {path}: {cause}"):
            assert re.search(cause, vmm.fault(method, path, body), re.IGNORECASE)
    assert vmm.get("/vm/config") == before
    boot(vmm)


def test_there_is_one_root_drive(vmm):
    vmm.put("/drives/a", **DRIVE | {"is_root_device": True})
    second = DRIVE | {"drive_id": "b", "is_root_device": True}
    assert "root" in vmm.fault("PUT", "/drives/b", second)
    vmm.put("/drives/a", **DRIVE)
    vmm.put("/drives/b", **second)
    assert [drive["drive_id"] for drive in vmm.get("/vm/config")["drives"]] == ["b", "a"]


def test_each_request_has_its_phase(vmm, boot, echo, subtests):
    after_boot = [
        ("PATCH", "/vm", {"state": "Paused"}),
        ("PUT", "/snapshot/create", FILES),
        ("PUT", "/actions", {"action_type": "SendCtrlAltDel"}),
        ("PUT", "/actions", {"action_type": "FlushMetrics"}),
        ("PATCH", "/drives/a", {"drive_id": "a", "path_on_host": "stdout"}),
        ("PATCH", "/network-interfaces/a", {"iface_id": "a"}),
        ("PATCH", "/balloon", {"amount_mib": 1}),
        ("GET", "/balloon/statistics", None),
    ]
    before_boot = [
        ("PUT", "/actions", {"action_type": "InstanceStart"}),
        ("PUT", "/boot-source", {"kernel_image_path": echo}),
        ("PUT", "/machine-config", MACHINE),
        ("PATCH", "/machine-config", {"vcpu_count": 2}),
        ("PUT", "/vsock", {"guest_cid": 3, "uds_path": "vsock"}),
        ("PUT", "/entropy", {}),
        ("PUT", "/balloon", {"amount_mib": 1, "deflate_on_oom": False}),
        ("PUT", "/mmds/config", {"network_interfaces": ["a"]}),
        ("PUT", "/snapshot/load", FILES),
    ]
    for request in after_boot:
        with subtests.test(f"early {request}"):
            assert vmm.fault(*request) == TOO_EARLY
    boot(vmm)
    for request in before_boot:
        with subtests.test(f"late {request}"):
            assert vmm.fault(*request) == TOO_LATE
    vmm.fault("PUT", "/drives/a", DRIVE)
    vmm.fault("PATCH", "/drives/a", {"drive_id": "a", "path_on_host": "stdout"})


def test_a_paused_guest_does_nothing_until_it_is_resumed(vmm, boot):
    assert boot(vmm).get("/")["state"] == "Running"
    vmm.pause()
    vmm.pause()
    vmm.type("+")
    assert vmm.get("/")["state"] == "Paused"
    assert "\na\n" not in vmm.console()
    vmm.resume()
    vmm.resume()
    vmm.expect("\na\n")
    assert vmm.get("/")["state"] == "Running"


def test_a_kernel_that_is_not_one_is_refused(vmm):
    (vmm.folder / "noise").write_bytes(random.Random(1).randbytes(1 << 16))
    vmm.put("/boot-source", kernel_image_path="noise")
    assert "kernel" in vmm.fault("PUT", "/actions", {"action_type": "InstanceStart"}).lower()
    assert vmm.get("/")["state"] == "Not started"


def test_what_is_left_out_says_so(vmm, spawn, subtests):
    for method, path, body, feature in [
        ("PUT", "/hotplug/memory", {"total_size_mib": 1024}, "hotplug"),
        ("PUT", "/cpu-config", {"cpuid_modifiers": []}, "template"),
        ("PUT", "/machine-config", MACHINE | {"cpu_template": "T2"}, "template"),
        ("PUT", "/drives/a", {"drive_id": "a", "is_root_device": False, "socket": "s"}, "vhost"),
        ("DELETE", "/drives/a", None, "pci"),
    ]:
        with subtests.test(f"{method} {path}"):
            message = vmm.fault(method, path, body).lower()
            assert feature in message
            assert "support" in message
    with_pci = spawn("--enable-pci")
    assert with_pci.status() != 0
    assert "PCI" in with_pci.said()


def test_one_connection_carries_many_requests_however_they_are_cut(vmm):
    body = json.dumps(MACHINE).encode()
    put = b"PUT /machine-config HTTP/1.1\r\ncontent-length: %d\r\n" % len(body)
    with vmm.dial() as idle, vmm.dial() as peer, peer.makefile("rb") as replies:

        def status():
            line, *_ = iter(replies.readline, b"\r\n")
            return int(line.split()[1])

        idle.sendall(b"GET / HT")
        for byte in put + b"\r\n" + body:
            peer.sendall(bytes([byte]))
        assert status() == 204
        peer.sendall((put + b"\r\n" + body) * 2)
        assert (status(), status()) == (204, 204)
        peer.sendall(put + b"Expect: 100-continue\r\n\r\n")
        assert status() == 100
        peer.sendall(body)
        assert status() == 204


def test_mangled_requests_never_stop_the_vmm(vmm):
    chance = random.Random(4)
    body = json.dumps(MACHINE).encode()
    whole = b"PUT /machine-config HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    for _ in range(200):
        mangled = bytearray(whole)
        for _ in range(chance.randint(1, 4)):
            start = chance.randrange(len(mangled))
            mangled[start : start + chance.randint(0, 3)] = chance.randbytes(chance.randint(0, 3))
        with vmm.dial() as peer:
            peer.sendall(mangled)
        assert vmm.get("/")["state"] == "Not started"


def test_a_body_has_a_limit(spawn):
    def announce(vmm, length):
        with vmm.dial() as peer:
            head = b"PUT /mmds HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
            peer.sendall(head % length)
            return int(peer.recv(4096).split()[1])

    for flags, limit in [([], 51200), (["--http-api-max-payload-size", "100"], 100)]:
        vmm = spawn(*flags)
        assert (announce(vmm, limit), announce(vmm, limit + 1)) == (100, 400)


def test_metadata_is_put_whole_and_patched_by_merging(vmm):
    assert "not initialized" in vmm.fault("PATCH", "/mmds", {"a": "1"})
    vmm.put("/mmds", a={"b": "1", "c": "2"}, d='é "\\\n')
    vmm.patch("/mmds", a={"b": None, "e": "3"})
    assert vmm.get("/mmds") == {"a": {"c": "2", "e": "3"}, "d": 'é "\\\n'}
    vmm.put("/mmds", f="4")
    assert vmm.get("/mmds") == {"f": "4"}


def test_metadata_comes_from_a_file_and_has_a_limit(spawn, tmp_path):
    (path := tmp_path / "metadata.json").write_text('{"a": "1"}')
    vmm = spawn("--metadata", path, "--mmds-size-limit", "40")
    for method in ("PUT", "PATCH"):
        status, body = vmm.request(method, "/mmds", {"b": "x" * 40})
        assert (status, list(body)) == (413, ["fault_message"])
        assert vmm.get("/mmds") == {"a": "1"}


def test_the_log_goes_where_it_is_sent_at_the_level_asked(spawn, boot, tmp_path):
    (chatty := tmp_path / "chatty").touch()
    (quiet := tmp_path / "quiet").touch()
    first = spawn("--id", "logged", "--log-path", chatty, "--level", "info", "--show-level")
    boot(first).fault("PUT", "/machine-config", MACHINE)
    line = r"^\d{4}-\d\d-\d\dT[\d:.]+ \[logged:[^:\]]+:%s\] "
    eventually(lambda: re.search(line % "ERROR" + f".*{TOO_LATE}", chatty.read_text(), re.M))
    assert re.search(line % "INFO", chatty.read_text(), re.M)

    second = spawn()
    second.put("/logger", log_path=quiet, level="Error", show_level=True, show_log_origin=True)
    boot(second).fault("PUT", "/machine-config", MACHINE)
    eventually(lambda: re.search(r":ERROR:\S+\.rs:\d+\] ", quiet.read_text()))
    assert ":INFO" not in quiet.read_text()


def test_metrics_count_what_happened_since_they_were_last_written(vmm, boot):
    (path := vmm.folder / "metrics").touch()
    vmm.put("/metrics", metrics_path="metrics")
    vmm.fault("PUT", "/metrics", {"metrics_path": "metrics"})
    boot(vmm).get("/")
    vmm.get("/")
    vmm.act("FlushMetrics")
    total = vmm.metrics()
    assert total("get_api_requests", "instance_info_count") == 2
    assert total("put_api_requests", "boot_source_count") == 1
    assert total("vcpu", "exit_io_out") >= len("hello")
    last = json.loads(path.read_text().splitlines()[-1])
    assert last["get_api_requests"]["instance_info_count"] == 0
    assert last["utc_timestamp_ms"] > 0


def test_the_console_can_go_to_a_file(vmm, echo):
    (path := vmm.folder / "serial").touch()
    vmm.put("/serial", serial_out_path="serial")
    vmm.put("/boot-source", kernel_image_path=echo, boot_args="elsewhere")
    vmm.act("InstanceStart")
    eventually(lambda: path.read_text().startswith("elsewhere"))
    assert "\nelsewhere" not in "\n" + vmm.console()


@pytest.mark.parametrize("vcpus", [2, 32])
def test_a_guest_with_idle_vcpus_pauses_and_exits(vmm, boot, vcpus):
    boot(vmm, vcpu_count=vcpus).pause()
    vmm.resume()
    vmm.type("q")
    assert vmm.status() == 0
