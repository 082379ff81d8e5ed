"""Serves connections on threads that init starts. Each port does one thing."""

import hashlib
import json
import os
import random
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import quickmatch

ECHO, DIGEST, WHO, HTTP, MESSAGES, KEEP, HOARD, LOOPBACK = range(7001, 7009)

served = 0
kept = []


def echo(connection):
    while data := connection.recv(1 << 16):
        connection.sendall(data)


def digest(connection):
    """Reads late and slowly, so that the sender must wait."""
    time.sleep(0.2)
    total = hashlib.sha256()
    while data := connection.recv(5000):
        total.update(data)
    connection.sendall(total.hexdigest().encode())


def who(connection):
    name = socket.getnameinfo(connection.getpeername(), 0)[0]
    facts = {"peer": connection.peer, "host": name, "served": served, "drawn": random.random()}
    facts |= {"version": os.environ["AWS_LAMBDA_FUNCTION_VERSION"], "time": time.time()}
    connection.sendall(json.dumps(facts).encode())


def messages(connection):
    """Adds one to the first byte of whatever it can write, and sends everything back."""
    while (message := connection.take()) is not None:
        if not message.view.readonly:
            message.view[0] += 1
        connection.give(message)


def keep(connection):
    """Keeps each region, and answers each message with what the last region starts with."""
    while (message := connection.take()) is not None:
        if isinstance(message, quickmatch.Region):
            kept.append(message)
        else:
            message.close()
        connection.sendall(kept[-1].view[:6])


def hoard(connection):
    """Takes all that comes, and gives it up only when the connection ends."""
    taken = []
    try:
        while (message := connection.take()) is not None:
            taken.append(message)
            connection.sendall(b".")
    except OSError as error:
        print("hoard:", os.strerror(error.errno))
    finally:
        for message in taken:
            message.close()


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.path.encode())


def serve(listener, work):
    def answer(connection):
        with connection:
            work(connection)

    global served
    while True:
        connection, _ = listener.accept()
        served += 1
        threading.Thread(target=answer, args=[connection]).start()


works = {ECHO: echo, DIGEST: digest, WHO: who, MESSAGES: messages, KEEP: keep, HOARD: hoard}
for port, work in works.items():
    threading.Thread(target=serve, args=[quickmatch.listen(port), work], daemon=True).start()
threading.Thread(target=ThreadingHTTPServer(("", HTTP), Page).serve_forever, args=[None]).start()
private = socket.create_server(("127.0.0.1", LOOPBACK))


def handler(event, context):
    if "fail" in event:
        raise ValueError(event["fail"])
    return {"served": served, "event": event}
