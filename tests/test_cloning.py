"""What clones of one template must not have in common."""

import random
import time

import pytest

from harness import FRESH


def test_no_random_value_repeats_and_the_clock_is_right_in_any_clone(server):
    function = server.create("entropy.handler", Tags=FRESH)
    # Long enough for a clock that stopped at the snapshot to show.
    time.sleep(1)
    values = []
    for call, start in [(function.cold, "cold")] * 100 + [(function.step, "rewind")] * 100:
        before, reply, after = time.time(), call(), time.time()
        assert reply.start == start
        assert before - 0.05 <= reply.value["time"] <= after + 0.05
        values.append(reply.value)

    [at_init] = {tuple(value["init"]) for value in values}
    for source in zip(at_init, *(value["drawn"] for value in values), strict=True):
        assert len(set(source)) == 201, source[0]


def test_the_clock_catches_up_after_an_instance_was_frozen(server):
    function = server.create("entropy.handler")
    first = function.invoke().value
    time.sleep(2)
    before, second, after = time.time(), function.invoke(), time.time()
    assert second.start == "warm"
    assert before - 0.05 <= second.value["time"] <= after + 0.05
    assert second.value["monotonic"] > first["monotonic"]


def test_hooks_run_once_before_the_snapshot_and_once_in_each_clone(server):
    warm, fresh = server.create("hooks.handler"), server.create("hooks.handler", Tags=FRESH)
    first = warm.step().value
    assert warm.step().value == first
    clones = [first, warm.cold().value, *(fresh.step().value for _ in range(3))]
    assert [clone["steps"] for clone in clones] == [["init", "before", "after"]] * 5
    assert len({drawn for clone in clones for drawn in clone["drawn"]}) == 5


@pytest.mark.parametrize("hook", ["before", "after"])
def test_a_failing_hook_is_reported_to_each_caller(server, hook):
    function = server.create("hooks.handler", Environment={"Variables": {"FAIL_AT": hook}})
    for _ in range(2):
        assert function.invoke().error["errorMessage"] == f"{hook} went wrong"


def rewound(function, events):
    """The handler's values, from one VM that is rewound between them."""
    replies = [function.step(event) for event in events]
    values = [reply.value for reply in replies]
    assert [reply.start for reply in replies] == ["cold"] + ["rewind"] * (len(replies) - 1)
    return values


def test_nothing_in_memory_outlives_a_fresh_request(server):
    pages = random.Random(1)
    events = [{"secret": f"s{n}", "pages": pages.sample(range(4096), 50)} for n in range(30)]
    assert rewound(server.create("residue.memory", Tags=FRESH), events) == [[[], None, 0]] * 30

    control = server.create("residue.memory")
    assert [control.step(event).value for event in events[:2]][1] == [["s0"], "s0", 50]


def test_no_file_or_descriptor_outlives_a_fresh_request(server):
    values = rewound(server.create("residue.files", Tags=FRESH), [f"s{n}" for n in range(10)])
    assert values[0]["files"] == {"kept": "init", "doomed": "init"}
    assert values == [values[0]] * 10

    control = server.create("residue.files")
    assert [control.step(name).value for name in "ab"][1]["files"].keys() == {"kept", "a"}


def test_no_mapping_outlives_a_fresh_request(server):
    values = rewound(server.create("residue.mappings", Tags=FRESH), range(10, 60))
    assert values == [{"found": [[1], [2], [3], [4]], "changes": [0] * 3, "new": [[0]] * 2}] * 50


@pytest.mark.parametrize("place", ["read-only", "far"])
def test_a_right_to_write_does_not_outlive_a_fresh_request(server, place):
    function = server.create("residue.trespass", Tags=FRESH)
    for _ in range(3):
        assert function.step({"place": place, "ask": True}).value == [9]
        reply = function.step({"place": place, "ask": False})
        assert reply.start == "rewind"
        assert "segmentation fault" in reply.error["errorMessage"]
