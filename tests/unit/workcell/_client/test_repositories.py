"""The `.git` that goes with a folder, as git itself reads it once the upload is unpacked."""

import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.folders import commit, contents, git, repository, write
from workcell._client import repositories
from workcell._client.folder import pack
from workcell._client.outer_rules import outer_ignores
from workcell._common.history import ancestors
from workcell._common.history.git import Git

KEY = "ghp_" + "a1" * 18


@pytest.fixture
def upload(tmp_path):
    def unpacked(folder):
        copy = Path(tempfile.mkdtemp(dir=tmp_path))
        with pack(folder) as packed:
            packed.archive.seek(0)
            with tarfile.open(fileobj=packed.archive) as tar:
                tar.extraction_filter = lambda member, _: member
                tar.extractall(copy)
        if (copy / ".git/HEAD").exists():
            assert git(copy, "fsck", "--unreachable", "--no-progress") == b""
        return copy

    return unpacked


@pytest.fixture
def project(tmp_path):
    folder = repository(tmp_path / "project", {"a": "1\n", "pkg/b": "b\n"})
    git(folder, "tag", "--annotate", "--message", "First", "v1")
    commit(folder, "Second", {"a": "2\n"})
    return folder


def log(folder):
    return git(folder, "log", "--format=%s").decode().splitlines()


def status(folder):
    return git(folder, "status", "--porcelain").decode().splitlines()


def everything(folder):
    """All that the repository's objects and other files hold."""
    files = (path.read_bytes() for path in (folder / ".git").rglob("*") if path.is_file())
    return git(folder, "cat-file", "--batch-all-objects", "--batch") + b"".join(files)


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_git_answers_as_it_does_in_the_folder(tmp_path, upload, algorithm):
    git(tmp_path, "init", f"--object-format={algorithm}", "--initial-branch=fix/ü", "project")
    project = repository(tmp_path / "project", dict.fromkeys("abcd", "1\n"))
    git(project, "tag", "--annotate", "--message", "First", "v1")
    commit(project, "Second", {"a": "2\n"})
    write(project, {"a": "edited\n", "b": "staged\n", "added": "", "new\nfile": ""})
    git(project, "add", "b", "added")
    git(project, "rm", "c")
    (project / "d").unlink()
    before = contents(project), (project / ".git/index").read_bytes()

    copy = upload(project)

    assert (contents(project), (project / ".git/index").read_bytes()) == before
    for command in (
        "diff-files --name-only",  # plumbing, which trusts the index as it finds it
        "log --decorate --stat",
        "status",
        "diff",
        "diff --staged",
        "describe --dirty",
        "ls-files",
        "blame HEAD a",
        "rev-parse --is-shallow-repository",
    ):
        assert git(copy, *command.split()) == git(project, *command.split())
    git(copy, "checkout", "--", "a")
    assert (copy / "a").read_text() == "2\n"


def test_nothing_goes_but_the_ancestors_and_their_tags(project, upload):
    commit(project, "PRIVATE later", {"a": "PRIVATE"})
    git(project, "tag", "PRIVATE-tag")
    git(project, "branch", "PRIVATE-branch")
    git(project, "gc")
    git(project, "reset", "--hard", "HEAD~")
    git(project, "replace", "HEAD~", "PRIVATE-tag")
    git(project, "tag", "PRIVATE-file", "PRIVATE-tag:a")
    git(write(project, {"a": "PRIVATE stash"}), "stash")
    git(write(project, {"a": "PRIVATE staged"}), "add", "a")
    git(project, "notes", "add", "--message", "PRIVATE note")
    git(project, "remote", "add", "origin", "https://me:PRIVATE@example.com/project")
    git(project, "config", "core.eol", "PRIVATE")
    write(project, {"a": "3\n", ".git/hooks/pre-commit": "PRIVATE", ".git/info/exclude": "PRIVATE"})

    copy = upload(project)

    assert b"PRIVATE" not in everything(copy)
    assert (log(copy), git(copy, "tag")) == (["Second", "Start"], b"v1\n")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "A=hunter22"),
        ("config/secrets.yml", "a: hunter22"),
        ("local/notes", "hunter22"),
        ("a", f"token = '{KEY}'  # hunter22"),
        ("a", "-----BEGIN PRIVATE KEY-----\n" + "hunter22" * 8),
        ("a", "postgres://app:hunter22hunter22@db/app"),
        ("a", "password = 'moved-hunter22'"),
    ],
)
@pytest.mark.parametrize("is_committed", [True, False])
def test_history_ends_before_a_secret_that_has_gone(project, upload, name, text, is_committed):
    commit(project, "Oops", {name: text})
    git(project, "rm", "--cached", name)
    write(project, {"a": "3\n", ".gitignore": "local/\n", ".env": "DB_PASSWORD=moved-hunter22"})
    if name == "config/secrets.yml":
        (project / name).unlink()
    git(project, "add", "a", ".gitignore")
    if is_committed:
        git(project, "commit", "--message", "Mend")
        commit(project, "Later", {"a": "4\n"})

    copy = upload(project)

    assert b"hunter22" not in everything(copy)
    assert log(copy) == ["Later", "Mend"] if is_committed else len(log(copy)) == 1
    assert git(copy, "tag") == b""


