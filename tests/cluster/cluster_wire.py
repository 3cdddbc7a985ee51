"""The daemons' protocols, spoken without their code: flatc turns JSON into messages and back."""

import contextlib
import functools
import json
import os
import socket
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

from cluster_rig import eventually
from fault_trainer import PATIENCE

SCHEMA = Path(__file__).parents[2] / "formats/cluster.fbs"
STANDING = {"rungs": [{}] * 4}


def _flatc(content, suffix, *options):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"message.{suffix}")
        source.write_bytes(content)
        command = ["flatc", "--root-type", "ckpt.proto.Envelope", "-o", folder, SCHEMA]
        subprocess.run([*command, *options, source], check=True, timeout=PATIENCE)
        source.unlink()
        (made,) = Path(folder).iterdir()
        return made.read_bytes()


def encode(kind, version=1, **body):
    text = json.dumps({"body_type": kind, "body": body}).encode()
    return b"ckpt" + struct.pack("<I", version) + _flatc(text, "json", "--binary")


@functools.cache
def decode(message):
    """Its kind and its body."""
    options = ["--json", "--strict-json", "--raw-binary", "--"]
    envelope = json.loads(_flatc(message[8:], "bin", *options))
    return envelope["body_type"], envelope["body"]


def run_called(digit):
    return {"id": digit * 32, "uuid": "", "root": "/run", "attempt": 1, "intervals_ms": [0] * 4}


def await_message(line, kind):
    """The frames before, and the body of, the next such message on a ZeroMQ socket."""

    def arrived():
        while line.poll(0):
            *caller, message = line.recv_multipart()
            if decode(message)[0] == kind:
                return caller, decode(message)[1]
        return None

    return eventually(arrived, f"a {kind}")


def framed(message):
    return struct.pack("<I", len(message)) + message


def greeting(version=1, mode=0):
    return b"ckptbulk" + struct.pack("<II", version, mode) + bytes(32)


def target_of(address):
    """For a path or a HOST:PORT, the socket family and what to connect to."""
    if isinstance(address, Path):
        return socket.AF_UNIX, str(address)
    host, port = address.split(":")
    return socket.AF_INET, (host, int(port))


def dial(address):
    family, target = target_of(address)
    connection = socket.socket(family)
    connection.settimeout(PATIENCE)
    connection.connect(target)
    return connection


_HAND_OVER = """
import socket
connection, error = {}
socket.send_fds(socket.socket(fileno=0), [b"%d" % error], [connection.fileno()])
"""


def _made_by_nobody(expression, stdout=None):
    """The socket of an expression that gives one and an error number, and is run as `nobody`."""
    command = ["/usr/bin/python3", "-Ic", _HAND_OVER.format(expression)]
    prefix, user = ([], "nobody") if os.geteuid() == 0 else (["sudo", "-nu", "nobody"], None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        options = {"user": user, "stdin": theirs, "stdout": stdout, "cwd": "/"}
        subprocess.run(prefix + command, check=True, timeout=PATIENCE, **options)
        error, (number,), _, _ = socket.recv_fds(ours, 16, 1)
    connection = socket.socket(fileno=number)
    if int(error):
        connection.close()
        raise OSError(int(error), os.strerror(int(error)))
    connection.settimeout(PATIENCE)
    return connection


def dial_as_nobody(address):
    family, target = target_of(address)
    return _made_by_nobody(f"(s := socket.socket({int(family)})), s.connect_ex({target!r})")


def accept_as_nobody(listener):
    return _made_by_nobody("socket.fromfd(1, socket.AF_INET, 1).accept()[0], 0", listener)


def last_words(connection, sent=b""):
    """All that comes until the daemon closes the connection."""
    heard = b""
    with contextlib.suppress(ConnectionError):
        connection.sendall(sent)
    with connection, contextlib.suppress(ConnectionError):
        while more := connection.recv(1 << 16):
            heard += more
    return heard


class Relay:
    """Passes connections on to those that `connect` makes, and keeps what went each way."""

    def __init__(self, connect, accept=lambda listener: listener.accept()[0]):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.streams = []
        threading.Thread(target=self._accept, args=[connect, accept], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, connect, accept):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):  # at the end
            while True:
                near, far = accept(self._listener), connect()
                for ends in [(near, far), (far, near)]:
                    self.streams.append(bytearray())
                    arguments = [*ends, self.streams[-1]]
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    @staticmethod
    def _pump(source, sink, stream):
        with source, contextlib.suppress(OSError):
            while more := source.recv(1 << 16):
                stream += more
                sink.sendall(more)
            sink.shutdown(socket.SHUT_WR)
