"""What the tests of sandboxes' front ends share."""

import websockets

from tests.integration.frontends.support import server_sent

ECHO_SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 7000))
print("listening", flush=True)
while connection := server.accept()[0]:
    while data := connection.recv(65536):
        connection.sendall(data)
    connection.sendall(b"bye")
    connection.close()
"""


def refusal(reply):
    return reply.status_code, reply.json()["error"]["reason"]


def id_of(path):
    return path.rpartition("/")[2]


async def output(http, box, command, **options):
    reply = await http.post(f"{box}/exec", json={"command": command}, **options)
    assert reply.status_code == 200, reply.text
    return "".join(event["data"].get("stdout_text", "") for event in server_sent(reply.text))


async def start_echo_server(http, box):
    body = {"argv": ["python3", "-c", ECHO_SERVER], "exec_id": "echo"}
    async with http.stream("POST", f"{box}/exec", json=body) as reply:
        async for line in reply.aiter_lines():
            if "listening" in line:
                return


def tunnel(frontend, box, token, port=7000):
    url = f"ws{frontend.url.removeprefix('http')}{box}/forward-port?port={port}"
    return websockets.connect(url, subprotocols=["workcell", f"bearer.{token}"], proxy=None)


async def scoped(http, headers=None, **fields):
    reply = await http.post("/scoped-tokens", json=fields, headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()["token"]


def bearer(token):
    return {"authorization": f"Bearer {token}"}
