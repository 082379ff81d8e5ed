"""Prints each event, so that a test can find it in the log, and then does as it says."""

import json
import time


def handler(event, context):
    print("saw", json.dumps(event))
    time.sleep(event.get("seconds", 0))
    if event.get("fail"):
        raise ValueError("as asked")
    return event.get("result")
