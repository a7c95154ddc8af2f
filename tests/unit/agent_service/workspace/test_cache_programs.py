"""The setup cache's programs, on a folder of this machine."""

import os
import tarfile

import pytest

from agent_service.workspace.cache.programs import downloads, inventory, origin, traces
from tests.support.folders import commit, contents, git, repository, write


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "FOLDER", str(tmp_path))
    monkeypatch.setattr(inventory, "INCOMING", str(tmp_path / "incoming"))
    monkeypatch.setattr(inventory, "_INVENTORY", str(tmp_path / "inventory"))
    monkeypatch.setattr(downloads, "ARCHIVE", str(tmp_path / "archive"))
    (folder := tmp_path / "workspace").mkdir()
    monkeypatch.chdir(folder)
    return folder


def test_gits_index_counts_by_what_is_staged_and_not_by_the_files_times(folder):
    repository(folder, {"a": "1", "long/" * 9 + "name": "2", "eight.ch": "3"})
    git(write(folder, {"b": "4"}), "add", "--intent-to-add", "b")
    before, raw = inventory.survey(), (folder / ".git/index").read_bytes()
    for name in ("a", "eight.ch"):
        os.utime(folder / name, (1, 1))
    git(folder, "status")

    assert (folder / ".git/index").read_bytes() != raw and inventory.survey() == before
    git(folder, "update-index", "--chmod=+x", "eight.ch")
    assert inventory.survey()["content"] != before["content"]


def test_a_name_that_is_not_unicode_is_found_as_the_service_writes_it(folder):
    path = folder / os.fsdecode(b"caf\xe9")
    found = []
    for text in ("1", "2"):
        path.write_text(text)
        inventory.survey()
        found.append(inventory.fingerprints(["caf\ufffd"]))

    assert found[0] != found[1]


def test_an_update_gives_the_incoming_workspace_and_keeps_the_set_ups_work(folder, monkeypatch):
    incoming = repository(folder.with_name("incoming"), {"read": "1", "other": "1"})
    git(incoming, "branch", "topic/a")
    head = commit(incoming, "Later", {"other": "2"})
    monkeypatch.chdir(incoming)
    wanted = inventory.survey()
    monkeypatch.chdir(repository(folder, {"read": "1", "other": "1"}))
    git(folder, "branch", "topic")
    assert inventory.survey()["layout"] == wanted["layout"]
    write(folder, {"read": "by the set-up", "made": "1"})

    assert inventory.update() == wanted["content"]
    assert {name: text for name, (_, text) in contents(folder).items()} == {
        "read": b"by the set-up",
        "made": b"1",
        "other": b"2",
    }
    assert git(folder, "rev-parse", "HEAD").decode().strip() == head
    assert git(folder, "branch", "--list", "topic*").split() == [b"topic/a"]


@pytest.mark.parametrize(
    ("text", "any_file"),
    [
        *((text, True) for text in ("[ a -nt b ] || gen", "du -s .", "ls -l", "wc -c <a")),
        *((text, True) for text in ("find . -newer x", "cp -ru a b", "os.path.getmtime(p)")),
        *((text, False) for text in ("curl -s x | wc -l", "ls a; cp -r a b", "npm i stat-mode")),
    ],
)
def test_a_command_or_script_that_goes_by_sizes_or_times_may_depend_on_any_file(
    folder, text, any_file
):
    write(folder, {"prepare": f"#!/bin/sh\n{text}\n"})

    assert (traces.looked_at([text], []) is None) == any_file
    assert (traces.looked_at(["./prepare"], ["prepare"]) is None) == any_file


@pytest.mark.parametrize(
    ("command", "name", "text"),
    [
        ("npm install", "sizes.js", "write(fs.statSync('data').size)"),
        ("npm install", "tools/sizes.ts", "const { size } = await stat(path)"),
        ("pip install -e .", "setup.py", "size = os.stat('data')[6]"),
        ("bundle install", "gen.rb", "File.size('data')"),
        ("composer install", "gen.php", "filemtime('data');"),
        ("go generate", "gen.go", 'info, _ := os.Stat("data")'),
        ("sh tools/prepare", "tools/prepare", "wc --bytes data"),
        ("make", "Makefile", "size:\n\tdu -sb assets >size"),
    ],
)
def test_so_may_a_program_of_another_kind_that_the_set_up_read(folder, command, name, text):
    write(folder, {name: text})

    assert traces.looked_at([command], [name]) is None


@pytest.mark.parametrize(
    ("makefile", "expected"),
    [
        ("deps:\n\tpip install -r requirements.txt\n", []),
        ("all: parser.c\n", ["parser.c", "parser.y"]),
        ("gen/%_pb2.go: %.proto\n", ["api/a.proto"]),
        ("out: $(shell find src)\n", None),
        ("out: $(wildcard api/*)\n", None),
    ],
)
def test_make_looks_at_the_files_that_it_names(folder, makefile, expected):
    names = ("parser.c", "parser.y", "api/a.proto", "app.py")
    write(folder, dict.fromkeys(names, "1") | {"Makefile": makefile})
    found = traces.looked_at(["make"], ["Makefile"])

    assert (found and sorted(found)) == expected


def test_a_published_commit_counts_at_the_tip_and_on_its_own_branch(folder):
    repository(folder, {"a": "1"})
    commit(folder, "A message is no header\n\nworkcell-branch fix", {"a": "2"})
    assert not origin.is_published(["git"])

    marked = git(folder, "cat-file", "commit", "HEAD").replace(
        b"\n\n", "\nworkcell-branch fix/é\n\n".encode(), 1
    )
    (path := folder.with_name("commit")).write_bytes(marked)
    published = git(folder, "hash-object", "-t", "commit", "-w", str(path)).decode().strip()
    git(folder, "checkout", "-q", published)
    assert origin.is_published(["git"])

    commit(folder, "A person's", {"a": "3"})
    for branch, expected in (("fix/é", True), ("merged", False)):
        git(folder, "checkout", "-qb", branch)
        assert origin.is_published(["git"]) == expected


def test_only_downloads_are_packed(folder, monkeypatch):
    kept = [
        ".cache/pip/http-v2/a/body",
        ".cache/uv/archive-v0/fetched/a.py",
        ".m2/repository/org/other/1/other.jar",
        ".npm/_cacache/index",
    ]
    left = [
        ".cache/pip/wheels/a/own.whl",
        ".cache/uv/archive-v0/built/own.py",
        ".m2/repository/org/own/maven-metadata-local.xml",
        ".m2/repository/org/own/1/own.jar",
        ".m2/repository/org/gone/gone.pom.lastUpdated",
        *(".m2/settings.xml", ".npmrc", ".npm/_logs/log", ".local/lib/installed.py"),
    ]
    monkeypatch.setenv("HOME", str(write(folder, dict.fromkeys(left, "1"))))
    write(folder, dict.fromkeys(kept, "1"))
    (link := folder / ".cache/uv/wheels-v5/pypi/a/1").parent.mkdir(parents=True)
    link.symlink_to(folder / ".cache/uv/archive-v0/fetched")

    assert downloads.has_any() and not downloads.pack(100)
    assert downloads.pack(10**6) == str(folder)
    with tarfile.open(downloads.ARCHIVE) as archive:
        assert sorted(archive.getnames()) == sorted([*kept, ".cache/uv/wheels-v5/pypi/a/1"])
