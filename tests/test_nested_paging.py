"""Functions on the other kind of host: hardware KVM with nested paging, as the lab has it."""

from pathlib import Path

import pytest

from harness import FRESH, eventually

pytestmark = [pytest.mark.lab, pytest.mark.core]


def test_a_function_starts_cold_and_warm_and_sleeps_and_is_rewound(server):
    assert Path("/sys/module/kvm_amd/parameters/npt").read_text() == "Y\n"

    def starts(function):
        return [(reply.start, reply.value) for reply in (function.step() for _ in range(3))]

    kept = server.create("basics.count")
    assert starts(kept) == [("cold", 1), ("warm", 2), ("warm", 3)]
    assert kept.cold().value == 1
    # Asleep, it has nothing mapped. Its working set is then mapped ahead again.
    eventually(lambda: count(kept, "pages_4k") == 0)
    assert starts(kept) == [("warm", 2), ("warm", 3), ("warm", 4)]
    fresh = server.create("basics.count", Tags=FRESH)
    assert starts(fresh) == [("cold", 1), ("rewind", 1), ("rewind", 1)]


def count(function, name):
    """One of KVM's own, for the function's one instance."""
    [pid] = eventually(lambda: function.pids("frozen"))
    [counter] = Path("/sys/kernel/debug/kvm").glob(f"{pid}-*/{name}")
    return int(counter.read_text())


def test_prepopulation_removes_nearly_all_page_faults_of_a_cold_start(server):
    function = server.create("basics.echo")
    # The first start has no working set, and learns one. Later ones are given other events.
    assert function.cold({"learn": 1}).value == {"learn": 1}
    without = count(function, "pf_taken")
    assert without > 100
    # These also give samples, which must not cost them the pages that were put in place.
    for event in ({"measure": ["another", "event", 2.5]}, [1, None], "text"):
        assert function.cold(event).value == event
        left = count(function, "pf_taken")
        print(f"{left} faults are left of {without}")
        assert left <= 0.05 * without
