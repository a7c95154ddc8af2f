"""A step's diff, worked out from two patches, against the files that git made them from."""

import random
import re
import subprocess

import pytest

from agent_service.workspace import line_matching
from agent_service.workspace.interdiff import MAX_HUNKS_BYTES, interdiff
from workcell._server.masking import Masker


@pytest.fixture
def patches(tmp_path):
    """Gives git's patch of each file, for each later version. A version is a dict of files."""

    def git(*arguments):
        command = ["git", "-c", "core.autocrlf=false", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    def tree(files):
        for old in tmp_path.glob("f*"):
            old.unlink()
        for name, content in files.items():
            if isinstance(content, str):
                (tmp_path / name).symlink_to(content)
            elif content is not None:
                (tmp_path / name).write_bytes(content)
        git("add", "--all")
        return git("write-tree").strip()

    def of(*versions):
        git("init", "--quiet")
        base, *later = map(tree, versions)
        for each in later:
            whole = git("diff-tree", "-r", "-p", "--binary", "--full-index", base, each)
            sections = dict.fromkeys(versions[0], b"")
            for section in re.split(rb"(?m)^(?=diff --git )", whole)[1:]:
                sections[section.split()[2][2:].decode()] += section
            yield sections

    return of


def step(patches, base, before, after, secrets=()):
    first, second = patches({"f": base}, {"f": before}, {"f": after})
    return interdiff(first["f"], second["f"], Masker(secrets))


def applied(text, hunks):
    """Strictly: every number and every quoted line must be right."""
    lines, result, done = re.findall(r".*\n|.+", text), [], 0
    for hunk in re.split(r"(?m)^(?=@@)", hunks)[1:]:
        header, *body = re.findall(r".*\n(?:\\.*\n)?", hunk)
        body = [line.removesuffix("\n\\ No newline at end of file\n") for line in body]
        old, new = ([line[1:] for line in body if line[0] != sign] for sign in "+-")
        start = int(re.match(r"@@ -(\d+)", header)[1]) - bool(old)
        assert start >= done and lines[start : start + len(old)] == old
        result += lines[done:start]
        assert header.endswith(f",{len(old)} +{len(result) + bool(new)},{len(new)} @@\n")
        result += new
        done = start + len(old)
    return "".join(result + lines[done:])


def edited(chance, content):
    if chance.random() < 0.08:
        return chance.choice([None, b""])
    lines, words = (content or b"").split(b"\n"), chance.choice([2, 1000])
    for _ in range(chance.randrange(5)):
        at = chance.randrange(len(lines) + 1)
        new = [b"%d" % chance.randrange(words) for _ in range(chance.choice([0, 1, 2, 30]))]
        lines[at : at + chance.randrange(3)] = [
            *new,
            *chance.sample([b"", b"-- a\r", b"@@ -1 "], 1),
        ]
    return b"\n".join(lines)


@pytest.mark.parametrize("work", [line_matching.MAX_WORK, 20])
def test_the_diff_leads_from_one_version_to_the_next(patches, monkeypatch, work):
    monkeypatch.setattr(line_matching, "MAX_WORK", work)
    chance = random.Random(work)
    base = {f"f{n}": edited(chance, edited(chance, b"a\nb\n" * (n % 30))) for n in range(400)}
    before = {name: edited(chance, content) for name, content in base.items()}
    after = {name: edited(chance, chance.choice([before, before, base])[name]) for name in base}
    first, second = patches(base, before, after)

    for name in (name for name in base if before[name] != after[name]):
        diff = interdiff(first[name], second[name], Masker())
        assert applied((before[name] or b"").decode(), diff.hunks) == (after[name] or b"").decode()
        assert bool(diff.old_mode) == (before[name] is not None)
        assert bool(diff.new_mode) == (after[name] is not None)
        assert (diff.additions, diff.deletions) == (
            diff.hunks.count("\n+"),
            diff.hunks.count("\n-"),
        )


@pytest.mark.parametrize("kinds", [50_000, 7])
def test_a_long_new_file_shows_only_the_lines_that_changed(patches, kinds):
    lines = [b"%d\n" % (n % kinds) for n in range(50_000)]
    changed = [b"first\n", *lines[:25_000], b"middle\n", *lines[25_000:], b"last\n"]
    diff = step(patches, None, b"".join(lines), b"".join(changed))
    assert (diff.additions, diff.deletions) == (3, 0)


def test_a_secret_of_several_lines_is_masked_in_each(patches):
    key = "kq8Zr1xw7TTe93bb\nmm20Pq7LzzA81xYv"
    diff = step(patches, b"a\n", f"a\n{key}\n".encode(), f"a\n{key}\nb\n".encode(), [key])
    assert diff.hunks == "@@ -1,3 +1,4 @@\n a\n [secret]\n [secret]\n+b\n"


def test_links_binary_files_and_other_encodings(patches):
    link = step(patches, b"a\n", b"b\n", "target")
    assert (link.old_mode, link.new_mode) == ("100644", "120000")
    assert applied("b\n", link.hunks) == "target"
    binary = step(patches, b"a\n", b"b\n", b"\0")
    assert binary.binary and not binary.hunks
    assert step(patches, b"a\n", b"\xe9\n", b"\xe8\n").hunks.endswith("-\\xe9\n+\\xe8\n")


def test_a_long_diff_is_cut_at_a_line(patches):
    diff = step(patches, None, None, "é\n".encode() * 200_000)
    assert diff.truncated and diff.additions == 200_000 and diff.hunks.endswith("+é\n")
    assert MAX_HUNKS_BYTES - 4 <= len(diff.hunks.encode()) <= MAX_HUNKS_BYTES
