"""An edit changes what it names and nothing else, or says why it can't."""

import asyncio
import random

import pytest

from tests.support.services import DEBIAN_IMAGE
from tests.support.workspace import new_workspace, refused
from workcell.sandbox import v1 as pb

SOURCE = b"def total(items):\n\tresult = sum(item.price for item in items)\n\treturn result\n"


async def test_case_17_line_endings_stay(files):
    for before, old, new, after in [
        (b"a\r\nb\nc\rd\r\n", "b", "X", b"a\r\nX\nc\rd\r\n"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "a\nnew\nB", b"a\r\nnew\r\nB\r\nc\r\n"),
        (b"a\r\nb\nc\rd\r\n", "a\nb\nc\nd\n", "a\nB\nc\nd\n", b"a\r\nB\nc\rd\r\n"),
        (b"a\nb\r\nc\n", "a\nb\nc\n", "new\na\nb\nc\n", b"new\na\nb\r\nc\n"),
        (b"a\nb\n", "a\r\nb", "x\r\ny\r\nz", b"x\ny\nz\n"),
        (b"a\r\nlast", "last", "last\nmore", b"a\r\nlast\r\nmore"),
        (b"a\r\nb\r\nc\r\n", "\nb", "", b"a\r\nc\r\n"),
        (b"a\rb\r", "b", "b\nc", b"a\rb\rc\r"),
        (b"\xef\xbb\xbfa\ncaf\xe9\n", "a\n", "é\n", b"\xef\xbb\xbf\xc3\xa9\ncaf\xe9\n"),
        (b"a.*\\1", ".*\\1", "\\g<0>", b"a\\g<0>"),
        (b"", "", "first\n", b"first\n"),
    ]:
        await files.write("f", before)
        await files.edit("f", old, new)
        assert await files.read("f") == after, before


async def test_random_edits_leave_every_other_byte_alone(files):
    chance = random.Random(17)
    for _ in range(60):
        texts = [
            f"{chance.choice(['', ' ', chr(9), 'é'])}<{n}>" for n in range(chance.randint(1, 9))
        ]
        endings = [chance.choice(["\n", "\r\n", "\r"]) for _ in texts]
        first, changed, last = sorted(chance.randrange(len(texts)) for _ in range(3))
        edited = [*texts[:changed], "changed", *texts[changed + 1 :]]
        typed = chance.choice(["\n", "\r\n"])
        before, after = (
            b"\xff\0" + "".join(map(str.__add__, lines, endings)).encode() + b"\xfe"
            for lines in (texts, edited)
        )
        await files.write("f", before)
        await files.edit("f", *(typed.join(lines[first : last + 1]) for lines in (texts, edited)))
        assert await files.read("f") == after


async def test_case_18_tabs_stay(stub):
    tree = {"Makefile": b"old:\n\t@echo built\n"}
    async with new_workspace(stub, tree, image=DEBIAN_IMAGE) as files:
        reply = await files.edit("Makefile", "old:", "new:")
        assert reply.diff == (
            "--- a/Makefile\n+++ b/Makefile\n@@ -1,2 +1,2 @@\n-old:\n+new:\n \t@echo built\n"
        )
        assert await files.sh("make new") == "built\n"


async def test_case_19_modes_stay(files):
    await files.sh("echo a | tee script private; chmod 755 script; chmod 600 private")
    base = await files.snapshot()
    for name in ("script", "private"):
        await files.edit(name, "a", "b")
    assert await files.sh("stat -c %a script private") == "755\n600\n"
    sections = await files.sections(base)
    assert [b"mode" in section for section in sections.values()] == [False, False]


@pytest.mark.contract
async def test_python_sees_a_rewrite_of_the_same_size_at_once(stub):
    async with new_workspace(stub, image=DEBIAN_IMAGE) as files:
        await files.write("m.py", b"print(1)\n")
        base = await files.snapshot()
        patch = b"--- a/m.py\n+++ b/m.py\n@@ -1 +1 @@\n-print(1)\n+print(4)\n"
        for expected, rewrite in enumerate(
            [
                lambda: files.write("m.py", b"print(1)\n"),
                lambda: files.edit("m.py", "1", "2"),
                lambda: files.write("m.py", b"print(3)\n"),
                lambda: files.apply(base, patch),
            ],
            1,
        ):
            await rewrite()
            assert await files.sh("python3 -S -c 'import m'; test -d __pyc*") == f"{expected}\n"


