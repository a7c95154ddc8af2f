"""Writing, reading, listing and searching."""

import asyncio
import hashlib
import random

import pytest

from tests.support.services import eventually
from tests.support.workspace import refused, tar_of
from workcell.sandbox import v1 as pb

MIB = 1024 * 1024


@pytest.mark.parametrize("size", [0, 5 * MIB + 1, 100 * MIB])
async def test_case_15_a_file_passes_the_message_limit(files, size):
    data = (random.Random(size).randbytes(MIB + 1) * 100)[:size]
    reply = await files.write("new/folder/big", data)
    assert (reply.size_bytes, reply.created) == (size, True)
    assert hashlib.sha256(data).hexdigest() in await files.sh("sha256sum new/folder/big")
    is_intact = await files.read("/workspace/new/folder/big") == data
    assert is_intact


async def test_case_16_content_is_never_an_argument(files):
    script = b"# %s\necho ran\n" % (b"x" * 200 * 1024)
    for path in ("/workspace/script", "/dev/shm/script"):
        await files.write(path, script, allow_outside_workspace=True)
        assert await files.sh(f"sh {path}; rm {path}") == "ran\n"


@pytest.mark.contract
async def test_a_part_of_a_file(files):
    await files.write("f", b"0123456789")
    assert await files.read("f", offset=2, max_bytes=3) == b"234"
    assert await files.read("f", offset=8, max_bytes=2**64 - 1) == b"89"
    assert await files.read("f", offset=2**64 - 1) == b""


@pytest.mark.contract
async def test_case_19_a_write_keeps_the_mode_unless_it_names_one(files):
    await files.write("plain", b"")
    await files.write("none", b"", mode=0)
    await files.write("script", b"one", mode=0o750)
    assert not (await files.write("script", b"two")).created
    assert await files.sh("stat -c %a plain none script") == "644\n0\n750\n"


@pytest.mark.contract
async def test_case_20_no_path_leads_out_of_the_workspace(files):
    await files.sh("""mkdir -p /tmp/out; echo kept > /tmp/out/file
        ln -s /tmp/out/file note; ln -s /tmp/out/missing dangling; ln -s /tmp/out folder""")
    for path in ("note", "dangling", "folder/new", "../tmp/out/file", "/tmp/out", "/workspace2"):
        for attempt in (
            lambda path: files.write(path, b"lost"),
            lambda path: files.read(path),
            lambda path: files.edit(path, "kept", "lost"),
            lambda path: files.upload(tar_of({"file": b"lost"}), path=path),
            lambda path: files.download(path=path),
            lambda path: files.call("ListDirectory", path=path),
            lambda path: files.call("Glob", pattern="*", path=path),
            lambda path: files.call("Grep", pattern="kept", path=path),
        ):
            with refused("PERMISSION_DENIED", "OUTSIDE_WORKSPACE", path):
                await attempt(path)
    assert await files.sh("ls -A /tmp/out") == "file\n"
    assert await files.read("note", allow_outside_workspace=True) == b"kept\n"


async def test_a_link_within_the_workspace_is_followed_and_stays_a_link(files):
    await files.upload(tar_of({"src/real": b"old", "alias": ("link", "src/real")}))
    await files.write("alias", b"new")
    assert await files.tree() == {"src/real": b"new", "alias": ("link", "src/real")}


async def test_case_20_the_wrong_kind_of_file_is_refused_at_once(files):
    await files.sh("mkfifo pipe; mkdir folder; touch file secret; chmod 0 secret; ln -s loop loop")
    for path, reason in [
        ("pipe", "NOT_A_FILE"),
        ("folder", "NOT_A_FILE"),
        (".", "NOT_A_FILE"),
        ("file/below", "NOT_A_DIRECTORY"),
        ("loop", "SYMLINK_LOOP"),
    ]:
        with refused("FAILED_PRECONDITION", reason, path):
            await files.read(path)
        with refused("FAILED_PRECONDITION", reason, path):
            await files.write(path, b"")
    with refused("FAILED_PRECONDITION", "NOT_A_FILE"):
        await files.call("Grep", pattern="x", path="pipe")
    with refused("PERMISSION_DENIED", "FILE_ACCESS", "secret"):
        await files.read("secret")


async def test_a_missing_file_is_not_a_missing_sandbox(files):
    for attempt in (
        lambda: files.read("no/such"),
        lambda: files.edit("no/such", "a", "b"),
        lambda: files.download(path="no/such"),
        lambda: files.call("ListDirectory", path="no/such"),
        lambda: files.call("Glob", pattern="*", path="no/such"),
        lambda: files.call("Grep", pattern="x", path="no/such"),
    ):
        with refused("NOT_FOUND", "FILE_NOT_FOUND", "no/such does not exist"):
            await attempt()


async def test_bad_requests(files):
    for path, reason in [("", "MISSING_FIELD"), ("a\0b", "BAD_FIELD"), ("n" * 300, "BAD_PATH")]:
        with refused("INVALID_ARGUMENT", reason):
            await files.write(path, b"")
    with refused("INVALID_ARGUMENT", "BAD_MODE"):
        await files.write("f", b"", mode=0o100644)
    with refused("INVALID_ARGUMENT", "MISSING_FIELD"):
        await files.stub.WriteFile([])
    with refused("INVALID_ARGUMENT", "BAD_PAGE_TOKEN"):
        await files.call("ListDirectory", page_token="made up")
    assert await files.tree() == {}


