"""A task's events, for people.

What stays on the screen comes from stored events alone, so a pipe, a replay and a terminal show the
same lines. On a terminal, the live deltas pass through a small area below those lines.
"""

import json
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb
from workcell_cli.terminal import literal, notify, readable

OUTPUT_LINES = 16
LINE_CHARACTERS = 400
LIVE_LINES = 8
LIVE_CHARACTERS = 4000
LIVE_FRAMES_PER_SECOND = 10
DIFF_LINES = 1000

_MARKS = {
    pb.PLAN_STEP_STATE_IN_PROGRESS: ">",
    pb.PLAN_STEP_STATE_DONE: "x",
    pb.PLAN_STEP_STATE_DROPPED: "-",
}
_BRANCH_STYLES = ("blue", "magenta", "green", "yellow")
_READING_TOOLS = ("read_file", "list_dir", "glob", "grep")
_DIFF_STYLES = {"diff ": "bold", "+++ ": "bold", "--- ": "bold", "+": "green", "-": "red"}
_DIFF_STYLES |= {"@@": "cyan", "index ": "dim"}


def to_json(message: Message) -> str:
    """One line of ASCII, in protobuf's JSON form."""
    return json.dumps(MessageToDict(message))


def status_name(status: pb.TaskStatus.ValueType) -> str:
    return pb.TaskStatus.Name(status).removeprefix("TASK_STATUS_").lower()


def reason_name(reason: sandbox_pb.ExitReason.ValueType) -> str:
    name = sandbox_pb.ExitReason.Name(reason)
    return name.removeprefix("EXIT_REASON_").lower().replace("_", " ")


def never_began(result: pb.Result) -> bool:
    """As with an unknown image, a refused key or a failed setup."""
    return result.status == pb.TASK_STATUS_FAILED and not result.steps


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_usage(*usages: pb.Usage) -> str:
    tokens = sum(usage.prompt_tokens + usage.completion_tokens for usage in usages)
    priced = all(usage.HasField("cost_usd") or not usage.prompt_tokens for usage in usages)
    cost = f"${sum(usage.cost_usd for usage in usages):.4f}" if priced else "cost unknown"
    return f"{count(tokens, 'token')}, {cost}"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # where rich would exit


@dataclass
class _Progress:
    """Of a task, or of one of its branches."""

    deltas: str = ""
    has_sandbox: bool = False
    has_answered: bool = False


