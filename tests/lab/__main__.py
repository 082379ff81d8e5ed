"""Runs a command in the lab, and passes on its output and exit status."""

import argparse
import sys

from lab import LabError, machine, parts

# As with env and timeout: the wrapper failed, and not its command.
OWN_FAILURE = 125


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/lab/run", description=__doc__)
    parser.add_argument("--cpus", type=int, default=1)
    parser.add_argument("--memory", type=int, default=4096, metavar="MIB")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="with none, only set the lab up")
    args = parser.parse_args()
    if not args.command:
        parts.ensure()
        return 0

    with machine.start(args.command, cpus=args.cpus, memory_mib=args.memory) as lab:
        running = True
        while running:
            running = lab.running()
            for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                stream.buffer.write(lab.news(name))
                stream.flush()
        return lab.status()


try:
    sys.exit(main())
except LabError as error:
    print(f"lab: {error}", file=sys.stderr)
    sys.exit(OWN_FAILURE)
