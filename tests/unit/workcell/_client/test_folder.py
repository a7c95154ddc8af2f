import os
import tarfile

import pytest

from tests.support.folders import git, repository, write
from workcell._client.folder import MAX_FOLDER_BYTES, pack
from workcell.errors import InvalidArgumentError


def packed(folder):
    with pack(folder) as result:
        result.archive.seek(0)
        with tarfile.open(fileobj=result.archive) as tar:
            assert tar.getnames()[0] == "."
            return {
                member.name: member.linkname or tar.extractfile(member).read()
                for member in tar.getmembers()[1:]
                if not member.isdir() and ".git" not in member.name.split("/")
            }


def test_a_repository_goes_as_it_is_on_disk_without_what_git_ignores(tmp_path):
    repository(tmp_path, {".gitignore": "*.log\n", "kept.log": "tracked", "a": "old", "gone": "x"})
    write(tmp_path, {"a": "edited", "new dir/ü\n.txt": "new", "debug.log": "x", "private": "x"})
    write(tmp_path, {".git/info/exclude": "private\n"})
    (tmp_path / "gone").unlink()
    assert packed(tmp_path) == {
        ".gitignore": b"*.log\n",
        "a": b"edited",
        "kept.log": b"tracked",
        "new dir/ü\n.txt": b"new",
    }


def test_an_env_file_goes_only_if_it_is_tracked_or_an_example(tmp_path):
    repository(tmp_path, {"fixtures/.env": "tracked"})
    write(tmp_path, dict.fromkeys([".env", "api/.env", ".env.local", ".env.example"], "KEY=1"))
    assert set(packed(tmp_path)) == {"fixtures/.env", ".env.example"}


def test_a_folder_that_is_no_repository_keeps_its_ignore_rules(tmp_path):
    files = [".env", "build/out", "src/app.py", "src/__pycache__/app.pyc", ".venv/bin/python"]
    write(tmp_path, {".gitignore": "\ufeffbuild/\r\n"} | dict.fromkeys(files, ""))
    assert set(packed(tmp_path)) == {".gitignore", "src/app.py"}
    assert not (tmp_path / ".git").exists()


def test_a_subfolder_obeys_the_rules_above_it(tmp_path):
    repository(tmp_path, {".gitignore": "*.key\n", "api/app.py": "", "web/index.js": ""})
    write(tmp_path, {"api/server.key": "secret", "api/new.py": ""})
    assert set(packed(tmp_path / "api")) == {"app.py", "new.py"}


def test_a_project_in_an_ignored_folder_stands_alone(tmp_path):
    repository(tmp_path, {".gitignore": "scratch/\n"})
    write(tmp_path, {"scratch/project/app.py": ""})
    assert set(packed(tmp_path / "scratch/project")) == {"app.py"}


def test_submodules_and_nested_repositories_go_as_plain_files(tmp_path):
    library = repository(tmp_path / "library", {"lib.py": "", ".gitignore": "*.o\n"})
    project = repository(tmp_path / "project", {"app.py": ""})
    git(project, "submodule", "add", library, "vendor")
    git(project, "submodule", "add", library, "unused")
    git(project, "submodule", "deinit", "--force", "unused")
    write(project, {"vendor/lib.o": "", "vendor/.env": ""})
    repository(project / "nested", {"tool.py": ""})
    expected = {"app.py", ".gitmodules", "vendor/lib.py", "vendor/.gitignore", "nested/tool.py"}
    assert set(packed(project)) == expected


def test_nothing_that_the_repository_names_is_run(tmp_path):
    project = repository(tmp_path / "project", {"a": "1", ".gitattributes": "* filter=mark\n"})
    hook = write(tmp_path, {"hook": f"#!/bin/sh\ntouch {tmp_path}/ran\n"}) / "hook"
    hook.chmod(0o755)
    for key in ("core.fsmonitor", "filter.mark.clean", "filter.mark.smudge"):
        git(project, "config", key, hook)
    write(project, {"a": "2"})
    assert packed(project)["a"] == b"2"
    assert not (tmp_path / "ran").exists()
    git(project, "status")
    assert (tmp_path / "ran").exists()


def test_links_are_never_followed(tmp_path):
    outside = write(tmp_path / "outside", {"config": "secret"})
    project = repository(tmp_path / "project", {"etc/config": "tracked"})
    git(project, "mv", "etc", "old")
    git(project, "reset", "--quiet")
    (project / "etc").symlink_to(outside)
    os.mkfifo(project / "pipe")
    assert packed(project) == {"etc": str(outside), "old/config": b"tracked"}


def test_a_missing_or_huge_folder_is_refused(tmp_path):
    with pytest.raises(InvalidArgumentError, match="is not a folder"):
        pack(tmp_path / "missing")
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(MAX_FOLDER_BYTES + 1)
    with pytest.raises(InvalidArgumentError, match="gitignore"):
        pack(tmp_path)
