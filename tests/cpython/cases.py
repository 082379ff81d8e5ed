"""Runs cases of one of CPython's test modules, on the host or in a guest, and reports on each.

Standard input holds a request: {"module": NAME, "cases": [ID, ...] or null for all}.
Standard output gets a line of JSON for each event. What the cases print goes to standard error.
"""

import importlib
import json
import os
import sys
import traceback
import unittest
from collections.abc import Iterator
from typing import Any

REPORTS = os.dup(1)
RUNNER = os.getpid()


def report(event: str, **details: object) -> None:
    # A forked child that escapes from its case must not go on to run the others.
    if os.getpid() != RUNNER:
        os._exit(1)
    os.write(REPORTS, json.dumps({"event": event, **details}).encode() + b"\n")


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from flatten(test)
        else:
            yield test


class Reporter(unittest.TestResult):
    """A case has passed if it ended with no problem reported."""

    def startTest(self, test: unittest.TestCase) -> None:
        report("start", case=test.id())

    def stopTest(self, test: unittest.TestCase) -> None:
        report("stop")

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        error = traceback.format_exception_only(err[1])[0].strip().splitlines()[0]
        report("problem", text=error[:200])

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.addError(test, err)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        if not hasattr(test, "test_case"):  # Skipping a subtest does not skip its case.
            report("problem", text=f"skipped: {reason}")

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        report("problem", text="unexpected success")


def main() -> None:
    request = json.load(sys.stdin)
    os.dup2(2, 1)
    support: Any = importlib.import_module("test.support")
    # The default enables every resource, the network among them.
    support.use_resources = []
    support.verbose = 0

    module = importlib.import_module(f"test.{request['module']}")
    cases = {case.id(): case for case in flatten(unittest.TestLoader().loadTestsFromModule(module))}
    wanted = list(cases) if request["cases"] is None else request["cases"]
    present = [name for name in wanted if name in cases]
    report("loaded", cases=present)
    unittest.TestSuite(cases[name] for name in present).run(Reporter())
    report("done")
    os._exit(0)  # A failed case may have left threads that never end.


if __name__ == "__main__":
    main()
