import ctypes
import os
import time


def handler(event, context):
    match event.get("fault"):
        case "raise":
            raise ValueError("no good")
        case "loop":
            while True:
                pass
        case "sleep":
            time.sleep(3600)
        case "segfault":
            ctypes.string_at(8, 1)
        case "exit":
            os._exit(event["status"])
        case "allocate":
            return sum(map(len, [b"x" * (1 << 20) for _ in range(event["mib"])])) >> 20
    return "well"
