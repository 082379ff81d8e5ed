"""Tells a server of the test's about each call, and ends when that says so."""

import socket


def handler(event, context):
    with socket.create_connection(tuple(event["to"])) as connection:
        connection.sendall(f"{event['id']}\n".encode())
        connection.recv(1)
    return context.function_version
