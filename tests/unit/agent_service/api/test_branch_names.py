import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_service.api.validation import validate
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

PIECES = [*"ab/.-@{~^:?*[\\ é\t\x7f$+", ".lock", "..", "fix/"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=4).map("".join))
async def test_a_branch_is_accepted_if_git_accepts_it(branch):
    workspace = {"git": {"url": "https://example.com/a"}}
    try:
        await validate(pb.RunTaskRequest(goal="a", workspace=workspace, publish={"branch": branch}))
        is_accepted = True
    except InvalidArgumentError:
        is_accepted = False

    assert is_accepted == (git_accepts(branch) and branch != "@" and not branch.startswith("-"))


def git_accepts(branch):
    return not subprocess.call(["git", "check-ref-format", f"refs/heads/{branch}"])
