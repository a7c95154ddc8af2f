"""Archives as real programs make them, and ones that must be refused."""

import gzip
import io
import random
import stat
import tarfile
import zipfile

import pytest

from tests.support.services import DEBIAN_IMAGE
from tests.support.workspace import (
    host_git,
    member,
    new_workspace,
    read_tree,
    refused,
    tar_of,
    tar_with,
    write_tree,
)
from workcell.sandbox import v1 as pb

MIB = 1024 * 1024
TREE = {"README": b"hi\r\n", "bin/run": ("exec", b"#!/bin/sh\n"), "é/link": ("link", "../README")}
APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X"
ZIP_WINDOWS, ZIP_UNIX = 0, 3


def zip_with(entries, system, mode=0):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in entries.items():
            info = zipfile.ZipInfo(name)
            info.create_system, info.external_attr = system, mode << 16 | 0x20
            archive.writestr(info, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
async def test_tar(files, mode):
    reply = await files.upload(tar_of(TREE, mode=mode), path="new/folder")
    assert (reply.files, reply.size_bytes) == (3, 14)
    assert await files.tree(path="new/folder") == TREE


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
async def test_an_archive_as_github_makes_it(files, kind, tmp_path):
    write_tree(tmp_path, TREE)
    host_git(tmp_path, "init")
    host_git(tmp_path, "add", ".")
    host_git(tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a")
    archive = host_git(tmp_path, "archive", f"--format={kind}", "--prefix=project-main/", "HEAD")
    await files.upload(archive, unwrap=True)
    assert await files.tree() == TREE


async def test_archives_as_macos_makes_them(files):
    entries = {"app/": b"", "app/cafXX": b"1", "app/._mine": b"2", "__MACOSX/app/._a": APPLE_DOUBLE}
    unflagged = zip_with(entries, ZIP_UNIX, stat.S_IFREG | 0o644).replace(b"XX", "é".encode())
    await files.upload(unflagged, unwrap=True)
    tar = tar_of({"._app": APPLE_DOUBLE, "app/._b": APPLE_DOUBLE, "app/b": b"3"})
    await files.upload(tar, unwrap=True)
    assert await files.tree() == {"café": b"1", "._mine": b"2", "b": b"3"}


async def test_a_zip_as_windows_makes_it(files):
    archive = zip_with({"app\\empty\\": b"", "app\\src\\cafX": b"1\r\n"}, ZIP_WINDOWS)
    await files.upload(archive.replace(b"cafX", "café".encode("cp437")), unwrap=True)
    assert await files.sh("stat -c '%a %n' empty src/*") == "755 empty\n644 src/café\n"


async def test_only_a_lone_folder_is_unwrapped(files):
    dot = member(".", type=tarfile.DIRTYPE)
    await files.upload(tar_with(dot, member("./a/1")), unwrap=True)
    await files.upload(tar_of({"b/2": b"", "c/3": b""}), unwrap=True)
    await files.upload(tar_of({"4": b""}), unwrap=True)
    await files.upload(tar_of({"d/5": b""}))
    assert list(await files.tree()) == ["4", "a/1", "b/2", "c/3", "d/5"]


@pytest.mark.contract
async def test_case_21_whatever_is_saved_can_be_restored(files):
    await files.sh("""mkdir -p a/venv/bin a/empty; cd a; ln -s /usr/bin/python3 venv/bin/python
        echo x > one; ln one two; mkfifo pipe; chmod 600 one; touch -t 200102030405 one
        printf y > "$(printf 'odd\\377\\nname')" """)
    archive = await files.download(path="a")
    await files.upload(archive, path="b", unwrap=True)
    await files.upload(archive, path="b")  # over itself
    describe = "find . | sort; stat -c '%n %F %a' *; stat -c '%h %Y' two; readlink venv/bin/python"
    assert await files.sh(f"cd b; {describe}") == await files.sh(f"cd a; {describe}")
    assert await files.tree(path="b") == await files.tree(path="a")


async def test_case_21_a_member_that_escapes_refuses_the_archive(files):
    await files.sh("mkdir -p /tmp/aside; echo kept > /tmp/aside/file")
    link = member("link", type=tarfile.SYMTYPE, linkname="/tmp/aside")
    for archive in [
        tar_with(member("fine"), member("../tmp/aside/file")),
        tar_with(member("fine"), member("/tmp/aside/file")),
        tar_with(link, member("link/file")),
        tar_with(link, member("link", type=tarfile.DIRTYPE), member("link/file")),
        tar_with(link, member("hard", type=tarfile.LNKTYPE, linkname="link/file")),
        tar_with(member("hard", type=tarfile.LNKTYPE, linkname="/tmp/aside/file")),
        zip_with({"fine": b"", "..\\tmp\\aside\\file": b""}, ZIP_WINDOWS),
    ]:
        with refused("INVALID_ARGUMENT", "BAD_ARCHIVE", "Nothing was unpacked"):
            await files.upload(archive)
    assert await files.sh("ls -A; cat /tmp/aside/*") == "kept\n"


async def test_case_21_a_link_that_is_there_is_never_written_through(files):
    await files.sh("mkdir -p /tmp/beside; ln -s /tmp/beside folder; ln -s /tmp/beside/x file")
    with refused("FAILED_PRECONDITION", "ARCHIVE_CONFLICT", "/workspace/folder is a file or link"):
        await files.upload(tar_of({"a": b"", "folder/x": b"", "z": b""}))
    await files.upload(tar_of({"file": b"new"}))
    assert await files.tree() == {"file": b"new", "folder": ("link", "/tmp/beside")}
    assert await files.sh("ls -A /tmp/beside") == ""


async def test_case_21_the_unpacked_size_is_capped(stub):
    async with new_workspace(stub, limits=pb.Limits(disk_bytes=32 * MIB)) as files:
        header_alone = member("huge", size=2**40)[0].tobuf()
        for bomb in (header_alone, zip_with({"zeros": bytes(33 * MIB)}, ZIP_UNIX)):
            with refused("RESOURCE_EXHAUSTED", "ARCHIVE_TOO_LARGE", "33,554,432"):
                await files.upload(bomb)
        with refused("RESOURCE_EXHAUSTED", "DISK_LIMIT"):
            await files.write("big", bytes(33 * MIB))
        assert await files.sh("ls -A") == ""


async def test_what_is_no_whole_archive_is_refused(files):
    tar = tar_of({"a": b"a" * 512, "b": random.Random(1).randbytes(5000)})
    packed = gzip.compress(tar)
    for data in [
        b"",
        b"<html>Not Found</html>" * 100,
        gzip.compress(b"just text"),
        tar[:1024],
        tar[:3000],
        tar[:1024] + b"damage" + tar[1030:],
        packed[:-20],
        packed[:-8] + bytes(8),
        zip_with({"a": b"a"}, ZIP_UNIX)[:-10],
        tar_with(member("a", pax_headers={"comment": "x" * 2 * MIB}), mode="w:gz"),
    ]:
        with refused("INVALID_ARGUMENT", "BAD_ARCHIVE", "not a whole tar"):
            await files.upload(data)
    assert await files.sh("ls -A") == ""


async def test_case_22_an_upload_belongs_to_the_sandboxs_user(stub, tmp_path):
    write_tree(tmp_path, {"a": b"one\n"})
    host_git(tmp_path, "init", "--template=")
    host_git(tmp_path, "add", ".")
    foreign = [member(name, data, uid=4321, gid=4321) for name, data in read_tree(tmp_path).items()]
    folders = [member(name, type=tarfile.DIRTYPE, mode=0o555) for name in (".", ".git/refs")]
    async with new_workspace(stub, image=DEBIAN_IMAGE) as files:
        await files.upload(tar_with(*folders, *foreign))
        base = await files.snapshot()
        await files.edit("a", "one", "two")
        await files.sh("""git config --global user.name a
            git config --global user.email a@example.com; git commit -am two""")
        assert (await files.sections(base))[b"a"].endswith(b"-one\n+two\n")
