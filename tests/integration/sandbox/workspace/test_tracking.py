"""What commands read and wrote, and snapshots that leave a setup's edits out."""

import pytest

from tests.support.workspace import applied, joined, refused, tar_of
from workcell.sandbox import v1 as pb

SETTINGS = b"TOKEN = ''\nDEBUG = True\nPORT = 80\n"


@pytest.mark.contract
async def test_reads_and_writes_are_found_however_they_were_made(fresh):
    names = "read redirected linked moved edited reset only-looked-at unused .git/index".split()
    await fresh.upload(tar_of(dict.fromkeys(names, b"text")))
    await fresh.call("TrackFiles")
    await fresh.sh(
        "cat read .git/index reset; touch -a -d @0 reset; ln linked /workspace/link\n"
        "mkdir -p out node_modules; mv moved out; touch node_modules/x; echo >>edited\n"
        "test -s only-looked-at; read line <redirected || true"
    )

    use = await fresh.call("ListFileUse")
    await fresh.sh("cat unused")

    assert sorted(use.read_paths) == b".git edited linked moved read redirected reset".split()
    assert sorted(use.changed_paths) == b"edited linked moved reset".split()
    assert (use.created_paths, use.reads_complete) == ([b"link", b"out/moved"], True)
    assert await fresh.call("ListFileUse") == use


@pytest.mark.contract
async def test_a_command_that_still_runs_may_yet_read_anything(fresh):
    with refused("FAILED_PRECONDITION", "NOT_TRACKING"):
        await fresh.call("ListFileUse")
    await fresh.call("TrackFiles")
    await fresh.sh("setsid sleep 60 >/dev/null 2>&1 &")

    assert not (await fresh.call("ListFileUse")).reads_complete


async def test_placeholders_have_the_later_size_and_none_of_the_content(fresh):
    await fresh.upload(tar_of({"run": ("exec", b"old"), "same": b"same"}))
    base = await fresh.snapshot()
    await fresh.sh("printf longer >run")
    later = await fresh.snapshot()

    await fresh.call("TrackFiles", base_snapshot_id=base, placeholder_snapshot_id=later)

    assert await fresh.tree() == {"run": ("exec", bytes(6)), "same": b"same"}


async def test_a_snapshot_can_be_read(fresh):
    await fresh.upload(tar_of({"a/b": b"old", "link": ("link", "a/b"), "big": bytes(800_000)}))
    snapshot = await fresh.snapshot()
    await fresh.sh("echo new >a/b")

    def read(path):
        return fresh.call("ReadSnapshot", snapshot_id=snapshot, path=path)

    assert [((r := await read(path)).kind, r.data) for path in ("a/b", "link", "a/", "*")] == [
        (pb.SNAPSHOT_ENTRY_KIND_FILE, b"old"),
        (pb.SNAPSHOT_ENTRY_KIND_SYMLINK, b"a/b"),
        (pb.SNAPSHOT_ENTRY_KIND_FOLDER, b"b\0"),
        (pb.SNAPSHOT_ENTRY_KIND_UNSPECIFIED, b""),
    ]
    assert (await read(".")).data == b"big\0link\0a/b\0"
    assert (len((big := await read("big")).data), big.size_bytes) == (700_000, 800_000)
    with refused("INVALID_ARGUMENT", "BAD_PATH"):
        await read("../etc/passwd")


async def test_excluded_edits_stay_out_of_later_snapshots_and_survive_a_patch(fresh, tmp_path):
    tree = {"conf/settings.py": SETTINGS, "gone/file": b"x", "tool": b"1\n", "other": b"1\n"}
    await fresh.upload(tar_of(tree))
    base = await fresh.snapshot()
    await fresh.sh(
        "sed -i \"s/''/'hunter2'/\" conf/settings.py; rm -r gone; chmod +x tool; echo 2 >other\n"
        "mkdir -p made/deep; touch made/deep/one"
    )
    prepared = await fresh.call("Snapshot", new_files=pb.NEW_FILES_EXCLUDE_CHANGES)
    await fresh.sh("sed -i s/True/False/ conf/settings.py; echo 2 >>tool; rm other; touch made/two")
    edited = await fresh.snapshot()

    assert (prepared.snapshot_id, prepared.excluded_paths) == (base, ["made/"])
    assert applied(tmp_path, tree, joined(await fresh.sections(base, edited))) == {
        "conf/settings.py": SETTINGS.replace(b"True", b"False"),
        "gone/file": b"x",
        "tool": b"1\n2\n",
        "made/two": b"",
    }
    await fresh.apply(edited, joined(await fresh.sections(edited, base)))
    assert await fresh.read("conf/settings.py") == SETTINGS.replace(b"''", b"'hunter2'")
    assert await fresh.snapshot() == base


async def test_gits_files_that_a_commit_leaves_alone_go_by_their_own_names(fresh):
    async def reads(files):
        await fresh.sh("rm -rf .git")
        await fresh.upload(tar_of({f".git/{name}": text for name, text in files.items()}))
        await fresh.call("TrackFiles")
        await fresh.sh("cat .git/HEAD .git/config")
        return sorted((await fresh.call("ListFileUse")).read_paths)

    unborn = {"config": b"[core]\n", "HEAD": b"ref: refs/heads/main\n"}
    on_branch = unborn | {"refs/heads/main": b"1" * 40}

    assert await reads(on_branch) == [b".git/HEAD", b".git/config"]
    assert await reads(on_branch | {"HEAD": b"1" * 40}) == [b".git", b".git/config"]
    assert await reads(unborn) == [b".git", b".git/config"]
