"""Stands in for a guest that has been taken over: `hostile_guest.py FAULT RECORD`."""

import json
import os
import struct
import sys
import time

fault, record = sys.argv[1:]
HELLO, OPEN, END, DATA = 1, 2, 3, 7


def send(kind, stream, payload):
    sys.stdout.buffer.write(struct.pack("!BII", kind, stream, len(payload)) + payload + b"\xa5")
    sys.stdout.buffer.flush()


while first := sys.stdin.buffer.read(1):
    if first == b"\0":
        continue
    kind, stream, length = struct.unpack("!BII", first + sys.stdin.buffer.read(8))
    payload = sys.stdin.buffer.read(length + 1)[:-1]
    if kind == HELLO:
        os.write(1, payload)
    elif kind == OPEN and json.loads(payload)["op"] != "run":
        description = {"record": record, "seconds_left": 1e12, "is_busy": False}
        send(END, stream, json.dumps(description).encode())
    elif kind == OPEN and fault == "internal-error":
        send(END, stream, b'{"refusal": ["INTERNAL", "GUEST_FAILED", "The cause."]}')
        continue
    elif kind == OPEN and fault == "bad-exit":
        send(END, stream, b'{"code": "zero"}')
        time.sleep(300)
    while kind == OPEN and b'"run"' in payload:
        if fault == "flood":
            send(DATA, stream, bytes(65536))
        else:
            os.write({"garbage": 1, "stderr": 2}[fault], b"garbage" * 1000)
