"""A package registry and git host with a private authority, as a company has."""

import base64
import gzip
import json
import ssl
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import trustme

from tests.support.web import Handler, publish, publish_npm_listing, serving
from tests.support.workspace import HOST_GIT

PASSWORD = "s3cret/Pass+word=77"
TOKEN = base64.b64encode(f"ci:{PASSWORD}".encode()).decode()
AUTHORIZATION = f"Basic {TOKEN}"


class RegistryHandler(Handler):
    """Paths under /open need no credential."""

    def handle_any(self):
        self.body = self.read_body()
        route = self.path.partition("?")[0]
        if route.startswith("/open"):
            self.server.requests.append(self)
            self.answer(200, b"" if self.command == "HEAD" else b"open")
        elif self.headers.get_all("Authorization") != [AUTHORIZATION]:
            self.server.requests.append(self)
            self.answer(401, b"who are you?", **{"WWW-Authenticate": "Basic"})
        elif route.startswith("/echo"):
            self.echo(route)
        elif route.endswith("/objects/batch"):
            self.lfs()
        elif route.startswith("/repo/"):
            self.git()
        elif self.command == "GET":
            super().do_GET()
        else:
            self.server.requests.append(self)
            self.answer(200, b"{}")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_TRACE = handle_any

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def echo(self, route):
        body = json.dumps([AUTHORIZATION, PASSWORD, quote(PASSWORD, safe=""), "end"]).encode()
        if route == "/echo/gzip":
            self.answer(200, gzip.compress(body), **{"Content-Encoding": "gzip"})
        elif route == "/echo/broken":
            self.wfile.write(f"{AUTHORIZATION}\r\n\r\n".encode())
            self.close_connection = True
        else:
            self.send_response(302, AUTHORIZATION)
            self.send_header("Location", f"/open?{TOKEN}")
            self.send_header("Set-Cookie", "session=granted")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.wfile.writelines([*(b"1\r\n%c\r\n" % byte for byte in body), b"0\r\n\r\n"])

    def lfs(self):
        """Every object is the file `large`. Without the dot, Git LFS would go round the proxy."""
        actions = {"download": {"href": f"https://localhost.:{self.server.server_port}/large"}}
        objects = [each | {"actions": actions} for each in json.loads(self.body)["objects"]]
        body = json.dumps({"objects": objects}).encode()
        self.answer(200, body, **{"Content-Type": "application/vnd.git-lfs+json"})

    def git(self):
        self.server.requests.append(self)
        route, _, query = self.path.partition("?")
        variables = {
            "GIT_PROJECT_ROOT": self.directory,
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "REMOTE_USER": "ci",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": route,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
        }
        done = subprocess.run(
            ["git", "http-backend"], input=self.body, env=HOST_GIT | variables, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.answer(int(headers.pop("Status", "200")[:3]), body, **headers)


def server_context(authority, *names):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names).configure_cert(context)
    return context


@contextmanager
def registry_in(folder):
    """To the gate, `localhost` and `127.0.0.1` are two hosts."""
    publish(folder)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    tls = server_context(authority, "localhost", "127.0.0.1")
    with (
        serving(folder, tls, RegistryHandler) as secure,
        serving(folder, None, RegistryHandler) as plain,
    ):
        plain.requests = secure.requests
        url = f"https://localhost:{secure.server_port}"
        publish_npm_listing(folder, url)
        yield SimpleNamespace(
            folder=folder,
            authority=authority,
            requests=secure.requests,
            url=url,
            other_url=f"https://127.0.0.1:{secure.server_port}",
            plain_url=f"http://localhost:{plain.server_port}",
            settings={
                "WORKCELL_EGRESS_PRIVATE_ADDRESSES": "127.0.0.1",
                "WORKCELL_SANDBOX_CA": folder / "ca.pem",
            },
        )
