"""Decides whether a call runs, waits for approval, or is refused.

Rules on commands are a guard rail against slips. The container is the boundary.
"""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import dropwhile, groupby
from pathlib import Path

from google.protobuf.json_format import ParseDict, ParseError

from agent_service.journal.metadata import Json
from agent_service.path_patterns import PathPatterns, check_size, workspace_path
from agent_service.tools.permissions.read_only import objection_to
from agent_service.tools.tool import Effect, Tool, ToolContext
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError, InvalidArgumentError

ALLOW, ASK, DENY = pb.PERMISSION_ACTION_ALLOW, pb.PERMISSION_ACTION_ASK, pb.PERMISSION_ACTION_DENY
MAX_PATTERN_CHARS = 500
# shlex reads a character at a time, so a longer script is split only by its operators.
MAX_PARSED_CHARS = 20_000

_HARMLESS = (Effect.READS, Effect.STEERS)
_DESTRUCTIVE = re.compile(
    r"rm(?= (.* )?(-\w*[rR]\w*|--recursive)( |$)) (.* )?(/|(~|\$\{?HOME}?|/workspace)/?)\*?( |$)"
    r"|mkfs|dd .*of=/dev/(sd|vd|hd|xvd|nvme)|(shutdown|reboot|halt|poweroff)( |$)"
    r"|git push (.* )?(-f|--force|--mirror)( |$)"
)
# One that never ends matches too, or each of many would be searched to the end of the script.
_HEREDOC = re.compile(
    r"(?<!<)<<-? *(['\"]?)([A-Za-z_][\w-]*+)\1([^\n]*+)(?:\n.*?^[ \t]*(\2)$|.*)", re.S | re.M
)
_COMMENT = re.compile(
    r"""(\\.#?|'[^']*'?|"(?:\\.|[^"\\])*"?|\$\{[^}]*)|(?<![^ \t\n;])#[^\n]*""", re.DOTALL
)
_PREFIX = re.compile(
    r"\w+=.*|-.*|[\d.]+[smh]?|sudo|env|exec|command|nohup|nice|time|timeout|xargs"
    r"|if|then|else|elif|do|while|until|[!{]"
)
_TOOL_GLOB = re.compile(r"[A-Za-z0-9_*?!\[\]-]*")
_OPERATORS = ";&|()`\n"


@dataclass(frozen=True)
class Decision:
    action: pb.PermissionAction.ValueType
    reason: str


def only_reading(use: ToolContext) -> bool:
    mode, sub_agent = use.run.request.permission_mode, use.conversation.sub_agent
    return (
        mode == pb.PERMISSION_MODE_READ_ONLY
        or (mode == pb.PERMISSION_MODE_PLAN and not use.run.state.plan_approved)
        or bool(sub_agent and sub_agent.read_only)
    )


def suits_reading(tool: Tool) -> bool:
    return tool.effect in _HARMLESS or tool.name == "execute"


def decide(use: ToolContext, tool: Tool | None, arguments: Json) -> Decision:
    """The strictest of the mode's, the request's and the operator's decisions."""
    if not tool:
        return Decision(DENY, "there is no such tool")
    request, commands = use.run.request, _simple_commands(tool, arguments)
    by_mode = Decision(ALLOW, "the default")
    if tool.name == "exit_plan":
        if not only_reading(use):
            return Decision(DENY, "your plan is approved already, so carry it out")
        return Decision(ASK, "PLAN mode")
    if only_reading(use) and tool.effect not in _HARMLESS:
        objection = (
            objection_to(arguments.get("argv")) if tool.name == "execute" else "it may write"
        )
        if objection:
            return Decision(DENY, f"you can only read at present, and {objection}")
    elif request.permission_mode == pb.PERMISSION_MODE_ASK and tool.effect not in (
        *_HARMLESS,
        Effect.CALLER_RUNS,
    ):
        by_mode = Decision(ASK, "ASK mode")

    # Each simple command is judged alone, so that an allowed one can't carry another.
    callers = _applying(request.permission_rules, tool, arguments)
    operators = _applying(use.run.services.operator_rules, tool, arguments)
    decisions = [
        _first_match(rules, whose, command) or otherwise
        for command in commands or [""]
        for rules, whose, otherwise in [
            (callers, "the request's", by_mode),
            (operators, "the operator's", _built_in(command)),
        ]
    ]
    return max(decisions, key=lambda decision: decision.action)