async def test_an_upload_that_is_cut_off_changes_nothing(files):
    await files.write("f", b"old")

    async def names_are(count):
        return len((await files.call("ListDirectory")).entries) == count

    for _ in range(10):
        call = files.stub.WriteFile()
        await call.write(pb.WriteFileRequest(sandbox_id=files.id, path="f", data=b"half of the"))
        await eventually(lambda: names_are(2))  # its draft
        call.cancel()
        await eventually(lambda: names_are(1))
        assert await files.read("f") == b"old"


async def test_writes_at_once_never_mix(files):
    versions = [bytes([letter]) * MIB for letter in b"abcd"]
    await asyncio.gather(*(files.write("f", version) for version in versions))
    assert list(await files.tree()) == ["f"]
    assert versions.count(await files.read("f")) == 1


@pytest.mark.contract
async def test_a_listing_describes_each_name_and_pages(files):
    await files.upload(
        tar_of({"b": ("exec", b"123"), "a/x": b"", "c": ("link", "b"), "\udcff": b""})
    )
    await files.sh("mkfifo -m 600 d")
    first = await files.call("ListDirectory", page_size=4)
    assert [(e.name, e.kind, e.size_bytes, e.mode, e.link_target) for e in first.entries] == [
        ("a", pb.FILE_KIND_DIRECTORY, 0, 0o755, ""),
        ("b", pb.FILE_KIND_FILE, 3, 0o755, ""),
        ("c", pb.FILE_KIND_SYMLINK, 0, 0o777, "b"),
        ("d", pb.FILE_KIND_OTHER, 0, 0o600, ""),
    ]
    last = await files.call("ListDirectory", page_size=1, page_token=first.next_page_token)
    assert ([entry.name for entry in last.entries], last.next_page_token) == (["\ufffd"], "")


async def test_long_answers_stay_under_a_mebibyte(files):
    names = [f"{number:04}{'n' * 250}" for number in range(4200)]
    await files.upload(tar_of(dict.fromkeys(names, b"needle\n")))
    page = await files.call("ListDirectory", page_size=10**6)
    rest = await files.call("ListDirectory", page_size=10**6, page_token=page.next_page_token)
    assert [entry.name for entry in [*page.entries, *rest.entries]] == names
    paths = await files.call("Glob", pattern="*", max_results=10**6)
    lines = await files.call("Grep", pattern="needle", max_results=10**6)
    assert paths.truncated and lines.truncated
    assert all(MIB / 2 < reply.ByteSize() < MIB for reply in (page, paths, lines))


PROJECT = {
    ".gitignore": b"*.log\n/src/made.py\nbuild/\n",
    ".git/config": b"needle\n",
    ".github/ci.yml": b"needle\n",
    ".ignore": b"top.py\n",
    "build/out.py": b"needle\n",
    "debug.log": b"needle\n",
    "image.png": b"needle\0\n",
    "odd\n:1:name": b"caf\xe9 needle\n",
    "src/a.py": b"hay\r\nNeedle\r\n\tneedle\r\n",
    "src/deep/b.py": b"needle " + b"x" * 100_000,
    "src/made.py": b"needle\n",
    "top.py": b"--needle\n",
}


@pytest.mark.contract
async def test_glob(files):
    await files.upload(tar_of(PROJECT))
    sources = ["src/a.py", "src/deep/b.py"]
    for pattern, path, expected in [
        ("*.py", "", [*sources, "top.py"]),
        ("src/**/*.py", "", sources),
        ("/workspace/src/*.py", "", ["src/a.py"]),
        ("./*.py", "", ["top.py"]),
        ("**/*", "src", sources),
        ("deep/*", "/workspace/src/", ["src/deep/b.py"]),
        ("*.{yml,log}", "", [".github/ci.yml"]),
        ("config", "", []),
    ]:
        reply = await files.call("Glob", pattern=pattern, path=path)
        assert (reply.paths, reply.truncated) == (expected, False), pattern
    reply = await files.call("Glob", pattern="*.py", max_results=2)
    assert (reply.paths, reply.truncated) == (sources, True)
    with refused("INVALID_ARGUMENT", "BAD_PATTERN", "unclosed"):
        await files.call("Glob", pattern="[a")


@pytest.mark.contract
async def test_grep(files):
    await files.upload(tar_of(PROJECT))

    async def grep(pattern, **fields):
        reply = await files.call("Grep", pattern=pattern, **fields)
        return [(match.path, match.line_number, match.text) for match in reply.matches]

    assert await grep("needle") == [
        (".github/ci.yml", 1, "needle"),
        ("odd\n:1:name", 1, "caf\ufffd needle"),
        ("src/a.py", 3, "\tneedle"),
        ("src/deep/b.py", 1, "needle " + "x" * 493 + "…"),
        ("top.py", 1, "--needle"),
    ]
    assert await grep("^needle$", ignore_case=True, glob="*.py") == [("src/a.py", 2, "Needle")]
    assert await grep("--needle") == [("top.py", 1, "--needle")]
    assert await grep("needle", path="debug.log") == [("debug.log", 1, "needle")]
    assert await grep("needle", path="image.png") == []
    reply = await files.call("Grep", pattern="needle", max_results=2)
    assert (len(reply.matches), reply.truncated) == (2, True)
    with refused("INVALID_ARGUMENT", "BAD_PATTERN", "unclosed group"):
        await grep("needle(")
