import errno
import hashlib
import socket
import urllib.request

kept = []


def fetch(url):
    with urllib.request.urlopen(url) as response:
        return hashlib.sha256(response.read()).hexdigest()


def list_buckets(url):
    import boto3

    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    buckets = boto3.client("s3", endpoint_url=url, **keys).list_buckets()["Buckets"]
    return [bucket["Name"] for bucket in buckets]


def upload(host, port, mib):
    with socket.create_connection((host, port)) as peer:
        peer.sendall(bytes(range(256)) * 4096 * mib)
        peer.shutdown(socket.SHUT_WR)
        return peer.makefile().read()


def connect(host, port):
    kept.append(socket.socket())
    return errno.errorcode.get(kept[-1].connect_ex((host, port)), "connected")


def last_words(host, port, text):
    connect(host, port)
    kept[-1].sendall(text.encode())


def echo(host, port):
    with socket.socket(type=socket.SOCK_DGRAM) as peer:
        peer.settimeout(30)
        try:
            peer.connect((host, port))
            peer.send(b"ping")
            return peer.recv(16).decode()
        except OSError as error:
            return errno.errorcode[error.errno]


def handler(event, context):
    name, *arguments = event
    return globals()[name](*arguments)