async def test_a_failed_edit_shows_the_nearest_text(files):
    await files.write("app.py", b"# filler\n" * 40 + SOURCE)
    for old, phrases in [
        (
            "def total(items):\n    result = sum(",
            ["in whitespace", "line 42", "42\t\tresult = sum"],
        ),
        ("\tresult = sum(item.cost for item in items)\n\treturn result", ["line 42", "item.price"]),
        ("def totals(things):", ["41\tdef total(items):"]),
        ("zzzz", ["Nothing in the file is like it"]),
    ]:
        with refused("FAILED_PRECONDITION", "NO_MATCH", "app.py", *phrases):
            await files.edit("app.py", old, "new")
    await files.write("wide.txt", "text".encode("utf-16-le"))
    with refused("FAILED_PRECONDITION", "NO_MATCH", "UTF-16"):
        await files.edit("wide.txt", "text", "new")


async def test_several_matches_need_replace_all(files):
    await files.write("f", SOURCE + b"aaa")
    with refused("FAILED_PRECONDITION", "AMBIGUOUS_MATCH", "2 places", "lines 2, 3"):
        await files.edit("f", "result", "cost")
    with refused("FAILED_PRECONDITION", "AMBIGUOUS_MATCH"):
        await files.edit("f", "aa", "b")
    assert (await files.edit("f", "result", "cost", replace_all=True)).replacements == 2
    assert await files.read("f") == SOURCE.replace(b"result", b"cost") + b"aaa"


async def test_edits_are_made_in_order_and_all_or_none(files):
    await files.write("f", b"one")
    edits = [pb.Edit(old_string="one", new_string="two"), pb.Edit(old_string="two", new_string="3")]
    with refused("FAILED_PRECONDITION", "NO_MATCH", "Edit 3 of 4"):
        await files.call("EditFile", path="f", edits=edits * 2)
    for old, new in [("one", "one"), ("", "new")]:
        with refused("INVALID_ARGUMENT", "BAD_EDIT"):
            await files.edit("f", old, new)
    assert "-one\n+3\n" in (await files.call("EditFile", path="f", edits=edits, dry_run=True)).diff
    assert await files.read("f") == b"one"
    await files.call("EditFile", path="f", edits=edits)
    assert await files.read("f") == b"3"


@pytest.mark.contract
async def test_a_repeated_edit_is_made_once(files):
    await files.write("f", b"x")
    replies = [await files.edit("f", "x", "xx", operation_id="double") for _ in range(2)]
    assert replies[0] == replies[1]
    assert await files.read("f") == b"xx"


async def test_edits_at_once_lose_nothing(files):
    await files.write("f", b"".join(b"<%d>\n" % number for number in range(12)))
    await asyncio.gather(*(files.edit("f", f"<{number}>", "done") for number in range(12)))
    assert await files.read("f") == b"done\n" * 12


async def test_large_edits_are_bounded(files):
    await files.write("f", b"".join(b"line %d\n" % number for number in range(50_000)))
    far_apart = [pb.Edit(old_string=f"line {n}\n", new_string="x\ny\n") for n in (9, 40_000)]
    diff = (await files.call("EditFile", path="f", edits=far_apart, dry_run=True)).diff
    assert [line for line in diff.splitlines()[2:] if line[0] != " "] == [
        *("@@ -7,7 +7,8 @@", "-line 9", "+x", "+y"),
        *("@@ -39998,7 +39999,8 @@", "-line 40000", "+x", "+y"),
    ]
    reply = await files.edit("f", "line", "row", replace_all=True)
    assert reply.replacements == 50_000
    assert len(reply.diff) < 10_000 and reply.diff.endswith("left out)\n")
    with refused("FAILED_PRECONDITION", "FILE_TOO_LARGE", "16 MiB"):
        await files.edit("f", "row", "r" * 100_000, replace_all=True)
    with refused("FAILED_PRECONDITION", "NO_MATCH"):
        await files.edit("f", "row 7\n" * 50_000, "new")
