"""The permission rules: which are valid, and whether they let a call run, wait or be refused.

Rules on commands are a guard rail against slips. The container is the boundary.
"""

import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from google.protobuf.json_format import ParseDict, ParseError

from agent_service.journal.conversation import Conversation
from agent_service.journal.metadata import Json
from agent_service.journal.state import State
from agent_service.path_patterns import PathPatterns, check_size, workspace_path
from agent_service.shell_syntax import is_quick_to_parse
from agent_service.tools.permissions.commands import Words, spellings
from agent_service.tools.tool import Effect, Tool
from workcell._server.workdir import DEFAULT_WORKDIR, workdir_of
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError, InvalidArgumentError

ALLOW, ASK, DENY = pb.PERMISSION_ACTION_ALLOW, pb.PERMISSION_ACTION_ASK, pb.PERMISSION_ACTION_DENY

_DESTRUCTIVE = re.compile(
    r"rm(?= (.* )?(-\w*[rR]\w*|--recursive)( |$)) (.* )?(/|(~|\$\{?HOME}?|/workspace)/?)\*?( |$)"
    r"|mkfs|dd .*of=/dev/(sd|vd|hd|xvd|nvme)|(shutdown|reboot|halt|poweroff)( |$)"
    r"|git push (.* )?(-f|--force|--mirror)( |$)"
)
MAX_PATTERN_CHARS = 500
MAX_LIBRARY_DEPTH = 32

_ACTIONS = (pb.PERMISSION_ACTION_ALLOW, pb.PERMISSION_ACTION_ASK, pb.PERMISSION_ACTION_DENY)
_TOOL_GLOB = re.compile(r"[A-Za-z0-9_*?!\[\]-]*")


@dataclass(frozen=True)
class Decision:
    action: pb.PermissionAction.ValueType
    reason: str


_DEFAULT = Decision(ALLOW, "the default")


@dataclass(frozen=True)
class Policy:
    """One task's permission mode and rules."""

    request: pb.RunTaskRequest
    operator_rules: list[pb.PermissionRule]
    state: State

    def is_read_only(self, conversation: Conversation) -> bool:
        mode, sub_agent = self.request.permission_mode, conversation.sub_agent
        return (
            mode == pb.PERMISSION_MODE_READ_ONLY
            or self._needs_approved_plan
            or (self.request.branches > 1 and not self.state.branch)
            or bool(sub_agent and sub_agent.read_only)
        )

    @property
    def _needs_approved_plan(self) -> bool:
        mode = self.request.permission_mode
        return mode == pb.PERMISSION_MODE_PLAN and not self.state.plan_approved

    def is_quick(self, conversation: Conversation, tool: Tool | None, arguments: Json) -> bool:
        """Whether `decide` takes less time than handing it to a thread would."""
        if tool and tool.read_only_check and self.is_read_only(conversation):
            return False  # getopt looks on the disk for translations of its errors
        if self.request.permission_rules or self.operator_rules:
            return False
        judged = arguments if tool and tool.commands else arguments.get("path")
        return is_quick_to_parse(str(judged))

    def decide(self, conversation: Conversation, tool: Tool | None, arguments: Json) -> Decision:
        """The strictest of the mode's, the request's and the operator's decisions."""
        if not tool:
            return Decision(DENY, "there is no such tool")
        is_read_only, by_mode = self.is_read_only(conversation), _DEFAULT
        if tool.submits_plan:
            if not is_read_only:
                return Decision(DENY, "your plan is approved already, so carry it out")
            return Decision(ASK, "PLAN mode") if self._needs_approved_plan else _DEFAULT
        if is_read_only and not tool.is_harmless:
            check = tool.read_only_check
            if objection := check(arguments) if check else "it may write":
                return Decision(DENY, f"you can only read at present, and {objection}")
        elif self.request.permission_mode == pb.PERMISSION_MODE_ASK and not (
            tool.is_harmless or tool.effect is Effect.CALLER_RUNS
        ):
            by_mode = Decision(ASK, "ASK mode")

        workdir, given = workdir_of(self.request.sandbox), arguments.get("path")
        path = workspace_path(given, workdir) if isinstance(given, str) else ""
        if f"{path}/".startswith("../"):
            path = posixpath.normpath(posixpath.join(workdir, path))
        callers = _applying(self.request.permission_rules, tool, path, workdir)
        # A caller's choice of workdir must not change what the operator's patterns mean.
        operators = _applying(self.operator_rules, tool, path, DEFAULT_WORKDIR)
        # Each simple command is judged alone, so that an allowed one can't carry another.
        decisions = [
            decision
            for command in (tool.commands and tool.commands(arguments)) or [()]
            for decision in (
                _first_match(callers, "the request's", command) or by_mode,
                _first_match(operators, "the operator's", command) or _built_in(command, workdir),
            )
        ]
        return max(decisions, key=lambda decision: decision.action)


