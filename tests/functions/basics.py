import logging
import os
import sys
import time

calls = 0


def echo(event, context):
    return event


def count(event, context):
    global calls
    calls += 1
    return calls


def nap(event, context):
    time.sleep(event["seconds"])
    return {"token": event["token"], "request_id": context.aws_request_id}


def produce(event, context):
    return "x" * event["length"]


def talk(event, context):
    for line in event["lines"]:
        print(line)
    print("to stderr", file=sys.stderr)
    logging.getLogger().warning("to the logger")


def describe(event, context):
    return {
        "env": dict(os.environ),
        "cwd": os.getcwd(),
        "ids": [os.getuid(), os.getgid()],
        "first_path": sys.path[0],
        "version": f"python3.{sys.version_info.minor}",
        "name": context.function_name,
        "arn": context.invoked_function_arn,
        "memory": context.memory_limit_in_mb,
        "request_id": context.aws_request_id,
        "remaining_ms": context.get_remaining_time_in_millis(),
        "custom": context.client_context and context.client_context.custom,
    }
