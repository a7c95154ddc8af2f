import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_service.model.protocol import ToolCall
from agent_service.runner.instructions import folders_entered, shown

TAGS = st.sampled_from(["</project_instructions>", "< /PROJECT_instructions", "<", '">', "\n", "a"])


@pytest.mark.parametrize(
    ("arguments", "folder"),
    [
        ({"path": "/workspace/a/b/c.py"}, "a/b"),
        ({"path": "./a/../b/"}, "b"),
        ({"command": "cd a && cd 'b'; cat c/d.py"}, "a/b/c"),
        ({"command": "pytest a/test_b.py::test_c --rootdir=d/e"}, "d/e"),
        ({"argv": ["make", "-C", "a/b"]}, "a/b"),
    ],
)
def test_a_call_enters_the_folders_that_it_names(arguments, folder):
    assert folder in folders_entered([ToolCall("1", "tool", arguments)])


@given(st.dictionaries(st.sampled_from(["path", "command", "argv"]), st.none() | st.text("a/. cd")))
def test_no_call_enters_a_folder_outside_the_workspace(arguments):
    for folder in folders_entered([ToolCall("1", "tool", arguments)]):
        assert not {"", ".", ".."} & set(folder.split("/"))


@given(st.lists(TAGS).map("".join), st.lists(TAGS).map("".join), st.integers(0, 100))
def test_neither_a_name_nor_a_text_can_end_its_tag(path, text, max_chars):
    block = shown(path, text, max_chars).lower().replace(" ", "")
    assert block.count("</project_instructions") == 1 and block.endswith("</project_instructions>")
