import shutil
import subprocess

import pytest

from tests.support.folders import contents, git, repository, write
from workcell._client.folder import fingerprints
from workcell.errors import FailedPreconditionError
from workcell_cli.patches import Checkout, apply_command

FILES = {"a.txt": "one\r\n", "dir/b.bin": b"\0\1", "old": "x\n", "swap": "file\n"}
CHANGES = {"a.txt": "two \r\n", "dir/b.bin": b"\0\2", "new/deep/c": "c\n", "swap/inner": "dir\n"}


@pytest.fixture
def change(tmp_path):
    """A patch from FILES, and the folder that it should give."""
    after = repository(tmp_path / "after", FILES)
    (after / "old").unlink()
    (after / "swap").unlink()
    write(after, CHANGES)
    (after / "link").symlink_to("a.txt")
    (after / "dir/b.bin").chmod(0o755)
    git(after, "add", "--all")
    return git(after, "diff", "--cached", "--binary", "--no-renames"), contents(after)


def checkout(folder):
    return Checkout(folder, fingerprints(folder))


def test_a_patch_applies_byte_for_byte_in_a_subfolder_whatever_git_would_convert(tmp_path, change):
    files = {f"api/{name}": content for name, content in FILES.items()}
    project = repository(tmp_path / "project", files)
    write(project, {".gitattributes": "*.txt text eol=lf\n"})
    git(project, "config", "apply.whitespace", "fix")
    checkout(project / "api").apply(change[0])
    assert contents(project / "api") == change[1]


def test_the_command_that_is_offered_works_in_a_subfolder(tmp_path, change):
    project = repository(tmp_path / "my project", {f"api/{k}": v for k, v in FILES.items()})
    patch = write(tmp_path, {"saved.patch": change[0]}) / "saved.patch"
    subprocess.run(apply_command(project / "api", patch), shell=True, check=True)
    assert contents(project / "api") == change[1]


def test_a_later_patch_replaces_an_earlier_one(tmp_path, change):
    project = write(tmp_path / "project", FILES)
    before, target = contents(project), checkout(project)
    target.apply(change[0])
    target.apply(b"")
    assert contents(project) == before


def test_a_private_file_stays_private(tmp_path, change):
    project = write(tmp_path / "project", FILES)
    (project / "a.txt").chmod(0o600)
    (project / "dir/b.bin").chmod(0o640)
    checkout(project).apply(change[0])
    assert (project / "a.txt").stat().st_mode & 0o777 == 0o600
    assert (project / "dir/b.bin").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("name", ["a.txt", "unrelated.txt"])
def test_a_folder_that_changed_is_left_alone(tmp_path, change, name):
    project = write(tmp_path / "project", FILES)
    target = checkout(project)
    before = contents(write(project, {name: "the user's work\n"}))
    with pytest.raises(FailedPreconditionError, match=name):
        target.apply(change[0])
    assert contents(project) == before


def test_an_ignored_file_is_never_overwritten(tmp_path, change):
    project = write(tmp_path / "project", FILES | {".gitignore": "new\n", "new/deep/c": "mine"})
    before = contents(project)
    with pytest.raises(FailedPreconditionError, match="already exists"):
        checkout(project).apply(change[0])
    assert contents(project) == before


def test_a_write_that_fails_half_way_is_rolled_back(tmp_path, change):
    project = write(tmp_path / "project", FILES)
    before = contents(project)
    name = "z" * 300  # passes git's own checks, and no file system takes it
    unwritable = f"diff --git a/zz/{name} b/zz/{name}\nnew file mode 100644\n"
    unwritable += f"--- /dev/null\n+++ b/zz/{name}\n@@ -0,0 +1 @@\n+x\n"
    patch = change[0] + unwritable.encode()
    plain = shutil.copytree(project, tmp_path / "plain")
    subprocess.run(["git", "apply"], cwd=plain, input=patch, capture_output=True)
    assert contents(plain) != before

    with pytest.raises(FailedPreconditionError):
        checkout(project).apply(patch)
    assert contents(project) == before


@pytest.mark.parametrize("name", [".git/hooks/pre-commit", "../outside", "out/file"])
def test_a_patch_stays_among_the_folders_own_files(tmp_path, name):
    project = repository(tmp_path / "project", FILES)
    (project / "out").symlink_to(tmp_path)
    patch = f"diff --git a/{name} b/{name}\nnew file mode 100755\n"
    patch += f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+x\n"
    with pytest.raises(FailedPreconditionError):
        checkout(project).apply(patch.encode())
    assert not (project / name).exists()
