"""Functions' templates in the store: kept, shared, evicted, and made again from their code."""

from harness import Function, eventually, make_zip
from snapshots import MIB, PAGE, census, error, export, flip, snapshot, store, tiers
from vms import call, listed

WEIGH = {"weigh": True}


def template(function):
    return f"function:{function.name}"


def ram(server, name):
    """Its pages that are not zero."""
    _, _, memory = server.http("GET", f"/v1/templates/{name}/mem")
    every = (memory[at : at + PAGE] for at in range(0, len(memory), PAGE))
    return [page for page in every if page != bytes(PAGE)]


def damage(function):
    """Flips a bit in the middle of its ballast, which is the only noise that it has."""
    noise = [page for page in ram(function.server, template(function)) if page.count(0) < 40]
    noise = [page for page in noise if len(set(page)) == 256]
    flip(function.server, noise[len(noise) // 2])


def test_a_template_and_its_working_set_outlive_a_restart(own_server):
    server = own_server()
    function = server.create("origin.handler")
    birthmark = function.invoke().value
    hot = census(server, template(function))["total"]["hot_bytes"]
    server.stop()
    server.start()
    assert census(server, template(function))["total"]["hot_bytes"] == hot > 0
    assert function.cold(WEIGH).value == birthmark


def test_a_template_follows_its_function_and_is_made_again_if_it_is_deleted(server):
    function = server.create("origin.handler")
    birthmark = function.invoke().value
    [described] = snapshot(server, "ls")["templates"]
    assert (described["name"], described["kind"]) == (template(function), "function")
    assert "invoke that" in error(server, "restore", template(function), "-n2")

    snapshot(server, "rm", template(function))
    assert function.cold().value != birthmark
    assert listed(server, "templates") == [template(function)]
    server.client.delete_function(FunctionName=function.name)
    assert listed(server, "templates") == []


def test_a_damaged_template_is_mended_from_memory_or_made_again_from_its_code(own_server):
    server = own_server()
    function = server.create("origin.handler")
    birthmark = function.invoke().value
    found = {"name": template(function), "repaired": True}

    def verify():
        [damaged] = snapshot(server, "verify", status=1)["damaged"]
        assert damaged == found | {"error": "ram: some of its pages are missing or damaged"}

    damage(function)
    verify()
    assert function.cold(WEIGH).value == birthmark
    for notice in (verify, function.invoke):
        damage(function)
        server.kill()
        server.start()
        notice()
        assert snapshot(server, "verify")["damaged"] == []
        birthmark, earlier = function.cold(WEIGH).value, birthmark
        assert birthmark != earlier


def test_a_function_moves_as_two_files_and_is_made_again_for_another_build(server, own_server):
    function = server.create("origin.handler", Environment={"Variables": {"KEPT": "yes"}})
    birthmark = function.invoke().value
    memory, state = export(server, template(function))
    other = own_server()
    copy = Function(other, function.name)

    store(other, "same", memory, state)
    assert snapshot(other, "restore", "same")["Environment"] == {"Variables": {"KEPT": "yes"}}
    assert copy.cold(WEIGH).value == birthmark
    at = state.index(b'"build":"') + 9
    store(other, "older", memory, state[:at] + b"x" + state[at + 1 :])
    snapshot(other, "restore", "older")
    assert copy.cold(WEIGH).value != birthmark

    # Its state is no VM's, which shows only when it is started.
    store(other, "broken", memory, state.replace(b"QMVM", b"junk", 1))
    snapshot(other, "restore", "broken")
    assert copy.cold(WEIGH).value != birthmark
    store(other, "odd", memory, state.replace(b'"role":"arn:', b'"role":"nra:', 1))
    assert "'role'" in error(other, "restore", "odd")


def test_idle_templates_are_evicted_to_meet_the_budget_and_come_back_the_same(own_server):
    server = own_server("--template-memory", "0")
    # The first to be pooled lends its pages to the second, so only the second frees any alone.
    busy = server.create("origin.handler")
    birthmarks = [busy.invoke().value]
    idle = server.create("origin.handler")
    birthmarks.append(idle.invoke().value)
    held = tiers(server)["memory"]["held_bytes"]
    call(server, "DELETE", f"/v1/functions/{idle.name}/instances", expect=204)

    def is_in_memory(function):
        return call(server, "GET", f"/v1/templates/{template(function)}")["pages"] is not None

    eventually(lambda: not is_in_memory(idle))
    assert is_in_memory(busy)
    eventually(lambda: tiers(server)["memory"]["held_bytes"] <= held - 4 * MIB)
    assert [function.invoke(WEIGH).value for function in (busy, idle)] == birthmarks


def test_ten_python_and_node_templates_take_at_most_half_of_their_nonzero_bytes(own_server):
    server = own_server()
    python = "import {0}\ndef handler(event, context):\n    return {0}.__name__\n"
    node = "import * as it from 'node:{0}';\nexport const handler = async () => '{0}';\n"
    for module in ("csv", "decimal", "email", "sqlite3", "zipfile"):
        code = make_zip({"app.py": python.format(module)})
        assert server.create("app.handler", code).invoke().value == module
    for module in ("crypto", "events", "readline", "url", "zlib"):
        code = make_zip({"app.mjs": node.format(module)})
        assert server.create("app.handler", code, Runtime="nodejs20.x").invoke().value == module

    names = listed(server, "templates")
    totals = [census(server, name)["total"] for name in names]
    nonzero = sum(total["bytes"] - total["zero_bytes"] for total in totals)
    on_disk = sum(it.stat().st_blocks * 512 for it in (server.data_dir / "templates").rglob("*"))
    in_memory = tiers(server)["memory"]["held_bytes"]
    pages = [page for name in names for page in ram(server, name)]
    print(f"{nonzero=} {on_disk=} {in_memory=} RAM: {len(set(pages))} of {len(pages)} pages")
    assert len(names) == 10
    assert max(on_disk, in_memory) <= nonzero / 2
