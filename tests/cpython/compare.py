"""Compares CPython's regression tests in a guest with the same on the host, case by case.

Prints, for each module, how many of the cases that pass on the host pass in the guest, and then the
others, grouped by error. A case that the guest skips has failed. Exits with 1 if any has.

It needs Debian's libpython3.11-testsuite. Both sides run with no network but loopback, and the
host's side runs unprivileged. The host's results are kept in the target folder.
"""

import argparse
import hashlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

HERE = Path(__file__).resolve().parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent.parent / "target")).absolute()
RUNNER = (HERE / "cases.py").read_text()

RUNTIME = "python3.11"
INTERPRETER = Path("/usr/bin", RUNTIME)
LIBRARY = Path("/usr/lib", RUNTIME)
NOBODY = 65534

# Seconds of silence that count as a hang while a module loads, or a case runs on the host.
PATIENCE = 90.0
# A class that hangs or crashes this often loses its remaining cases.
MAX_LOSSES = 3


@dataclass
class Result:
    problem: str | None
    seconds: float = 0.0


Results = dict[str, Result]


class Lost(Exception):
    """The runner hung or crashed."""


def isolated(*command: str) -> list[str]:
    """`command` with only loopback, and in a process namespace so that nothing outlives it."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = ["unshare", *user, "--net", "--pid", "--kill-child", "--mount-proc"]
    # The shell stays as process 1, to which signals mean something else.
    return [*namespaces, "sh", "-c", 'ip link set lo up && "$@"; exit', "sh", *command]


def unprivileged(*command: str) -> list[str]:
    if os.geteuid() == 0:
        return ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *command]
    return ["unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}", *command]


def last_line(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace").strip().rpartition("\n")[2][:200]


def events(command: list[str], request: object, patience: Callable[[], float]) -> Iterator[Any]:
    """What one runner reports, until it is done."""
    env = {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin", "LANG": "C.UTF-8"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        os.chmod(folder, 0o777)
        Path(folder, "request").write_text(json.dumps(request))
        with Path(folder, "request").open() as stdin:
            runner = subprocess.Popen(
                command, stdin=stdin, stdout=subprocess.PIPE, stderr=log, cwd=folder, env=env
            )
        assert runner.stdout
        with runner:
            try:
                unread = b""
                while select.select([runner.stdout], [], [], patience())[0]:
                    if not (more := os.read(runner.stdout.fileno(), 1 << 16)):
                        raise Lost(f"crashed: {last_line(log)}")
                    *lines, unread = (unread + more).split(b"\n")
                    for event in map(json.loads, lines):
                        if event["event"] == "done":
                            return
                        yield event
                raise Lost("hung")
            finally:
                runner.kill()


def class_of(case: str) -> str:
    return case.rpartition(".")[0]


@dataclass
class Run:
    """One module on one side. After a hang or a crash, a new runner takes the remaining cases."""

    command: list[str]
    module: str
    # The cases to run and the seconds that each may take, or None for all of them.
    limits: dict[str, float] | None = None

    def results(self) -> Results:
        results: Results = {}
        losses: Counter[str] = Counter()
        pending = None if self.limits is None else list(self.limits)
        while pending is None or pending:
            pending, lost = self.attempt(pending, results)
            if lost:
                losses[lost] += 1
            for case in pending:
                if losses[class_of(case)] >= MAX_LOSSES:
                    results[case] = Result("not run: its class kept hanging or crashing")
            pending = [case for case in pending if case not in results]
        return results

    def attempt(self, cases: list[str] | None, results: Results) -> tuple[list[str], str | None]:
        """Adds to `results`. Returns the cases left, and the class that lost the runner."""
        order: list[str] | None = None
        running, problem, began = "", None, 0.0
        fixture = "not in the module"

        def patience() -> float:
            return (self.limits or {}).get(running, PATIENCE)

        def pass_over(until: str | None) -> None:
            while order and (case := order.pop(0)) != until:
                results[case] = Result(f"not run: {fixture}")

        try:
            for event in events(self.command, {"module": self.module, "cases": cases}, patience):
                match event:
                    case {"event": "loaded", "cases": loaded}:
                        order = loaded
                        absent = set(cases or []) - set(loaded)
                        results.update(dict.fromkeys(absent, Result(f"not run: {fixture}")))
                    case {"event": "start", "case": case}:
                        pass_over(until=case)
                        running, problem, began = case, None, time.monotonic()
                    case {"event": "problem", "text": text} if running:
                        problem = problem or text
                    case {"event": "problem", "text": text}:
                        fixture = text
                    case {"event": "stop"}:
                        results[running] = Result(problem, time.monotonic() - began)
                        running = ""
        except Lost as lost:
            if order is None and cases is None:
                sys.exit(f"{self.module} does not load: {lost}")
            if order is None:
                results.update(dict.fromkeys(cases or [], Result(f"loading {lost}")))
                return [], None
            # Between cases, the fault is in a fixture. The next case bears it.
            if blamed := running or (order.pop(0) if order else ""):
                results[blamed] = Result(str(lost))
            return order, class_of(blamed)
        pass_over(until=None)
        return [], None


def on_host(module: str) -> Results:
    key = hashlib.sha256(RUNNER.encode() + INTERPRETER.read_bytes()).hexdigest()[:16]
    cache = TARGET / "cpython" / f"{module}-{key}.json"
    if cache.exists():
        return {case: Result(**it) for case, it in json.loads(cache.read_text()).items()}
    results = Run(isolated(*unprivileged(str(INTERPRETER), "-c", RUNNER)), module).results()
    cache.parent.mkdir(parents=True, exist_ok=True)
    partial = cache.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps({case: asdict(it) for case, it in results.items()}))
    partial.rename(cache)
    return results


def additions() -> Iterator[str]:
    """The suite, and what it uses on the host that a runtime's image leaves out."""
    extensions = [*LIBRARY.glob("lib-dynload/_*test*.so"), *LIBRARY.glob("lib-dynload/*xx*.so")]
    for path in [LIBRARY / "test", *LIBRARY.glob("*/test"), *extensions]:
        yield f"--add={path}:/var/lang/lib/{RUNTIME}/{path.relative_to(LIBRARY)}"
    for path in [Path("/usr/bin/zip"), Path("/usr/bin/unzip")]:
        if path.exists():
            yield f"--add={path}:{path}"