class Display:
    def __init__(self, *, as_json: bool = False) -> None:
        self._as_json = as_json
        self._console = _Console(highlight=False, soft_wrap=True)
        self._spinner = Spinner("dots", style="cyan")
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)
        self._branch = 0  # of the event that is being shown
        self._answer = ""
        self._is_continued = False
        self._live = Live(
            console=self._console,
            get_renderable=self._live_area,
            transient=True,
            refresh_per_second=LIVE_FRAMES_PER_SECOND,
        )

    @property
    def is_interactive(self) -> bool:
        return sys.stdin.isatty() and sys.stdout.isatty() and not self._as_json

    @contextmanager
    def working(self) -> Iterator[None]:
        if self._console.is_terminal and not self._as_json:
            self._live.start()
        try:
            yield
        finally:
            self._live.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_working = self._live.is_started
        self._live.stop()
        yield
        if was_working:
            self._live.start()

    def show(self, event: pb.Event) -> None:
        progress = self._progress[event.branch]
        if self._as_json:
            print(to_json(event), flush=True)
        elif not event.sequence:
            delta = event.text_delta.text + event.tool_output.text
            earlier = "" if event.text_delta.first or event.recap else progress.deltas
            progress.deltas = (earlier + delta)[-LIVE_CHARACTERS:]
        else:
            progress.deltas, self._branch = "", event.branch
            self._show_stored(event, progress)
            self._branch = 0

    def say(self, text: str, style: str = "") -> None:
        lines = [readable(text)]
        if self._branch:  # Branches' lines are mixed, so each says whose it is.
            lines = lines[0].strip("\n").split("\n")
        for line in lines:
            self._console.print(Text.assemble(_label(self._branch), (line, style)))

    def diff(self, diff: str, max_lines: int | None = DIFF_LINES) -> None:
        lines = literal(diff.replace("\r\n", "\n")).removesuffix("\n").split("\n")
        shown = Text()
        for line in lines[:max_lines]:
            style = next((s for start, s in _DIFF_STYLES.items() if line.startswith(start)), "")
            shown.append(line + "\n", style)
        self._console.print(shown, end="")
        if max_lines and len(lines) > max_lines:
            self.say(f"... and {count(len(lines) - max_lines, 'more line')}", "dim")

    def result(self, result: pb.Result, patch: pb.Patch) -> None:
        if never_began(result):
            with self.paused():
                notify(f"error: {result.error.message}")
            return
        if result.output.strip() and result.output != self._answer:
            self.say(f"\n{result.output.strip()}")
        if patch.diff:
            self.say("")
            self.diff(patch.diff.decode(errors="replace"))
        if left_out := [path for path in patch.excluded_paths if "cache" not in path]:
            self.say(f"Left out of the patch: {_clip(', '.join(left_out))}", "dim")
        if result.changed_tests:
            self.say(f"Changed tests: {_clip(', '.join(result.changed_tests))}", "dim")
        if programs := sorted({path for c in result.checks for path in c.changed_programs}):
            self.say(f"Changed files that a check uses: {_clip(', '.join(programs))}", "dim")
        verdict = status_name(result.status).capitalize()
        if result.verified:
            verdict += ", verified"
        elif patch.size_bytes or result.unverified_reason:
            verdict += ", unverified"
        facts = [count(result.steps, "step"), describe_usage(result.usage)]
        if patch.size_bytes:
            facts.insert(0, f"{count(len(patch.changed_files), 'file')} changed")
        succeeded = result.status == pb.TASK_STATUS_SUCCEEDED
        self.say(f"\n{verdict}: {', '.join(facts)}", "bold green" if succeeded else "bold red")
        if len(result.usage_by_model) > 1:
            for model, usage in sorted(result.usage_by_model.items()):
                self.say(f"    {model}: {describe_usage(usage)}", "dim")
        if result.unverified_reason:
            self.say(result.unverified_reason, "yellow")
        if result.status == pb.TASK_STATUS_FAILED:
            self.say(f"{result.error.reason}: {result.error.message}", "red")

    def _show_stored(self, event: pb.Event, progress: _Progress) -> None:
        match event.WhichOneof("kind"):
            case "started":
                self._is_continued = bool(event.started.continue_task_id)
                self._progress.clear()
                self.say(f"Task {event.task_id} on {event.started.model}", "dim")
            case "model_turn":
                self._answer, progress.has_answered = event.model_turn.text, True
                if self._answer.strip():
                    self.say(f"\n{self._answer.strip()}")
            case "model_retry":
                retry = event.model_retry
                then = f"; trying {retry.next_model}" if retry.next_model else ""
                self.say(_clip(f"{retry.model} failed ({retry.reason}){then}"), "yellow")
            case "tool_call":
                call, progress.has_answered = event.tool_call, False
                summary = _describe_call(call.name, MessageToDict(call.input))
                step = f"{'sub-agent ' if event.parent_call_id else ''}{call.step}"
                self.say(literal(_abridge(f"[{step}] {summary}")), "bold cyan")
            case "tool_result":
                self._tool_result(event.tool_result)
            case "input_needed" if event.input_needed.kind == pb.INPUT_KIND_CLIENT_TOOL:
                self.say(f"    Waiting for the caller to run {event.input_needed.name}", "yellow")
            case "plan":
                steps = event.plan.steps
                self._output("\n".join(f"[{_MARKS.get(s.state, ' ')}] {s.text}" for s in steps), "")
            case "user_message" if not event.user_message.from_service:
                self.say(_clip(f"> {event.user_message.text}".partition("\n")[0]), "dim")
            case "context_added" if event.context_added.path:
                self.say(literal(_abridge(f"Instructions: {event.context_added.path}")), "dim")
            case "compacted":
                self.say(f"Summarised {count(event.compacted.messages_replaced, 'message')}", "dim")
            case "sandbox_changed":
                is_ready = event.sandbox_changed.state == pb.SANDBOX_STATE_READY
                if event.sandbox_changed.state == pb.SANDBOX_STATE_RELEASED:
                    self.say("Gave up its sandbox, to make room for a fresh one", "dim")
                elif progress.has_sandbox and not is_ready:
                    self.say("The sandbox was lost, and will be rebuilt", "yellow")
                progress.has_sandbox = is_ready
            case "setup_detected":
                self._detected(event.setup_detected)
            case "setup_cache":
                self._setup_cache(event.setup_cache)
            case "setup":
                self._command_run("Set-up", event.setup)
                # Before the first turn, the task's error has the output, and in a call its result.
                if progress.has_answered and not event.setup.passed:
                    self._output(event.setup.output)
            case "service":
                self._command_run("Service", event.service)
                if progress.has_answered and not event.service.passed:
                    self._output(event.service.output)
            case "check":
                self._check(event.check)
            case "cloned":
                self.say(f"Cloned {event.cloned.commit}", "dim")
            case "rebased" if event.rebased.conflicts:
                self.say(_clip(f"Conflicts: {', '.join(event.rebased.conflicts)}"), "yellow")
            case "push" if event.push.done:
                self.say(f"Pushed {event.push.commit} to {event.push.branch}", "green")
            case "attempt_started":
                attempt = event.attempt_started
                model = f" on {attempt.model}" if attempt.model else ""
                reason = attempt.previous_error.reason
                self.say(f"Attempt {attempt.attempt}{model}, after {reason}", "bold")
            case "branch_started":
                progress.has_sandbox = True
                self.say(_abridge(f"Plan: {event.branch_started.plan}"), "bold")
            case "branch_ended":
                self._branch_ended(event.branch_ended)
            case "branch_chosen":
                self._answer = ""  # the result shows the chosen one's again
                self.say(f"Going on with branch {event.branch_chosen.branch}", "bold")
            case "finished":
                result = event.finished.result
                self.result(result, result.turn_patch if self._is_continued else result.patch)

    def _branch_ended(self, ended: pb.BranchEnded) -> None:
        if ended.verified:
            self.say("Verified", "bold green")
        elif ended.HasField("error"):
            cause = ended.error.message.partition("\n")[0]
            self.say(_clip(f"{ended.error.reason}: {cause}"), "yellow")
        else:
            self.say("Changed nothing", "yellow")

    def _tool_result(self, result: pb.ToolResult) -> None:
        if result.error:
            self._output(result.error, "red")
        elif result.name in _READING_TOOLS:
            self._output(count(len(result.output.splitlines()), "line"))
        elif result.name not in ("todo_write", "propose_plans"):  # later events say it better
            self._output(result.output)

    def _detected(self, setup: pb.DetectedSetup) -> None:
        toolchains = [f"Toolchains: {' '.join(setup.toolchains)}"] if setup.toolchains else []
        if lines := [*toolchains, *setup.commands, *setup.notes]:
            whose = "patched" if setup.patched else "project's"
            self.say(f"Chosen from the {whose} manifests (--setup or --no-setup overrides):", "dim")
            self._output("\n".join(lines))

    def _setup_cache(self, use: pb.SetupCache) -> None:
        if use.outcome == pb.SETUP_CACHE_OUTCOME_HIT:
            self.say("Set-up: from the cache", "dim")
        elif use.outcome == pb.SETUP_CACHE_OUTCOME_NOT_STORED:
            self.say(literal(f"Set-up not cached. {use.message}"), "dim")
        elif use.outcome == pb.SETUP_CACHE_OUTCOME_MISS and use.reason != "DISABLED":
            reused = " Earlier downloads are reused." * use.downloads_reused
            self.say(literal(f"Set-up runs. {use.message}{reused}"), "dim")

    def _check(self, check: pb.Check) -> None:
        label = "Check with the patch" if check.round else "Check before the patch"
        if check.with_original_tests:
            label = "Check with the original tests" if check.round else "Check on the first files"
        self._command_run(label, check.run)
        if check.round and not check.run.passed:
            self._output(check.run.output)
        if check.HasField("tests"):
            self._output(_describe_tests(check.tests), "")

    def _command_run(self, label: str, run: pb.CommandRun) -> None:
        verdict, style = "passed", "green"
        if not run.passed:
            limited = run.reason > sandbox_pb.EXIT_REASON_EXITED
            cause = reason_name(run.reason) if limited else f"exit {run.exit_code}"
            cause = cause if limited or run.exit_code else "by its tests' report"
            verdict, style = f"failed ({cause})", "yellow"
        self.say(f"{label}: {_clip(run.command)} ... {verdict}", style)

    def _output(self, text: str, style: str = "dim") -> None:
        if text := readable(text).strip("\n"):
            self.say("    " + _abridge(text).replace("\n", "\n    "), style)

    def _live_area(self) -> Group:
        # A copy, since another thread draws this.
        live = {n: each.deltas for n, each in sorted(self._progress.copy().items()) if each.deltas}
        shown = []
        for branch, deltas in live.items():
            width = self._console.width - 1 - len(_label(branch))
            for line in readable(deltas).splitlines()[-max(LIVE_LINES // len(live), 1) :]:
                shown.append(Text.assemble(_label(branch), (line[-width:], "dim")))
        return Group(*shown, self._spinner)


def _label(branch: int) -> Text:
    style = _BRANCH_STYLES[(branch - 1) % len(_BRANCH_STYLES)]
    return Text(f"branch {branch} | " if branch else "", style)


def _describe_tests(tests: pb.TestChanges) -> str:
    lists = {
        "Fixed": tests.fixed,
        "Broken": tests.broken,
        "Still failing": tests.still_failing,
        "Missing or skipped": tests.missing,
    }
    lines = [
        f"{title} ({len(names)}): {', '.join(names)}" for title, names in lists.items() if names
    ]
    return "\n".join(filter(None, [tests.problem, *lines, f"Passing: {tests.passed_count:,}"]))


def _describe_call(name: str, arguments: dict[str, Any]) -> str:
    if name == "bash":
        return f"$ {arguments.get('command', '')}"
    if name == "run_code" and "code" in arguments:
        return f">>> {arguments['code']}"
    if name == "execute" and isinstance(arguments.get("argv"), list):
        return f"$ {shlex.join(map(str, arguments['argv']))}"
    if name == "propose_plans":
        return name
    subjects = [str(arguments[key]) for key in ("pattern", "path") if key in arguments]
    return f"{name} {' '.join(subjects) or json.dumps(arguments, ensure_ascii=False)}"


def _clip(line: str) -> str:
    return line if len(line) <= LINE_CHARACTERS else line[:LINE_CHARACTERS] + " ..."


def _abridge(text: str) -> str:
    lines, half = text.split("\n"), OUTPUT_LINES // 2
    if len(lines) > OUTPUT_LINES + 1:
        lines[half:-half] = [f"... {len(lines) - OUTPUT_LINES:,} more lines ..."]
    return "\n".join(map(_clip, lines))
