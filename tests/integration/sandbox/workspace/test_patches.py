"""Snapshots and patches. The judge of a patch is the host's `git apply`, on a clean copy."""

import os
import random

import pytest

from sandbox_service.guest import layout
from tests.support.services import DEBIAN_IMAGE
from tests.support.workspace import (
    applied,
    host_git,
    joined,
    new_workspace,
    refused,
    tar_of,
    tree_of_tar,
    write_tree,
)
from workcell.sandbox import v1 as pb

MIB = 1024 * 1024
ODD_NAMES = [
    *("two words", " edges ", "tab\t", "new\nline", 'quote"', "back\\slash", "é", "raw\udcff"),
    *("-dash", ":(glob)*", "[a]", "a b/c", "diff --git a", "a.b", "a0", "dev/null"),
]
CONTENTS = [
    *(b"", b"\n", b"no end", b"crlf\r\nlines\r\n", b"bare\rcr", b"\xef\xbb\xbfbom\n", b"caf\xe9\n"),
    *(b"\0\1\2", b"text\n" * 2000 + b"late\0\n", b"diff --git a/x b/x\n--- a/x\n", b"space \n\n\n"),
]


async def start(workspace, tree):
    await workspace.upload(tar_of(tree))
    return await workspace.snapshot()


@pytest.mark.contract
async def test_case_23_every_kind_of_change_applies(fresh, tmp_path):
    attributes = b"* text eol=crlf ident filter=lfs\n*.txt -diff working-tree-encoding=UTF-16\n"
    tree = {
        **dict.fromkeys(["gone", "to-link", "to-folder", "to-file/x", "moved"], b"old\n" * 9),
        **dict.fromkeys(ODD_NAMES, b"odd\n"),
        ".gitattributes": attributes,
        "crlf.txt": b"$Id: kept $\r\nb\n",
        "binary": b"\0old",
        "script": b"#!/bin/sh\n",
        "link": ("link", "gone"),
        "link-to-folder": ("link", "to-file"),
        "nested/.git/HEAD": b"ref: refs/heads/main\n",
        "nested/file": b"old\n",
    }
    base = await start(fresh, tree)
    await fresh.upload(tar_of(dict.fromkeys(ODD_NAMES, b"odder\n")))
    await fresh.sh("""rm -r gone to-link to-folder to-file link link-to-folder
        ln -s /etc/passwd to-link; ln -s binary link; mv moved renamed; chmod +x script
        mkdir to-folder link-to-folder; echo x | tee to-folder/x link-to-folder/x to-file
        printf 'c\\r\\n' >> crlf.txt; printf '\\0new' > binary; echo new > nested/file
        touch empty""")
    sections = await fresh.sections(base)
    assert applied(tmp_path, tree, joined(sections)) == await fresh.tree()
    assert sections[b"to-link"].count(b"diff --git ") == 2
    assert b"\n+c\r\n" in sections[b"crlf.txt"]
    assert b"rename from" not in sections[b"renamed"]


async def test_case_23_the_workspaces_git_has_no_say(stub, tmp_path):
    tree = {"a": b"one\r\n", "b": b"b\n"}
    async with new_workspace(stub, tree, image=DEBIAN_IMAGE) as files:
        base = await files.snapshot()
        await files.sh("""for pair in 'user.name a' 'user.email a@example.com' \
                'core.autocrlf true' 'diff.noprefix true' 'color.ui always'
            do git config --global $pair; done
            git init; git add .; git commit -m one; printf 'two\\r\\n' > a; git commit -am two
            git rm b; echo new > new; echo new > .git/info/exclude; touch .git/index.lock
            git init sub; echo s > sub/s; git -C sub config core.fsmonitor 'touch /tmp/ran'
            git config core.fsmonitor 'touch /tmp/ran'; echo '*.log' > .gitignore""")
        assert applied(tmp_path, tree, joined(await files.sections(base))) == {
            "a": b"two\r\n",
            "new": b"new\n",
            "sub/s": b"s\n",
            ".gitignore": b"*.log\n",
        }
        await files.sh("test ! -e /tmp/ran")


