"""What the model reads of a file, it can write back with no damage, or is told why not."""

from agent_service.tools.builtin.placeholders import LINE_CUT
from tests.support.stack import DONE, apply_patch, call, workspace

FILES = {
    "windows.txt": b"\xef\xbb\xbfone\r\ntwo\r\n",
    "wide.ini": "\ufeffname=café\r\n".encode("utf-16-le"),
    "latin.txt": "café\nclose\n".encode("latin-1"),
    "long.js": b"x" * 3000 + b"\nend\n",
}


async def test_the_file_tools_keep_each_format(stack, tmp_path):
    turns = [
        *(call("read_file", path=path) for path in ("windows.txt", "wide.ini", "latin.txt")),
        call("grep", pattern="café"),
        call("write_file", path="windows.txt", content="one\n2\n"),
        call("edit_file", path="wide.ini", old_string="café", new_string="thé\nsize=2"),
        call("edit_file", path="latin.txt", old_string="caf\ufffd", new_string="tea"),
        call("edit_file", path="latin.txt", old_string="close", new_string="Schließen"),
        call("write_file", path="latin.txt", content="caf\ufffd\nshut\n"),
        call("write_file", path="long.js", content=f"{'x' * 2000} {LINE_CUT}\nEND\n"),
    ]
    task = await stack.run([*turns, DONE], workspace=workspace(FILES))

    windows, wide, latin, found, written, _, *refusals = task.assert_succeeded().result.trace
    assert (windows.output, wide.output) == ("1\tone\n2\ttwo", "1\tname=café")
    assert "not UTF-8" in latin.output and found.output == "wide.ini:1:name=café"
    assert "keeps its byte-order mark, CRLF line ends" in written.output
    assert ["is not UTF-8" in each.error for each in refusals] == [True, True, True, False]
    assert "cut short" in refusals[-1].error
    assert await apply_patch(task.result.patch.diff, FILES, tmp_path / "copy") == FILES | {
        "windows.txt": b"\xef\xbb\xbfone\r\n2\r\n",
        "wide.ini": "\ufeffname=thé\r\nsize=2\r\n".encode("utf-16-le"),
    }


async def test_a_result_has_the_diff_of_an_edit_or_a_replacement(stack):
    long = "".join(f"line {number}\n" for number in range(1000))
    turns = [
        call("edit_file", path="long.js", old_string="end\n", new_string=long),
        call("write_file", path="windows.txt", content="one\n2\n"),
        call("write_file", path="new.txt", content="new\n"),
        call("write_file", path="new.txt", content=long * 10),
        call("write_file", path="new.txt", content="short\n"),
    ]
    task = await stack.run([*turns, DONE], workspace=workspace(FILES))

    edited, replaced, *uncompared = task.assert_succeeded().of("tool_result")
    assert "+line 200\n" in edited.diff and "line 200\n" not in edited.output
    assert replaced.diff.endswith("@@ -1,2 +1,2 @@\n one\n-two\n+2")
    assert [(each.error, each.diff) for each in uncompared] == [("", "")] * 3
