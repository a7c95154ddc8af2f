"""`workcell run`."""

import argparse
import asyncio
from contextlib import nullcontext
from pathlib import Path

from workcell._client.connection import build
from workcell._client.folder import PackedFolder, pack
from workcell._client.launcher import agent_client
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError
from workcell_cli import patches
from workcell_cli.arguments import FAILED, INTERRUPTED, Parser
from workcell_cli.display import Display, count
from workcell_cli.following import Follower, exit_code
from workcell_cli.git_options import add_git_options, git_request
from workcell_cli.signals import Stop, run_command
from workcell_cli.task_options import add_task_options, propose_setup, task_request
from workcell_cli.terminal import notify

DESCRIPTION = """\
Does one task on a copy of a folder, or of a git repository. The folder changes
only with --apply, and the repository only with --publish.
Exits with 0 on success, 1 if the task failed or its patch could not be applied,
and 2 if it could not start."""


def main(argv: list[str]) -> int:
    parser = Parser("run", DESCRIPTION, usage="workcell run GOAL [options]")
    parser.add_argument("goal", metavar="GOAL", help="what the agent should do")
    parser.add_argument("--apply", action="store_true", help="apply the patch, if the checks pass")
    parser.add_argument("--json", action="store_true", help="print one event a line")
    parser.add_argument("--no-upload", action="store_true", help="the project is in the image")
    add_task_options(parser, default_mode="auto")
    add_git_options(parser)
    options = parser.parse_args(argv)
    if not options.goal.strip():
        parser.error("the goal is empty: say what the agent should do")
    if options.no_upload and options.apply:
        parser.error("--apply needs the folder that --no-upload leaves out")
    from_git = git_request(parser, options)
    has_no_folder = bool(options.git or options.no_upload)
    options.no_setup |= options.no_upload
    with nullcontext() if has_no_folder else pack(options.folder) as packed:
        request = task_request(options)
        request.MergeFrom(from_git)
        request.MergeFrom(build(pb.RunTaskRequest, goal=options.goal))
        return run_command(lambda stop: _run(options, request, packed, stop))


async def _run(
    options: argparse.Namespace, request: pb.RunTaskRequest, packed: PackedFolder | None, stop: Stop
) -> int:
    display = Display(as_json=options.json)
    async with agent_client(options.server, options.plaintext) as client:
        if packed:
            request.workspace.artifact_id = await client.upload_artifact(packed.archive)
        await propose_setup(client, options, request)
        last = await Follower(client, stop, display).follow(client.stream(request))
        result = last.finished.result
        code = INTERRUPTED if stop.requested.is_set() else exit_code(result)
        if not result.patch.diff or (result.HasField("published") and not code):
            return code
        # Before anything else can go wrong: a private instance holds the only other copy.
        saved = patches.save(last.task_id, result.patch.diff)
        if packed and options.apply:
            checkout = patches.Checkout(options.folder, packed.fingerprints)
            if code or (options.check and not result.verified):
                notify("Not applied: the task did not succeed.")
            elif await asyncio.to_thread(_apply, checkout, result, saved):
                if notice := patches.undo_notice(
                    packed, options.folder, last.task_id, result.patch
                ):
                    notify(notice)
                return 0
            code = code or FAILED
        notify(f"The patch is saved. To apply it: {patches.apply_command(options.folder, saved)}")
        return code


def _apply(checkout: patches.Checkout, result: pb.Result, saved: Path) -> bool:
    try:
        checkout.apply(result.patch.diff)
    except (WorkcellError, OSError) as error:
        notify(f"Not applied. {error}")
        return False
    saved.unlink()
    kind = "verified patch" if result.verified else "patch, unverified (no --check was given),"
    notify(f"Applied the {kind} to {count(len(result.patch.changed_files), 'file')}.")
    return True