async def test_a_patch_applies_in_a_checkout_that_converts_line_endings(fresh, tmp_path):
    tree = {".gitattributes": b"* text=auto\n*.bat eol=crlf\n", "a.bat": b"1\r\n2\r\n"}
    base = await start(fresh, tree)
    await fresh.edit("a.bat", "2", "2\n3")
    host_git(tmp_path, "init")
    assert (
        applied(tmp_path, tree, joined(await fresh.sections(base)))["a.bat"] == b"1\r\n2\r\n3\r\n"
    )


async def test_case_15_a_large_patch_comes_in_pieces(fresh, tmp_path):
    base = await fresh.snapshot()
    tree = {"binary": random.Random(1).randbytes(MIB), "line": b"diff --git " * (MIB // 2)}
    await fresh.upload(tar_of(tree))
    patch = joined(await fresh.sections(base))
    is_intact = applied(tmp_path, {}, patch) == tree
    assert is_intact and len(patch) > 5 * MIB
    assert await fresh.apply(base, patch, snapshot_only=True) == await fresh.snapshot()


def changed(chance, tree):
    tree = dict(tree)
    for _ in range(chance.randint(1, 6)):
        names = ["a", "b", chance.choice(ODD_NAMES)]
        path = "/".join(chance.choices(names, k=chance.randint(1, 3)))
        if tree and chance.random() < 0.5:
            path = chance.choice(sorted(tree))
        for other in list(tree):
            if f"{other}/".startswith(f"{path}/") or path.startswith(f"{other}/"):
                del tree[other]
        content = b"".join(chance.choices(CONTENTS, k=chance.randint(1, 2)))
        if value := chance.choice([content, content, ("exec", content), ("link", "a"), None]):
            tree[path] = value
    return tree


async def test_random_steps_give_a_patch_that_applies(stub, image, fresh, tmp_path):
    chance = random.Random(image)
    first = tree = changed(chance, changed(chance, {}))
    base = previous = await start(fresh, first)
    latest = {}
    for step in range(16):
        before, tree = tree, changed(chance, first if step % 8 == 7 else tree)
        await fresh.sh("rm -rf ./*")
        await fresh.upload(tar_of(tree))
        current = await fresh.snapshot()
        sections = await fresh.sections(base, current, since=previous)
        differing = {path for path in before | tree if before.get(path) != tree.get(path)}
        assert set(sections) == set(map(os.fsencode, differing))
        latest, previous = latest | sections, current
        assert applied(tmp_path / str(step), first, joined(latest)) == tree
        if step % 8 == 6:
            async with new_workspace(stub, first, image=image) as clean:
                assert await clean.snapshot() == base
                assert await clean.apply(base, joined(latest)) == current
                assert (await clean.tree(), await clean.snapshot()) == (tree, current)


async def test_the_id_is_that_of_gits_tree(fresh, tmp_path):
    tree = {f"{name}/{n}": b"%d" % n * n for name in ("a", "a.b", "a0") for n in range(100)}
    write_tree(tmp_path, tree)
    host_git(tmp_path, "init")
    host_git(tmp_path, "add", ".")
    base = await start(fresh, tree)
    assert base == host_git(tmp_path, "write-tree").decode().strip()
    await fresh.sh("rm -r ./*")  # so that git must read each object back
    assert applied(tmp_path / "copy", tree, joined(await fresh.sections(base))) == {}


@pytest.mark.contract
async def test_a_change_that_keeps_size_and_time_is_seen(fresh):
    ids = set()
    for number in range(30):
        await fresh.sh(f"printf {number:02} > f; touch -t 200102030405 f")
        ids.add(await fresh.snapshot())
    assert len(ids) == 30


async def test_ignore_rules_and_caches_hold_back_only_new_files(fresh):
    base = await start(
        fresh,
        {
            ".gitignore": b"\xef\xbb\xbf*.log\r\n/build/\r\n!keep.log\r\n:odd\r\n",
            "src/.gitignore": b"*.gen\n",
            "build/shipped": b"1",
            "old.log": b"1",
        },
    )
    await fresh.sh("""rm -r build; mkdir -p src/__pycache__ node_modules/x env/bin src/build .GIT
        touch new.log keep.log :odd src/a.gen a.gen src/a.pyc src/__pycache__/a node_modules/x/a \
            env/pyvenv.cfg env/bin/python src/build/a .GIT/a
        echo 2 > old.log; mkfifo pipe""")
    assert (await fresh.call("Snapshot")).excluded_paths == [
        *(".GIT/", ":odd", "env/", "new.log", "node_modules/", "pipe"),
        *("src/__pycache__/", "src/a.gen", "src/a.pyc"),
    ]
    await fresh.sh("mkdir build; echo 2 | tee build/shipped build/new")
    sections = await fresh.sections(base)
    assert list(sections) == [b"a.gen", b"build/shipped", b"keep.log", b"old.log", b"src/build/a"]
    assert sections[b"build/shipped"].endswith(b"+2\n")

    await fresh.write("src/.gitignore", b"")
    assert b"src/a.gen" in await fresh.sections(
        base, await fresh.snapshot(paths=["src/.gitignore"])
    )


async def test_what_a_set_up_wrote_stays_out(fresh):
    await fresh.sh("mkdir uploaded-empty")
    base = await start(fresh, {"src/a": b"1", "lock": b"1"})
    await fresh.sh(
        "mkdir -p deps/x out; touch deps/x/a src/made uploaded-empty/made; echo 2 > lock"
    )
    reply = await fresh.call("Snapshot", new_files=pb.NEW_FILES_EXCLUDE)
    assert reply.excluded_paths == ["deps/", "src/made", "uploaded-empty/made"]
    await fresh.sh("echo 2 | tee deps/x/a deps/b src/made src/b out/b uploaded-empty/b")
    assert list(await fresh.sections(base)) == [b"lock", b"out/b", b"src/b", b"uploaded-empty/b"]


async def test_paths_may_be_given_as_they_were_typed(fresh):
    previous = base = await start(
        fresh, {"src/a": b"", "alias": ("link", "src"), "l": ("link", "b")}
    )
    await fresh.write("unnamed", b"")
    for typed, real in [
        ("./src/../src/a", b"src/a"),
        ("/workspace/new/deep/c", b"new/deep/c"),
        ("alias/d", b"src/d"),
        ("l", b"b"),
    ]:
        await fresh.write(typed, b"changed")
        current = await fresh.snapshot(paths=[typed, "missing/file", "/tmp/outside"])
        assert list(await fresh.sections(base, current, since=previous)) == [real]
        previous = current
    assert list(await fresh.sections(previous)) == [b"unnamed"]


async def test_a_patch_overwrites_just_its_files_whatever_the_set_up_did(stub, image, fresh):
    tree = {".gitignore": b"*.log\n", "lock": b"1\n", "other": b"1\n", "pkg/a": b"", "lib/a": b""}
    await fresh.sh("mkdir /tmp/out; touch /tmp/out/a")
    base = await start(fresh, tree)
    wanted = {"lock": b"3\n", "pkg": b"", "lib/b": b"", "note": b"", "node_modules/a.log": b""}
    async with new_workspace(stub, tree, image=image) as author:
        await author.sh("rm -r pkg lib")
        await author.upload(tar_of(wanted))
        target = await author.snapshot()
        await author.sh("rm -r ./*")
        await author.upload(tar_of(tree))
        patch = joined(await author.sections(await author.snapshot(), target))

    await fresh.sh("""echo 2 | tee lock other pkg/a.pyc; rm -r lib; ln -s /tmp/out lib
        ln -s /tmp/out/a note; mkdir node_modules; touch node_modules/b""")
    await fresh.snapshot(new_files=pb.NEW_FILES_EXCLUDE)
    before = await fresh.tree()
    assert await fresh.apply(base, patch, snapshot_only=True) == target
    assert await fresh.tree() == before
    assert await fresh.apply(base, patch) == target
    untouched = {".gitignore": b"*.log\n", "other": b"2\n", "node_modules/b": b""}
    assert await fresh.tree() == wanted | untouched
    assert await fresh.tree(path="/tmp/out", allow_outside_workspace=True) == {"a": b""}
    assert list(await fresh.sections(target)) == [b"other"]


def creation(path, mode="100644", line="x"):
    return (
        f"diff --git a/{path} b/{path}\nnew file mode {mode}\n"
        f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+{line}\n"
    ).encode()


async def test_a_bad_patch_changes_nothing(fresh):
    tree = {"a": b"one\n", "link": ("link", "/tmp"), "locked/a": b""}
    base = await start(fresh, tree)
    await fresh.sh("chmod 555 locked")
    for bad, phrase in [
        (b"--- a/a\n+++ b/a\n@@ -1 +1 @@\n-other\n+two\n", "a:1"),
        (creation("a"), "already exists"),
        (creation("../tmp/x"), "../tmp/x"),
        (creation(".git/hooks/pre-commit"), ".git/hooks"),
        (creation("sub/.GIT/config"), ".GIT"),
        (creation("link/x"), "symbolic link"),
        (creation("locked/x"), "not writable"),
        (creation("n" * 300), "too long"),
        (creation("sub", "160000", f"Subproject commit {'1' * 40}"), "submodule"),
    ]:
        with refused("FAILED_PRECONDITION", "PATCH_DOES_NOT_APPLY", phrase):
            await fresh.apply(base, creation("fine") + bad)
    with refused("FAILED_PRECONDITION", "PATCH_DOES_NOT_APPLY"):
        await fresh.apply(base, b"not a patch\n")
    assert await fresh.apply(base, b"") == base
    assert await fresh.tree() == tree


async def test_an_unknown_snapshot(fresh):
    known = await fresh.snapshot()
    for unknown in ("1" * 40, "--output=x"):
        for attempt in (
            lambda id: fresh.sections(id),
            lambda id: fresh.sections(known, id),
            lambda id: fresh.sections(known, known, since=id),
            lambda id: fresh.sections(id, known, since=known),
            lambda id: fresh.apply(id, b""),
            lambda id: fresh.apply(id, creation("a")),
        ):
            with refused("NOT_FOUND", "SNAPSHOT_NOT_FOUND", unknown):
                await attempt(unknown)


async def test_a_file_too_large_to_record_is_named(stub):
    async with new_workspace(stub, limits=pb.Limits(disk_bytes=32 * MIB)) as files:
        base = await files.snapshot()
        await files.write("dump", bytes(17 * MIB))
        with refused("RESOURCE_EXHAUSTED", "DISK_LIMIT", "dump"):
            await files.snapshot()
        await files.sh("rm dump")
        assert await files.snapshot() == base


async def test_git_finds_no_fault_in_the_objects_of_a_large_snapshot(fresh, tmp_path):
    await fresh.upload(tar_of({f"d{n % 7}/f{n}": b"%d\n" % (n % 150) for n in range(200)}))
    snapshot = await fresh.snapshot()
    state = await fresh.run(f"tar -cC {layout.STATE} git")
    write_tree(tmp_path, tree_of_tar(state.stdout))
    (tmp_path / "git/refs").mkdir()
    host_git(tmp_path / "git", "fsck", "--full", snapshot)
    assert len(host_git(tmp_path / "git", "ls-tree", "-r", snapshot).splitlines()) == 200


async def test_a_snapshot_that_finds_no_room_frees_what_it_copied_and_no_more(stub):
    async with new_workspace(stub, {"kept": b"1\n"}, limits={"disk_bytes": 32 << 20}) as box:
        base, objects = await box.snapshot(), f"find {layout.STATE}/git -type f | sort"
        before = await box.sh(objects)
        await box.sh("cp kept copy; for n in $(seq 17); do echo $n >$n; truncate -s 1M $n; done")
        with refused("RESOURCE_EXHAUSTED", "DISK_LIMIT"):
            await box.snapshot()
        assert await box.sh(objects) == before
        assert (await box.call("ReadSnapshot", snapshot_id=base, path="kept")).data == b"1\n"
