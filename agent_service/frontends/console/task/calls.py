"""What the page says of a tool call, from its arguments and from its result."""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict

from agent_service.frontends.console.text import hides_something
from workcell.agent import v1 as pb

SUBJECT_CHARS = 160

_EXIT = re.compile(r"\[exit code (-?\d+)(?:: [^\]\n]+)?\]\Z")
_EDITED = re.compile(r"^\+\+\+ b/(.*)", re.MULTILINE)
_DIFF_CUT = "\n(the rest of the diff is left out)"
_COMMANDS = ("bash", "execute", "run_code")
_EDITS = ("write_file", "edit_file", "multi_edit")
# Each tool's icon, its verb, and the argument that says what it acts on.
_TOOLS = {
    "bash": ("terminal", "", "command"),
    "execute": ("terminal", "", "argv"),
    "run_code": ("terminal", "Python", "code"),
    "read_file": ("file", "Read", "path"),
    "list_dir": ("file", "List", "path"),
    "glob": ("search", "Find", "pattern"),
    "grep": ("search", "Search", "pattern"),
    "write_file": ("pencil", "Write", "path"),
    "edit_file": ("pencil", "Edit", "path"),
    "multi_edit": ("pencil", "Edit", "path"),
    "web_fetch": ("search", "Fetch", "url"),
    "web_search": ("search", "Search the web", "query"),
    "task": ("user", "Sub-agent:", "goal"),
    "give_up": ("alert", "Give up:", "reason"),
    "todo_write": ("list", "Update the plan", ""),
    "exit_plan": ("list", "Propose a plan", ""),
    "propose_plans": ("branch", "Propose plans", ""),
    "run_setup": ("terminal", "Run the setup again", ""),
}


@dataclass(frozen=True)
class Call:
    """Its arguments are the model's, so any of them may be missing or of the wrong type."""

    name: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, call: pb.ToolCall | pb.InputNeeded) -> "Call":
        return cls(call.name, MessageToDict(call.input))

    @property
    def icon(self) -> str:
        return _TOOLS[self.name][0] if self.name in _TOOLS else "circle"

    @property
    def verb(self) -> str:
        return _TOOLS[self.name][1] if self.name in _TOOLS else self.name

    @property
    def subject(self) -> str:
        return self.text(_TOOLS[self.name][2]) if self.name in _TOOLS else ""

    @property
    def is_command(self) -> bool:
        return self.name in _COMMANDS

    @property
    def is_edit(self) -> bool:
        return self.name in _EDITS

    @property
    def changes_files(self) -> bool:
        return self.is_command or self.is_edit or self.name == "run_setup"

    @property
    def is_plan(self) -> bool:
        return self.name in ("exit_plan", "propose_plans")

    @property
    def language(self) -> str:
        return "python" if self.name == "run_code" else "bash"

    @property
    def details(self) -> str:
        """Names the way to show what the call's one line leaves out, if there is any."""
        if self.is_command:
            return "command" if first_line(self.subject) != self.subject.strip("\n") else ""
        if self.name == "exit_plan":
            return "plan"
        if self.name == "todo_write":
            return "steps"
        is_said = self.is_edit or self.name == "task" or not self.arguments
        is_said |= list(self.arguments.values()) == [first_line(self.subject)]
        return "" if is_said else "arguments"

    @property
    def json(self) -> str:
        return json.dumps(_whole_numbers(self.arguments), indent=2, ensure_ascii=False)

    @property
    def hides_something(self) -> bool:
        return any(map(hides_something, _strings(self.arguments)))

    @property
    def steps(self) -> list[tuple[str, str]]:
        """Of `todo_write`: each one's state and text."""
        steps = self.arguments.get("steps")
        given = [s for s in steps if isinstance(s, dict)] if isinstance(steps, list) else []
        return [(str(step.get("state", "pending")), str(step.get("text", ""))) for step in given]

    def text(self, argument: str) -> str:
        value = self.arguments.get(argument, "")
        return shlex.join(map(str, value)) if isinstance(value, list) else str(value)


def first_line(text: str) -> str:
    line, _, rest = text.strip("\n").partition("\n")
    return line[:SUBJECT_CHARS] + (" …" if rest or len(line) > SUBJECT_CHARS else "")


def exit_code(result: pb.ToolResult) -> int:
    """A command's result ends with its exit code, unless that is 0."""
    found = _EXIT.search(result.output[-200:]) if result.name in _COMMANDS else None
    return int(found[1]) if found else 0


def is_edit(result: pb.ToolResult) -> bool:
    return result.name in _EDITS


def shows_whole_edit(result: pb.ToolResult) -> bool:
    """Whether an edit's own events have all of its diff. A new file's is its content."""
    if result.diff:
        return _DIFF_CUT not in result.diff
    return result.output.startswith("Created ")


def edited_path(result: pb.ToolResult) -> str:
    found = _EDITED.search(result.diff)
    return found[1] if found else ""


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _whole_numbers(value: Any) -> Any:
    """A Struct holds every number as a float."""
    if isinstance(value, dict):
        return {key: _whole_numbers(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
