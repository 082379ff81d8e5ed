"""The cold tier, against a real S3-compatible server."""

import signal
import subprocess

import pytest

import s3
from harness import QUICKMATCH, Function, eventually, run
from relay import Relay
from snapshots import MIB, PAGE, census, error, export, pages, snapshot, store, tiers

WEIGH = {"weigh": True}


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    for name, value in s3.CREDENTIALS.items():
        monkeypatch.setenv(name, value)
    started = s3.Store(tmp_path / "cloud")
    yield started
    started.stop()


@pytest.fixture
def cold(cloud):
    return f"--tier=cold={cloud.url()}"


def names(server):
    return [each["name"] for each in snapshot(server, "ls", "--tier", "cold")["templates"]]


def push(server, name):
    return snapshot(server, "push", name, "--to", "cold")["moved_bytes"]


def test_a_function_is_stored_compressed_and_starts_from_a_part(cloud, cold, own_server):
    origin, server = own_server(cold), own_server(cold)
    function = origin.create("origin.handler")
    name, birthmark = f"function:{function.name}", function.invoke().value
    moved = push(origin, name)
    stored = sum(cloud.sizes().values())
    print(f"{moved=} {stored=}")
    assert 4 * MIB < stored < moved / 2
    assert sum(cloud.sizes("_public/packs/*").values()) > stored / 2
    assert 0 < push(origin, f"function:{origin.create('basics.echo').name}") < moved / 4

    snapshot(server, "pull", name, "--from", "cold", "--lazy")
    copy = Function(server, function.name)
    assert copy.invoke().value == birthmark
    received = tiers(server)["cold"]["received_bytes"]
    assert 0 < received < census(origin, name)["total"]["hot_bytes"] < stored / 2
    assert copy.invoke(WEIGH).value == birthmark

    snapshot(server, "pull", name, "--from", "cold")
    cloud.stop()
    assert copy.cold(WEIGH).value == birthmark


@pytest.mark.no_vm
def test_snapshots_share_pages_and_a_collection_keeps_what_a_reader_needs(cloud, cold, snapshotd):
    writer, reader = snapshotd(cold), snapshotd(cold)
    old, new = pages(*range(3000)), pages(*range(500), 0, 0, *range(5000, 5100))
    store(writer, "old", old)
    store(writer, "new", new)
    assert push(writer, "old") > 2999 * PAGE
    assert 100 * PAGE < push(writer, "new") < 110 * PAGE
    assert push(writer, "new") == 0
    assert names(reader) == ["new", "old"]
    snapshot(reader, "pull", "old", "--from", "cold", "--lazy")
    assert export(reader, "old") == (old, b"state")

    before = sum(cloud.sizes().values())
    snapshot(writer, "rm", "old", "--tier", "cold")
    collected = snapshot(writer, "gc", "--tier", "cold")
    assert collected["kept_bytes"] == sum(cloud.sizes().values()) < 620 * PAGE
    assert collected["freed_bytes"] == before - collected["kept_bytes"]
    # The packs that it knows of have gone.
    snapshot(reader, "pull", "new", "--from", "cold")
    assert export(reader, "new") == (new, b"state")
    assert "no template" in error(reader, "pull", "old", "--from", "cold")


@pytest.mark.no_vm
def test_a_push_that_is_killed_holds_up_collection_and_loses_nothing(cloud, cold, snapshotd):
    with Relay(f"127.0.0.1:{cloud.port}") as relay:
        pusher = snapshotd(cold.replace(f"127.0.0.1:{cloud.port}", relay.address))
        store(pusher, "kept", kept := pages(1, 2, 3))
        push(pusher, "kept")
        store(pusher, "large", pages(*range(10, 5000)))
        # One pack arrives, and half of the next.
        relay.allowance = 12 * MIB
        command = [QUICKMATCH, "snapshot", "push", "large", "--to", "cold"]
        with subprocess.Popen(command, env=pusher.env) as client:
            eventually(lambda: sum(relay.sizes) > relay.allowance)
            pusher.kill()
    assert client.returncode == 1
    other = snapshotd(cold)
    assert names(other) == ["kept"]
    assert "has locked it to push" in error(other, "gc", "--tier", "cold")

    pusher.flags = [cold]
    pusher.start()
    assert snapshot(pusher, "gc", "--tier", "cold")["freed_bytes"] >= 8 * MIB
    assert cloud.sizes("_locks/*") == {}
    snapshot(other, "pull", "kept", "--from", "cold")
    assert export(other, "kept") == (kept, b"state")


@pytest.mark.no_vm
def test_a_damaged_pack_is_named(cloud, cold, snapshotd):
    writer, reader, memory = snapshotd(cold), snapshotd(cold), pages(*range(40))
    store(writer, "image", memory)
    push(writer, "image")
    [key] = cloud.sizes()
    damaged = bytearray((pack := cloud.bucket / "rack/one" / key).read_bytes())
    damaged[20 * PAGE] ^= 1
    pack.write_bytes(damaged)
    assert f"the pack {key} is damaged" in error(reader, "pull", "image", "--from", "cold")
    pack.unlink()
    push(writer, "image")
    snapshot(reader, "pull", "image", "--from", "cold")
    assert export(reader, "image") == (memory, b"state")


@pytest.mark.no_vm
def test_a_store_that_is_down_or_silent_is_named_and_then_found_again(cloud, cold, snapshotd):
    cloud.stop()
    server = snapshotd(cold)
    store(server, "image", pages(1))
    failure = error(server, "push", "image", "--to", "cold")
    assert f":{cloud.port}/{s3.BUCKET}/ cannot be reached: Connection refused" in failure
    cloud.start()
    push(server, "image")
    cloud.process.send_signal(signal.SIGSTOP)
    assert "does not answer in time" in error(server, "ls", "--tier", "cold")
    cloud.process.send_signal(signal.SIGCONT)
    assert names(server) == ["image"]


@pytest.mark.no_vm
def test_a_wrong_bucket_or_secret_is_named(cloud, cold, snapshotd, monkeypatch, tmp_path):
    assert "NoSuchBucket" in error(
        snapshotd(f"--tier=cold={cloud.url('absent')}"), "pull", "image", "--from", "cold"
    )
    monkeypatch.setenv("QUICKMATCH_S3_SECRET_ACCESS_KEY", "wrong")
    assert "SignatureDoesNotMatch" in error(snapshotd(cold), "ls", "--tier", "cold")
    for name in s3.CREDENTIALS:
        monkeypatch.delenv(name)
    refused = run(QUICKMATCH, "snapshotd", "--listen=127.0.0.1:0", "--data-dir", tmp_path, cold)
    assert refused.returncode == 1
    assert "needs QUICKMATCH_S3_ACCESS_KEY_ID" in refused.stderr


@pytest.mark.no_vm
def test_https_needs_a_certificate_that_the_host_trusts(cloud, snapshotd, monkeypatch, tmp_path):
    tls = tmp_path / "certificate", tmp_path / "private"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=store"
    request += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    run(*request.split(), "-out", tls[0], "-keyout", tls[1], check=True)
    cloud.stop()
    cloud.tls = tls
    cloud.start()
    flag = f"--tier=cold={cloud.url()}"
    assert "certificate" in error(snapshotd(flag), "ls", "--tier", "cold")
    monkeypatch.setenv("SSL_CERT_FILE", str(tls[0]))
    store(server := snapshotd(flag), "image", pages(1))
    push(server, "image")
    assert names(server) == ["image"]
