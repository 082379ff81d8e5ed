"""Has pytest run its `lab` cases in the lab, and report them as its own.

They all share one lab, which works while the other cases run, and they are reported last. A second
pytest runs them there, and writes its reports to a shared file.
"""

import json
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from lab import HAS_KVM, INSIDE, LabError, machine

REPORTS = "reports"
CHOSEN = "LAB_CASES"

# Seconds that one case may take. Its own waits are shorter, so this is for a lab that has hung.
PATIENCE = 900


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_vm: needs no KVM, unless it is also marked core")
    config.addinivalue_line("markers", "core: runs in the lab if there is no KVM, even with --core")
    config.addinivalue_line("markers", "lab: runs in the lab")
    config.addinivalue_line("markers", "before_lab(function): is called once, before a lab starts")
    config.pluginmanager.register(Inside(config) if INSIDE else Outside())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Any:
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"No test may be skipped: {report.longrepr}"
    return report


def _belongs_inside(item: pytest.Item) -> bool:
    if item.get_closest_marker("lab") or (item.get_closest_marker("core") and not HAS_KVM):
        return True
    drives_labs = "labs" in getattr(item, "fixturenames", ())
    return not (HAS_KVM or drives_labs or item.get_closest_marker("no_vm"))


def _is_core(item: pytest.Item) -> bool:
    return not _belongs_inside(item) or bool(item.get_closest_marker("core"))


class Inside:
    """Runs the cases that the outer pytest has chosen, if there is one."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # Taken from the environment, since a case may start a pytest of its own.
        self.chosen = os.environ.pop(CHOSEN, None)
        if self.chosen:
            by_id = {item.nodeid: item for item in items}
            items[:] = [by_id[each] for each in json.loads(self.chosen)]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.chosen:
            data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
            with (machine.EXCHANGE / REPORTS).open("a") as file:
                file.write(json.dumps(data) + "\n")


class Outside:
    """Stands in for each case that runs in the lab."""

    def __init__(self) -> None:
        self.cases: list[pytest.Item] = []
        self.left_out: list[pytest.Item] = []
        self.stack = ExitStack()
        self.lab: machine.Lab | None = None
        self.failure: str | None = None
        self.unparsed = b""
        self.reports: dict[str, list[pytest.TestReport]] = defaultdict(list)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if config.getoption("core"):
            self.left_out = [item for item in items if not _is_core(item)]
            config.hook.pytest_deselected(items=self.left_out)
            items[:] = filter(_is_core, items)
        self.cases = list(filter(_belongs_inside, items))
        items[:] = [item for item in items if item not in self.cases] + self.cases

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if self.cases and not (session.testsfailed or session.config.option.collectonly):
            with self.noting_failure():
                self.lab = self.start()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            self.stack.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if item not in self.cases:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = self.reports[item.nodeid]
        if self.lab and not self.failure:
            with self.noting_failure():
                self.wait_for(self.lab, item)
        if self.failure:
            failed = pytest.TestReport(
                item.nodeid, item.location, {}, "failed", self.failure, "call"
            )
            reports = [failed]
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.left_out:
            terminalreporter.section(f"NOT RUN, for want of /dev/kvm: {len(self.left_out)} cases")
            for file, count in Counter(item.location[0] for item in self.left_out).items():
                terminalreporter.line(f"{count:4} in {file}")
            terminalreporter.line("`make test EVERY=1` runs them in the lab, which takes hours.")

    def pytest_sessionfinish(self) -> None:
        self.stack.close()

    def start(self) -> machine.Lab:
        marks = (mark for case in self.cases for mark in case.iter_markers("before_lab"))
        for prepare in dict.fromkeys(mark.args[0] for mark in marks):
            prepare()
        chosen = json.dumps([case.nodeid for case in self.cases])
        files = dict.fromkeys(str(case.path) for case in self.cases)
        style = self.cases[0].config.getoption("tbstyle")
        flags = [f"--tb={style}", "--basetemp=/scratch/cases", "-p", "no:cacheprovider"]
        command = ["env", f"{CHOSEN}={chosen}", sys.executable, "-m", "pytest", *flags, *files]
        return self.stack.enter_context(machine.start(command))

    def wait_for(self, lab: machine.Lab, item: pytest.Item) -> None:
        config, deadline, running = item.config, time.monotonic() + PATIENCE, True
        while not any(report.when == "teardown" for report in self.reports[item.nodeid]):
            if not running:
                printed = (lab.news("stdout") + lab.news("stderr")).decode(errors="replace")
                raise LabError(f"the lab's pytest ended with status {lab.status()}:\n{printed}")
            if time.monotonic() > deadline:
                raise LabError(f"{item.nodeid} has not ended in {PATIENCE} seconds")
            running = lab.running()
            *lines, self.unparsed = (self.unparsed + lab.news(REPORTS)).split(b"\n")
            for data in map(json.loads, lines):
                report = config.hook.pytest_report_from_serializable(config=config, data=data)
                self.reports[report.nodeid].append(report)