def _built_in(command: Words, workdir: str) -> Decision:
    line = spellings(command)[-1][:MAX_PATTERN_CHARS] if command else ""
    if any(map(_DESTRUCTIVE.match, {line, line.replace(f" {workdir}", f" {DEFAULT_WORKDIR}")})):
        return Decision(DENY, "it is on the list of plainly destructive commands")
    return _DEFAULT


def _applying(
    rules: Iterable[pb.PermissionRule], tool: Tool, path: str, workdir: str
) -> dict[int, pb.PermissionRule]:
    """Those for this tool and path, by their numbers."""
    return {
        number: rule
        for number, rule in enumerate(rules, 1)
        if _tool_matches(rule, tool.name)
        and (not rule.path or (path and _path_matches(rule, path, workdir)))
    }


def _first_match(
    rules: dict[int, pb.PermissionRule], whose: str, command: Words
) -> Decision | None:
    for number, rule in rules.items():
        if not rule.command or (command and _command_matches(rule, command)):
            patterns = " ".join(filter(None, [rule.tool, rule.path, rule.command])) or "*"
            return Decision(rule.action, f"{whose} rule {number} ({patterns})")
    return None


def _tool_matches(rule: pb.PermissionRule, name: str) -> bool:
    """Other agents spell it `Bash`, and a rule that restricts must not miss for that."""
    pattern = rule.tool or "*"
    return fnmatchcase(name, pattern) or (
        rule.action != ALLOW and fnmatchcase(name.lower(), pattern.lower())
    )


def _path_matches(rule: pb.PermissionRule, path: str, workdir: str) -> bool:
    """A library outside the workspace may be an installed copy of the project.

    So a rule that restricts also matches any end of its path, and one that allows never does.
    """
    forms = [path]
    if posixpath.isabs(path):
        if rule.action == ALLOW:
            return False
        names = path.split("/")[1:]
        starts = {0, *range(len(names))[-MAX_LIBRARY_DEPTH:]}
        forms = ["/".join(names[start:]) for start in starts]
    patterns = PathPatterns([rule.path], workdir)
    return any(patterns.match(form) or patterns.match(f"{form}/") for form in forms)


def _command_matches(rule: pb.PermissionRule, command: Words) -> bool:
    if rule.action != ALLOW:
        return any(fnmatchcase(each, rule.command) for each in spellings(command))
    # A redirection or a substitution does more than the rule's author has seen.
    line = " ".join(command)
    return fnmatchcase(line, rule.command) and not re.search(r"[>`]|[$<]\(", line)


def check_rules(rules: Sequence[pb.PermissionRule]) -> None:
    for number, rule in enumerate(rules, 1):
        problem = ""
        if rule.action not in _ACTIONS:
            problem = "its action must be allow, ask or deny"
        elif rule.path and rule.command:
            problem = "no call has both a path and a command, so write two rules"
        elif max(map(len, (rule.tool, rule.path, rule.command))) > MAX_PATTERN_CHARS:
            problem = f"a pattern may have {MAX_PATTERN_CHARS} characters"
        elif not _TOOL_GLOB.fullmatch(rule.tool):
            problem = (
                f"no tool can be named {rule.tool!r}. Give one name, or a glob such as wiki__*"
            )
        if problem:
            raise InvalidArgumentError("BAD_RULE", f"Permission rule {number}: {problem}.")
    globs = [glob for rule in rules for glob in (rule.tool, rule.path, rule.command)]
    check_size("the permission rules", globs)
    PathPatterns(rule.path for rule in rules)


def read_rules(path: Path | None) -> list[pb.PermissionRule]:
    """The operator's file: a JSON list of objects such as {"action": "deny", "tool": "bash"}."""
    if not path:
        return []
    try:
        listed = json.loads(path.read_bytes())
        if not isinstance(listed, list) or not all(isinstance(rule, dict) for rule in listed):
            raise ValueError('this is not a list of objects, such as [{"action": "deny"}]')
        rules = [
            ParseDict(
                rule | {"action": f"PERMISSION_ACTION_{rule['action']}".upper()},
                pb.PermissionRule(),
            )
            for rule in listed
        ]
        check_rules(rules)
    except (OSError, ValueError, TypeError, KeyError, ParseError, InvalidArgumentError) as error:
        raise ConfigurationError(
            f"WORKCELL_PERMISSION_RULES_PATH must name a JSON list of rules, each with an action "
            f"of allow, ask or deny. {path}: {str(error).splitlines()[0]}"
        ) from None
    return rules
