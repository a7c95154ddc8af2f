"""A sandbox's files through gRPC, and the same files on the host to compare them with."""

import io
import os
import subprocess
import tarfile
from contextlib import asynccontextmanager, contextmanager

from tests.support import sandboxes
from workcell.sandbox import v1 as pb

CHUNK_BYTES = 512 * 1024
MAX_REPLY_BYTES = 1024 * 1024
HOST_GIT = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}


class Workspace(sandboxes.Box):
    def call(self, method, **fields):
        request = getattr(pb, f"{method}Request")(sandbox_id=self.id, **fields)
        return getattr(self.stub, method)(request)

    def send(self, method, data, **fields):
        kind = getattr(pb, f"{method}Request")
        rest = (kind(data=data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES))
        return getattr(self.stub, method)([kind(sandbox_id=self.id, **fields), *rest])

    async def replies(self, method, **fields):
        replies = [reply async for reply in self.call(method, **fields)]
        assert all(reply.ByteSize() <= MAX_REPLY_BYTES for reply in replies)
        return replies

    async def attempt(self, command, **fields):
        """The output of both streams, and the exit."""
        replies = await self.replies("Exec", command=command, **fields)
        output = b"".join(reply.stdout + reply.stderr for reply in replies)
        return output.decode(errors="replace"), replies[-1].exit

    async def sh(self, command, **fields):
        output, ending = await self.attempt(f"set -e\n{command}", **fields)
        assert ending.code == 0, output
        return output

    async def write(self, path, data, **fields):
        return await self.send("WriteFile", data, path=path, **fields)

    async def read(self, path, **fields):
        return b"".join(each.data for each in await self.replies("ReadFile", path=path, **fields))

    async def edit(self, path, old, new, replace_all=False, **fields):
        edit = pb.Edit(old_string=old, new_string=new, replace_all=replace_all)
        return await self.call("EditFile", path=path, edits=[edit], **fields)

    async def upload(self, archive, **fields):
        return await self.send("UploadArchive", archive, **fields)

    async def download(self, **fields):
        return b"".join(each.data for each in await self.replies("DownloadArchive", **fields))

    async def tree(self, **fields):
        return tree_of_tar(await self.download(**fields))

    async def snapshot(self, **fields):
        return (await self.call("Snapshot", **fields)).snapshot_id

    async def sections(self, base, to="", since=""):
        sections = {}
        for reply in await self.replies(
            "Diff", from_snapshot_id=base, to_snapshot_id=to, changed_since_snapshot_id=since
        ):
            sections[reply.path] = sections.get(reply.path, b"") + reply.data
        return sections

    async def apply(self, base, patch, **fields):
        return (await self.send("ApplyPatch", patch, base_snapshot_id=base, **fields)).snapshot_id


@asynccontextmanager
async def new_workspace(stub, tree=None, **spec):
    async with Workspace(stub, (await sandboxes.create(stub, **spec)).id) as workspace:
        if tree:
            await workspace.upload(tar_of(tree))
        yield workspace


@contextmanager
def refused(code, reason, *phrases):
    with sandboxes.refused(code, reason) as error:
        yield
    for phrase in phrases:
        assert phrase in error.message


# A tree maps a path to bytes, to ("exec", bytes) or to ("link", target).


def member(name, data=b"", **attributes):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info, data


def tar_with(*members, mode="w", **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def tar_of(tree, **options):
    def as_member(path, value):
        match value:
            case ("link", target):
                return member(path, type=tarfile.SYMTYPE, linkname=target)
            case ("exec", data):
                return member(path, data, mode=0o755)
        return member(path, value)

    return tar_with(*(as_member(*item) for item in tree.items()), **options)


def tree_of_tar(data):
    tree = {}
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for info in archive:
            path = info.name.removeprefix("./")
            if info.issym():
                tree[path] = ("link", info.linkname)
            elif info.isreg() or info.islnk():
                content = archive.extractfile(info).read()
                tree[path] = ("exec", content) if info.mode & 0o100 else content
    return tree


def write_tree(folder, tree):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in tree.items():
        kind, content = ("file", value) if isinstance(value, bytes) else value
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "link":
            path.symlink_to(content)
        else:
            path.write_bytes(content)
            path.chmod(0o755 if kind == "exec" else 0o644)


def read_tree(folder):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.add(folder, ".")
    return tree_of_tar(buffer.getvalue())


def joined(sections):
    return b"".join(data for _, data in sorted(sections.items()))


def host_git(folder, *arguments, stdin=b""):
    environment = HOST_GIT | {"GIT_CEILING_DIRECTORIES": str(folder.parent)}
    done = subprocess.run(
        ["git", *arguments], cwd=folder, env=environment, input=stdin, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def applied(folder, tree, patch):
    """What the host's own `git apply` makes of a clean copy of the tree."""
    write_tree(folder, tree)
    if patch:
        host_git(folder, "apply", stdin=patch)
    return read_tree(folder)