def test_a_key_that_the_files_still_have_costs_no_history(project, upload):
    commit(project, "Add", {"fixture": KEY, "old.py": "task-" + "a1" * 20, ".env": "PORT=1"})
    git(project, "mv", "fixture", "moved")
    git(project, "rm", "old.py")
    commit(project, "Move", {"moved": f"{KEY}\n", ".env": "PORT=2"})
    assert log(upload(project)) == ["Move", "Add", "Second", "Start"]


def test_history_is_bounded_in_commits_and_in_bytes(project, upload, monkeypatch):
    commit(project, "Large", {"a": "x" * 5000})
    commit(project, "Small", {"a": "3"})
    commit(project, "Last", {"a": "4"})
    monkeypatch.setattr(ancestors, "MAX_OLDER_BYTES", 4000)
    assert log(upload(project)) == ["Last", "Small"]
    git(project, "config", "workcell.maxCommits", "1")
    assert log(upload(project)) == ["Last"]
    git(project, "config", "workcell.maxCommits", "0")
    assert not (upload(project) / ".git").exists()
    git(project, "config", "--unset", "workcell.maxCommits")
    monkeypatch.setattr(repositories, "MAX_COMMITTED_BYTES", 1)
    assert not (upload(project) / ".git").exists()


def test_a_merge_keeps_both_parents_or_neither(project, upload):
    git(project, "checkout", "-b", "side", "HEAD~")
    commit(project, "Side", {"c": ""})
    git(project, "tag", "on-side")
    git(project, "checkout", "-")
    git(project, "merge", "--message", "Merge", "side")
    git(project, "config", "workcell.maxCommits", "3")
    assert sorted(log(upload(project))) == ["Merge", "Second", "Side"]
    git(project, "config", "workcell.maxCommits", "2")
    assert log(upload(project)) == ["Merge"]


def test_a_part_is_one_commit_with_only_that_part(project, upload):
    rules = {".gitignore": "/pkg/dist/\n", ".gitattributes": "pkg/*.bat text eol=crlf\n"}
    commit(project, "PRIVATE", {"PRIVATE": "PRIVATE", "pkg/run.bat": "a\r\n"} | rules)
    copy = upload(write(project / "pkg", {"b": "2\n"}))

    write(copy, {"dist/new.js": "", "run.bat": "a\r\n"})
    assert (len(log(copy)), status(copy)) == (1, [" M b"])
    assert git(copy, "ls-files") == b"b\nrun.bat\n"
    assert b"PRIVATE" not in everything(copy)


@pytest.mark.parametrize(
    ("making", "commits"),
    [
        ("worktree add --detach {copy}", 2),
        ("clone --shared . {copy}", 2),
        ("clone --depth=1 file://{project} {copy}", 1),
        ("clone --filter=blob:none file://{project} {copy}", 1),
        ("clone --filter=tree:0 file://{project} {copy}", 1),
        ("clone --filter=blob:none --sparse file://{project} {copy}", 1),
        ("clone --sparse . {copy}", 1),
        ("clone --config core.autocrlf=true . {copy}", 2),
    ],
)
def test_every_kind_of_checkout(project, upload, tmp_path, monkeypatch, making, commits):
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    git(project, "config", "uploadpack.allowFilter", "true")
    git(project, *making.format(project=project, copy=tmp_path / "checkout").split())
    copy = upload(tmp_path / "checkout")

    (copy / "a").touch()
    assert (len(log(copy)), status(copy)) == (commits, [])
    assert b"+2" in git(copy, "log", "--patch")


