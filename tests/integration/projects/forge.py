"""A git server on loopback that takes pushes, and a person's clone of one of its repositories."""

import base64
import gzip
import hashlib
import json
import os
import shlex
import subprocess
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.services import WAIT_SECONDS
from workcell.agent import v1 as pb

WRITER, READER = "token-that-may-push", "token-that-may-only-read"
ENVIRONMENT = os.environ | {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "Ada" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "ada@example.com" for role in ("AUTHOR", "COMMITTER")},
}


def pointer_to(content):
    """A script that prints the Git LFS pointer."""
    oid = hashlib.sha256(content).hexdigest()
    lines = ("version https://git-lfs.github.com/spec/v1", f"oid sha256:{oid}")
    return f"printf '%s\\n' {shlex.join(lines)} 'size {len(content)}'"


class Repository:
    def __init__(self, server, script, options=""):
        self.name = uuid.uuid4().hex
        self.url = f"{server.scheme}://127.0.0.1:{server.server_port}/{self.name}"
        self.bare, self.clone = server.root / self.name, server.root / f"{self.name}-clone"
        self.writers = {WRITER}
        self.pushes = 0
        self.large_files, self.verified = {}, []
        self.hold, self.arrived, self.released = "", threading.Event(), threading.Event()
        """`hold` stops the next push "before" or "after" it is stored, until `released` is set. It
        can also stop the next request to "list" refs, to "fetch" or for "lfs"."""
        self.drops_reply = self.redirects_pushes = False
        self.hosts = set()
        self.clone.mkdir()
        self.sh(
            f"""git init -q --bare -b main {options} {self.bare}; git init -q -b main {options}
            git -C {self.bare} config http.receivepack true; git remote add origin {self.bare}"""
        )
        self.base = self.commit(script)
        server.repositories[self.name] = self

    def sh(self, script):
        return subprocess.check_output(["sh", "-ec", script], cwd=self.clone, env=ENVIRONMENT)

    def git(self, *arguments):
        """Asks the server's own copy."""
        command = ["git", "-c", "core.quotePath=false", *arguments]
        output = subprocess.check_output(command, cwd=self.bare, env=ENVIRONMENT)
        return output.decode(errors="surrogateescape").removesuffix("\n")

    def commit(self, script, branch="main"):
        """A person's push. A new branch starts from main."""
        self.sh(
            f"""git fetch -q
            for start in origin/{branch} origin/main; do
              git checkout -q -B {branch} $start 2>/dev/null && break
            done
            {script}
            git add -A; git commit -q --allow-empty -m 'By a person'; git push -q origin {branch}"""
        )
        return self.git("rev-parse", branch)

    def commit_large_file(self, name, content, branch="main"):
        self.large_files[hashlib.sha256(content).hexdigest()] = content
        attributes = f"echo '{name} filter=lfs -text' >.gitattributes"
        return self.commit(f"{attributes}; {pointer_to(content)} >{name}", branch)

    def branches(self):
        return self.git("for-each-ref", "--format=%(refname:short)", "refs/heads").split()

    def parents(self, commit):
        return self.git("rev-parse", f"{commit}^@").split()

    def workspace(self, ref="", credential=WRITER):
        return pb.Workspace(git=pb.GitSource(url=self.url, ref=ref, credential=credential))

    def pause(self, moment):
        if self.hold == moment:
            self.hold = ""
            self.arrived.set()
            self.released.wait(WAIT_SECONDS)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        repository = self.server.repositories[path.split("/")[1].removesuffix(".git")]
        body = self.body()
        pair = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        token = pair.decode().partition(":")[2]
        repository.hosts.add(host := self.headers["Host"].partition(":")[0])
        if repository.redirects_pushes and "git-receive-pack" in self.path and host != "localhost":
            self.send_response(301)
            self.send_header("Location", f"http://localhost:{self.server.server_port}{self.path}")
            return self.end_headers()
        if "/storage/" in path:
            return self.store(repository, path.rpartition("/")[2], body)
        if token not in (READER, *repository.writers):
            return self.reply(401)
        if token == READER and "git-receive-pack" in self.path:
            return self.reply(403)
        if "/info/lfs/" in path:
            repository.pause("lfs")
            return self.lfs(repository, path, json.loads(body))
        if path.endswith("git-upload-pack"):
            repository.pause("list" if b"command=ls-refs" in body else "fetch")
        is_push = path.endswith("git-receive-pack") and body != b"0000"
        if is_push:
            repository.pushes += 1
            repository.pause("before")
        cgi = {
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        reply = subprocess.check_output(["git", "http-backend"], input=body, env=ENVIRONMENT | cgi)
        if is_push:
            repository.pause("after")
        if is_push and repository.drops_reply:
            return self.reply(502)
        size = len(reply.partition(b"\r\n\r\n")[2])
        return self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n%s" % (size, reply))

    do_POST = do_PUT = do_GET

    def lfs(self, repository, path, asked):
        if path.endswith("/verify"):
            repository.verified.append(asked["oid"])
            return self.reply(200)
        storage = repository.url.replace("127.0.0.1", "localhost") + "/storage"
        for each in asked["objects"]:
            link = {"href": f"{storage}/{each['oid']}", "header": {"x-signature": "signed"}}
            verify = {"href": f"{repository.url}.git/info/lfs/verify"}
            each["actions"] = {asked["operation"]: link, "verify": verify}
        return self.reply(200, json.dumps({"objects": asked["objects"]}).encode())

    def store(self, repository, oid, body):
        """LFS's storage is another host, which must not get the repository's credential."""
        if self.headers["Authorization"] or not self.headers["X-Signature"]:
            return self.reply(400)
        if self.command == "PUT":
            repository.large_files[oid] = body
        return self.reply(200, repository.large_files[oid])

    def body(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                data += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        return gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_git(root, tls=None):
    """Gives a function that makes a repository, whose first commit has what a script writes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.repositories, server.scheme = root, {}, "https" if tls else "http"
        if tls:
            server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield lambda script="echo 41 >answer", options="": Repository(server, script, options)
        finally:
            server.shutdown()