def _built_in(command: str) -> Decision:
    if _DESTRUCTIVE.match(_without_folder(command)[:MAX_PATTERN_CHARS]):
        return Decision(DENY, "it is on the list of plainly destructive commands")
    return Decision(ALLOW, "the default")


def _applying(
    rules: Iterable[pb.PermissionRule], tool: Tool, arguments: Json
) -> dict[int, pb.PermissionRule]:
    """Those for this tool and path, by their numbers."""
    path = _in_workspace(arguments.get("path"))
    return {
        number: rule
        for number, rule in enumerate(rules, 1)
        if _tool_matches(rule, tool.name)
        and (not rule.path or (path and _path_matches(rule.path, path)))
    }


def _first_match(rules: dict[int, pb.PermissionRule], whose: str, command: str) -> Decision | None:
    for number, rule in rules.items():
        if not rule.command or _command_matches(rule, command):
            patterns = " ".join(filter(None, [rule.tool, rule.path, rule.command])) or "*"
            return Decision(rule.action, f"{whose} rule {number} ({patterns})")
    return None


def _in_workspace(path: object) -> str:
    return workspace_path(path) if isinstance(path, str) else ""


def _tool_matches(rule: pb.PermissionRule, name: str) -> bool:
    """Other agents spell it `Bash`, and a rule that restricts must not miss for that."""
    pattern = rule.tool or "*"
    return fnmatchcase(name, pattern) or (
        rule.action != ALLOW and fnmatchcase(name.lower(), pattern.lower())
    )


def _path_matches(pattern: str, path: str) -> bool:
    patterns = PathPatterns([pattern])
    return patterns.match(path) or patterns.match(f"{path}/")


def _command_matches(rule: pb.PermissionRule, command: str) -> bool:
    if not command:
        return False
    if rule.action == ALLOW:
        # A redirection or a substitution does more than the rule's author has seen.
        return fnmatchcase(command, rule.command) and not re.search(r"[>`]|\$\(", command)
    return any(fnmatchcase(each, rule.command) for each in (command, _without_folder(command)))


def _without_folder(command: str) -> str:
    return re.sub(r"^\S*/", "", command)


def _simple_commands(tool: Tool, arguments: Json) -> list[str]:
    argv, script = arguments.get("argv"), arguments.get("command")
    if tool.name == "execute" and isinstance(argv, list):
        groups = [[str(word) for word in argv]]
    elif tool.name == "bash" and isinstance(script, str):
        groups = _split(script)
    else:
        return []
    commands = [" ".join(words) for words in groups if words]
    # Without `sudo`, `FOO=1` and the like, a command is judged a second time.
    bare = [" ".join(dropwhile(_PREFIX.fullmatch, words)) for words in groups]
    return list(dict.fromkeys(filter(None, [*commands, *bare])))


def _split(script: str) -> list[list[str]]:
    # An apostrophe in a comment would open a quote, and hide the commands after it.
    script = _COMMENT.sub(r"\1", _HEREDOC.sub(_as_code, script))
    script = re.sub(r"\d?>&\d|\d?> */dev/null\b|\\\n", " ", script)
    if len(script) <= MAX_PARSED_CHARS:
        lexer = shlex.shlex(script, posix=True, punctuation_chars=_OPERATORS)
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
        with suppress(ValueError):  # a quote that is not closed
            runs = groupby(list(lexer), lambda word: bool(word) and not word.strip(_OPERATORS))
            return [list(words) for is_operator, words in runs if not is_operator]
    return [part.split() for part in re.split(f"[{_OPERATORS}]", script)]


def _as_code(heredoc: re.Match[str]) -> str:
    """A here-document's body is data, unless it has a substitution that the shell will run."""
    whole, quote, rest_of_line, end = heredoc.group(0, 1, 3, 4)
    return rest_of_line if end and (quote or not re.search(r"`|\$\(", whole)) else whole


def check_rules(rules: Sequence[pb.PermissionRule]) -> None:
    for number, rule in enumerate(rules, 1):
        problem = ""
        if rule.action not in (ALLOW, ASK, DENY):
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
