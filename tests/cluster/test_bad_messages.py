"""What a daemon cannot accept is refused and logged, and it keeps serving."""

import random
import re
import struct

import pytest
import zmq
from cluster_wire import (
    await_message,
    decode,
    dial,
    encode,
    framed,
    greeting,
    last_words,
    run_called,
)

NODE = {"name": "mock", "domain": "mock", "address": "127.0.0.1:0"}


@pytest.fixture
def serving(cluster):
    """A cluster that must commit and restore after the test as it did before."""
    job = cluster.open(cluster.start(2))
    job.call("commit", 1, "peers")
    yield cluster
    assert job.call("restore") == (1, 1, "memory")
    assert job.call("commit", 2, "peers") == 2


@pytest.fixture
def line(serving):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.connect(f"tcp://{serving.address}")
        yield dealer


def wrong_anywhere():
    beat = encode("Beat")
    return [
        (b"", "malformed"),
        (b"GET / HTTP/1.1\r\n\r\n", "malformed"),
        (beat[:8] + b"\xff" * 40, "malformed"),
        (encode("Report", node=NODE, runs=[])[:40], "malformed"),
        (encode("Beat", version=2), "version 2 of the protocol"),
        (encode("Read", offset=1, bytes=1 << 16), "out of range"),
        (encode("Read", bytes=1 << 16, stored="../key"), "out of range"),
        (encode("Hello", run=run_called("/")), "out of range"),
    ]


def mutants(message, count):
    dice = random.Random(1)
    for _ in range(count):
        changed = bytearray(message)
        changed[dice.randrange(8, len(message))] = dice.randrange(256)
        yield bytes(changed)


def logs_refusal(daemon, words, send):
    """What `send` gives, once it has added such a line to the log."""
    before = len(daemon.log())
    answer = send()
    daemon.await_log(f"(?s)\\A.{{{before}}}.*refused [^\n]*{re.escape(words)}")
    return answer


def test_the_control_port_refuses_bad_messages(serving, line):
    cases = [([message], words) for message, words in wrong_anywhere()] + [
        ([encode("Query"), b"more"], "malformed"),
        ([bytes(33 << 20)], "over the limit of 32"),
        ([encode("Pulse", leading=True, epoch=9)], "not one for a coordinator"),
        ([encode("Report", node=NODE | {"name": "two\nlines"}, runs=[])], "out of range"),
    ]
    for frames, words in cases:
        logs_refusal(serving.coordinator, words, lambda frames=frames: line.send_multipart(frames))
        assert words in await_message(line, "Refused")[1]["error"]
    logs_refusal(
        serving.coordinator, "not from ckpt", lambda: last_words(dial(serving.address), b"?" * 99)
    )
    serving.await_alive(["n0", "n1"])


def test_the_coordinator_outlives_reports_with_any_byte_changed(serving, line):
    save = {
        "generation": {"attempt": 1, "sequence": 1},
        "step": 1,
        "layout_hash": {"low": 1, "high": 1},
        "layout_bytes": 100,
        "world_size": 1,
        "ceiling": 3,
        "required": 0,
    }
    part = {"rank": 0, "bytes": 4096, "index_bytes": 64, "index_hash": save["layout_hash"]}
    group = {
        "parity": 1,
        "members": [{"node": "mock", "parts": [part]}, {"node": "x", "parts": []}],
    }
    run = {
        "run": run_called("a"),
        "holdings": [{"save": save, "committed": True, "parts": [part], "group": group}],
        "wanted": [save["generation"]] * 4,
        "heard": {"rungs": [{}] * 4},
    }
    report, query = encode("Report", node=NODE, runs=[run]), encode("Query")
    line.send(report)
    serving.await_alive(["n0", "n1", "mock"])
    for mutant in mutants(report, 400):
        line.send(mutant)
        line.send(query)
        while line.poll(60_000) and b"127.0.0.1" not in line.recv():
            continue
        assert serving.coordinator.running(), mutant
    assert "malformed" in serving.coordinator.log()
    line.close()
    serving.await_alive(["n0", "n1"])


def test_the_bulk_port_refuses_bad_messages(serving):
    agent = serving.agents["n0"]
    for sent, words in [(greeting() + framed(each), words) for each, words in wrong_anywhere()] + [
        (b"?" * 99, "not from ckpt"),
        (greeting(version=2), "version 2 of the bulk protocol"),
        (greeting() + struct.pack("<I", 1 << 31), "over the limit"),
        (greeting() + framed(encode("Read", bytes=1 << 40)), "out of range"),
        (greeting() + framed(encode("Query")), ""),
    ]:
        heard = logs_refusal(agent, words, lambda s=sent: last_words(dial(agent.bulk_address), s))
        assert len(heard) <= len(greeting())


def test_the_socket_refuses_bad_messages(serving):
    agent, path = serving.agents["n0"], serving.socket_of("n0")
    hello = framed(encode("Hello", run=run_called("a")))
    for sent, words in [(framed(message), words) for message, words in wrong_anywhere()] + [
        (struct.pack("<I", 1 << 31), "over the limit"),
        (framed(encode("Need", bytes=1)), "out of place"),
        (hello + hello, "out of place"),
        (hello + framed(encode("Query")), ""),
        (hello + framed(encode("Grant")), ""),
        (hello + framed(encode("Want", level=4)), "out of range"),
    ]:
        heard = logs_refusal(agent, words, lambda sent=sent: last_words(dial(path), sent))
        kind, body = decode(heard[heard.rindex(b"ckpt\1\0\0\0") :])
        assert kind == "Refused"
        assert words in body["error"]


def test_connections_that_stop_halfway_hold_nobody_up(serving, request):
    agent = serving.agents["n0"]
    for address in (serving.address, agent.bulk_address, serving.socket_of("n0")):
        connection = dial(address)
        request.addfinalizer(connection.close)
        connection.sendall(b"\xff")
    other = serving.open(["n0", "n1"], root=serving.folder / "other")
    assert other.call("commit", 1, "peers") == 1
