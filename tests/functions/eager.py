"""A thread that is drawing when the template is taken, and so is the first to run in a clone."""

import os
import ssl
import threading
import time

draws = []
stop = threading.Event()


def spin():
    while not stop.is_set():
        draws.append([time.time(), ssl.RAND_bytes(16).hex(), os.urandom(16).hex()])
        os.sched_yield()


threading.Thread(target=spin, daemon=True).start()


def handler(event, context):
    while not draws or draws[-1][0] < event["after"]:
        time.sleep(0.001)
    stop.set()
    return next(drawn for began, *drawn in draws if began >= event["after"])