def compare(module: str, quickmatch: list[str]) -> bool:
    """Prints how `module` fares, and returns whether the guest matched the host."""
    limits = {case: 15 + 5 * it.seconds for case, it in on_host(module).items() if not it.problem}
    if not limits:
        sys.exit(f"no case of {module} passes on the host")
    command = isolated(*quickmatch, *additions(), "--memory=1024", "--", RUNTIME, "-c", RUNNER)

    failures = defaultdict(list)
    for case, result in Run(command, module, limits).results().items():
        if result.problem:
            failures[result.problem].append(case.removeprefix(f"test.{module}."))
    passed = len(limits) - sum(map(len, failures.values()))
    print(f"{module}: {passed} of {len(limits)} pass ({passed / len(limits):.1%})")
    for problem, cases in sorted(failures.items(), key=lambda failure: -len(failure[1])):
        print(f"  {problem!r}", *cases, sep="\n      ")
    sys.stdout.flush()
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="+", metavar="MODULE", help="such as test_os")
    parser.add_argument("--data-dir", type=Path, default=TARGET / "cpython/data")
    options = parser.parse_args()
    quickmatch = [str(TARGET / "release/quickmatch"), "run", f"--runtime={RUNTIME}"]
    quickmatch.append(f"--data-dir={options.data_dir.absolute()}")
    # Building the runtime's image takes pip, which cannot work in the namespace.
    subprocess.run([*quickmatch, "true"], stdin=subprocess.DEVNULL, check=True)
    matches = [compare(module, quickmatch) for module in options.modules]
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main())