def test_a_repository_with_no_commit_and_a_folder_with_no_repository(tmp_path, upload):
    folder = write(tmp_path / "project", {"a": "1", "b": "2"})
    assert not (upload(folder) / ".git").exists()
    git(folder, "init")
    git(folder, "add", "a")
    assert status(upload(folder)) == ["A  a", "?? b"]


def test_a_git_file_does_not_bring_in_another_repository(project, upload, tmp_path):
    folder = write(tmp_path / "download", {".git": f"gitdir: {project}/.git\n", "a": "mine"})
    assert not (upload(folder) / ".git").exists()


@pytest.mark.parametrize("link", ["refs", "refs/heads/side", "packed-refs"])
def test_nor_does_a_link_to_its_refs(project, upload, tmp_path, link):
    git(project, "branch", "side")
    if link == "packed-refs":
        git(project, "pack-refs", "--all")
    folder = write(tmp_path / "download", {"a": "mine"})
    git(folder, "init", "--initial-branch=side")
    write(folder, {".git/objects/info/alternates": f"{project}/.git/objects\n"})
    shutil.rmtree(folder / ".git" / link, ignore_errors=True)
    (folder / ".git" / link).symlink_to(project / ".git" / link)

    assert not (upload(folder) / ".git").exists()


def test_a_submodule_is_in_place_and_runs_nothing(project, upload, tmp_path):
    library = repository(tmp_path / "library", {"lib": "1", ".gitattributes": "* filter=mark\n"})
    for name in ("vendor", "unused"):
        git(project, "submodule", "add", library, name)
    commit(project, "Add submodules", {})
    git(project, "submodule", "deinit", "--force", "unused")
    git(project / "vendor", "config", "filter.mark.clean", f"touch {tmp_path}/ran; cat")
    (project / "vendor/lib").touch()

    copy = upload(project)

    assert not (tmp_path / "ran").exists()
    git(copy, "submodule", "update", "--init", "vendor")
    assert (status(copy), log(copy / "vendor")) == ([], ["Start"])


def test_git_does_not_put_an_lfs_pointer_in_place_of_its_content(project, upload):
    oid = hashlib.sha256(b"content").hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize 7\n"
    commit(
        project, "Add", {".gitattributes": "*.bin filter=lfs", "a.bin": pointer, "b.bin": pointer}
    )
    copy = upload(write(project, {"a.bin": "content", "b.bin": "edited"}))

    assert status(copy) == [" M b.bin"]
    for command in ("stash", "checkout -- .", "reset --hard"):
        git(copy, *command.split())
    assert (copy / "a.bin").read_text() == "content"


def test_a_commit_changes_no_fingerprint(project):
    with pack(write(project, {"a": "3", "new": ""})) as first:
        commit(project, "Third", {"a": "3", "new": ""})
        with pack(project) as second:
            assert first.fingerprints == second.fingerprints
            assert (first.uncommitted, second.uncommitted) == ({"a", "new"}, set())


PATTERNS = st.builds(
    lambda start, parts, end: start + "/".join(parts) + end,
    st.sampled_from(["", "", "/", "!", "!/"]),
    st.lists(st.sampled_from(["a", "b", "c", "*", "**", "[ab]", "?"]), min_size=1, max_size=4),
    st.sampled_from(["", "/", " ", "\r"]),
)


@settings(max_examples=60)
@given(st.lists(PATTERNS, max_size=4), st.lists(PATTERNS, max_size=2))
def test_rules_from_above_ignore_what_they_did_there(top, middle):
    paths = ["a", "b/a", "b/c", "c/a/b", "c/c"]

    def ignored(folder, names):
        command = ("check-ignore", "--no-index", "-z", "--stdin")
        return Git(folder).fields(*command, given=names, may_find_none=True)

    with tempfile.TemporaryDirectory() as name:
        root = write(Path(name), {f"a/b/{path}": "" for path in paths})
        write(root, {".gitignore": "\n".join([*top, ""]), "a/.gitignore": "\n".join([*middle, ""])})
        subprocess.run(["git", "init", "-q", "--template=", root], check=True)
        if ignored(root, ["a/b"]):  # then it is uploaded as a folder of its own
            return
        expected = ignored(root / "a/b", paths)
        subprocess.run(["git", "init", "-q", "--template=", root / "a/b"], check=True)
        write(root, {"a/b/.git/info/exclude": outer_ignores(root / "a/b", "a/b/")})
        assert ignored(root / "a/b", paths) == expected
