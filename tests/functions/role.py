"""Makes a client during init, as most functions do, and asks it for its credentials."""

import os

import boto3

session = boto3.Session()
session.client("s3")


def handler(event, context):
    return list(session.get_credentials().get_frozen_credentials())


if os.environ.get("EAGER"):
    handler(None, None)
