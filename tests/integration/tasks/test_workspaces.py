"""Where a task's files come from, and what the setup may reach."""

import asyncio
import base64
import io
import os
import subprocess
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.stack import DONE, bash, refusal
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError

PASSWORD = "token-for-the-repository"
LIST = [bash("find . -type f | sort"), DONE]


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """Git's own HTTP backend on loopback, behind a password. Gives its URL and its two commits."""
    root = tmp_path_factory.mktemp("origin")
    script = """git init -q -b main repo; cd repo; git config user.name t; git config user.email t@t
    echo 1 >version; git add .; git commit -qm 1; git tag -a v1 -m 1
    echo 2 >version; git commit -qam 2; git rev-parse HEAD~ HEAD"""
    commits = subprocess.check_output(["sh", "-ec", script], cwd=root, text=True).split()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            pair = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
            path, _, query = self.path.partition("?")
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if path == "/ping" or not pair.endswith(f":{PASSWORD}".encode()):
                self.send_response(200 if path == "/ping" else 401)
                self.end_headers()
                return
            cgi = {
                "GIT_PROJECT_ROOT": str(root),
                "GIT_HTTP_EXPORT_ALL": "1",
                "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            }
            reply = subprocess.check_output(
                ["git", "http-backend"], input=body, env=os.environ | cgi
            )
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", commits
        server.shutdown()


def repository(origin, **fields):
    return pb.Workspace(git=pb.GitSource(url=f"{origin[0]}/repo", **fields))


@pytest.mark.parametrize(("ref", "commit"), [("", 1), ("v1", 0), (None, 0)])
async def test_a_ref_is_resolved_and_the_credential_is_out_of_reach(stack, origin, ref, commit):
    source = repository(origin, ref=origin[1][0] if ref is None else ref, credential=PASSWORD)
    search = (
        f"cat version; env | grep -c GIT_CONFIG_VALUE; grep -rlE 'Basic|{PASSWORD[:9]}' . ~ /tmp"
    )
    task = await stack.run([bash(search), DONE], workspace=source)

    result = task.assert_succeeded().result
    assert result.patch.base_commit == task.of("cloned")[0].commit == origin[1][commit]
    assert result.trace[0].output == f"{commit + 1}\n0\n[exit code 1]"


async def test_a_clone_that_fails_says_so_before_any_model_call(stack, origin):
    task = await stack.run([DONE], workspace=repository(origin, credential="the-wrong-one"))

    assert (task.result.error.reason, task.requests) == ("CLONE_FAILED", [])


async def test_only_the_set_up_reaches_its_hosts(stack, origin):
    ping = f"curl --silent --fail --noproxy none {origin[0]}/ping"
    task = await stack.run(
        [bash(ping), DONE], setup=[ping], setup_allowed_hosts=["127.0.0.1"], checks=[f"! {ping}"]
    )

    assert task.assert_succeeded().result.checks[0].before.passed
    assert "exit code" in task.result.trace[0].output


async def test_checks_have_no_network_even_if_the_agent_has(stack, origin):
    ping = f"curl --silent --fail --noproxy none {origin[0]}/ping"
    task = await stack.run(
        [bash(ping), DONE], sandbox={"allowed_hosts": ["127.0.0.1"]}, checks=[f"! {ping}"]
    )

    assert task.assert_succeeded().result.trace[0].output == "[no output]"


def github_tarball():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", pax_headers={"comment": "0" * 40}) as archive:
        archive.addfile(tarfile.TarInfo("repo-main/src/a.py"), io.BytesIO())
    return buffer.getvalue()


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            member = zipfile.ZipInfo(name)
            member.create_system = 0 if "\\" in name else 3  # as Windows and Unix tools mark it
            archive.writestr(member, "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    "archive",
    [github_tarball(), zipped("p/src/a.py", "__MACOSX/p/src/._a.py"), zipped("p\\src\\a.py")],
    ids=["github", "macos", "windows"],
)
async def test_an_archive_is_unwrapped(stack, archive):
    task = await stack.run(LIST, workspace=pb.Workspace(artifact_id=await stack.upload(archive)))

    assert task.result.trace[0].output == "./src/a.py"


async def test_inline_files_in_one_folder_stay_in_it(stack):
    task = await stack.run(LIST, workspace=pb.Workspace(files={"src/a.py": b""}))

    assert task.result.trace[0].output == "./src/a.py"


async def test_a_bad_archive_costs_nothing(stack):
    junk = pb.Workspace(artifact_id=await stack.upload(b"not an archive" * 200_000))
    task = await asyncio.wait_for(stack.run([DONE], workspace=junk), 120)
    missing = await refusal(stack.run([DONE], workspace=pb.Workspace(artifact_id="art_0")))

    assert "archive" in task.result.error.message and task.requests == []
    assert isinstance(missing, NotFoundError)
