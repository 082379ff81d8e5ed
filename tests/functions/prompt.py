"""A VM's program: runs each line of its input, and prints its number and its value as JSON."""

import json
import sys

scope = {}
exec("import os, socket, sys, threading, time", scope)
for line in sys.stdin:
    number, source = line.split(" ", 1)
    try:
        value = eval(source, scope)
    except OSError as error:
        value = type(error).__name__
    print(f"\n<{number}>{json.dumps(value)}</{number}>", flush=True)
