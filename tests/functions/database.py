import os

import pg8000.native


def connect():
    return pg8000.native.Connection("test", host=os.environ["DATABASE"], database="postgres")


connection = connect()


def handler(event, context):
    global connection
    cause = None
    try:
        connection.run("SELECT 1")
    except (OSError, pg8000.native.InterfaceError) as error:
        cause = type(error.__cause__ or error).__name__
        connection = connect()
    return {"session": connection.run("SELECT pg_backend_pid()")[0][0], "lost": cause}
