"""The options of `run` for working on a git URL, and for pushing the patch there."""

import argparse
import os
from pathlib import Path

from workcell._client.connection import build
from workcell.agent import v1 as pb
from workcell_cli.arguments import Parser, positive

_NEEDS = {
    "git": ("ref", "git_credential", "max_commits", "no_submodules", "no_lfs", "publish"),
    "publish": ("message", "author"),
}


def add_git_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--git", metavar="URL", help="work on this repository, and not on a folder")
    add("--ref", help="its branch, tag or commit")
    add(
        "--git-credential",
        type=_variable,
        metavar="VARIABLE",
        help="the variable that holds its token, or USER:PASSWORD",
    )
    add("--max-commits", type=positive, metavar="N", help="how much of its history to fetch (1000)")
    add("--no-submodules", action="store_true", default=None, help="leave its submodules empty")
    add("--no-lfs", action="store_true", default=None, help="leave its LFS files as pointers")
    add("--publish", metavar="BRANCH", help="push the patch to this branch, if the task succeeds")
    add("--message", metavar="TEXT", help="the commit's message (the start of the goal)")
    add("--author", metavar="'NAME <EMAIL>'", help="the commit's author")


def git_request(parser: Parser, options: argparse.Namespace) -> pb.RunTaskRequest:
    """The fields that those options set."""
    for needed, names in _NEEDS.items():
        for name in names:
            if getattr(options, name) is not None and not getattr(options, needed):
                parser.error(f"--{name.replace('_', '-')} needs --{needed}")
    if options.git is None:
        return pb.RunTaskRequest()
    if not options.git:
        parser.error("--git is empty: give the repository's URL")
    if options.apply or options.folder != Path():
        parser.error("--git works on no folder, so it takes neither -C nor --apply")
    git = {"url": options.git, "ref": options.ref, "credential": options.git_credential}
    git |= {name: getattr(options, name) for name in ("max_commits", "no_submodules", "no_lfs")}
    publish = {"branch": options.publish, "message": options.message, "author": options.author}
    return build(
        pb.RunTaskRequest,
        workspace={"git": git},
        publish=None if options.publish is None else publish,
    )


def _variable(name: str) -> str:
    """The value stays out of the process list. No error quotes `name`, which may be the value."""
    if not (value := os.environ.get(name)):
        raise argparse.ArgumentTypeError("it takes the name of an exported variable")
    return value
