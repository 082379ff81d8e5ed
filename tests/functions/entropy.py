import os
import random
import ssl
import time
import uuid


def draw():
    return [os.urandom(16).hex(), str(uuid.uuid4()), random.random(), ssl.RAND_bytes(16).hex()]


# This seeds every generator, so the template holds their state.
AT_INIT = draw()


def handler(event, context):
    return {"init": AT_INIT, "drawn": draw(), "time": time.time(), "monotonic": time.monotonic()}
