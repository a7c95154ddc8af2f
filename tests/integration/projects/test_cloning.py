"""A repository from a URL, on a host with a private authority: history, submodules and LFS."""

import hashlib
import json
import os
from types import SimpleNamespace

import pytest
import trustme

from tests.support.folders import commit, git, repository, write
from tests.support.registry import AUTHORIZATION, PASSWORD, RegistryHandler, server_context
from tests.support.stack import DONE, bash, running_stack
from tests.support.web import serving
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

CONTENT = b"large content\n"
OID = hashlib.sha256(CONTENT).hexdigest()


def lfs_file(oid=OID):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(CONTENT)}\n"
    return {".gitattributes": "*.bin filter=lfs -text\n", "data.bin": pointer}


class Forge(RegistryHandler):
    """`localhost` wants the credential, and so does `127.0.0.1` for a name with `private`."""

    def handle_any(self):
        self.body = self.read_body()
        self.server.requests.append(self)
        other = f"https://127.0.0.1:{self.server.server_port}"
        is_guarded = self.headers["Host"].startswith("localhost") or "private" in self.path
        if is_guarded and self.headers["Authorization"] != AUTHORIZATION:
            self.answer(401)
        elif self.path.startswith("/moved/"):
            self.answer(301, Location=other + self.path.replace("moved", "library"))
        elif self.path.endswith(".git/info/lfs/objects/batch"):
            link = {"href": f"{other}/signed", "header": {"X-Signature": "signed"}}
            asked = json.loads(self.body)["objects"]
            objects = [each | {"actions": {"download": link}} for each in asked]
            self.answer(200, json.dumps({"objects": objects}).encode())
        elif self.path == "/signed" and self.headers["X-Signature"]:
            self.answer(302, Location="/stored")
        elif self.path == "/stored" and not self.headers["X-Signature"]:
            self.answer(200, CONTENT)
        else:
            self.git()

    do_GET = do_POST = handle_any


@pytest.fixture(scope="module")
async def forge(tmp_path_factory):
    root, authority = tmp_path_factory.mktemp("forge"), trustme.CA()
    authority.cert_pem.write_to_path(root / "ca.pem")
    settings = {
        "WORKCELL_EGRESS_PRIVATE_ADDRESSES": "127.0.0.1",
        "WORKCELL_SANDBOX_CA": root / "ca.pem",
    }
    repository(root / "library", {"lib": "library\n"} | lfs_file())
    with serving(root, server_context(authority, "localhost", "127.0.0.1"), Forge) as server:
        async with running_stack(tmp_path_factory.mktemp("stack"), settings) as stack:

            async def run(name, script, credentials=(), **fields):
                url = f"https://localhost:{server.server_port}/{name}"
                source = pb.GitSource(url=url, credential=f"ci:{PASSWORD}", **fields)
                workspace = pb.Workspace(git=source)
                return await stack.run(
                    [bash(script), DONE], workspace=workspace, credentials=credentials
                )

            other = f"https://127.0.0.1:{server.server_port}"
            yield SimpleNamespace(root=root, other=other, requests=server.requests, run=run)


def add_submodule(project, path, url, source, *settings):
    pinned = git(source, "rev-parse", "HEAD").decode().strip()
    git(project, "update-index", "--add", "--cacheinfo", f"160000,{pinned},{path}")
    for name, value in (("path", path), ("url", url), *settings):
        git(project, "config", "--file", ".gitmodules", f"submodule.{path}.{name}", value)
    git(project, "add", ".gitmodules")
    return commit(project, f"Add {path}", {})


def output(task):
    return task.assert_succeeded().result.trace[0].output.split("\n")


