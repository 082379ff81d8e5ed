"""Every VM that the platform runs is in a jail. jailer/tests looks at jails from the inside."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from harness import PATIENCE, PYTHON, QUICKMATCH, Server, eventually, has_ended, make_zip, run
from jails import NOBODY, WITH_EVERY_PRIVILEGE, Process, doctor, ordinary_user, vmm_of
from vms import create, delete_all

pytestmark = WITH_EVERY_PRIVILEGE

# The RAM of a 128 MiB function, a sixteenth more, and the VMM's own share.
SMALLEST = (166 + 10 + 96, 2, 17)


@contextmanager
def sleeper(guest, *prefix):
    """A `quickmatch run` that is under way, and its VMM."""
    command = [*prefix, *guest.command("sh", "-c", "echo up; read _", flags=["--memory", "128"])]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        assert process.stdout.readline() == b"up\n"
        [vmm] = Process(process.pid).children()
        yield process, vmm


@pytest.mark.parametrize("tags", [{}, {"quickmatch:snapshot": "off"}], ids=["cloned", "booted"])
def test_an_instance_is_jailed_beneath_the_servers_cgroup(server, tags):
    vmm = vmm_of(server.create("basics.echo", Tags=tags))
    vmm.assert_confined()
    [identity] = set(vmm.status("Uid") + vmm.status("Gid"))
    assert int(identity) > NOBODY
    assert vmm.status("Groups") == []
    assert vmm.limits() == SMALLEST
    for controller in ("memory", "cpu", "pids"):
        assert vmm.cgroup(controller).parents[1] == Process(server.process.pid).cgroup(controller)
    assert not [path for path in vmm.descriptors().values() if str(server.data_dir) in path]


def test_a_vm_gives_back_the_memory_that_its_snapshot_was_allowed(server):
    vm = create(server, unikernel={"command": ["cat"]}, memory_mib=128)
    try:
        vm.snapshot("roomy")
        eventually(lambda: Process(vm.info["pid"]).limits() == SMALLEST)
    finally:
        delete_all(server)


def test_a_jail_passes_to_another_function_with_other_limits(own_server):
    server = own_server()
    small, large = server.create("basics.echo"), server.create("basics.echo", MemorySize=1024)
    seen = {}
    # Ready sandboxes are taken newest first, so a jail soon comes round again.
    for function in [small, large, large] * 10:
        vmm = vmm_of(function)
        sockets = {path for path in vmm.descriptors().values() if path.startswith("socket:")}
        now = function, vmm.pid, sockets, vmm.limits(), (vmm.namespace("net"), vmm.status("Uid"))
        before, seen[vmm.cgroup("memory")] = seen.get(vmm.cgroup("memory")), now
        server.http("DELETE", f"/v1/functions/{function.name}/instances")
        if before and before[0] is not function:
            break
    else:
        pytest.fail("no jail was repurposed")
    _, old_pid, old_sockets, old_limits, old_jail = before
    _, _, sockets, limits, jail = now
    assert jail == old_jail
    assert has_ended(old_pid)
    assert sockets.isdisjoint(old_sockets)
    assert {limits, old_limits} == {SMALLEST, (1090 + 68 + 96, 2, 17)}


def test_a_guest_that_fills_its_memory_is_within_its_jails_limit(server):
    source = """
held = bytearray(b"a") * (220 << 20)
def handler(event, context):
    held[::4096] = bytes(len(held) // 4096)
    return len(held) >> 20
"""
    function = server.create("app.handler", make_zip({"app.py": source}), MemorySize=256)
    assert function.invoke().value == 220


def test_two_servers_share_no_uid(server, own_server):
    first, second = (vmm_of(each.create("basics.echo")) for each in (server, own_server()))
    assert int(first.status("Uid")[0]) >> 16 != int(second.status("Uid")[0]) >> 16


def test_a_stopped_server_leaves_no_cgroup_or_process(own_server):
    server = own_server()
    branches = vmm_of(server.create("basics.echo")).branches()
    vmms = Process(server.process.pid).children()
    assert vmms
    server.stop()
    assert not [each for each in [*branches, *(vmm.path for vmm in vmms)] if each.exists()]
    assert os.listdir(server.data_dir / "jails") == []


def test_a_server_sweeps_what_a_killed_one_left_and_spares_the_living(server, own_server):
    bystander, killed = server.create("basics.echo"), own_server()
    spared, vmm = vmm_of(bystander), vmm_of(killed.create("basics.echo"))
    branches = vmm.branches()
    vmm.freeze()
    killed.kill()
    killed.start()
    assert has_ended(vmm.pid)
    assert not [each for each in branches if each.exists()]
    assert bystander.step().start == "warm"
    assert bystander.pids() == [spared.pid]


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM])
def test_run_is_jailed_and_leaves_no_cgroup(guest, ending):
    with sleeper(guest, "env", "--default-signal") as (process, vmm):
        vmm.assert_confined()
        assert vmm.limits() == SMALLEST
        branches = vmm.branches()
        if ending:
            process.send_signal(ending)
        else:
            os.write(process.stdin.fileno(), b"\n")
        assert (process.wait(PATIENCE), process.stderr.read()) == (-(ending or 0), b"")
    assert not [each for each in branches if each.exists()]
    # After a signal, the killed VMM is for init to collect.
    assert eventually(lambda: has_ended(vmm.pid)) if ending else not vmm.path.exists()


def test_run_goes_on_ignoring_a_signal_that_it_was_told_to(guest):
    with sleeper(guest, "nohup") as (process, _):
        process.send_signal(signal.SIGHUP)
        process.communicate(b"\n", PATIENCE)
        assert process.returncode == 0


def test_an_ordinary_user_gets_user_namespaces_and_is_told_what_is_missing(server, capfd):
    server.create("basics.echo")
    with ordinary_user() as (program, data_dir):
        shutil.copytree(server.data_dir / "runtimes" / PYTHON, data_dir / "runtimes" / PYTHON)
        run("chown", "-R", str(NOBODY), data_dir, check=True)
        rootless = Server(data_dir, program=program)
        try:
            vmm = vmm_of(rootless.create("basics.echo"))
            vmm.assert_confined()
            assert vmm.status("Uid") == [str(NOBODY)] * 4
            assert vmm.namespace("user") != Process(rootless.process.pid).namespace("user")
        finally:
            rootless.stop()
        check = doctor(*program)
    assert check["status"] == "warn"
    for said in (capfd.readouterr().err, check["detail"]):
        assert "a uid for each jail: only root can" in said
        assert "limits on memory" in said


def test_doctor_finds_nothing_missing_for_root():
    assert doctor(QUICKMATCH)["status"] == "ok"


def test_apparmors_restriction_is_recognised_and_no_vm_runs_unjailed(tmp_path):
    # The setting is staged. What really refuses is a user namespace that maps no uid.
    script = """
        mount -t tmpfs staged /proc/sys/kernel &&
        echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns &&
        exec unshare --user "$@"
    """
    restricted = ["unshare", "--mount", "sh", "-c", script, "sh", QUICKMATCH]
    check = doctor(*restricted)
    served = run(*restricted, "serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path)
    assert (check["status"], served.returncode) == ("fail", 1)
    for said in (check["detail"], served.stderr):
        assert "AppArmor restricts user namespaces" in said
