"""A web app for a sandbox, on the standard library alone: `python3 app.py PORT`."""

import base64
import hashlib
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
PAGE = b'<h1>App</h1><script type="module" src="/static/main.js"></script>'
SCRIPT = b"""
const socket = new WebSocket(location.origin.replace("http", "ws") + "/socket");
socket.onopen = () => socket.send("hello");
socket.onmessage = (event) => (document.querySelector("h1").textContent = event.data);
socket.onclose = () => (document.querySelector("h1").textContent = "closed");
"""


class App(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)
        match url.path:
            case "/static/main.js":
                self.reply(SCRIPT, [("Content-Type", "text/javascript")])
            case "/socket":
                self.shout_back()
            case "/echo":  # The query has the response's headers.
                seen = {"path": self.path} | {k.lower(): v for k, v in self.headers.items()}
                self.reply(json.dumps(seen).encode(), parse_qsl(url.query))
            case "/old":
                self.reply(b"", [("Location", "/deep/page")], 302)
            case "/raw":  # The query has the whole response.
                self.wfile.write(dict(parse_qsl(url.query))["bytes"].encode())
                self.close_connection = True
            case "/endless":
                self.stream()
            case _:
                self.reply(PAGE, [("Content-Type", "text/html")])

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "5")
        self.end_headers()

    def do_POST(self):
        self.reply(self.rfile.read(int(self.headers["Content-Length"])))

    def reply(self, body, headers=(), status=200):
        self.send_response(status)
        for header in [*headers, ("Content-Length", len(body))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def stream(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\ntick")
        self.rfile.read()
        Path("hung-up").write_text(str(time.time()))
        self.close_connection = True

    def shout_back(self):
        digest = hashlib.sha1(f"{self.headers['Sec-WebSocket-Key']}{WEBSOCKET_GUID}".encode())
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest.digest()).decode())
        self.end_headers()
        while (head := self.rfile.read(6)).startswith(b"\x81"):  # a short text frame, and its mask
            masked = self.rfile.read(head[1] & 127)
            text = bytes(byte ^ head[2 + n % 4] for n, byte in enumerate(masked))
            self.wfile.write(bytes([0x81, len(text)]) + text.upper())
        self.close_connection = True


server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), App)
print("listening", flush=True)
server.serve_forever()