async def test_submodules_and_lfs_files_come_and_the_credential_stays_on_its_host(forge):
    library = forge.root / "library"
    middle = repository(forge.root / "middle", {"a": ""})
    add_submodule(middle, "inner", f"{forge.other}/library", library)
    project = repository(forge.root / "app", lfs_file())
    git(project, "tag", "--annotate", "--message", "First", "v1")
    add_submodule(project, "relative", "../middle", middle)
    add_submodule(project, "ssh", "git@localhost:library", library)
    add_submodule(project, "redirected", "../moved", library)
    head = add_submodule(project, "optional", "../missing", library, ("update", "none"))

    task = await forge.run(
        "app",
        "git status -s; git reset -q --hard; git submodule update --init 2>/tmp/log || exit; "
        "git describe --abbrev=0; cat data.bin relative/inner/data.bin ssh/lib redirected/lib",
    )

    assert output(task) == ["v1", *["large content"] * 2, *["library"] * 2]
    assert (task.result.patch.base_commit, task.result.patch.changed_files) == (head, [])
    sent = {(r.headers["Host"].split(":")[0], r.headers["Authorization"]) for r in forge.requests}
    assert sent == {("localhost", AUTHORIZATION), ("127.0.0.1", None)}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
async def test_only_the_refs_ancestors_come_as_far_as_a_deleted_secret(forge, algorithm):
    git(forge.root, "init", f"--object-format={algorithm}", "--initial-branch=main", algorithm)
    project = repository(forge.root / algorithm, {".env": "KEY=hunter22"})
    git(project, "rm", ".env")
    for number in range(14):
        head = commit(project, str(number), {"a": str(number)})
        git(project, "tag", "--annotate", "--message", "Release", f"v{number}")
    git(project, "branch", "release")
    commit(project, "hunter22", {"a": "later"})
    git(project, "tag", "later")
    look = (
        "git branch -a; git rev-list --count HEAD; git tag | wc -l; git describe; "
        "git cat-file --batch-all-objects --batch | grep -ac hunter22; true"
    )

    task = await forge.run(algorithm, look, ref="release")
    short = await forge.run(algorithm, look, ref=head, max_commits=2)

    assert output(task) == ["* release", "14", "14", "v13", "0"]
    assert output(short) == ["* workcell", "2", "2", "v13", "0"]
    assert task.result.patch.base_commit == head


@pytest.mark.slow
async def test_history_that_is_too_large_is_left_behind(forge):
    project = repository(forge.root / "heavy", {"a": ""})
    git(project, "config", "core.compression", "0")
    git(project, "config", "pack.window", "0")
    commit(project, "Heavy", {"a": os.urandom(65 * 1024**2)})
    for number in range(11):
        commit(project, str(number), {"a": str(number)})

    assert output(await forge.run("heavy", "git rev-list --count HEAD")) == ["10"]


@pytest.mark.slow
async def test_a_submodule_that_is_refused_names_its_cures(forge):
    library = repository(forge.root / "private", {"lib": "private\n"})
    add_submodule(
        repository(forge.root / "uses", {"a": ""}), "v", f"{forge.other}/private", library
    )
    token = sandbox_pb.Credential(host=forge.other, value=AUTHORIZATION)

    refused = await forge.run("uses", "true")

    assert (refused.result.error.reason, refused.requests) == ("CLONE_FAILED", [])
    assert "the submodule v. If its host needs a token" in refused.result.error.message
    assert output(await forge.run("uses", "cat v/lib", [token])) == ["private"]
    assert output(await forge.run("uses", "find v", no_submodules=True)) == ["v"]


@pytest.mark.slow
async def test_an_lfs_file_must_match_its_checksum(forge):
    project = write(
        forge.root / "damaged", {".lfsconfig": f"[lfs]\nurl={forge.other}/x.git/info/lfs"}
    )
    repository(project, lfs_file("0" * 64))

    refused = await forge.run("damaged", "true")

    assert "data.bin does not match its checksum" in refused.result.error.message
    assert any(request.path.startswith("/x.git/") for request in forge.requests)
    assert output(await forge.run("damaged", "head -c7 data.bin", no_lfs=True)) == ["version"]
