"""Turns a GitHub issue into a pull request, and keeps it up. See docs/guides/pull-requests.md."""

import argparse
import asyncio
import os
import sys
from typing import Any

import httpx

import workcell
from workcell.agent import v1 as pb


async def work(options: argparse.Namespace, client: workcell.Client, api: httpx.AsyncClient) -> str:
    """Gives the pull request's address. An issue gets one, however often this runs."""

    async def github(method: str, path: str = "", **arguments: Any) -> Any:
        reply = await api.request(method, f"/repos/{options.repository}{path}", **arguments)
        return reply.raise_for_status().json()

    repository = await github("GET")
    issue = await github("GET", f"/issues/{options.issue}")
    name, branch = f"{options.repository}#{options.issue}", f"workcell/issue-{options.issue}"
    pulls = await github(
        "GET", "/pulls", params={"head": f"{repository['owner']['login']}:{branch}"}
    )

    request = pb.RunTaskRequest(labels={"issue": name}, checks=options.check)
    request.detect_setup = True
    request.setup_allowed_hosts.append("*")
    request.publish.branch = branch
    git = request.workspace.git
    git.url, git.credential = repository["clone_url"], os.environ["GITHUB_TOKEN"]
    earlier = await anext(client.tasks(labels={"issue": name}), None)
    if not earlier and (options.say or options.update):
        sys.exit(f"There is no task for {name} to follow up on.")
    if not earlier:
        request.request_id = name
        request.goal = f"Resolve this issue: {issue['title']}"
        request.context = issue["body"] or ""
        request.publish.message = f"{issue['title']}\n\nFixes #{options.issue}."
        events = client.stream(request)
    elif options.say or options.update:
        request.continue_task_id = earlier.id
        request.goal = (
            options.say or f"Bring your work up to date with {repository['default_branch']}."
        )
        # The branch has whatever people have pushed to it.
        git.ref = branch if pulls and not options.update else repository["default_branch"]
        events = client.stream(request)
    else:  # an earlier run of the bot may have died before it opened the pull request
        events = client.watch(earlier.id)

    async for event in events:
        result = event.finished.result
    if not result.HasField("published"):
        sys.exit(f"Nothing was pushed: {(result.error.message or result.output)!r}")
    if not pulls:
        pull = {"title": issue["title"], "head": branch, "base": repository["default_branch"]}
        pull["body"] = f"{result.output}\n\nFixes #{options.issue}."
        pulls = [await github("POST", "/pulls", json=pull)]
    return str(pulls[0]["html_url"])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", metavar="OWNER/NAME")
    parser.add_argument("issue", type=int)
    parser.add_argument("--check", action="append", help="must pass before anything is pushed")
    parser.add_argument("--say", metavar="TEXT", help="follow up, as with a reviewer's comment")
    parser.add_argument("--update", action="store_true", help="merge the default branch")
    parser.add_argument("--server", default="127.0.0.1:50051", help="the agent service")
    options = parser.parse_args()
    async with (
        workcell.Client(options.server) as client,
        httpx.AsyncClient(
            base_url=os.environ.get("GITHUB_API_URL", "https://api.github.com"),
            headers={"authorization": f"Bearer {os.environ['GITHUB_TOKEN']}"},
        ) as api,
    ):
        print(await work(options, client, api))


if __name__ == "__main__":
    asyncio.run(main())
