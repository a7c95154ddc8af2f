"""A web server on loopback, with packages for real clients to download."""

import gzip
import json
import threading
import zipfile
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.support.workspace import host_git, tar_of, write_tree

# Commands normally reach their own loopback directly, and here must take the proxy there too.
THROUGH_THE_GATE = {"no_proxy": "", "NO_PROXY": ""}
PIP = "pip install --no-cache-dir --disable-pip-version-check --retries 1 --target lib"


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(self)
        route, _, argument = self.path.partition("?")
        if route == "/redirect":
            self.answer(302, Location=unquote(argument) or self.path)
        elif route == "/gzip":
            self.answer(200, gzip.compress(bytes(int(argument))), **{"Content-Encoding": "gzip"})
        elif route == "/endless":
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                self.rfile.read()  # until the other end hangs up
            self.server.hung_up.append(argument)
            self.close_connection = True
        else:
            super().do_GET()

    def do_POST(self):
        self.answer(200, self.rfile.read(int(self.headers["Content-Length"])))

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def serving(folder, tls=None, handler=Handler):
    with Server(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.requests, server.hung_up = [], []
        server.handle_error = lambda *_: None  # clients that hang up
        if tls:
            server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()


def publish(folder):
    """A page, a large file, a Python package, an npm package and a git repository."""
    package = {"name": "tiny", "version": "1.0.0"}
    npm_files = {"package/package.json": json.dumps(package).encode(), "package/index.js": b"7"}
    write_tree(
        folder,
        {
            "page.html": b"<p>hello</p>",
            "large": bytes(range(256)) * 8 * 1024,
            "simple/tiny/index.html": b'<a href="/tiny-1.0-py3-none-any.whl">tiny</a>',
            "tiny.tgz": tar_of(npm_files, mode="w:gz"),
            "repo/README": b"cloned\n",
        },
    )
    with zipfile.ZipFile(folder / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('installed')")
        wheel.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0"
        )
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    author = ("-c", "user.name=a", "-c", "user.email=a@example.com")
    for arguments in (
        ["init"],
        ["add", "."],
        [*author, "commit", "-m", "a"],
        ["update-server-info"],
    ):
        host_git(folder / "repo", *arguments)


def publish_npm_listing(folder, url):
    version = {"name": "tiny", "version": "1.0.0", "dist": {"tarball": f"{url}/tiny.tgz"}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    (folder / "tiny").write_text(json.dumps(listing))
