"""A file that a person types is read as it was meant, or refused with the cause."""

import json

import pytest

from agent_service.tools.permissions.policy import read_rules
from workcell.errors import ConfigurationError, InvalidArgumentError
from workcell.settings import ENV_FILE_VARIABLE, read_environment
from workcell_cli.commands.batch import read_jobs


@pytest.fixture
def env_value(tmp_path, monkeypatch):
    def read(line):
        (tmp_path / "env").write_bytes(f"\ufeff# A comment\r\n\r\n{line}\r\nB=1".encode())
        monkeypatch.setenv(ENV_FILE_VARIABLE, str(tmp_path / "env"))
        return read_environment()["SETTING"]

    return read


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        (r"C:\new\tasks", r"C:\new\tasks"),
        (r"'C:\new\tasks'", r"C:\new\tasks"),
        (r'"C:\\new\\tasks" # not \new', r"C:\new\tasks"),
        (r'"C:\Users\Me"', r"C:\Users\Me"),
        (r'"-----BEGIN KEY-----\nabc"', "-----BEGIN KEY-----\nabc"),
        ('"two\r\nlines"', "two\nlines"),
    ],
)
def test_an_env_file_keeps_a_value(env_value, typed, value):
    assert env_value(f"SETTING={typed}") == value


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (r'SETTING="C:\new\hidden"', "single quotes"),
        ('SETTING="hidden', "close each quote"),
        ("SETTING: hidden", "NAME=value"),
        ("SETTING:hidden", "NAME=value"),
        ("set SETTING=hidden", "NAME=value"),
        ("SETTING=\u201chidden\u201d", "curly quotes"),
    ],
)
def test_an_env_file_names_the_line_that_it_would_misread(env_value, line, cause):
    with pytest.raises(ConfigurationError, match=f"line 3: .*{cause}") as caught:
        env_value(line)
    assert "hidden" not in caught.value.message


@pytest.mark.parametrize("text", ["{}", '""', "null", '{"action": "deny"}', '["deny"]'])
def test_rules_that_are_not_a_list_of_objects_are_refused(tmp_path, text):
    (path := tmp_path / "rules.json").write_text(text)

    with pytest.raises(ConfigurationError, match="not a list of objects"):
        read_rules(path)


async def test_a_batch_line_gives_text_in_text_files(tmp_path):
    def batch(**workspace):
        (tmp_path / "batch").write_text(json.dumps({"goal": "Go", "workspace": workspace}))
        return read_jobs(tmp_path / "batch")

    [job] = await batch(text_files={"a.py": "print('é')"}, files={"b": "AAE="})

    assert dict(job.request.workspace.files) == {"a.py": "print('é')".encode(), "b": b"\0\1"}
    with pytest.raises(InvalidArgumentError, match=r"line 1: .*text_files"):
        await batch(files={"a.py": "print(1 + 2)"})


@pytest.mark.parametrize("tool", [" bash", "bash, execute", "Bash(git push:*)"])
def test_a_rule_for_a_tool_that_cannot_exist_is_refused(tmp_path, tool):
    (path := tmp_path / "rules.json").write_text(json.dumps([{"action": "deny", "tool": tool}]))

    with pytest.raises(ConfigurationError, match="no tool can be named"):
        read_rules(path)
