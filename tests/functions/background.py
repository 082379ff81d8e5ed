import threading
import time

turns = 0


def spin():
    global turns
    while True:
        turns += 1


threading.Thread(target=spin, daemon=True).start()


def handler(event, context):
    """Returns once the background thread has been seen to run."""
    before = turns
    while turns == before:
        time.sleep(0.001)
    return "spinning"
