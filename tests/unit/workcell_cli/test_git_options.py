import pytest

from workcell.agent import v1 as pb
from workcell_cli.arguments import Parser
from workcell_cli.git_options import add_git_options, git_request
from workcell_cli.task_options import add_task_options

URL = "https://example.com/app"


def source(*arguments):
    parser = Parser("run", "", usage="")
    parser.set_defaults(apply=False)
    add_task_options(parser, default_mode="auto")
    add_git_options(parser)
    return git_request(parser, parser.parse_args(arguments)).workspace.git


def test_a_clone_can_be_made_smaller():
    assert source("--git", URL) == pb.GitSource(url=URL)
    assert source("--git", URL, "--max-commits=5", "--no-submodules", "--no-lfs") == pb.GitSource(
        url=URL, max_commits=5, no_submodules=True, no_lfs=True
    )


@pytest.mark.parametrize("arguments", [["--no-lfs"], ["--git", URL, "--max-commits=0"]])
def test_an_option_that_would_do_nothing_is_refused(arguments):
    with pytest.raises(SystemExit):
        source(*arguments)
